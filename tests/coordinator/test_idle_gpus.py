"""When idle GPUs bring a warning, and when the end."""

import math

from muster_analysis.findings import ERROR, WARNING, finding
from muster_analysis.report import notices
from muster_coordinator import lifecycle
from muster_proto import event_pb2, job_pb2
from muster_proto.job_pb2 import Attempt, JobInfo, Report
from muster_proto.state_pb2 import Job, Part


def after(*samples, timeout_s=100):
    """Each sample is a time, and for how long the GPUs have been idle by then."""
    job = Job(info=JobInfo(state=job_pb2.JOB_STATE_RUNNING), attempts=[Attempt()], parts=[Part()])
    job.spec.shutdown_timeout_s = math.inf
    for now, idle_s in samples:
        lifecycle.weigh_idleness(job, idle_s, timeout_s, now)
    assert job.parts[0].assignment.HasField("stop") == bool(job.attempts[0].outcome)
    assert job.parts[0].assignment.stop.grace_s <= 300, "or it could ignore the signal for ever"
    return [found.severity for found in job.findings], bool(job.attempts[0].outcome)


def test_a_job_is_warned_at_half_of_the_timeout_and_ended_at_the_whole():
    assert after((49, 49)) == ([], False)
    assert after((50, 50), (99, 99)) == ([WARNING], False)
    assert after((50, 50), (100, 100), (101, 101)) == ([WARNING, ERROR], True)
    assert after((1, 9e9), (9e9, 9e9), timeout_s=math.inf) == ([], False)


def test_a_new_timeout_leaves_time_to_answer_the_warning():
    assert after((900, 900), (949, 949)) == ([WARNING], False)
    assert after((900, 900), (950, 950))[1]


def test_use_spares_a_warned_job():
    assert after((50, 50), (60, 0), (150, 90)) == ([WARNING], False)


def test_an_old_warning_ends_no_job_even_if_the_use_since_then_went_unheard():
    assert after((50, 50), (900, 200)) == ([WARNING], False)
    assert after((50, 50), (900, 200), (950, 250))[1]


def test_the_owner_is_told_once_even_after_another_warning():
    def occasions(*codes):
        report = Report(findings=[finding(code, WARNING) for code in codes])
        for code in codes:
            report.events.add(kind=event_pb2.EVENT_KIND_JOB_FINDING, codes=[code])
        return ["gpu-idle" in notice.title for notice in notices.of_job(report).values()]

    assert occasions("gpu-idle") == [True]
    assert occasions("straggler", "gpu-idle") == [False, True]
