"""An inherited CUDA_VISIBLE_DEVICES, which bounds everything that Muster does."""

from muster_proto import hardware_pb2 as hw
from muster_proto import text
from muster_proto.links import ends

# How people and schedulers say "none".
_NONE = ("", "-1", "NoDevFiles", "none", "void")


def restrict(machine: hw.Machine, value: str | None) -> hw.Machine:
    """Read the list as CUDA does, except that numbers are always nvidia-smi's."""
    if value is None or not machine.gpus:
        return machine
    visible: list[int] = []
    error = ""
    for entry in (part.strip() for part in value.split(",")):
        matches = [gpu.index for gpu in machine.gpus if _names(entry, gpu)]
        if len(matches) == 1 and matches[0] not in visible:
            visible += matches
            continue
        if entry.startswith("MIG-"):
            error = "names a MIG slice, and Muster places jobs on whole GPUs only"
        elif len(matches) == 1:
            visible, error = [], f"names GPU {matches[0]} twice, which hides every GPU from CUDA"
        elif entry not in _NONE:
            which = "several GPUs" if matches else "no GPU here"
            if not matches and entry.startswith("GPU-") and any(g.lost for g in machine.gpus):
                which = "no GPU that answers"  # a lost one may not tell its UUID
            error = f"holds '{entry}', which names {which}; CUDA ignores the list from there on"
        break

    result = hw.Machine()
    result.CopyFrom(machine)
    result.ClearField("gpus")
    result.ClearField("links")
    result.gpus.extend(gpu for gpu in machine.gpus if gpu.index in visible)
    result.links.extend(link for link in machine.links if set(ends(link)) <= set(visible))
    result.hidden_gpus = len(machine.gpus) - len(visible)
    result.hidden_lost_gpus.extend(
        g.index for g in machine.gpus if g.lost and g.index not in visible
    )
    result.visibility_error = text.printable(f"CUDA_VISIBLE_DEVICES {error}") if error else ""
    return result


def _names(entry: str, gpu: hw.Gpu) -> bool:
    if entry.isascii() and entry.isdigit():
        return (entry.lstrip("0") or "0") == str(gpu.index)
    return entry.startswith("GPU-") and gpu.uuid.lower().startswith(entry.lower())
