"""The ways of placing jobs: `one_node` for `muster run`, and `shared_queue` for the service.

A `muster run` on several nodes has its own, in `multinode`.
"""
