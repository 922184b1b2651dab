"""What one worker is given."""

import asyncio
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

from muster_worker.hardware import Hardware
from muster_worker.hardware.visibility import Allotment
from muster_worker.isolation import Isolator
from muster_worker.rehearsal_line import RehearsalLine
from muster_worker.shim_process import Context, Standby
from muster_worker.start_line import StartLine


@dataclass(frozen=True)
class Settings:
    name: str
    hardware: Hardware
    # On local disk. Each attempt gets a folder in it.
    scratch: Path
    cache: Path
    allow_root: bool = False
    # Set inside a scheduler's allocation.
    allotment: Allotment | None = None
    # Set for a service.
    isolator: Isolator | None = None
    # Only a run uses it.
    standby: Standby = field(default_factory=Standby)
    # The line of its attempts that wait for the machine's turn to probe.
    line: asyncio.Lock = field(default_factory=asyncio.Lock)
    starts: StartLine = field(default_factory=StartLine)
    rehearsals: RehearsalLine = field(default_factory=RehearsalLine)

    def own_context(self, scratch: Path) -> Context:
        """A service probes with its own interpreter, since the results are everyone's."""
        return Context(sys.executable, "/", dict(os.environ), scratch)
