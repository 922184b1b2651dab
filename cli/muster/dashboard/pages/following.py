"""One job as it stands: its report, with the curves brought up to this second."""

import time

from muster.live.lab import Lab
from muster_proto import specs
from muster_proto.job_pb2 import Report
from muster_proto.live_pb2 import LiveJob

# The report is large, and what changes in it unannounced changes slowly.
REPORT_S = 3.0


class Following:
    def __init__(self, lab: Lab, job_id: str) -> None:
        self._lab, self._id = lab, job_id
        self._report, self._report_due = Report(), 0.0
        self.live = LiveJob()

    def refresh(self) -> Report:
        """A copy, whose loss is by steps alone."""
        before, self.live = self.live, self._lab.look_at(self._id)
        info = self.live.info
        news = (before.info.state, before.finding) != (info.state, self.live.finding)
        if news or (time.monotonic() >= self._report_due and not specs.has_ended(info)):
            self._report = self._lab.report(info.id)
            self._report_due = time.monotonic() + REPORT_S
        report = Report()
        report.CopyFrom(self._report)
        if not specs.has_ended(report.job):
            report.job.CopyFrom(info)
        if report.attempts and not report.attempts[-1].HasField("ended_at"):
            self._add_newest(report)
        for attempt in report.attempts:
            for point in attempt.training.loss.points:
                point.ClearField("samples")
        return report

    def _add_newest(self, report: Report) -> None:
        attempt, progress = report.attempts[-1], self.live.progress
        if any(metric.points for metric in progress.metrics):
            attempt.ClearField("metrics")
            attempt.metrics.extend(progress.metrics)
        if points := attempt.training.loss.points:
            points.extend([p for p in progress.recent_losses if p.step > points[-1].step])
