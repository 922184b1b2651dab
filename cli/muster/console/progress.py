"""Telling the user what is new in each report of a job that is under way."""

import contextlib
import shutil
import sys

import click

from muster.console.output import say, tell, view
from muster_analysis.findings.training_codes import TRAINING_CODES
from muster_analysis.report.terminal.findings import finding_lines
from muster_analysis.report.terminal.machine import plan_lines
from muster_analysis.report.terminal.style import styled
from muster_proto.job_pb2 import Report
from muster_proto.util.text import printable


class ActivityLine:
    """One line that is rewritten on a terminal. Elsewhere each activity is said once."""

    def __init__(self, *, every_pair: bool) -> None:
        self._every_pair = every_pair
        self._said: set[str] = set()
        self._shown = ""

    def show(self, activity: str) -> None:
        if not sys.stderr.isatty():
            wanted = self._every_pair or not activity.startswith(("probing GPUs", "checking that"))
            # A holder's memory changes all the time, and is no news.
            gist = activity.partition(" (")[0]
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
        self._findings: set[tuple[int, str, str]] = set()
        self._attempts = 0

    def update(self, report: Report) -> None:
        lines: list[str] = []
        for found in report.findings:
            # The audit rewrites a finding as more ranks show it, which is no news.
            gist = found.code if found.code in TRAINING_CODES else found.summary
            if (key := (found.attempt, found.node, gist)) not in self._findings:
                self._findings.add(key)
                lines += finding_lines(found, view())
        for attempt in report.attempts[self._attempts :]:
            if attempt.number > 1:
                lines.append(styled(f"restarting: attempt {attempt.number}", bold=True))
            lines += plan_lines(attempt, name_nodes=bool(report.job.owner))
        self._attempts = len(report.attempts)
        if lines:
            self._activity.show("")
            tell(lines)
        self._activity.show(report.job.activity)
