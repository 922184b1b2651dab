"""Telling the user what is new in each report of a job that is under way."""

import contextlib
import shutil
import sys

import click

from muster.console.output import say, tell, view
from muster_analysis.findings import identity
from muster_analysis.report.terminal.findings import finding_lines
from muster_analysis.report.terminal.machine import plan_lines
from muster_analysis.report.terminal.profile import profile_lines
from muster_analysis.report.terminal.style import styled
from muster_proto import job_pb2, specs
from muster_proto.job_pb2 import JobInfo, Report
from muster_proto.util.text import printable


class ActivityLine:
    """One line that is rewritten on a terminal. Elsewhere each activity is said once."""

    def __init__(self, *, every_pair: bool) -> None:
        self._every_pair = every_pair
        self._said: set[str | int] = set()
        self._shown = ""

    def show(self, job: JobInfo) -> None:
        activity, kind = job.activity, job.activity_kind
        if not sys.stderr.isatty():
            wanted = self._every_pair or kind != job_pb2.ACTIVITY_KIND_PROBING_PAIR
            # A holder's memory changes all the time, and is no news.
            gist = kind if kind == job_pb2.ACTIVITY_KIND_WAITING_FOR_GPUS else activity
            if activity and wanted and gist not in self._said:
                self._said.add(gist)
                say(activity)
        elif activity != self._shown:
            line = printable(f"muster: {activity}")[: shutil.get_terminal_size().columns - 1]
            self._shown = activity
            with contextlib.suppress(OSError):
                click.echo(
                    "\r\x1b[K" + (styled(line, dim=True) if activity else ""), nl=False, err=True
                )


class Progress:
    def __init__(self) -> None:
        self._activity = ActivityLine(every_pair=False)
        self._findings: set[tuple[int, int, str]] = set()
        self._attempts = 0
        self._profiled_at = 0.0

    def update(self, report: Report) -> None:
        lines: list[str] = []
        profile = report.profile
        # One without steps may be of the start-up, and then a better one follows.
        settled = profile.steps or specs.has_ended(report.job)
        if profile.for_job and settled and profile.taken_at != self._profiled_at:
            self._profiled_at = profile.taken_at
            self._findings.update((f.attempt, f.severity, identity(f)) for f in profile.findings)
            lines += profile_lines(profile, view())
        for found in report.findings:
            # A finding is rewritten as more ranks show it, which is no news.
            if (key := (found.attempt, found.severity, identity(found))) not in self._findings:
                self._findings.add(key)
                lines += finding_lines(found, view())
        for attempt in report.attempts[self._attempts :]:
            if attempt.number > 1:
                lines.append(styled(f"restarting: attempt {attempt.number}", bold=True))
            lines += plan_lines(attempt, name_nodes=bool(report.job.owner))
        self._attempts = len(report.attempts)
        if lines:
            self._activity.show(JobInfo())
            tell(lines)
        self._activity.show(report.job)
