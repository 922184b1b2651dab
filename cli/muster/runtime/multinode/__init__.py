"""One job from a `muster run` on each of several nodes, started by hand or by a scheduler.

`schedulers` reads the allocation, and `seating` decides what this process is. `starting` starts
the others, which enter through `arrival`. `hosting` is node 0's coordinator, and `joining` is what
every node does.
"""
