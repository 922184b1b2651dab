"""Gathering the jobs that `compare` ranks, from sweeps, ids and saved reports."""

import contextlib
from collections.abc import Callable, Iterable

from muster.errors import BadInput
from muster.runs import lookup
from muster_analysis.live.metrics import Metrics
from muster_analysis.report import ranking
from muster_analysis.report.contents import trained_attempt
from muster_proto import job_pb2
from muster_proto.job_pb2 import Member, Report
from muster_proto.metric_pb2 import Metric
from muster_proto.service_pb2 import LogChunk

# Of each job's output, for a metric that nobody asked it to follow.
SEARCHED_BYTES = 256 << 10


class Contenders:
    def __init__(self, find: Callable[[str], lookup.Job] = lookup.find) -> None:
        self.members: list[Member] = []
        self._find = find
        # Two saved reports may share a job's id, so these go by the id() of a member in `_all`.
        self._all: list[Member] = []
        self._reports: dict[int, Report] = {}
        self._saved: set[int] = set()
        self._printed: dict[int, Metric] = {}

    def add(self, report: Report, *, saved: bool = False) -> None:
        added = ranking.members_of(report)
        if not report.HasField("sweep"):
            self._reports[id(added[0])] = report
        named = {member.id for member in self.members if id(member) not in self._saved}
        self.members += [member for member in added if saved or member.id not in named]
        self._all += added
        self._saved.update(map(id, added if saved else ()))

    def rank(self, metric: str, *, highest: bool) -> ranking.Ranking:
        if not any(metric in member.metrics for member in self.members):
            for member in self.members:
                if id(member) not in self._saved and member.state != job_pb2.JOB_STATE_QUEUED:
                    self._search_output(member, metric)
        return ranking.rank(self.members, metric, highest=highest)

    def reports(self, members: Iterable[Member]) -> list[Report]:
        found = []
        for member in members:
            if (report := self._reports.get(id(member))) is None:
                # A saved sweep's ids may be another cluster's.
                saved = id(member) in self._saved
                report = Report() if saved else self._find(member.id).report()
            printed = self._printed.get(id(member))
            if printed and report.attempts:
                trained_attempt(report).metrics.append(printed)
            found.append(report)
        return found

    def _search_output(self, member: Member, name: str) -> None:
        job, metrics = self._find(member.id), Metrics([name])
        with contextlib.suppress(BadInput):  # it has left the history meanwhile
            job.skip_to_tail(SEARCHED_BYTES)
            for chunk in job.logs(False, None):
                metrics.hear(
                    [LogChunk(stream=chunk.stream, rank=chunk.rank, data=chunk.data)], 0, 0
                )
        metrics.finish(0, 0)
        for printed in metrics.curves:
            if printed.HasField("last"):
                member.metrics[name], self._printed[id(member)] = printed.last, printed
