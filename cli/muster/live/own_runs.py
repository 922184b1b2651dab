"""The user's own `muster run`s: those that go on are asked, and the rest are read from disk."""

import contextlib
import functools
import getpass
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from muster.errors import BadInput
from muster.live.polled import Polled
from muster.runs import history
from muster_analysis.live import merging
from muster_proto import specs
from muster_proto.job_pb2 import JobInfo, Report
from muster_proto.live_pb2 import LookResponse

if TYPE_CHECKING:
    from muster.client import Client

# A run's coordinator is on this machine, so one that takes longer is suspended.
ANSWER_S = 2.0


class OwnRuns:
    def __init__(self) -> None:
        # By id. Nothing changes them any more.
        self._ended: dict[str, JobInfo] = {}
        self._gone: set[str] = set()
        self._polled: dict[tuple[str, bool], Polled[LookResponse]] = {}
        self._listing = threading.Lock()

    def looks(self, *, ranks: bool) -> Iterator[LookResponse]:
        """One for each run that goes on, newest first."""
        with self._listing:
            going = [(run, self._ask(run, ranks)) for run in self._going()]
        for run, polled in going:
            age_s, error = polled.answer() if polled else (0, None)
            if polled and polled.value:
                yield merging.aged(polled.value, age_s if error else 0)
                continue
            with contextlib.suppress(BadInput, OSError):
                report, age_s = saved_report(run)
                if not specs.has_ended(report.job):
                    yield LookResponse(jobs=[merging.of_report(report, age_s)])

    def infos(self) -> Iterator[JobInfo]:
        """Of every run, newest first."""
        for run in history.runs():
            if (info := self._ended.get(run.id)) is None:
                try:
                    info = run.report(only_job=True).job
                except BadInput:
                    continue
                info.owner = getpass.getuser()
                if specs.has_ended(info) and not info.activity:  # or its host may be back yet
                    self._ended[run.id] = info
            yield info

    def _going(self) -> list[history.Run]:
        going = []
        for run in history.runs(but=self._gone):
            if run.live_socket() or run.other_host():
                going.append(run)
            elif not run.may_return():
                self._gone.add(run.id)
        self._polled = {key: one for key, one in self._polled.items() if key[0] not in self._gone}
        return going

    def _ask(self, run: history.Run, ranks: bool) -> Polled[LookResponse] | None:
        if (run.id, ranks) not in self._polled:
            if not (path := run.live_socket()):
                return None
            look = functools.partial(_client(path).look, nodes=True, timeout_s=ANSWER_S)
            self._polled[run.id, ranks] = Polled(lambda: look(ranks=ranks))
        return self._polled[run.id, ranks].ask()


def saved_report(run: history.Run) -> tuple[Report, float]:
    """With its age. It is parsed again only when it has changed."""
    changed_at = (run.folder / "report.json").stat().st_mtime
    going = bool(run.live_socket() or run.other_host())
    return _parsed(run, changed_at, going), max(time.time() - changed_at, 0)


@functools.lru_cache(maxsize=64)
def _parsed(run: history.Run, changed_at: float, going: bool) -> Report:
    report = run.report()
    if host := run.other_host():
        report.job.activity = f"it runs on {host}, where its figures are live"
    return report


def _client(socket_path: str) -> "Client":
    from muster.client import Client  # with no run going, `muster ps` is spared gRPC's import

    return Client(run_socket=socket_path)
