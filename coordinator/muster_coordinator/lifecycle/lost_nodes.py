"""Whether a node that has gone silent has taken its part of a job with it.

A silent worker may have crashed under a healthy job, and a partition looks like a dead node. So
silence alone ends nothing that there is reason to keep.
"""

from enum import Enum

from muster_proto.util import text

# With no restart to go on to, an unreachable node gets this many node timeouts to return.
PATIENCE = 60


class Beacon(Enum):
    """What came of calling a silent node's shim."""

    ALIVE = "alive"
    # The node's kernel takes the call, and the shim does not.
    WEDGED = "wedged"
    REFUSED = "refused"
    UNREACHABLE = "unreachable"


def reason_to_give_up(
    *,
    silent_s: float,
    timeout_s: float,
    beacon: Beacon | None,
    peers_progress: bool,
    stopping: bool,
    forced: bool,
    can_restart_elsewhere: bool,
    wedged_s: float,
) -> str | None:
    """`forced` is a second cancel, by which the owner stops waiting.

    `wedged_s` is how long a node may do nothing but answer calls, as a suspended one does.
    """
    if silent_s < timeout_s:
        return None
    silent = f"has been silent for {text.duration(silent_s)}"
    if forced or (stopping and beacon not in (None, Beacon.ALIVE)):
        return silent
    # While its shim answers, a successor would run beside it, and its result is there to be had.
    if beacon in (None, Beacon.ALIVE) or peers_progress:
        return None
    if beacon is Beacon.WEDGED:
        return f"{silent}, though its kernel answers" if silent_s >= wedged_s else None
    if beacon is Beacon.REFUSED:
        return f"{silent}, and the job's processes there have gone"
    return (
        f"{silent}, and cannot be reached"
        if can_restart_elsewhere or silent_s > PATIENCE * timeout_s
        else None
    )
