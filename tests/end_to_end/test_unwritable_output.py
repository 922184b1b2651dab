"""Commands whose standard output or error is a full disk or a closed pipe."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

REPORT = Path(__file__).parents[1] / "fixtures/report-schema-1.json"
NO_SPACE = "cannot write to standard output: No space left on device\n"


@pytest.fixture
def full():
    with open("/dev/full", "wb") as file:
        yield file


@pytest.fixture
def closed():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as file:
        yield file


@pytest.mark.parametrize(
    "arguments", [["--help"], ["report", REPORT, "--json"]], ids=["help", "json"]
)
def test_a_full_disk_gets_one_line_and_a_closed_pipe_none(muster, full, closed, arguments):
    result = muster(*arguments, stdout=full)
    assert (result.code, result.err) == (1, f"muster: {NO_SPACE}")
    result = muster(*arguments, stdout=closed)
    assert (result.code, result.err) == (128 + signal.SIGPIPE, "")


def test_so_does_the_script_for_shell_completion(muster, full):
    result = muster(env={"_MUSTER_COMPLETE": "bash_source"}, stdout=full)
    assert (result.code, result.err) == (1, f"muster: {NO_SPACE}")


def test_a_message_that_cannot_be_written_leaves_the_exit_code(muster, full):
    assert muster("status", "r9", stderr=full).code == 2
    assert muster("ps", stderr=full).code == 0


def test_a_pipe_that_does_not_block_gets_everything(muster):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    filling = os.write(writer, b" " * (1 << 20))
    command = muster.start("schema", stdout=writer)
    os.close(writer)
    with pytest.raises(subprocess.TimeoutExpired):
        command.process.wait(1)
    with open(reader, "rb") as pipe:
        assert pipe.read()[filling:].decode() == muster("schema").out
    assert command.result().code == 0


def test_a_job_is_not_lost_with_the_output_of_its_commands(lab, muster, full):
    lab.start_worker("a")
    shell = "--no-preflight", "--exec", "sh", "-c"
    result = lab("submit", *shell, "echo hello", stdout=full)
    assert result.code == 1
    assert result.err == f"muster: job 1 was submitted and goes on, but Muster {NO_SPACE}"

    assert lab.submit("--after", "last", *shell, "exit 3") == "2"
    assert lab.submit("--after", "last", *shell, "true") == "3"
    waited = lab("wait", 1, 2, 3, "--json")
    states = [report["job"]["state"] for report in waited.json["reports"]]
    assert (waited.code, states) == (1, ["succeeded", "failed", "cancelled"])
    result = lab("logs", 1, stdout=full)
    assert (result.code, result.err) == (1, f"muster: {NO_SPACE}")

    endless = "while echo more; do sleep 0.1; done"
    following = muster.start("submit", "--follow", *shell, endless, stdout=subprocess.PIPE)
    with following.process.stdout as pipe:
        assert (pipe.readline(), pipe.readline()) == (b"4\n", b"more\n")
    result = following.result()
    assert result.code == 128 + signal.SIGPIPE and "job 4 was submitted and goes on" in result.err
    assert lab("wait", 4, 99).code == 2


def test_wait_and_logs_tell_of_output_that_was_lost(muster, full):
    muster("run", "--gpus", 0, "--no-preflight", "--exec", "echo", "hello", stdout=full)
    for command in ("wait", "logs"):
        result = muster(command, "last")
        assert result.code == 0
        assert "6 bytes of the job's output did not reach /dev/full" in result.err
