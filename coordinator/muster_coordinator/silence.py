"""Whether a node that has gone silent has taken its part of a job with it.

A silent worker may have crashed under a healthy job, and a partition looks like a dead node. So
silence alone ends nothing that there is reason to keep.
"""

from muster_coordinator.nodes import Beacon
from muster_proto import text

# With no restart to go on to, an unreachable node gets this many node timeouts to return.
PATIENCE = 60


def reason_to_give_up(
    *,
    silent_s: float,
    timeout_s: float,
    beacon: Beacon | None,
    peers_progress: bool,
    stopping: bool,
    forced: bool,
    can_restart_elsewhere: bool,
) -> str | None:
    """`forced` is a second cancel, by which the owner stops waiting."""
    if silent_s < timeout_s:
        return None
    silent = f"has been silent for {text.duration(silent_s)}"
    if forced or (stopping and beacon in (Beacon.REFUSED, Beacon.UNREACHABLE)):
        return silent
    # While its shim answers, a successor would run beside it, and its result is there to be had.
    if beacon in (None, Beacon.ALIVE) or peers_progress:
        return None
    if beacon is Beacon.REFUSED:
        return f"{silent}, and the job's processes there have gone"
    return (
        f"{silent}, and cannot be reached"
        if can_restart_elsewhere or silent_s > PATIENCE * timeout_s
        else None
    )
