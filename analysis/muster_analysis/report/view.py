"""What a report needs to know of the place where it is shown."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

from muster_analysis.findings.frames import is_library


@dataclass(frozen=True)
class View:
    now: float
    columns: int
    # The working folder. Empty if it has gone.
    folder: str
    local_time: Callable[[float], datetime]

    def short_path(self, file: str) -> str:
        if is_library(file):
            inside = file.rpartition("-packages/")[2]
            return inside if inside != file else file.rpartition("/lib/")[2]
        return file.removeprefix(self.folder.rstrip("/") + "/") if self.folder else file
