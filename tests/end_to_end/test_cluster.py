"""A real coordinator and real workers on loopback."""

import signal
import sys
import time

import psutil
import pytest

from harness import wait_for
from lab import is_alive, kill, kill_node
from muster import Client
from muster_proto import job_pb2


def test_a_spec_runs_in_the_submitters_folder_and_environment(lab, muster):
    lab.start_worker("cpu")
    source = """
        import os, sys
        names = "SECRET", "NCCL_P2P_DISABLE", "SSH_AUTH_SOCK", "MUSTER_TOKEN"
        print(os.environ["RANK"], os.getcwd(), sys.argv[1:], [os.environ.get(n) for n in names])
        """
    muster.script(source, "work/train.py", prelude="")
    spec = muster.write(
        "job.yaml",
        """
        script: train.py
        args: ["$(touch x); y", 007]
        workdir: work
        nproc_per_node: 2
        time: 1:30:00
        env: {NCCL_P2P_DISABLE: 1}
        output: job-%j.log
        """,
    )
    job = lab.submit(
        "--name", "mine", spec, env={"SECRET": "hunter2", "SSH_AUTH_SOCK": "/x"}, umask=0o027
    )
    result = lab.wait(job)
    assert (job, result.code, result.report["job"]["name"]) == ("1", 0, "mine")
    line = f"1 {muster.folder}/work ['$(touch x); y', '007'] ['hunter2', '1', None, None]\n"
    assert lab("logs", job, "--rank", 1).out == line
    assert len(lab("logs", "last", "--tail", 1).out.splitlines()) == 1
    assert (muster.folder / "work/job-1.log").read_text().count("hunter2") == 2
    assert (muster.folder / "work/job-1.log").stat().st_mode & 0o777 == 0o640
    assert "mine" in lab("ps").out
    files = [*lab.state.glob("muster.db*")]
    wait_for(
        lambda: not any(b"SECRET=hunter2" in file.read_bytes() for file in files), "its erasure"
    )

    words = {"_MUSTER_COMPLETE": "bash_complete", "COMP_WORDS": "muster logs ", "COMP_CWORD": "2"}
    assert "plain,1" in muster(env=words).out.split()


def test_jobs_wait_with_a_reason_take_their_turn_and_never_share_a_gpu(lab, muster):
    lab.start_worker("a", muster.machine(3, p2p="none"))
    first, second = lab.hold("--gpus", 2), lab.hold("--gpus", 1)
    assert sorted(f"{lab.started(first)[1]},{lab.started(second)[1]}".split(",")) == ["0", "1", "2"]
    large, dependent = lab.hold("--gpus", 3), lab.hold("--gpus", 0, "--after", first)
    doomed = lab.hold("--gpus", 0, "--after", second)
    wait_for(lambda: lab.info(large)["activity"].startswith("waiting for 3 GPUs"), "a reason")
    wait_for(lambda: lab.info(dependent)["activity"] == f"waiting for job {first} to succeed")
    for options, words in (
        (["--gpus", 4], "4 GPUs"),
        (["--gpu-model", "H100"], "h100"),
        (["--node", "z"], "no node z"),
    ):
        refused = lab("submit", *options, "hold.py")
        assert (refused.code, refused.out) == (3, "") and words in refused.err

    assert lab("cancel", second).code == 0
    assert (lab.wait(second).code, lab.wait(doomed).alarms) == (7, ["dependency-failed"])
    lab.release()
    assert [lab.wait(job).code for job in (first, large, dependent)] == [0, 0, 0]


def test_a_rehearsal_that_hangs_holds_up_only_its_own_gpus(lab, muster):
    hang = {"kind": "collective-hang", "min_gpus": 2}
    lab.start_worker("a", muster.machine(4, p2p="none", faults=[hang]))
    stuck = lab.client.submit("true", exec=True, gpus=2, workdir=muster.folder)
    wait_for(lambda: "rehearsing" in lab.info(stuck).get("activity", ""))
    others = [lab.hold("--gpus", 1) for _ in range(2)]
    assert sorted(lab.started(job)[1] for job in others) == ["2", "3"]
    assert lab.info(stuck)["state"] == "preflight"


@pytest.mark.parametrize("swept", [False, True])
def test_jobs_on_one_gpu_each_import_torch_once_for_all_their_rehearsals(lab, muster, swept):
    lab.start_worker("a", muster.machine(3, p2p="none"))
    python = muster.write(
        "python",
        f"""\
        #!/bin/sh
        [ "$3" = rehearsal ] && echo >> imports && until [ -e go ]; do sleep 0.05; done
        exec {sys.executable} "$@"
        """,
    )
    python.chmod(0o755)
    options = {"exec": True, "gpus": 1, "python": str(python), "workdir": muster.folder}
    for extra in [{"sweep": {"n": [1, 2, 3]}}] if swept else [{}] * 3:
        lab.client.submit("true", "{n}", **options, **extra)
    jobs = [job.id for job in lab.client.jobs()]
    wait_for(lambda: all("rehearsing" in lab.info(job).get("activity", "") for job in jobs))
    lab.release()
    attempts = [lab.wait(job).report["attempts"][0] for job in jobs]
    rehearsed = [(each["gpus"], each["outcome"]) for a in attempts for each in a["rehearsals"]]
    assert sorted(rehearsed) == [([gpu], "passed") for gpu in range(3)]
    assert (muster.folder / "imports").read_text() == "\n"


def test_the_python_client_follows_a_hang_across_two_nodes(lab, muster, monkeypatch):
    faulty = [{"kind": "p2p-corrupt", "pairs": [[0, 1]]}]
    lab.start_worker("a", muster.machine(2, name="a.yaml"))
    lab.start_worker("b", muster.machine(2, faulty, name="b.yaml"))
    # An idle node is probed before any job needs it.
    wait_for(lambda: [f["code"] for f in lab.node("b")["findings"]] == ["p2p-corrupt"], "the probe")
    script = muster.script(
        "join()\nmark('up')\nuntil('go')\nRANK == 3 or dist.all_reduce(torch.ones(1))\nleave()"
    )
    monkeypatch.chdir(muster.folder)
    with Client(lab.token) as client:
        env = {name: muster.env[name] for name in ("PYTHONPATH", "TEST_TAG")}
        job = client.submit(script, gpus=2, nnodes=2, env=env)
        muster.wait_for_file(*(f"up.{rank}" for rank in range(4)))
        assert sorted(rank for stack in client.stacks(job) for rank in stack.ranks) == [0, 1, 2, 3]
        lab.release()
        report = client.wait(job)
    assert report.job.state == job_pb2.JOB_STATE_HUNG
    verdict = report.findings[0]
    assert (verdict.code, list(verdict.ranks), verdict.node) == ("collective-mismatch", [3], "b")
    assert [node.env["NCCL_P2P_DISABLE"] for node in report.attempts[0].nodes] == ["1", "1"]


def test_the_rehearsal_across_nodes_names_the_one_at_fault(lab, muster):
    fault = {"kind": "collective-error", "min_gpus": 2, "message": "strange trouble"}
    lab.start_worker("a", muster.machine(1, [fault], name="a.yaml"))
    lab.start_worker("b", muster.machine(1, name="b.yaml"))
    result = lab.wait(lab.submit("--nnodes", 2, muster.script("open('ran', 'w')", prelude="")))
    assert (result.code, result.finding("rehearsal-failed")["node"]) == (3, "a")
    assert not (muster.folder / "ran").exists()


def test_a_job_outlives_both_daemons_and_is_adopted_with_its_log_and_its_code(lab, muster):
    lab.start_worker("a")
    job, queued = lab.hold(), lab.hold("--after", 1)
    pid, _ = lab.started(job)
    follower = muster.start("logs", job, "-f")
    wait_for(lambda: follower.out == "before\n", "the first line")

    kill(lab.workers["a"])
    wait_for(lambda: "silent" in lab.info(job)["activity"], "the worker to be missed")
    later = time.monotonic() + 8  # well past the node timeout
    wait_for(lambda: time.monotonic() > later)
    assert lab.info(job)["state"] == "running"
    kill(lab.coordinator)
    assert lab("ps").code == 6 and is_alive(pid)
    lab.release(9)
    wait_for(lambda: not is_alive(pid), "the job to end unwatched")
    lab.start_coordinator()
    lab.start_worker("a")

    result = lab.wait(job)
    assert (result.code, len(result.report["attempts"])) == (1, 1)
    assert "code 9" in result.findings[0]["summary"]
    assert follower.result().out == "before\nafter\n"
    assert f"job {job}: attempt 1 ended: exit code 9" in lab.workers["a"].err
    assert lab.wait(queued).code == 7


def test_a_node_whose_kernel_alone_answers_is_given_up_at_the_busy_timeout(lab, muster):
    lab.start_worker("a")
    job = lab.hold("--busy-timeout", 1)
    lab.started(job)
    frozen = [psutil.Process(lab.workers["a"].process.pid)]
    frozen += frozen[0].children(recursive=True)
    for process in frozen:
        process.suspend()
    result = lab.wait(job)
    for process in frozen:
        process.resume()
    assert "though its kernel answers" in result.finding("node-lost")["summary"]


def test_a_stop_waits_for_a_dead_worker_whose_shim_lives_and_takes_the_real_result(lab, muster):
    lab.start_worker("a")
    limited, cancelled = lab.hold("--time", 6), lab.hold()
    finished, _ = lab.started(limited)
    lab.started(cancelled)
    kill(lab.workers["a"])
    lab.release()
    wait_for(lambda: not is_alive(finished), "the job to end unwatched")
    lab.client.cancel(cancelled)
    wait_for(lambda: "stops when" in lab.info(limited)["activity"], "the time limit")
    assert lab.info(cancelled)["state"] == "running"
    lab.client.cancel(cancelled)
    assert lab.wait(cancelled).code == 7
    lab.start_worker("a")
    assert (lab.wait(limited).code, lab.wait(limited).alarms) == (0, [])
    assert lab("logs", limited).out == "before\nafter\n"


def test_an_output_file_that_blocks_does_not_keep_a_cancelled_job(lab, muster):
    lab.start_worker("a")
    # The process that writes the file stands still, as it would on a dead mount.
    source = """
        import psutil
        (writer,) = set(psutil.Process().parent().children()) - {psutil.Process()}
        writer.suspend()
        open("up", "w")
        print("x" * 2_000_000)
        """
    script = muster.script(source, prelude="")
    job = lab.submit("--output", "out.log", "--exec", "python", script)
    muster.wait_for_file("up")
    lab.client.cancel(job)
    assert lab.wait(job).code == 7


def test_an_adopted_job_is_still_watched_and_hears_each_signal_once(lab, muster):
    lab.start_worker("a")
    source = """
        signal.signal(signal.SIGUSR1, lambda *_: mark("heard"))
        join()
        mark("up")
        until("go")
        dist.barrier() if RANK else dist.all_reduce(torch.ones(1))
        """
    job = lab.submit("--nproc-per-node", 2, muster.script(source))
    muster.wait_for_file("up.0", "up.1")
    lab.client.signal(job, signal.SIGUSR1)
    muster.wait_for_file("heard.0", "heard.1")
    lab.workers["a"].process.terminate()
    assert lab.workers["a"].process.wait() == 0
    lab.start_worker("a")
    lab.release()
    assert lab.wait(job).alarms == ["collective-mismatch"]
    assert (muster.folder / "heard.0").read_text() == "x\n"


def test_a_dead_nodes_job_restarts_elsewhere_if_it_may(lab, muster):
    for name in "ab":
        lab.start_worker(name, muster.machine(1))
    job = lab.hold("--max-restarts", 1)
    kill_node(lab, "a", lab.started(job)[0])
    pid, _ = lab.started(job, attempt=1)
    assert lab.node("a")["state"] == "down"
    kill_node(lab, "b", pid)
    result = lab.wait(job)
    assert (result.code, result.alarms) == (1, ["node-lost", "node-lost"])
    assert [a["nodes"][0]["name"] for a in result.report["attempts"]] == ["a", "b"]


def test_a_drained_gpu_stays_out_through_restarts_and_muster_run_keeps_off_it(lab, muster):
    machine = muster.machine(2, p2p="none")
    lab.start_worker("a", machine)
    assert lab("drain", "a:0", "--reason", "loud fan").code == 0
    assert lab("drain", "a:5").code == 2
    kill(lab.coordinator)
    kill(lab.workers["a"])
    lab.start_coordinator()
    lab.start_worker("a", machine)
    assert "loud fan" in lab("nodes").out
    job = lab.hold("--gpus", "1:2")
    assert lab.started(job)[1] == "1"
    lab.release()
    lab.wait(job)

    def outside():
        run = "run", "--simulate", machine, "--gpus", "1:2", "--no-preflight", "--dry-run", "--json"
        return muster(*run, "hold.py").json["attempts"][0]["nodes"][0]["gpus"]

    wait_for(lambda: outside() == [1], "the quarantine to be honoured")
    assert lab("drain", "a").code == 0
    waiting = lab.hold("--gpus", 2)
    wait_for(lambda: "drained" in lab.info(waiting)["activity"], "a reason")
    assert lab("resume", "a").code == 0
    assert lab.wait(waiting).node["gpus"] == [0, 1]


def test_a_node_that_cannot_read_the_script_is_skipped_and_says_so(lab, muster):
    lab.start_worker("a")
    assert lab("drain", "a").code == 0
    script = muster.script("", prelude="")
    job = lab.submit(script)
    script.unlink()
    assert lab("resume", "a").code == 0
    result = lab.wait(job)
    assert result.code == 3 and f"cannot read {script}" in result.finding("node-unfit")["summary"]
