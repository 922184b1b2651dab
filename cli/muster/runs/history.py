"""The runs that this user has made: a folder each, with the report and the output.

The home may be on NFS and shared by many hosts, so there is no lock and no database here. Making
a folder is what takes an id.
"""

import contextlib
import itertools
import json
import os
import re
import shutil
import signal
import socket
import threading
import time
from collections.abc import Container, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from muster import places
from muster.errors import BadInput
from muster.runs.report_file import read_own_report, write_report
from muster_proto import job_pb2, specs
from muster_proto.contract_json import from_json, to_json
from muster_proto.job_pb2 import JobInfo, Report

KEPT_RUNS = 500
# Other hosts cannot call a run's socket, so it touches a file. The limit allows for NFS's cache
# and for clocks that differ. The first release touched nothing, so its runs get a week.
TOUCH_S = 30.0
SILENT_S = 300.0
UNTOUCHED_SILENT_S = 7 * 24 * 3600.0

_ID = re.compile(r"r([1-9]\d*)")
_END = "state", "signal", "cause", "started_at", "ended_at", "ran_s"


@dataclass(frozen=True)
class Recipe:
    """How a run was started, for `muster rerun`."""

    folder: str
    # As they were typed, by the option's name.
    flags: dict[str, Any]
    command: list[str]


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def id(self) -> str:
        return self.folder.name

    def save(self, report: Report, socket_path: str) -> None:
        """Keep the report, and until the job ends, where its coordinator listens."""
        live = self.folder / "live.json"
        if not self._place():
            place = {"host": socket.gethostname(), "socket": socket_path, "silent_s": SILENT_S}
            live.write_text(json.dumps(place))
        try:
            write_report(report, self.folder / "report.json")
        except OSError as error:
            if specs.has_ended(report.job):
                self._keep_the_end(report.job, error)
            raise
        if specs.has_ended(report.job):
            live.unlink()

    def _keep_the_end(self, job: JobInfo, error: OSError) -> None:
        """Over live.json, in the block that it already has, since a full disk gives no other."""
        end = {key: value for key, value in to_json(job).items() if key in _END}
        end["activity"] = f"its last report was not saved ({error.strerror}), so this one is old"
        with open(self.folder / "live.json", "r+") as live:
            live.write(json.dumps({"end": end}).ljust(os.fstat(live.fileno()).st_size))

    def save_recipe(self, recipe: Recipe) -> None:
        with contextlib.suppress(OSError):  # `save` tells of the trouble
            (self.folder / "recipe.json").write_text(json.dumps(asdict(recipe)))

    def recipe(self) -> Recipe:
        try:
            return Recipe(**json.loads((self.folder / "recipe.json").read_text()))
        except (OSError, ValueError, TypeError) as error:
            raise BadInput(
                f"the options of job {self.id} were not kept, as an earlier release kept none; "
                f"`muster status {self.id}` shows its command"
            ) from error

    def keep_fresh(self) -> None:
        """Show other hosts that the run goes on, for as long as this process lives."""

        def touch() -> None:
            while True:
                time.sleep(TOUCH_S)
                with contextlib.suppress(OSError):  # it has ended, or `save` tells of the trouble
                    os.utime(self.folder / "live.json")

        threading.Thread(target=touch, daemon=True).start()

    def other_host(self) -> str | None:
        """Where the run is still going, if not on this host."""
        place = self._place()
        if place.get("host") in (None, socket.gethostname()):
            return None
        silent = time.time() - self._last_sign() > place.get("silent_s", UNTOUCHED_SILENT_S)
        return None if silent else str(place["host"])

    def may_return(self) -> bool:
        """Whether it has not ended on another host, where it may only be suspended."""
        return self._place().get("host") not in (None, socket.gethostname())

    def live_socket(self) -> str | None:
        """Where the run can be reached, if it is still going on this host."""
        place = self._place()
        path: str = place.get("socket", "")
        if not path or place.get("host") != socket.gethostname():
            return None
        with socket.socket(socket.AF_UNIX) as caller:
            caller.setblocking(False)
            caller.connect_ex(path)
            with contextlib.suppress(OSError):
                caller.getpeername()
                return path
        return None

    def report(self, *, only_job: bool = False) -> Report:
        going = self.live_socket() or self.other_host()  # before reading, in case it ends meanwhile
        report = read_own_report(self.folder / "report.json", only_job=only_job)
        if not going and not specs.has_ended(report.job) and (end := self._place().get("end")):
            report.job.ClearField("running_since")
            report.job.ClearField("activity_kind")
            from_json(end, report.job)
        elif not going and not specs.has_ended(report.job):
            # Only SIGKILL, or a crash of the host, ends a run without its last report.
            report.job.state, report.job.signal = job_pb2.JOB_STATE_CANCELLED, signal.SIGKILL
            report.job.activity = "its `muster run` got SIGKILL, or its host went down"
            if (host := self._place().get("host")) not in (None, socket.gethostname()):
                report.job.activity = f"its `muster run` on {host} is silent: killed, or suspended"
            report.job.ended_at = self._last_sign()
        return report

    def _last_sign(self) -> float:
        times = [0.0]
        for file in self.folder.glob("*"):
            with contextlib.suppress(FileNotFoundError):  # it has been replaced meanwhile
                times.append(file.stat().st_mtime)
        return max(times)

    def _place(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / "live.json").read_text()))
        except (OSError, ValueError, TypeError):
            return {}


def _root() -> Path:
    return places.state_folder() / "runs"


def _numbers() -> list[int]:
    """Newest first."""
    try:
        matches = [_ID.fullmatch(path.name) for path in _root().iterdir()]
    except OSError:
        return []
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def create() -> Run:
    """Raises OSError."""
    _root().mkdir(parents=True, exist_ok=True)
    numbers = _numbers()
    for old in (Run(_root() / f"r{number}") for number in numbers[KEPT_RUNS - 1 :]):
        if not old.live_socket() and not old.other_host():
            shutil.rmtree(old.folder, ignore_errors=True)
    for number in itertools.count(max(numbers, default=0) + 1):
        with contextlib.suppress(FileExistsError):
            (_root() / f"r{number}").mkdir(mode=0o700)  # output can hold secrets
            break
    return Run(_root() / f"r{number}")


def runs(but: Container[str] = ()) -> Iterator[Run]:
    """Newest first."""
    folders = (_root() / f"r{number}" for number in _numbers() if f"r{number}" not in but)
    return (Run(folder) for folder in folders if (folder / "report.json").exists())


def find(name: str) -> Run:
    if name == "last":
        if (newest := next(runs(), None)) is None:
            raise BadInput("there has been no job yet")
        return newest
    if _ID.fullmatch(name) and (_root() / name / "report.json").exists():
        return Run(_root() / name)
    hint = f"did you mean r{name}?" if name.isdigit() else "`muster ps` lists them"
    raise BadInput(f"there is no job {name}; {hint}")
