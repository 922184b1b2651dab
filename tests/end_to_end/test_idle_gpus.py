"""--idle-timeout, with real daemons."""

import contextlib

from harness import wait_for
from inbox import Inbox
from lab import Lab
from muster import Client


def test_an_idle_job_and_an_idle_shell_are_warned_and_ended_and_an_unknown_one_is_not(muster):
    with Inbox() as inbox, contextlib.closing(Lab(muster)) as lab:
        lab.options += "--notify-allow", inbox.service
        lab.start_coordinator()
        unknown, idle = muster.machine(1), [{"kind": "gpu-idle", "gpus": [0, 1]}]
        lab.start_worker("a", unknown)
        lab.start_worker("b", muster.machine(2, idle, name="idle.yaml"))
        spared = lab.hold("--gpus", 1, "--node", "a")
        job = lab.hold("--gpus", 1, "--node", "b", "--notify", inbox.url, "--max-restarts", 1)
        lab.started(spared), lab.started(job)
        Client(lab.make_token("user", "boss", "--admin")).set_limits("", idle_timeout_s=3)

        shell = lab("shell", "--gpus", 1, "--node", "b", "--no-preflight", "--", "sleep", 1000)
        assert shell.code == 5 and "muster: The job has used none of its GPUs" in shell.err
        ended = lab.wait(job)
        assert (ended.code, ended.json["job"]["cause"]) == (5, "gpu-idle")
        assert "has a warning: gpu-idle" in inbox.wait(1)["title"]
        wait_for(lambda: lab.node("b")["free_gpus"] == [0, 1], "the GPUs")
        assert lab.info(spared)["state"] == "running"
        assert [found.code for found in lab.client.status(spared).findings] == ["simulated"]
