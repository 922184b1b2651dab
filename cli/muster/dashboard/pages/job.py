"""One job: its overview, what can be done to it, and its report as a file."""

import json
from collections.abc import Iterator, Mapping
from functools import cached_property

from muster.console.output import view
from muster.dashboard.page import Content, Download, Page
from muster.dashboard.pages.following import Following
from muster.dashboard.pages.waits import chain_of
from muster.dashboard.rendering import address
from muster.live.lab import Lab
from muster_analysis.live import activity, words
from muster_analysis.live.tracker import stored_progress
from muster_analysis.report import html
from muster_analysis.report.contents import trained_attempt
from muster_analysis.report.html.findings import Card, cards
from muster_proto import specs
from muster_proto.contract_json import to_json
from muster_proto.finding_pb2 import Finding, Stack
from muster_proto.job_pb2 import Report

# A job that has ended changes no more.
ENDED_PERIOD_S = 3.0


class OverviewPage(Page):
    path, template = "/jobs/{name}", "job.html"

    @cached_property
    def _job(self) -> Following:
        return Following(self.lab, self.name)

    def content(self) -> Content:
        report = self._job.refresh()
        live = self._job.live
        if specs.has_ended(report.job):
            self.period_s = ENDED_PERIOD_S
        values = html.parts(report, view()) | {
            "live": live,
            "headline": self._headline(report),
            "chain": chain_of(live.ranks) if activity.is_stalled(live.ranks) else None,
            "events": report.events,
        }
        step = words.figures(live.progress).step
        return Content(words.title_of(report.job) + (step and f" · step {step}"), values)

    def _headline(self, report: Report) -> list[tuple[str, str]]:
        live = self._job.live
        ended = specs.has_ended(report.job)
        progress = stored_progress(trained_attempt(report)) if ended else live.progress
        figures = words.figures(progress)
        pairs = [
            ("Steps", figures.step),
            ("Steps/s", figures.rate),
            ("Loss", figures.loss),
            *((metric.name, words.last_of(metric) or "none yet") for metric in progress.metrics),
            ("Time left", words.time_left(live)),
            ("Place in the queue", str(live.info.queue_place or "")),
            ("Starts", words.expected_start(live, view().now) * bool(live.info.queue_place)),
        ]
        return [(name, value) for name, value in pairs if value]


class CancelPage(Page):
    path, template, period_s = "/jobs/{name}/cancel", "cancel.html", None

    def content(self) -> Content:
        report = self.lab.report(self.name)
        stopping = bool(
            report.attempts and report.attempts[-1].outcome and report.job.running_since
        )
        return Content(
            f"Cancel {words.title_of(report.job)}", {"job": report.job, "stopping": stopping}
        )

    def act(self, form: Mapping[str, str]) -> str:
        job = self.lab.job(self.name)
        if not specs.has_ended(job.report().job):
            job.client().cancel(job.id)
        return address("jobs", job.id)


class StacksPage(Page):
    """Taking them may signal a rank, so only a form does it."""

    path, template, period_s = "/jobs/{name}/stacks", "stacks.html", None
    _stacks: list[Stack] | None = None

    def content(self) -> Content:
        info = self.lab.look_at(self.name).info
        card = None if self._stacks is None else Card(Finding(stacks=self._stacks), 0, [])
        return Content(f"Stacks of {words.title_of(info)}", {"job": info, "card": card})

    def act(self, form: Mapping[str, str]) -> None:
        job = self.lab.job(self.name)
        self._stacks = job.client().stacks(job.id)


class ProfilePage(Page):
    """It shows the job's latest. Taking one slows the job for a moment, so only a form does it."""

    path, template, period_s = "/jobs/{name}/profile", "job_profile.html", None

    def content(self) -> Content:
        report = self.lab.report(self.name)
        values = {
            "job": report.job,
            "profile": html.parts(report, view())["profile"],
            "cards": cards(report.profile.findings),
        }
        return Content(f"Profile of {words.title_of(report.job)}", values)

    def act(self, form: Mapping[str, str]) -> str:
        job = self.lab.job(self.name)
        job.client().profile(job.id)
        return address("jobs", job.id, "profile")


class HtmlReport(Download):
    path, media_type = "/jobs/{name}/report.html", "text/html"

    def open(self, lab: Lab, name: str) -> tuple[str, Iterator[bytes]]:
        report = lab.report(name)
        return f"muster-{report.job.id}.html", iter([html.page(report, view()).encode()])


class JsonReport(Download):
    path, media_type = "/jobs/{name}/report.json", "application/json"

    def open(self, lab: Lab, name: str) -> tuple[str, Iterator[bytes]]:
        report = lab.report(name)
        content = json.dumps(to_json(report), indent=2) + "\n"
        return f"muster-{report.job.id}.json", iter([content.encode()])
