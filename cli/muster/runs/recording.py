"""Keeping a run's reports, and telling the user of them, from the first to the last."""

import shlex
from pathlib import Path

from muster.console.output import say, show, show_json, tell, view
from muster.console.progress import Progress
from muster.runs import history
from muster.runs.report_file import save_report
from muster_analysis.findings.lost_output import output_incomplete
from muster_analysis.report.terminal.job import headline, next_plan_lines
from muster_analysis.report.terminal.training import closing_words
from muster_proto import job_pb2
from muster_proto.contract_json import to_json
from muster_proto.job_pb2 import Report
from muster_proto.node_pb2 import Placement
from muster_proto.specs import has_ended, placement_env
from muster_proto.util.text import printable
from muster_proto.watch_pb2 import LostOutput
from muster_worker.shim import logfile


class Recording:
    def __init__(
        self, report_path: Path | None, *, dry_run: bool, as_json: bool, recipe: history.Recipe
    ) -> None:
        self._report_path, self._dry_run, self._as_json = report_path, dry_run, as_json
        self._kept = None if dry_run else _keep_run()
        if self._kept:
            self._kept.save_recipe(recipe)
        self.job_id = self._kept.id if self._kept else "r0"
        self.folder = self._kept.folder if self._kept else None
        self._progress, self._saved = Progress(), True
        self._wants_profile = bool(recipe.flags.get("profile"))
        self._logs: dict[int, logfile.Writer] = {}

    def keep(self, attempt: int, chunk: logfile.Chunk) -> None:
        if self.folder:
            if attempt not in self._logs:
                self._logs[attempt] = logfile.Writer(str(self.folder), attempt)
            self._logs[attempt].write(chunk)

    def hear(self, report: Report, socket_path: str) -> None:
        """To the last report it adds what only this process knows: the output that it lost."""
        for attempt, log in self._logs.items() if has_ended(report.job) else ():
            if log.lost_bytes:
                path = printable(f"its log in {self.folder}")
                lost = LostOutput(path=path, bytes=log.lost_bytes, reason=log.why)
                if (found := output_incomplete(lost, attempt)) not in report.findings:
                    report.findings.append(found)
        try:
            if self._kept:
                self._kept.save(report, socket_path)
        except OSError as error:
            if self._saved:
                say(f"cannot save this run's report: {error.strerror}")
            self._saved = False
        self._progress.update(report)

    def conclude(self, report: Report) -> None:
        if self._report_path:
            save_report(report, self._report_path)
        if self._as_json:
            show_json(to_json(report))
        elif not self._dry_run:
            self._say_end(report)
        for node in (
            report.attempts[0].nodes
            if self._dry_run and not self._as_json and report.attempts
            else ()
        ):
            env = placement_env(Placement(gpus=node.gpus, env=node.env))
            show([shlex.join([*(f"{name}={value}" for name, value in env.items()), *node.command])])

    def _say_end(self, report: Report) -> None:
        if lines := list(next_plan_lines(report)):
            tell(lines)
        for words in closing_words(report):
            say(words)
        if self._wants_profile and report.attempts and not report.HasField("profile"):
            say("the job ended before it could be profiled")
        troubled = report.job.state in (job_pb2.JOB_STATE_FAILED, job_pb2.JOB_STATE_HUNG)
        more = f"; `muster report {self.job_id}` has more" if self._kept and troubled else ""
        say(headline(report, view()) + more)


def _keep_run() -> history.Run | None:
    try:
        run = history.create()
    except OSError as error:
        say(f"this run will not be kept: {error.filename}: {error.strerror}")
        return None
    run.keep_fresh()
    return run
