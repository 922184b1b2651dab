"""Which GPUs the ids of a Grid Engine resource map stand for, where that can be known.

A site names both the complex and its ids as it likes: `GPU1` is the first GPU at one site and the
second at another. For a complex that is only counted, the same variable holds the amount.
"""

import contextlib
import re
import subprocess
from collections.abc import Mapping, Sequence

from muster_proto.hardware_pb2 import Gpu

_PREFIX = "SGE_HGR_"
_OF_GPUS = re.compile(r"(?i)(nvidia_?)?(n?gpus?|cuda)(_?(card|device|id)s?)?")
_NUMBERED = re.compile(r"[A-Za-z_/]*([0-9]{1,4})")


def granted(env: Mapping[str, str]) -> tuple[str, list[str]] | None:
    """The variable that holds this job's GPU ids, and the ids."""
    for name in sorted(env):
        if name.startswith(_PREFIX) and _OF_GPUS.fullmatch(name.removeprefix(_PREFIX)):
            ids = list(dict.fromkeys(env[name].replace(",", " ").split()))
            if ids and not re.fullmatch(r"0\.0*", ids[0]):
                return name, ids
    return None


def ids_of_host(variable: str, host: str) -> list[str]:
    """Those of other jobs too. Empty if Grid Engine does not tell."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        command = ["qconf", "-se", host]
        answer = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=20
        )
        return ids_in(answer.stdout, variable.removeprefix(_PREFIX))
    return []


def ids_in(description: str, complex_name: str) -> list[str]:
    """From `gpu=2(GPU1 GPU2)`. An id may be followed by its cores, or be a range such as 0-3."""
    unfolded = description.replace("\\\n", " ")
    match = re.search(rf"[\s,]{re.escape(complex_name)}=\d+\(([^)]*)\)", unfolded)
    return [re.split("[:-]", word)[0] for word in match[1].split()] if match else []


def indices(ids: Sequence[str], of_host: Sequence[str], gpus: Sequence[Gpu]) -> set[int] | None:
    """None if it would be a guess."""
    by_uuid = {gpu.uuid: gpu.index for gpu in gpus}
    if all(name in by_uuid for name in ids):
        return {by_uuid[name] for name in ids}
    if len(gpus) <= len(ids):  # the job has them all, or the others are hidden from it
        return set(by_uuid.values())
    # Only a site that numbers from zero numbers as nvidia-smi does.
    numbers = {name: int(m[1]) for name in (*ids, *of_host) if (m := _NUMBERED.fullmatch(name))}
    if 0 in numbers.values() and all(name in numbers for name in ids):
        found = {numbers[name] for name in ids}
        if len(found) == len(ids) and found <= set(by_uuid.values()):
            return found
    return None
