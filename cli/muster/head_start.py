"""Loading torchrun while `muster run` is still loading itself, which takes about as long.

The options are not parsed yet, so this guesses at the commonest job. The worker uses the result
only if it would have started exactly the same.
"""

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from muster import places
from muster.errors import BadInput
from muster_worker.shim_process import Context, ShimSpec, Standby

# Its key in click's context.
HEAD_START = "muster.head_start"

# With any of these the guess would be wrong, or of no use.
_UNUSUAL = re.compile(r"-h$|--(help|dry.run|exec|no.python|python|env|image|nnodes|host|shutdown)")
_SCHEDULERS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "PE_HOSTFILE", "JOB_COMPLETION_INDEX")


@dataclass(frozen=True)
class HeadStart:
    scratch: Path
    standby: Standby

    def close(self) -> None:
        self.standby.discard()
        shutil.rmtree(self.scratch, ignore_errors=True)


@contextlib.contextmanager
def head_start(arguments: Sequence[str]) -> Iterator[HeadStart | None]:
    started = None
    if (python := _likely_python()) and not _is_unusual(arguments):
        with contextlib.suppress(OSError, BadInput):  # the run meets the fault again, and says so
            workdir, started = os.getcwd(), HeadStart(places.make_scratch(), Standby())
            context = Context(python, workdir, dict(os.environ), started.scratch)
            started.standby.start(ShimSpec("launcher", context, attempt=1, echo=True))
    try:
        yield started
    finally:
        if started:
            started.close()


def _is_unusual(arguments: Sequence[str]) -> bool:
    return any(map(_UNUSUAL.match, arguments)) or any(map(os.environ.get, _SCHEDULERS))


def _likely_python() -> str | None:
    if not (prefix := os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")):
        return sys.executable
    has_torch = any(Path(prefix).glob("lib/python3*/site-packages/torch"))
    return os.path.join(prefix, "bin", "python") if has_torch else None
