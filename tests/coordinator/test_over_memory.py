"""From a shim's last word to the finding, for a job that was killed at its memory limit."""

import os

import pytest

from muster_analysis.watch.hangs import Watch
from muster_coordinator import lifecycle
from muster_proto import job_pb2
from muster_proto.node_pb2 import AttemptStatus
from muster_proto.state_pb2 import Job
from muster_worker.observe.ranks import RankObserver


@pytest.mark.parametrize(("peak", "said"), [(8 << 30, "8 GiB"), (None, "unknown")])
def test_it_fails_as_host_oom_with_its_limit_and_peak(tmp_path, peak, said):
    over = {"limit_bytes": 8 << 30, "peak_bytes": peak}
    ended = {"event": "ended", "code": -9, "over_memory": over}
    _, end = RankObserver(tmp_path, os.getpid(), alone=True).conclude(ended)
    job = Job(restarts=0)
    job.attempts.add(number=1).nodes.add(name="a", ranks=1)
    job.parts.add().assignment.launch.ranks = 1
    lifecycle.hear(job, 0, AttemptStatus(done=True, exit=end), Watch(job.spec), 1)
    (found,) = job.findings
    assert (job.info.state, job.info.cause, found.node) == (
        job_pb2.JOB_STATE_FAILED,
        "host-oom",
        "a",
    )
    assert f"limit of 8 GiB of host memory (its peak was {said})" in found.summary
