"""What `ps` and `status` show of a job."""

import json
from types import SimpleNamespace

import click
import pytest
from click.testing import CliRunner

from made_reports import VIEW
from muster.commands.ps import ps
from muster.runs import lookup
from muster_analysis.findings import ERROR, finding
from muster_analysis.report.html import page
from muster_analysis.report.terminal.job import headline, report_lines
from muster_proto import job_pb2, specs
from muster_proto.job_pb2 import Attempt, JobInfo, Report
from muster_proto.live_pb2 import LiveJob, LookResponse, Progress

QUEUED, RUNNING = job_pb2.JOB_STATE_QUEUED, job_pb2.JOB_STATE_RUNNING
SUCCEEDED, CANCELLED = job_pb2.JOB_STATE_SUCCEEDED, job_pb2.JOB_STATE_CANCELLED
NOW = VIEW.now


def job(number, state, **fields):
    usual = {"name": "train", "owner": "ada", "submitted_at": NOW - 180}
    return JobInfo(id=str(number), state=state, **(usual | fields))


@pytest.fixture
def listed(tmp_path, monkeypatch):
    monkeypatch.setenv("MUSTER_HOME", str(tmp_path))

    def listed(jobs, *options, live=()):
        def some(ended=False, **_):
            return [one for one in jobs if specs.has_ended(one) == ended]

        cluster = SimpleNamespace(jobs=some, look=lambda **_: LookResponse(jobs=live))
        monkeypatch.setattr(lookup, "cluster", lambda: cluster)
        return CliRunner().invoke(ps, options, catch_exceptions=False).stdout

    return listed


def test_running_jobs_come_first_and_a_long_queue_is_counted(listed):
    queue = [
        job(3000 - place, QUEUED, queue_place=place, priority=5) for place in range(2000, 0, -1)
    ]
    jobs = [job(2, SUCCEEDED), *queue, job(1, RUNNING, submitted_at=1)]
    heading, running, first, *_, last, ended, rest = listed(jobs).splitlines()
    assert heading.split()[3:6] == ["STATE", "PLACE", "PRIORITY"]
    assert running.split()[:4] == ["1", "ada", "train", "running"]
    assert first.split()[:6] == ["2999", "ada", "train", "queued", "1", "5"]
    assert (last.split()[4], ended.split()[0]) == ("20", "2")
    assert rest.startswith("and 1980 more queued")
    assert len(json.loads(listed(jobs, "--json"))["jobs"]) == 2002
    assert len(listed(queue[:30], "--all").splitlines()) == 31


@pytest.mark.parametrize(
    ("info", "words"),
    [
        (job(1, SUCCEEDED, started_at=NOW, ran_s=0.2, ended_at=NOW), "0 s, having waited 3 min"),
        (
            job(1, RUNNING, started_at=1, ran_s=30, running_since=NOW - 60),
            "90 s, having waited 90 s",
        ),
        (job(1, CANCELLED, ended_at=NOW), "waiting 3 min"),
    ],
)
def test_the_wait_and_the_run_are_told_apart(info, words):
    assert headline(Report(job=info), VIEW).endswith(f" after {words}")


def test_a_job_of_an_earlier_release_has_its_times_in_its_attempts(listed):
    old = job(1, SUCCEEDED, ended_at=NOW, place="a:0")
    report = Report(job=old, attempts=[Attempt(launched_at=NOW - 10, ended_at=NOW)])
    assert headline(report, VIEW).endswith("after 10 s, having waited 3 min")
    assert listed([old]).endswith("unknown  up to 3 min\n")


@pytest.mark.parametrize("character", "\n\r\u202e\u2028\u2066")
def test_a_name_cannot_forge_a_row(listed, character):
    forged = f"x{character}FORGED"
    info = job(1, QUEUED, name=forged, command=forged, activity=forged)
    report = Report(job=info, findings=[finding("rank-crashed", ERROR, forged, evidence=[forged])])
    status = click.unstyle("\n".join(report_lines(report, VIEW, full=True)))
    for shown in (listed([info]), status):
        assert f"x{ascii(character)[1:-1]}FORGED" in shown
        assert all(
            line.isprintable() and not line.startswith("FORGED") for line in shown.split("\n")
        )
    assert character == "\n" or character not in page(report, VIEW)


def test_a_tab_cannot_forge_a_row_either(listed):
    _, row = listed([job(1, QUEUED, name="x\tFORGED")]).splitlines()
    assert r"x\tFORGED" in row


def test_a_running_job_shows_its_step_rate_and_loss_and_says_when_they_are_stale(listed):
    jobs = [job(1, RUNNING), job(2, RUNNING, submitted_at=1)]
    live = [
        LiveJob(info=jobs[0], progress=Progress(step=12345, steps_per_s=31.4, loss=0.25)),
        LiveJob(info=jobs[1], progress=Progress(step=7, stale=True, age_s=42)),
    ]
    heading, fresh, stale = listed(jobs, live=live).splitlines()
    assert heading.split()[-4:] == ["STEP", "STEPS/S", "LOSS", "WHY"]
    assert fresh.split()[-3:] == ["12,345", "31.4", "0.25"] and stale.endswith("stale for 42 s")
    first, second = json.loads(listed(jobs, "--json", live=live))["jobs"]
    assert (first["step"], first["steps_per_s"], first["loss"]) == (12345, 31.4, 0.25)
    assert (second["loss"], second["stale"]) == (None, True)
