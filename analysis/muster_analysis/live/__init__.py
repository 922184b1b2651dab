"""How GPUs, jobs and ranks stand now, for `muster top` and the dashboard."""
