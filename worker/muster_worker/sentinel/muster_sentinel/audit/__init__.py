"""Measures a rank's training. It judges nothing: the coordinator does.

`hooks` wraps torch and calls `rank.Audit`, which hands each event to the part that measures it.
The fields that the parts describe are those of RankMeasures in measures.proto.
"""
