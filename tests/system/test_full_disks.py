"""Real file systems that fill up or turn read-only."""

import functools
import re

import pytest

from harness import wait_for
from lab import Lab, is_alive, kill
from system.hosts_bed import Namespace

pytestmark = pytest.mark.system

LINES = [f"{number:03} {'x' * 9995}\n" for number in range(200)]
OUTPUT = "".join(LINES)
# It prints LINES once the test makes the file "go".
PRINTER = """
import os, time
with open("up.1.0", "w") as file:
    file.write(f"{os.getpid()} ")
while not os.path.exists("go"):
    time.sleep(0.05)
for number in range(200):
    print(f"{number:03} {'x' * 9995}", flush=True)
"""


class Disk:
    """A tmpfs of 4 MiB, which only commands with its prefix see."""

    def __init__(self, muster, name):
        self.path = muster.folder / name
        self.path.mkdir()
        mount = f"ip link set lo up; mount -t tmpfs -o size=4m small {self.path}"
        self.host = Namespace(["--net", "--mount"], mount)
        self.prefix = self.host.prefix(muster.folder)

    def fill(self, leave_bytes=0):
        filler = self.path / "filler"
        self.host.run(f"head -c 8m /dev/zero > {filler} 2>/dev/null || true")
        self.host.run(f"truncate -s -{leave_bytes} {filler}")

    def free(self):
        self.host.run(f"rm {self.path}/filler")

    def remount(self, how):
        self.host.run(f"mount -o remount,bind,{how} {self.path}")

    def read(self, name):
        with open(f"/proc/{self.host.pid}/root{self.path}/{name}") as file:
            return file.read()


@pytest.fixture
def small(muster):
    """Makes the folder of this name small, and then starts a cluster if one is wanted."""
    cleanups = []

    def make(name, cluster=True):
        disk = Disk(muster, name)
        cleanups.append(disk.host.close)
        if not cluster:
            return disk
        lab = Lab(muster, prefix=disk.prefix)
        cleanups.append(lab.close)
        lab.start_coordinator()
        lab.start_worker("a", prefix=disk.prefix)
        return disk, lab

    yield make
    for cleanup in reversed(cleanups):
        cleanup()


def printer(muster):
    return "--gpus", 0, "--no-preflight", "--exec", "python", muster.script(PRINTER, prelude="")


def lost_bytes(result, path):
    (summary,) = [f["summary"] for f in result.findings if f["code"] == "output-incomplete"]
    assert str(path) in summary and "No space left" in summary
    return int(summary.split()[0])


def test_the_worker_keeps_a_log_until_the_coordinator_has_room(small, muster):
    disk, lab = small("coordinator")
    job = lab.submit(*printer(muster))
    pid, _ = lab.started(job)
    disk.fill()
    lab.release()
    wait_for(lambda: not is_alive(pid), "the job to end")
    wait_for(lambda: "cannot store" in lab.workers["a"].err, "the upload to fail")
    assert lab.info(job)["state"] == "running"
    disk.free()
    result = lab.wait(job)
    assert (result.code, result.alarms) == (0, [])
    assert lab("logs", job).out == OUTPUT


@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_jobs_wait_while_a_node_cannot_write_and_it_recovers(small, muster, fault):
    disk, lab = small("node-a")
    lab.release()
    if fault == "full":
        disk.fill()
    else:  # it must even start there
        kill(lab.workers["a"])
        disk.remount("ro")
        lab.start_worker("a", prefix=disk.prefix)
    jobs = [lab.hold() for _ in range(3)]
    wait_for(lambda: lab.node("a")["state"] == "unfit", "the node to say so")
    assert fault in lab("nodes").out and str(disk.path) in lab.node("a")["reason"]
    wait_for(lambda: all("unfit: a" in lab.info(job)["activity"] for job in jobs), "a reason")
    disk.free() if fault == "full" else disk.remount("rw")
    for result in map(lab.wait, jobs):
        assert (result.code, result.alarms, len(result.report["attempts"])) == (0, [], 1)


def test_a_job_whose_nodes_disk_fills_goes_on_and_is_told_what_its_log_lacks(small, muster):
    disk, lab = small("node-a")
    job = lab.submit("--output", "whole.log", *printer(muster))
    lab.started(job)
    disk.fill(leave_bytes=300_000)
    lab.release()
    result, logs = lab.wait(job), lab("logs", job)
    kept = len(logs.out.replace("\n", ""))
    assert result.code == 0 and 0 < kept < 300_000
    # A gap adds a line end, and takes one with each line that it drops.
    assert 0 <= len(OUTPUT) - lost_bytes(result, disk.path) - kept <= len(LINES)
    assert (muster.folder / "whole.log").read_text() == OUTPUT


def test_an_output_file_on_a_disk_that_fills_is_reported(small, muster):
    disk, lab = small("results")
    disk.fill(leave_bytes=300_000)
    lab.release()
    job = lab.submit("--output", "results/out.log", *printer(muster))
    result, written = lab.wait(job), disk.read("out.log")
    assert result.code == 0 and written and OUTPUT.startswith(written)
    assert lost_bytes(result, disk.path / "out.log") == len(OUTPUT) - len(written)
    assert lab("logs", job).out == OUTPUT


def test_a_run_redirected_to_a_disk_that_fills_says_so(small, muster):
    disk = small("results", cluster=False)
    disk.fill(leave_bytes=300_000)
    muster.write("go", "")
    redirected = [*disk.prefix, "sh", "-c", 'exec "$@" > results/out.log', "sh"]
    result = muster.start_run(*printer(muster), prefix=redirected).result()
    lost = lost_bytes(result, disk.path / "out.log")
    assert (result.code, lost) == (0, len(OUTPUT) - len(disk.read("out.log")))
    assert re.search(rf"{lost} bytes.*out\.log", result.err, re.DOTALL)
    assert muster("logs", "last").out == OUTPUT


def test_a_run_whose_home_fills_says_what_its_log_lacks(small, muster):
    disk = small("home", cluster=False)
    disk.fill(leave_bytes=300_000)
    muster.write("go", "")
    result = muster.start_run(*printer(muster), prefix=disk.prefix).result()
    assert (result.code, result.out) == (0, OUTPUT)
    kept = muster("logs", "last", prefix=disk.prefix).out
    assert abs(lost_bytes(result, disk.path / "runs/r1") + len(kept) - len(OUTPUT)) <= 2


def test_a_run_that_ends_with_its_home_full_is_not_taken_for_killed(small, muster):
    disk = small("home", cluster=False)
    running = muster.start_run(*printer(muster), prefix=disk.prefix)
    status = functools.partial(muster, "status", "last", prefix=disk.prefix)
    wait_for(lambda: "is running" in status().out, "the launch")
    disk.fill()
    muster.write("go", "")
    assert running.result().code == 0
    shown = status().out
    assert "succeeded" in shown and "report was not saved" in shown and "SIGKILL" not in shown
    assert muster("wait", "last", prefix=disk.prefix).code == 0
