"""Measuring this node before a launch: the survey, probes and rehearsals."""
