"""`muster top` and the live figures of `muster ps`, on real jobs."""

import fcntl
import os
import pty
import re
import select
import signal
import struct
import termios

import pytest

import nvml
from harness import JOBS, wait_for
from lab import kill
from muster import Client, Denied
from muster_proto.job_pb2 import JOB_STATE_CANCELLED, JOB_STATE_QUEUED
from muster_proto.live_pb2 import SearchRequest

WATCHED = JOBS / "watched.py"


def line_of(marker):
    return next(n for n, line in enumerate(WATCHED.read_text().splitlines(), 1) if marker in line)


def until_job(muster, condition, what):
    def look():
        jobs = muster("top", "--once", "--json").json["jobs"]
        return jobs and condition(jobs[0]) and jobs[0]

    return wait_for(look, what)


class Terminal:
    def __init__(self, muster, *arguments):
        self._ours, self.theirs = pty.openpty()
        fcntl.ioctl(self.theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 80, 0, 0))
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.theirs)
        self.command, self.seen = muster.start(*arguments, env={"TERM": "xterm"}, **streams), ""

    def press(self, keys):
        os.write(self._ours, keys.encode())

    def read(self):
        while select.select([self._ours], [], [], 0.05)[0]:
            self.seen += os.read(self._ours, 1 << 16).decode(errors="replace")
        return self.seen

    def shows(self, words):
        """The lines of the next whole frame that holds them."""

        def frame():
            frames = ["", "", *self.read().split("\x1b[H")]
            plain = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", frames[-2])
            return words in plain and plain.split("\r\n")

        return wait_for(frame, words)


def test_a_run_shows_its_steps_loss_metric_and_who_waits_for_whom(muster):
    options = "--gpus", 2, "--simulate", muster.machine(3), "--no-preflight", "--time", "1h"
    run = muster.start_run(
        *options, "--metric", "val_acc,unseen", "--name", "a\x1b[31m\nb", WATCHED
    )
    job = until_job(muster, lambda job: (job["step"] or 0) > 300, "many steps")
    assert job["id"] == "r1" and 1 < job["steps_per_s"] < 50 and not job["stale"]
    assert job["loss"] <= job["step"] and 0 < job["time_left_s"] < 3600
    assert 0.5 < job["metrics"]["val_acc"] < 1 and job["metrics"]["unseen"] is None
    assert [(rank["rank"], rank["gpu"]) for rank in job["ranks"]] == [(0, 0), (1, 1)]
    (node,) = muster("top", "--json").json["nodes"]
    assert [(g["jobs"], g["free"]) for g in node["gpus"]] == [(["r1"], False)] * 2 + [([], True)]
    (listed,) = muster("ps", "--json").json["jobs"]
    assert listed["step"] >= job["step"] and listed["loss"] >= job["loss"]
    assert re.search(r"STEP +STEPS/S +LOSS", muster("top").out)

    terminal = Terminal(muster, "top")
    before = terminal.shows("val_acc")
    assert len(before) == 24 and max(map(len, before)) <= 80
    muster.write("stall", "")
    terminal.press("\r")
    frame = "\n".join(terminal.shows(f"s at watched.py:{line_of('# waits')}"))
    assert "waiting for rank 1 in all_reduce" in frame
    terminal.shows("no step for")
    terminal.press("q")
    assert terminal.command.process.wait() == 0 and terminal.read().endswith("\x1b[?1049l")
    assert termios.tcgetattr(terminal.theirs)[3] & termios.ECHO
    stalled = until_job(muster, lambda job: job["steps_per_s"] == 0, "the pause")
    assert stalled["ranks"][1]["at"]["line"] in (line_of("# stands"), line_of("# stands") - 1)

    run.process.send_signal(signal.SIGSTOP)
    try:
        assert muster("top", "--json").json["jobs"][0]["stale"] and "stale" in muster("ps").out
    finally:
        run.process.send_signal(signal.SIGCONT)
    (muster.folder / "stall").rename(muster.folder / "go")
    result = run.result()
    followed, unseen = result.report["attempts"][0]["metrics"]
    printed = [float(value) for value in re.findall(r"val_acc=([\d.]+)", result.out)]
    assert [point["value"] for point in followed["points"]] == printed and unseen["count"] == 0
    assert (
        f"val_acc: last {printed[-1]:.4g}" in result.err and "unseen: never printed" in result.err
    )
    assert "val_acc: last" in muster("report", "r1").out
    assert muster("top", "--json").json["jobs"] == []


def test_a_cluster_shows_its_queue_and_keeps_curves_through_a_restart(lab):
    muster = lab.muster
    lab.start_worker("a", muster.machine(3, [{"kind": "gpu-busy", "gpus": [2]}]))
    options = "--gpus", 2, "--no-preflight", "--time", "1h", "--metric", "val_acc"
    first = lab.submit(*options, "--name", "Secret", WATCHED)
    second = lab.submit(*options, "--name", "second", WATCHED)
    until_job(muster, lambda job: job["metrics"].get("val_acc"), "a value")
    frame = muster("top", "--json").json
    running, queued = frame["jobs"]
    assert queued["id"] == second and "waiting for 2 GPUs" in queued["activity"]
    assert queued["expected_start_at"] == pytest.approx(running["running_since"] + 3600, abs=1)
    assert frame["nodes"][0]["gpus"][2]["foreign"][0]["command"] == "a simulated process"

    with Client(lab.make_token("user", "eve")) as stranger:
        seen = stranger.look(nodes=True, ranks=True)
        assert [job.info.id for job in seen.jobs] == [first, second] and not seen.admin
        assert not any(j.info.name or j.ranks or j.HasField("progress") for j in seen.jobs)
        assert stranger.search(SearchRequest(name="secret")) == []
        with pytest.raises(Denied):
            stranger.look(first)

    def found(**wanted):
        return [info.id for info in lab.client.search(SearchRequest(**wanted))]

    assert found(name="SEC") == [second, first] and found(owner="eve") == []
    assert found(states=[JOB_STATE_QUEUED]) == [second]
    lab.client.cancel(second)
    assert found(states=[JOB_STATE_QUEUED]) == [] != found(states=[JOB_STATE_CANCELLED])

    def saved():
        (attempt,) = lab.client.status(first).attempts
        return attempt.training.loss.points and attempt.metrics and attempt

    before = wait_for(saved, "both curves in the report")
    kill(lab.coordinator)
    assert muster("top", "--once").code == 6
    lab.start_coordinator()
    until_job(muster, lambda job: job["steps_per_s"] and not job["stale"], "the worker's return")
    lab.release()
    (after,) = lab.client.wait(first).attempts
    assert after.metrics[0].points[0] == before.metrics[0].points[0]
    assert after.metrics[0].count > before.metrics[0].count
    # The samples are known only once every rank has reported.
    old, new = (attempt.training.loss.points[0] for attempt in (before, after))
    assert (new.step, new.loss) == (old.step, old.loss)


@pytest.mark.parametrize("served", [False, True])
def test_gpus_show_their_readings_and_foreign_processes(request, muster, tmp_path_factory, served):
    libraries = nvml.build(tmp_path_factory.getbasetemp(), nvml.NEW)
    gpus = nvml.Driver(muster.folder / "driver", libraries, 2)
    gpus.set(0, use=97, used=9 * nvml.GIB, heat=71, compute=[os.getpid(), 9 * nvml.GIB])
    if served:
        lab = request.getfixturevalue("lab")
        state, token = muster.folder / "node-a", lab.join_token
        lab.start_daemon(
            "worker", "--state-dir", state, "--name", "a", "--join", token, env=gpus.env
        )
        wait_for(lambda: lab.node("a"), "the node")
    else:
        muster.env.update(gpus.env)

    def read():
        (node,) = muster("top", "--json").json["nodes"]
        return "temperature_c" in node["gpus"][0] and node["gpus"]

    busy, idle = wait_for(read, "readings")
    assert (busy["utilisation_percent"], busy["temperature_c"], busy["free"]) == (97, 71, False)
    assert busy["foreign"][0]["pid"] == os.getpid() and busy["used_bytes"] == 9 * nvml.GIB
    assert idle["free"] and "temperature_c" not in idle
    assert re.search(rf"97% +9.0/24 GiB +71°C .*\(pid {os.getpid()}\)", muster("top").out)
