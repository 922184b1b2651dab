"""Today's daemons beside those of the first release, whose source comes from git's history."""

import os
import subprocess
from pathlib import Path

import psutil
import pytest

from harness import BIN, wait_for
from lab import Lab, is_alive

pytestmark = pytest.mark.system

RELEASE = "bd0a1c8"
FOLDERS = ("cli", "coordinator", "proto", "worker")
# Lab puts the path of today's `muster` after a prefix, and this skips it.
OLD_MUSTER = "import sys; del sys.argv[0]; from muster.main import main; main(sys.argv[1:])"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(
        ["git", "archive", RELEASE, *FOLDERS], cwd=Path(__file__).parents[2], capture_output=True
    )
    if archive.returncode:
        pytest.fail(f"this clone lacks commit {RELEASE}; run `git fetch --unshallow`", False)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture
def old(source):
    """A prefix that makes a command the release's."""
    path = os.pathsep.join(str(source / name) for name in FOLDERS)
    return ["env", f"PYTHONPATH={path}", BIN / "python", "-c", OLD_MUSTER]


def runs_from(source, pid):
    process = psutil.Process(pid)
    return str(source) in " ".join([*process.cmdline(), process.environ().get("PYTHONPATH", "")])


def stop(daemon):
    daemon.process.terminate()
    assert daemon.process.wait() == 0, daemon.err


def test_upgraded_daemons_adopt_the_releases_running_jobs(muster, old, source):
    lab = Lab(muster, prefix=old)
    try:
        lab.start_coordinator()
        lab.start_worker("a", prefix=old)
        job, cancelled = lab.hold(), lab.hold()
        (pid, _), (other, _) = lab.started(job), lab.started(cancelled)
        assert runs_from(source, psutil.Process(pid).ppid()), "the shim is not the release's"
        wait_for(lambda: lab("logs", job).out == "before\n", "the first line")

        stop(lab.workers["a"])
        stop(lab.coordinator)
        lab.prefix = ()
        lab.start_coordinator()
        lab.start_worker("a")
        assert "with 2 jobs from before" in lab.workers["a"].err
        assert lab("cancel", cancelled).code == 0 and not is_alive(other)
        lab.release(9)
        result = lab.wait(job)
        assert (result.code, len(result.report["attempts"])) == (1, 1)
        assert "code 9" in result.findings[0]["summary"]
        assert lab("logs", job).out == "before\nafter\n"
    finally:
        lab.close()


def test_a_new_coordinator_serves_the_releases_worker_and_client(lab, muster, old, source):
    lab.start_worker("a", prefix=old)
    assert runs_from(source, lab.workers["a"].process.pid)
    script = muster.script("import os; print('rank', os.environ['RANK'])", prelude="")
    followed = lab("submit", "--follow", "--gpus", 0, "--nproc-per-node", 1, script, prefix=old)
    assert followed.code == 0 and "rank 0\n" in followed.out, followed.err

    job = lab.hold()
    lab.started(job)
    assert lab("ps", "--json", prefix=old).json["jobs"][0]["id"] == job
    assert lab("nodes", "--json", prefix=old).json["nodes"][0]["name"] == "a"
    assert lab("cancel", job, prefix=old).code == 0
    assert lab("status", job, "--json", prefix=old).json["job"]["state"] == "cancelled"
    assert lab("logs", job, prefix=old).out == "before\n"
