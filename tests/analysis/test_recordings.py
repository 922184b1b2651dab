"""What the watch saw of real runs, judged again. The file's name says which backend they ran on."""

import gzip

import pytest

from muster_analysis.findings import NOTE
from muster_analysis.watch.hangs import Watch
from muster_proto.job_pb2 import JobSpec
from muster_worker.observe import recording
from watch_cases import BUSY_TIMEOUT_S, CASES, HANG_TIMEOUT_S, RECORDINGS, run_and_record


def judge(lines, **limits):
    watch, warnings = Watch(JobSpec(**limits)), []
    for at_s, ranks in recording.samples(lines):
        assessment = watch.observe(ranks, at_s)
        warnings += [found.code for found in assessment.notes if found.severity != NOTE]
        if assessment.verdict:
            return assessment.verdict, warnings
    return None, warnings


@pytest.mark.parametrize("path", sorted(RECORDINGS.glob("*.gz")), ids=lambda path: path.name)
def test_a_recorded_run_gets_its_verdict(path):
    case = CASES[path.name.partition(".")[0]]
    # A recording ends at the kill, and the live watch's clock was a little ahead of it.
    early_s = 0.5 if case.code else 0
    with gzip.open(path, "rt") as lines:
        verdict, warnings = judge(
            lines, hang_timeout_s=HANG_TIMEOUT_S - early_s, busy_timeout_s=BUSY_TIMEOUT_S - early_s
        )
    assert (verdict and verdict.code, verdict and tuple(verdict.ranks)) == (case.code, case.ranks)
    assert warnings == list(filter(None, [case.warning]))


@pytest.mark.record
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.needs_cuda])
def test_a_case_for_the_gpu_holds_on_gloo(muster, name):
    run_and_record(muster, name, "gloo")
