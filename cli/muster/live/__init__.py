"""Gathering what `muster top` and the dashboard show: own runs, this machine, and a cluster."""
