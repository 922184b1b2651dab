"""What one worker is given."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from muster_proto.job_pb2 import JobSpec
from muster_worker.hardware import Hardware
from muster_worker.hardware.visibility import Allotment
from muster_worker.observe import recording
from muster_worker.shim_client import Context


@dataclass(frozen=True)
class Settings:
    name: str
    hardware: Hardware
    # On local disk. Each attempt gets a folder in it.
    scratch: Path
    cache: Path
    # Under `muster run`, where output is kept; the job then has this process's terminal, and ends
    # with it. A service keeps output with the attempt, and sends it to the coordinator.
    logs: Path | None = None
    allow_root: bool = False
    # On one of several nodes under `muster run`: all that this worker will run.
    own_spec: JobSpec | None = None
    # Set inside a scheduler's allocation.
    allotment: Allotment | None = None

    @property
    def is_service(self) -> bool:
        return self.logs is None

    @property
    def ships_logs(self) -> bool:
        return self.is_service or self.own_spec is not None

    @property
    def recording(self) -> Path | None:
        """Only a run on one node sees all ranks here, and writes as their owner."""
        path = os.environ.get(recording.VARIABLE)
        return Path(path) if path and not self.ships_logs else None

    def own_context(self, scratch: Path) -> Context:
        """A service probes with its own interpreter, since the results are everyone's."""
        return Context(sys.executable, "/", dict(os.environ), scratch)
