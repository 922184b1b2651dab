"""Runs of other hosts that share the home."""

import errno
import json
import os
import time

import pytest

from harness import wait_for
from muster.runs import history
from muster_proto import job_pb2, specs


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("MUSTER_HOME", str(tmp_path))
    made, report = history.create(), job_pb2.Report(schema=1)
    report.job.id, report.job.state = made.id, job_pb2.JOB_STATE_RUNNING
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("socket.gethostname", lambda: "gpu02")
        made.save(report, "/nowhere")
    return made


def has_ended_after(run, silent_s):
    for file in run.folder.iterdir():
        os.utime(file, (time.time() - silent_s,) * 2)
    return specs.has_ended(run.report().job)


def test_a_silent_run_has_ended_until_it_gives_a_sign_again(run, monkeypatch):
    assert not has_ended_after(run, 100) and run.other_host() == "gpu02"
    assert has_ended_after(run, 400) and "gpu02" in run.report().job.activity
    monkeypatch.setattr(history, "TOUCH_S", 0.05)
    run.keep_fresh()
    wait_for(lambda: not specs.has_ended(run.report().job), "a sign of life")


def test_a_run_of_the_first_release_gives_no_signs_and_gets_a_week(run):
    (run.folder / "live.json").write_text(json.dumps({"host": "gpu02", "socket": "/nowhere"}))
    assert not has_ended_after(run, 6 * 86400)
    assert has_ended_after(run, 8 * 86400)


def test_a_run_whose_last_report_finds_no_room_keeps_how_it_ended(run, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    report = run.report()
    report.job.state, report.job.cause = job_pb2.JOB_STATE_HUNG, "rank-stuck"
    monkeypatch.setattr(history, "write_report", full)
    with pytest.raises(OSError, match="No space"):
        run.save(report, "/nowhere")
    job = run.report().job
    assert (job.id, job.cause, specs.exit_code(job)) == (run.id, "rank-stuck", 4)
    assert "No space left" in job.activity and not run.may_return()
