"""What a node holds the queue's jobs to, in words."""

from muster_proto.hardware_pb2 import Isolation

# By the fields of Isolation.
BOUNDS = {"gpus": "GPUs", "cpus": "cores", "memory": "memory"}


def enforced(isolation: Isolation) -> str:
    names = [name for field, name in BOUNDS.items() if getattr(isolation, field).enforced]
    return ", ".join(names) or "nothing"


def in_full(isolation: Isolation) -> str:
    """Such as "enforced: GPUs; only advice: cores, memory (the reason)"."""
    advice: dict[str, list[str]] = {}
    for field, name in BOUNDS.items():
        if not (bound := getattr(isolation, field)).enforced:
            advice.setdefault(bound.reason, []).append(name)
    parts = [", ".join(names) + (f" ({why})" if why else "") for why, names in advice.items()]
    return f"enforced: {enforced(isolation)}" + (f"; only advice: {', '.join(parts)}" * bool(parts))
