"""Limits on a job's cgroup. The shim stays outside it, to tell what became of the job."""

import json
import os
from pathlib import Path

from muster_worker.shim import cgroup
from muster_worker.shim.messages import Bounds, OverMemory


def impose(job: Path | None, bounds: Bounds) -> None:
    """`job` is the job's cgroup, in a scope that is this shim's alone. Raises OSError."""
    settings = {}
    if bounds["cpuset"]:
        settings["cpuset.cpus"] = ",".join(map(str, bounds["cores"]))
    if bounds["memory_bytes"]:
        # With one loader worker killed, the rest of the job would only hang or fail in other words.
        settings |= {"memory.max": str(bounds["memory_bytes"]), "memory.oom.group": "1"}
    if not settings:
        return
    if job is None:
        raise OSError("systemd has delegated no cgroup")
    cgroup.move_to_leaf()
    controllers = sorted({f"+{name.partition('.')[0]}" for name in settings})
    (job.parent / "cgroup.subtree_control").write_text(" ".join(controllers))
    if bounds["memory_bytes"] and (job / "memory.swap.max").exists():
        settings["memory.swap.max"] = "0"  # or it would crawl, and the node with it
    for name, value in settings.items():
        (job / name).write_text(value)


def over_memory(job: Path, bounds: Bounds) -> OverMemory | None:
    """Raises OSError."""
    if not bounds["memory_bytes"]:
        return None
    counts = dict(map(str.split, (job / "memory.events").read_text().splitlines()))
    # oom_kill alone also counts the kills of a node that has run out as a whole.
    if not (int(counts["oom"]) and int(counts["oom_kill"])):
        return None
    peak = job / "memory.peak"
    return OverMemory(
        limit_bytes=bounds["memory_bytes"],
        peak_bytes=int(peak.read_text()) if peak.exists() else None,
    )


def trial() -> None:
    """Prints what holds in this scope, whose policy allows no device but /dev/null."""
    try:
        os.close(os.open("/dev/zero", os.O_RDONLY))
        denied = False
    except PermissionError:
        denied = True
    own = cgroup.own_cgroup()
    listed = (own / "cgroup.controllers").read_text() if own and cgroup.is_delegated(own) else ""
    print(json.dumps({"denied": denied, "controllers": listed.split()}))
