"""Live jobs that crash."""

import pytest

from muster_analysis.diagnose import diagnosis


def crash(muster, line, *options):
    result = muster.job(
        f"join()\nif RANK == 1:\n    {line}\ndist.all_reduce(torch.ones(1))", *options
    )
    assert (result.code, result.state) == (1, "failed"), result.err
    assert "deprecated" not in result.err
    assert "ChildFailedError" not in result.err and "Root Cause" not in result.err
    assert len(result.alarms) == 1 and result.findings[0]["ranks"] == [1], result.err
    return result.findings[0]


def test_an_exception_is_reported_with_its_own_traceback(muster):
    found = crash(muster, "{}['label']")
    assert found["code"] == "rank-crashed" and "KeyError: 'label'" in found["summary"]
    assert muster.blamed_lines(found) == {1: "{}['label']"}
    assert found["evidence"][0] == "Traceback (most recent call last):"


def test_a_native_crash_is_reported_with_its_signal_and_line(muster):
    line = "__import__('ctypes').string_at(0)"
    found = crash(muster, line)
    assert found["code"] == "rank-killed" and "SIGSEGV" in found["summary"]
    assert muster.blamed_lines(found) == {1: line}


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "rank-killed", "SIGKILL"),
        ("sys.exit(3)", "rank-crashed", "code 3"),
        ("dist.destroy_process_group(); sys.exit(0)", "rank-exited", "no error"),
        ("raise RuntimeError('CUDA out of memory. Tried to allocate 2 GiB')", "cuda-oom", "2 GiB"),
    ],
)
def test_the_first_cause_is_blamed_and_not_its_victim(muster, line, code, words):
    found = crash(muster, line)
    assert found["code"] == code and words in found["summary"]


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("torch.save(torch.ones(100_000), '/dev/full')", "disk-full"),
        (
            "torch.save(torch.ones(99), 'a.pt'); os.truncate('a.pt', 500); torch.load('a.pt')",
            "checkpoint-corrupt",
        ),
        (
            "__import__('resource').setrlimit(7, (99, 99)); [os.pipe() for _ in range(99)]",
            "too-many-files",
        ),
        (
            "dist.TCPStore('127.0.0.1', 0, 2, True, __import__('datetime').timedelta(seconds=1))",
            "node-missing",
        ),
    ],
    ids=["full-disk", "cut-checkpoint", "descriptors", "nobody-joins"],
)
def test_a_real_failure_is_named_alike_live_and_from_its_saved_log(muster, line, code):
    result = muster.job(f"join()\nif RANK == 1:\n    {line}\ndist.all_reduce(torch.ones(1))")
    assert (result.state, result.alarms) == ("failed", [code]), result.err
    saved = diagnosis.read("job.log", [muster("logs", "last").err.encode()])
    assert [found.code for found in diagnosis.diagnose([saved]).findings] == [code]


def test_an_exception_whose_process_cannot_exit_still_ends_the_job(muster):
    found = crash(
        muster,
        "threading.Thread(target=time.sleep, args=[600]).start(); 1 / 0",
        "--hang-timeout",
        "off",
    )
    assert "ZeroDivisionError" in found["summary"]


def test_an_exception_that_a_slow_finally_block_hides_is_still_the_cause(muster):
    found = crash(
        muster, "try: int('label')\n    finally: dist.destroy_process_group(); time.sleep(600)"
    )
    assert found["code"] == "rank-crashed" and "ValueError" in found["summary"]


def test_a_syntax_error_is_one_finding_for_all_ranks(muster):
    result = muster.job("print('open'")
    assert (result.code, result.alarms) == (1, ["rank-crashed"])
    assert muster.blamed_lines(result.findings[0]) == {0: "print('open'", 1: "print('open'"}
