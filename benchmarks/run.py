"""`python benchmarks/run.py [NAME...]` prints the table of docs/performance.md."""

import importlib
import sys

NAMES = (
    "versus",
    "slurm",
    "preflight",
    "watch",
    "audit",
    "diagnose",
    "cluster",
    "follow",
    "live",
    "shell",
    "experiments",
    "sharing",
)

print("| Measure | Target | Measured: median (range) |\n|---|---|---|")
for name in sys.argv[1:] or NAMES:
    for row in importlib.import_module(name).measure():
        print(f"| {' | '.join(row)} |", flush=True)
