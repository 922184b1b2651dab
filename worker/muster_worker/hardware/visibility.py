"""CUDA_VISIBLE_DEVICES and a scheduler's allocation, which bound everything that Muster does."""

from dataclasses import dataclass

from muster_proto import hardware_pb2 as hw
from muster_proto.links import ends
from muster_proto.util import text

# How people and schedulers say "none".
_NONE = ("", "-1", "NoDevFiles", "none", "void")
_MIG = "names a MIG slice, and Muster places jobs on whole GPUs only"


@dataclass(frozen=True)
class Allotment:
    # The numbers that the scheduler gave the job on this node. None if it has not said.
    gpus: frozenset[int] | None = None


def restrict(
    machine: hw.Machine, value: str | None, allotment: Allotment | None = None
) -> hw.Machine:
    if not machine.gpus or (value is None and allotment is None):
        return machine
    every = [gpu.index for gpu in machine.gpus]
    visible, error = (every, "") if value is None else _read(value, machine)
    allowed = set(every)
    if allotment and allotment.gpus is None and value is None:
        allowed = set()
    elif allotment and allotment.gpus is not None and len(every) > len(allotment.gpus):
        # Otherwise the scheduler has hidden the others, and so renumbered the job's.
        allowed = set(allotment.gpus)
    if value is not None and (outside := set(visible) - allowed):
        error = f"names {text.numbered('GPU', outside)}, outside the allocation"
    result = _only(machine, allowed.intersection(visible))
    result.allotted = allowed < set(every) and allowed <= set(visible)
    result.visibility_error = text.printable(f"CUDA_VISIBLE_DEVICES {error}") if error else ""
    result.names_mig_slice = error is _MIG
    return result


def _read(value: str, machine: hw.Machine) -> tuple[list[int], str]:
    """Read the list as CUDA does, except that numbers are always nvidia-smi's."""
    visible: list[int] = []
    error = ""
    for entry in (part.strip() for part in value.split(",")):
        matches = [gpu.index for gpu in machine.gpus if _names(entry, gpu)]
        if len(matches) == 1 and matches[0] not in visible:
            visible += matches
            continue
        if entry.startswith("MIG-"):
            error = _MIG
        elif len(matches) == 1:
            visible, error = [], f"names GPU {matches[0]} twice, which hides every GPU from CUDA"
        elif entry not in _NONE:
            which = "several GPUs" if matches else "no GPU here"
            if not matches and entry.startswith("GPU-") and any(g.lost for g in machine.gpus):
                which = "no GPU that answers"  # a lost one may not tell its UUID
            error = f"holds '{entry}', which names {which}; CUDA ignores the list from there on"
        break
    return visible, error


def _only(machine: hw.Machine, visible: set[int]) -> hw.Machine:
    result = hw.Machine()
    result.CopyFrom(machine)
    result.ClearField("gpus")
    result.ClearField("links")
    result.gpus.extend(gpu for gpu in machine.gpus if gpu.index in visible)
    result.links.extend(link for link in machine.links if set(ends(link)) <= visible)
    result.hidden_gpus = len(machine.gpus) - len(visible)
    result.hidden_lost_gpus.extend(
        g.index for g in machine.gpus if g.lost and g.index not in visible
    )
    return result


def _names(entry: str, gpu: hw.Gpu) -> bool:
    if entry.isascii() and entry.isdigit():
        return (entry.lstrip("0") or "0") == str(gpu.index)
    return entry.startswith("GPU-") and gpu.uuid.lower().startswith(entry.lower())
