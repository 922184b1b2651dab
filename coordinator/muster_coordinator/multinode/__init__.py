"""The coordinator that node 0 hosts when a `muster run` on each of several nodes makes one job."""
