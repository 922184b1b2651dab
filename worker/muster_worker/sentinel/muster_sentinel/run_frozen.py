"""`python run_frozen.py SCRIPT ARGS` runs the snapshot's copy of SCRIPT, under SCRIPT's name."""

exec(__import__("sys").modules["muster_sentinel.frozen"].script_code(globals()))
