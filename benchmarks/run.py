"""`python benchmarks/run.py [NAME...]` prints the table of docs/performance.md.

It marks each target as met or missed, and exits with 1 if any was missed.
"""

import importlib
import sys

from common import print_table

NAMES = (
    "versus",
    "slurm",
    "preflight",
    "watch",
    "audit",
    "diagnose",
    "cluster",
    "throughput",
    "follow",
    "live",
    "profiles",
    "unseen_lines",
    "shell",
    "experiments",
    "sharing",
)

if __name__ == "__main__":
    modules = map(importlib.import_module, sys.argv[1:] or NAMES)
    sys.exit(print_table(row for module in modules for row in module.measure()))
