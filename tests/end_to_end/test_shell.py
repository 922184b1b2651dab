"""`muster shell` through a real coordinator and worker."""

import getpass
import os
import shutil
import signal
import subprocess
import sys

import pytest

from harness import wait_for
from lab import HOLDER, is_alive, kill
from muster import BadInput, Client
from muster.spec.shell import shell_request
from muster_proto.job_pb2 import JOB_STATE_CANCELLED
from muster_proto.rpc.channels import grpc
from muster_proto.rpc.tokens import Token, find_route
from muster_proto.shell_pb2 import OpenRequest, ServeRequest
from muster_proto.shell_pb2_grpc import ShellsStub
from muster_worker.service.daemon import read_membership
from terminal import Terminal

QUICK = "--no-preflight"


def free_gpus(lab):
    return lab.node("a")["free_gpus"]


def test_a_shell_waits_its_turn_and_is_a_real_terminal(lab, muster):
    lab.start_worker("a", muster.machine(1))
    lab.started(lab.hold("--gpus", 1))
    with Terminal(muster, QUICK) as impatient:
        wait_for(lambda: len(lab.client.jobs()) == 2, "the shell to queue")
        impatient.type("\x03")
        assert impatient.exit_code() == 130 and lab.wait(2).state == "cancelled"

    with Terminal(muster, "--gpus", 1, QUICK, "--env", "MINE=é") as user:
        wait_for(lambda: len(lab.client.jobs()) == 2, "the shell to queue")
        assert lab.info(3)["state"] == "queued" and not user.is_raw
        lab.release()
        user.expect("job 3, for at most 2 h")
        user.wait_until_open()
        facts = user.ask("$CUDA_VISIBLE_DEVICES $MINE $TERM $PWD $(stty size)")
        assert facts == f"0 é vt100 {muster.folder} 24 80"
        user.resize(50, 132)
        assert user.ask("$(stty size)") == "50 132"

        user.type("sh -c 'echo pid $$; exec sleep 1000'\r")
        sleeper = int(user.expect(r"pid (\d+)")[1])
        user.type("\x1a")
        user.expect("Stopped")
        assert is_alive(sleeper)
        user.type("fg\r")
        user.expect(r"fg[^$]*\$\$; exec sleep 1000")
        wait_for(lambda: "(sleeping)" in open(f"/proc/{sleeper}/status").read())  # noqa: SIM115
        user.type("\x03")
        wait_for(lambda: not is_alive(sleeper), "Ctrl-C to end it")
        assert user.ask("$?") == "130"

        stray = int(user.ask("$(setsid sh -c 'echo $$; exec nohup sleep 1000 >&- 2>&-' &)"))
        user.type("exit 42\r")
        assert user.exit_code() == 42
    assert not is_alive(stray) and lab.info(3)["state"] == "failed"
    assert lab("logs", 3).out == ""
    wait_for(lambda: free_gpus(lab) == [0], "the GPU")


def test_with_no_terminal_a_command_gets_its_bytes_as_they_are(lab, muster):
    lab.start_worker("a")
    data = muster.folder / "data"
    data.write_bytes(os.urandom(3_000_000) + b"\r\n\x03\x04")
    with open(data, "rb") as stdin, open(muster.folder / "copy", "wb") as stdout:
        command = "sh", "-c", "cat; echo apart >/dev/stderr; kill -TERM $$"
        ran = muster("shell", "--", *command, stdin=stdin, stdout=stdout)
    assert ran.code == 143 and ran.err.endswith("apart\n"), ran.err
    assert (muster.folder / "copy").read_bytes() == data.read_bytes()

    program = "import muster; print(muster.Client().shell('sh', '-c', 'echo $A; exit 9', **{!r}))"
    options = {"env": {"A": "from Python"}, "gpus": 0}
    ran = subprocess.run(
        [sys.executable, "-c", program.format(options)],
        env=muster.env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    assert ran.stdout == b"from Python\n9\n", ran.stderr

    missing = muster("shell", "--", "no-such-program")
    assert missing.code == 3 and "cannot find the program" in missing.err
    assert muster("shell", "--gpus", 1).code == 3
    late = muster("shell", "--time", 1, "--", "sleep", 1000)
    assert late.code == 5 and "time limit of 1 s" in late.err


def test_a_run_inside_gets_the_shells_gpus_and_nobody_else_does(lab, muster):
    lab.start_worker("a", machine := muster.machine(2, p2p="none"))
    lab.started(lab.hold("--gpus", 1))
    run = f"muster run --gpus 1 {QUICK} --exec python hold.py"
    with Terminal(muster, "--gpus", 1, QUICK) as user:
        user.wait_until_open()
        outside = muster.run("--simulate", machine, "--gpus", 1, QUICK, "hold.py")
        assert outside.code == 3 and outside.finding("gpu-busy")
        user.type(f"{run} &\r")
        pid, gpus = lab.started("r2")
        assert gpus == "1"
        assert user.ask(f"$({run} --simulate {machine} >/dev/null 2>&1; echo $?)") == "3"
        user.type("exit\r")
        assert user.exit_code() == 0
    assert (
        not is_alive(pid) and muster("status", "r2", "--json").json["job"]["state"] == "cancelled"
    )


def test_the_gpus_are_freed_however_the_connection_goes(lab, muster):
    lab.start_worker("a", muster.machine(1))

    def restart_worker(user):
        kill(lab.workers["a"])
        assert user.exit_code() == 129
        lab.start_worker("a", muster.folder / "machine.yaml")

    def restart_coordinator(user):
        kill(lab.coordinator)
        assert user.exit_code() == 6
        lab.start_coordinator()

    def cancel(user):
        lab("cancel", "last")
        assert user.exit_code() == 7

    def terminate(user):
        user.type("yes\r")
        user.expect("(y\r\n){1000}")
        user.process.terminate()
        assert user.exit_code() == 143

    def fall_silent(user):
        user.process.send_signal(signal.SIGSTOP)

    endings = cancel, terminate, fall_silent, restart_worker, restart_coordinator
    for ending in (lambda user: user.process.kill(), *endings):
        with Terminal(muster, "--gpus", 1, QUICK) as user:
            user.wait_until_open()
            job, pid = user.ask("$MUSTER_JOB_ID $$").split()
            assert free_gpus(lab) == []
            ending(user)
            assert lab.wait(job).state in ("cancelled", "failed")
        assert not is_alive(int(pid))
        wait_for(lambda: free_gpus(lab) == [0], "the GPU")


def test_a_shell_beside_a_job_has_its_surroundings_and_ends_with_it(lab, muster):
    lab.start_worker("a", muster.machine(2, p2p="none"))
    lab.started(lab.hold("--gpus", 1))
    job = lab.hold("--gpus", 1, "--env", "MINE=the job's")
    pid, _ = lab.started(job)
    kill(lab.workers["a"])  # the next one has only the launch record
    lab.start_worker("a", muster.folder / "machine.yaml")

    ran = muster("shell", "last", "--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES $MINE; exit 3")
    assert (ran.code, ran.out) == (3, "1 the job's\n"), ran.err
    with open("/dev/zero") as endless:
        deaf = muster.start(
            "shell", job, "--", "sh", "-c", "echo $$; exec sleep 1000", stdin=endless
        )
    sleeper = int(wait_for(lambda: deaf.out))
    deaf.process.kill()
    wait_for(lambda: not is_alive(sleeper), "the hang-up")
    assert is_alive(pid)

    admin = {"MUSTER_TOKEN": lab.make_token("user", "boss", "--admin")}
    assert muster("status", job, env=admin).code == 0
    assert muster("shell", job, "--", "true", env=admin).code == 6
    assert "not on b" in muster("shell", job, "--node", "b").err
    assert "queued" in muster("shell", lab.hold("--gpus", 2)).err

    with Terminal(muster, job) as user:
        user.wait_until_open()
        shell = int(user.ask("$$"))
        lab.release()
        user.expect(f"job {job} no longer runs on a")
        assert user.exit_code() == 129
    wait_for(lambda: not is_alive(shell), "the shell to go")
    assert lab.wait(job).code == 0


def test_beside_a_job_that_runs_in_its_snapshot_a_shell_is_there_too(lab, muster):
    folder = muster.script(HOLDER, "p/hold.py", prelude="").parent
    job = lab.submit("--workdir", folder, "--snapshot", QUICK, "--exec", "python", "hold.py")
    shutil.rmtree(folder)
    lab.start_worker("a")
    wait_for(lambda: lab.info(job)["state"] == "running", "the job")
    ran = muster("shell", job, "--", "cat", "hold.py")
    assert (ran.code, ran.out) == (0, HOLDER), ran.err


def test_a_terminal_needs_its_user_and_its_own_node(lab, muster):
    lab.start_worker("a")
    spec = shell_request("", [], {}).spec
    spec.shell = True
    with pytest.raises(BadInput, match="needs a terminal"):
        lab.client.submit_spec(spec)

    # A shell that waits, because its node is drained.
    lab.client.drain("a")
    waiting = muster.start("shell", "--", "sh", "-c", "echo up; exec sleep 1000")
    wait_for(lab.client.jobs, "the shell to queue")
    node = read_membership(muster.folder / "node-a").token
    for token, call, request, code in (
        (node, "Serve", ServeRequest(key="1"), grpc.StatusCode.NOT_FOUND),
        (node, "Open", OpenRequest(request={"job_id": "1"}), grpc.StatusCode.UNAUTHENTICATED),
        (Token.decode(lab.token, "user"), "Serve", ServeRequest(), grpc.StatusCode.UNAUTHENTICATED),
    ):
        route = find_route(token)
        with grpc.secure_channel(route.target, route.credentials, route.options) as channel:
            assert getattr(ShellsStub(channel), call)(iter([request])).code() == code
    lab.client.resume("a")
    wait_for(lambda: waiting.out, "the shell")

    admin = lab.make_token("user", "boss", "--admin")
    assert lab("token", "revoke", f"user:{getpass.getuser()}", "--state-dir", lab.state).code == 0
    assert waiting.result().code == 6 and "revoked" in waiting.err
    lab.client = Client(admin)
    assert lab.client.wait(1).job.state == JOB_STATE_CANCELLED
