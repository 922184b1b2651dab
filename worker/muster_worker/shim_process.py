"""Starting a shim. It needs no event loop, so `muster run` can do it before it has loaded."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from muster_worker import shim
from muster_worker.programs.channel import Channel
from muster_worker.sentinel.muster_sentinel import GPU_NUMBERS
from muster_worker.shim.messages import Account, Bounds, Container, Start, Stop

# For the other ranks, once one has failed.
FAILURE_GRACE_S = 2.0
# The driver can take long to tear down a large context.
KILL_PATIENCE_S = 30.0

# -I and -S keep the user's environment and site-packages out of the shim, and start it quickly.
_BOOT = "import sys; sys.path.append(sys.argv[1]); from muster_worker.shim.main import main; main()"


@dataclass(frozen=True)
class Confinement:
    bounds: Bounds | None = None
    # The command that puts the shim in a systemd scope.
    scope: Sequence[str] = ()
    # If the scope hides all other GPUs: nvidia-smi's numbers for these, in order.
    gpus: Sequence[int] = ()

    def renumber(self, env: Mapping[str, str | None]) -> dict[str, str | None]:
        """CUDA counts only the GPUs that it can open. Those named by UUID stay as they are."""
        if not self.gpus:
            return dict(env)
        places = {str(gpu): str(place) for place, gpu in enumerate(self.gpus)}
        names = (env.get("CUDA_VISIBLE_DEVICES") or "").split(",")
        visible = ",".join(places.get(name, name) for name in names)
        return {**env, "CUDA_VISIBLE_DEVICES": visible, GPU_NUMBERS: ",".join(places)}


@dataclass(frozen=True)
class Context:
    """As whom, and where, a program runs."""

    python: str
    workdir: str
    env: Mapping[str, str]
    # On local disk. A shim that loses its worker removes it.
    scratch: Path
    # Absent if the program runs as the worker does.
    account: Account | None = None
    umask: int | None = None
    container: Container | None = None
    confinement: Confinement = Confinement()  # it is frozen


@dataclass(frozen=True)
class ShimSpec:
    """`Start` explains the options."""

    program: str
    context: Context
    attempt: int = 0
    echo: bool = False
    detached: bool = False
    scheduled: bool = False
    grace_s: float = FAILURE_GRACE_S
    patience_s: float = KILL_PATIENCE_S


def short_lived(program: str, context: Context, grace_s: float = 0) -> ShimSpec:
    """For one of Muster's own programs, or a shell."""
    return ShimSpec(program, context, grace_s=grace_s, patience_s=2)


class ShimProcess:
    def __init__(self, spec: ShimSpec) -> None:
        self.spec, context = spec, spec.context
        folder = self.folder = Path(
            tempfile.mkdtemp(prefix=f"{spec.program}-", dir=context.scratch)
        )
        (folder / shim.WORK).mkdir(0o700)
        os.mkfifo(folder / shim.CONTROL, 0o600)
        if context.account:
            folder.chmod(0o711)
            os.chown(folder / shim.WORK, context.account["uid"], context.account["gid"])
        ours, theirs = socket.socketpair()
        root, scope = Path(shim.__file__).parents[2], context.confinement.scope
        unit = [*scope, f"--unit=muster-{spec.program}-{secrets.token_hex(6)}"] if scope else []
        with theirs:
            self.process = subprocess.Popen(
                [*unit, sys.executable, "-I", "-S", "-c", _BOOT, root, str(theirs.fileno())],
                cwd="/",
                env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
                stdin=None if spec.echo else subprocess.DEVNULL,
                stdout=None if spec.echo else subprocess.DEVNULL,
                stderr=subprocess.DEVNULL if spec.detached else None,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.channel = Channel(ours)
        self.channel.send(
            Start(
                program=spec.program,
                python=context.python,
                workdir=context.workdir,
                env={**context.env, shim.MARK: str(folder)},
                account=context.account,
                umask=context.umask,
                container=context.container,
                bounds=context.confinement.bounds,
                scratch=str(context.scratch),
                folder=str(folder),
                logs=str(folder),
                attempt=spec.attempt,
                echo=spec.echo,
                detached=spec.detached,
                scheduled=spec.scheduled,
                grace_s=spec.grace_s,
                patience_s=spec.patience_s,
            )
        )

    def discard(self) -> None:
        """End one that has had no order. Closing its socket would make it remove the scratch."""
        with open(self.folder / shim.CONTROL, "r+b", buffering=0) as control:
            control.write(json.dumps(Stop(signal=signal.SIGKILL, grace_s=0)).encode() + b"\n")
            self.process.wait()
        self.channel.socket.close()
        shutil.rmtree(self.folder, ignore_errors=True)


class Standby:
    """A shim that was started on a guess, whose program loads before anyone waits for it."""

    def __init__(self) -> None:
        self._shim: ShimProcess | None = None

    def start(self, spec: ShimSpec) -> None:
        with contextlib.suppress(OSError):  # `take` meets the fault again, if it lasts
            self._shim = self.take(spec)

    def take(self, spec: ShimSpec) -> ShimProcess:
        """A wrong guess costs only time: the shim is used only if it is the very one asked for."""
        if (ready := self._shim) and ready.spec == spec and ready.process.poll() is None:
            self._shim = None
            return ready
        self.discard()
        return ShimProcess(spec)

    def discard(self) -> None:
        unused, self._shim = self._shim, None
        if unused and unused.folder.exists():
            unused.discard()
