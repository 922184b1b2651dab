"""A systemd scope for each shim, which carries the device policy.

The limits cannot go below the worker's own cgroup: once a controller is enabled there, the kernel
lets no process into it, and systemd could not start the worker again.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from muster_proto.util import text

NVIDIA_MAJOR = 195
# nvidia-modeset and nvidiactl, which belong to no one GPU.
NVIDIA_SHARED_MINORS = (254, 255)
# A policy can only allow. Numbers, unlike names, cover drivers that are loaded later, as
# nvidia-uvm is.
CHARACTER_MAJORS = range(1, 512)
TRIAL_S = 30.0

_TRIAL = (
    "import sys; sys.path.append(sys.argv[1]); from muster_worker.shim.bounds import trial; trial()"
)


class Abilities(NamedTuple):
    """For each: why this node cannot enforce it, or nothing if it can."""

    devices: str
    cpuset: str
    memory: str

    @classmethod
    def none(cls, reason: str) -> "Abilities":
        return cls(reason, reason, reason)


def command(policy: Sequence[str] = ()) -> list[str]:
    """What follows it keeps its pid and its descriptors."""
    # Without default dependencies a shutdown does not wait for the shim, which ignores SIGTERM.
    properties = ["Delegate=yes", "TasksMax=infinity", "DefaultDependencies=no", *policy]
    options = ["--scope", "--quiet", "--collect", "--no-ask-password", "--description=Muster job"]
    return ["systemd-run", *options, *(f"--property={each}" for each in properties)]


def only_gpus(own: Iterable[str], every: Iterable[str]) -> list[str]:
    """Every device but other GPUs, so that InfiniBand, FUSE and terminals go on working."""
    closed = {NVIDIA_MAJOR} | {
        os.major(os.stat(file).st_rdev) for file in every if os.path.exists(file)
    }
    numbers = [(NVIDIA_MAJOR, minor) for minor in NVIDIA_SHARED_MINORS]
    numbers += [(os.major(d), os.minor(d)) for d in (os.stat(file).st_rdev for file in own)]
    allowed = [
        "block-*",
        *(f"char-{major}" for major in CHARACTER_MAJORS if major not in closed),
        *(f"/dev/char/{major}:{minor}" for major, minor in numbers),
    ]
    return ["DevicePolicy=strict", *(f"DeviceAllow={each}" for each in allowed)]


def try_out() -> Abilities:
    """systemd accepts a policy that the kernel will not load, so only a trial tells. It blocks."""
    root = str(Path(__file__).parents[2])
    scope = command(["DevicePolicy=strict", "DeviceAllow=/dev/null"])
    try:
        done = subprocess.run(
            [*scope, f"--unit=muster-trial-{os.getpid()}", sys.executable, "-ISc", _TRIAL, root],
            env={},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TRIAL_S,
        )
    except OSError as error:
        return Abilities.none(f"systemd-run cannot be started: {error.strerror}")
    except subprocess.TimeoutExpired:
        return Abilities.none(f"systemd did not answer in {text.duration(TRIAL_S)}")
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return Abilities.none(text.printable(f"systemd gives no scope: {said}"))
    found = json.loads(done.stdout)

    def controller(name: str) -> str:
        return "" if name in found["controllers"] else f"cgroup v2 has no {name} controller here"

    devices = "" if found["denied"] else "systemd's device policy has no effect here"
    return Abilities(devices, controller("cpuset"), controller("memory"))
