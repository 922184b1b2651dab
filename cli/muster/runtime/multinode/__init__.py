"""One job from a `muster run` on each of several nodes, started by hand or by a scheduler.

`starting` starts a `muster run` on the other nodes, and `running` is what each then does. Node 0
hosts the coordinator (`node_zero`). Every node finds it (`joining`) and obeys it (`member`).
"""
