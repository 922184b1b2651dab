"""`muster run` from the outside: output, signals, restarts, bad input and history."""

import fcntl
import json
import os
import pty
import signal
import socket
import struct
import subprocess
import sys
import termios

import psutil
import pytest

from harness import JOBS, wait_for

# Scripts that leave torch out start quickly.
PLAIN = "import os, signal, subprocess, sys, time\nRANK = int(os.environ['RANK'])\n"
SLEEPER = """
subprocess.run(["setsid", "-f", "sleep", "600"])
open(f"up.{RANK}", "w").close()
time.sleep(600)
"""


def start(muster, source, *options, arguments=(), **popen):
    script = muster.script(source, prelude=PLAIN)
    return muster.start_run("--gpus", 0, *options, script, *arguments, **popen)


def test_a_job_runs_with_its_streams_apart_and_is_found_afterwards(muster):
    source = """
        sys.stdout.buffer.write(b"%d got %r\\xff\\n" % (RANK, sys.argv[1:]))
        print(RANK, os.environ["GREETING"], file=sys.stderr, end="\\r")
        """
    options = "--nproc_per_node=2", "--env", "GREETING=hi $HOME", "--name", "[b]\x1b[2Jx"
    secret = {"API_TOKEN": "hunter2"}
    result = start(muster, source, *options, arguments=["--gpus", "a b"], env=secret).result()

    assert (result.code, result.state, result.alarms) == (0, "succeeded", [])
    assert sorted(result.out.splitlines()) == [f"{n} got ['--gpus', 'a b']\ufffd" for n in "01"]
    assert "1 hi $HOME" in result.err and "2 ranks on the CPU" in result.err
    assert result.report["schema"] == 1 and result.node["gpus"] == [] and result.node["env"] == {}
    kept = [file.read_bytes() for file in (muster.folder / "home").rglob("*") if file.is_file()]
    assert not any(b"hunter2" in content for content in kept)

    listed = muster("ps").out
    assert "[b]x" in listed and "succeeded" in listed and "\x1b" not in listed
    assert muster("status", "last", "--json").json == result.report
    assert "succeeded" in muster("report", "last").out
    assert sorted(muster("logs", "r1").out.splitlines()) == sorted(result.out.splitlines())
    assert muster("logs", "last", "--rank", 1).out.startswith("1 got")
    assert "only ranks 0, 1" in muster("logs", "last", "--rank", 2).err
    assert muster("wait", "last").code == 0


def test_on_a_terminal_ranks_see_one_of_the_same_size(muster):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 30, 123, 0, 0))
    source = """
        print(os.isatty(1), os.isatty(2), os.get_terminal_size(2).columns)
        os.write(2, b"1%\\r2%")
        """
    result = start(muster, source, stderr=terminal).result()
    assert result.out == "False True 123\n"
    shown = b""
    while b"succeeded" not in shown:
        shown += os.read(screen, 4096)
    assert b"1%\r2%" in shown


def test_ranks_get_torchruns_environment_and_the_users_own_sitecustomize(muster):
    muster.write("site/sitecustomize.py", "import os\nos.environ['CHAINED'] = 'yes'")
    source = "import json; print(json.dumps(dict(os.environ)))"
    with socket.create_server(("", 0)) as taken:
        port = taken.getsockname()[1]
        env = {"PYTHONPATH": str(muster.folder / "site")}
        seen = (
            start(muster, source, "--master-port", port, "--max-restarts", 2, env=env).result().json
        )
    assert seen["CHAINED"] == "yes" and seen["MASTER_PORT"] != str(port)
    assert (seen["TORCHELASTIC_RESTART_COUNT"], seen["TORCHELASTIC_MAX_RESTARTS"]) == ("0", "2")
    assert seen["CUDA_VISIBLE_DEVICES"] == "" and "GRPC_ENABLE_FORK_SUPPORT" not in seen


@pytest.mark.parametrize(("launch", "collects"), [([], True), (["--exec", "python"], False)])
def test_a_script_finds_its_collector_and_its_signals_as_it_left_them(muster, launch, collects):
    source = f"""
        import gc, signal
        gc.enable() if {collects} else gc.disable()
        frozen = gc.get_freeze_count()
        import torch._dynamo
        print(gc.isenabled(), gc.get_freeze_count() <= frozen, signal.pthread_sigmask(0, []))
    """
    result = muster.run("--gpus", 0, *launch, muster.script(source, prelude=""))
    assert result.out == f"{collects} True set()\n", result.err


def test_a_group_can_be_destroyed_at_exit(muster):
    source = """
        import atexit
        atexit.register(lambda: print(dist.is_initialized()))
        atexit.register(dist.destroy_process_group)
        join()
    """
    assert muster.job(source, ranks=1).out == "False\n"


def test_restarts_follow_a_hang_and_a_crash_until_they_run_out(muster):
    source = """
        mark("tries")
        if ATTEMPT == 0:
            join()
            dist.barrier() if RANK else dist.all_reduce(torch.ones(1))
        sys.exit(ATTEMPT)
        """
    result = muster.job(source, "--max-restarts", 2)
    assert result.code == 1
    assert [a["outcome"] for a in result.report["attempts"]] == ["hung", "failed", "failed"]
    assert [(f["attempt"], f["code"]) for f in result.findings] == [
        (1, "collective-mismatch"), (2, "rank-crashed"), (3, "rank-crashed"),
    ]  # fmt: skip


def test_the_time_limit_ends_a_job_and_does_not_restart_it(muster):
    result = start(muster, SLEEPER, "--time", "4s", "--max-restarts", 1).result()
    assert (result.code, result.state, len(result.report["attempts"])) == (5, "timed-out", 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_leaves_nothing_running(muster, number):
    source = "print('last words', flush=True)\n" + SLEEPER
    job = start(muster, source, "--nproc-per-node", 2, "--max-restarts", 1)
    muster.wait_for_file("up.0", "up.1")
    job.process.send_signal(number)
    result = job.result()
    if number == signal.SIGKILL:
        wait_for(lambda: not muster.processes(), "the job to end")
    else:
        assert (result.code, result.state) == (128 + number, "cancelled")
    assert muster("wait", "last").code == 128 + number
    assert muster("logs", "last").out.count("last words") == 2


@pytest.mark.parametrize("stderr", [subprocess.DEVNULL, subprocess.STDOUT], ids=["|", "|&"])
def test_a_script_that_prints_for_ever_ends_when_its_reader_does(muster, stderr):
    script = muster.script("while True: print('line')", prelude="")
    options = "--gpus", 0, "--exec", "python", script
    job = muster.start_run(*options, stdout=subprocess.PIPE, stderr=stderr)
    with job.process.stdout as pipe:
        assert b"line\n" in iter(pipe.readline, b"")
    result = job.result()
    assert (result.code, result.state) == (1, "failed")


def test_under_nohup_a_hangup_leaves_the_job_running(muster):
    job = muster.start_job('mark("up"), until("go")', ranks=1, prefix=["nohup"])
    muster.wait_for_file("up.0")
    job.process.send_signal(signal.SIGHUP)
    assert muster("status", "last", "--json").json["job"]["state"] == "running"
    muster.write("go", "")
    assert job.result().code == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_during_a_hung_probe_leaves_nothing_running(muster, number):
    machine = muster.machine(2, [{"kind": "p2p-hang", "pairs": [[0, 1]]}])
    job = muster.start("doctor", "--simulate", machine)
    wait_for(lambda: "probing GPUs 0↔1" in job.err, "the probe")
    job.process.send_signal(number)
    assert job.result().code == (130 if number == signal.SIGINT else -number)
    wait_for(lambda: not muster.processes(), "the probe to end")


def test_a_second_ctrl_c_ends_the_grace_period(muster):
    source = "signal.signal(signal.SIGINT, lambda *_: open('heard', 'w').close())\n" + SLEEPER
    job = start(muster, source, "--shutdown-timeout", "1h")
    muster.wait_for_file("up.0")
    job.process.send_signal(signal.SIGINT)
    muster.wait_for_file("heard")
    job.process.send_signal(signal.SIGINT)
    assert job.result().code == 130


def test_a_killed_shim_fails_the_job_and_leaves_nothing_running(muster):
    job = start(muster, SLEEPER)
    muster.wait_for_file("up.0")
    (shim,) = psutil.Process(job.process.pid).children()
    shim.kill()
    assert (job.result().code, job.result().alarms) == (1, ["launch-failed"])


def test_a_running_job_shows_its_stacks_and_logs_and_can_be_cancelled(muster):
    job = start(muster, "print('hello')\n" + SLEEPER, "--nproc-per-node", 2)
    muster.wait_for_file("up.0", "up.1")
    follower = muster.start("logs", "last", "-f")
    assert [j["state"] for j in muster("ps", "--json").json["jobs"]] == ["running"]
    (stack,) = muster("stacks", "last", "--json").json["stacks"]
    assert stack["ranks"] == [0, 1] and stack["frames"][-1]["file"].endswith("train.py")
    assert muster("cancel", "last").code == 0
    assert (job.result().code, job.result().state) == (7, "cancelled")
    assert follower.result().out.count("hello") == 2


def test_a_home_that_cannot_be_written_does_not_fail_the_job(muster):
    home = muster.write("not-a-folder", "")
    result = start(muster, "print('ran')", env={"MUSTER_HOME": str(home)}).result()
    assert (result.code, result.out) == (0, "ran\n") and "will not be kept" in result.err


def test_a_dry_run_prints_a_command_that_works_and_starts_nothing(muster):
    script = muster.script("open('ran', 'w').close()", "my train.py", PLAIN)
    result = muster("run", "--gpus", 0, "--dry-run", script)
    assert result.code == 0 and not (muster.folder / "ran").exists()
    subprocess.run(result.out, shell=True, cwd=muster.folder, check=True, capture_output=True)
    assert (muster.folder / "ran").exists()


def fake_python(muster, torch_version):
    """An interpreter of its own, with no torch or with one that only has a version."""
    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", muster.folder / "env"], check=True
    )
    if torch_version:
        (site,) = muster.folder.glob("env/lib/*/site-packages")
        muster.write(site / "torch/__init__.py", "")
        muster.write(site / "torch/version.py", f"__version__ = '{torch_version}'")
    return muster.folder / "env/bin/python"


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["absent.py"], 2, "no script absent.py"),
        ([], 2, "name a script"),
        (["--gpsu", "2", "train.py"], 2, "--gpus"),
        (["--python", "/absent/python", "train.py"], 2, "no interpreter"),
        (["--python", "/bin/false", "train.py"], 2, "not a working Python"),
        (["--exec", "absent-launcher"], 2, "no program absent-launcher"),
        (["--report", "absent/r.json", "train.py"], 2, "no folder absent"),
        (["machine.yaml"], 2, "`muster submit` takes"),
        ([JOBS / "frameworks/wrapper.sh"], 2, "put --no-python before it"),
        (["--simulate", "train.py", "train.py"], 2, "train.py"),
        (["--simulate", "machine.yaml", "--gpus", "3", "train.py"], 3, "needs 3 GPUs"),
    ],
)
def test_bad_input_gets_one_message_before_any_rank_starts(muster, arguments, code, words):
    muster.script("open('ran', 'w')", prelude="")
    muster.machine(2)
    result = muster("run", *arguments)
    assert (result.code, result.out) == (code, "")
    assert words in result.err and "Traceback" not in result.err
    assert not (muster.folder / "ran").exists()


@pytest.mark.parametrize(("version", "words"), [(None, "has no torch"), ("1.9.1", "too old")])
def test_an_interpreter_without_a_usable_torch_is_refused(muster, version, words):
    result = muster("run", "--python", fake_python(muster, version), JOBS / "job.py")
    assert result.code == 2 and words in result.err


def test_an_active_environment_without_torch_gives_way_to_musters_own(muster):
    env = {"VIRTUAL_ENV": str(fake_python(muster, None).parents[1])}
    result = muster("run", "--gpus", 0, "--dry-run", "--json", JOBS / "job.py", env=env)
    assert os.path.dirname(result.json["attempts"][0]["nodes"][0]["command"][0]) == os.path.dirname(
        sys.executable
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"schema": 1, "job": {"id', "cut short"),
        ('{"schema": 2, "job": {}}', "newer Muster"),
        ('{"schema": 1, "job": {}, "findings": 3}', "damaged"),
        ("[1]", "not the report"),
    ],
)
def test_a_file_that_is_no_report_gets_a_clear_message(muster, content, words):
    result = muster("report", muster.write("r.json", content))
    assert result.code == 2 and words in result.err


def test_a_report_of_the_first_schema_opens_whole_and_its_text_stays_text(muster):
    saved = JOBS.parent / "fixtures/report-schema-1.json"
    reopened = muster("report", saved, "--json").json

    def within(old, new):
        if isinstance(old, dict):
            return all(within(value, new[key]) for key, value in old.items())
        if isinstance(old, list):
            return len(old) == len(new) and all(map(within, old, new))
        return old == new

    assert within(json.loads(saved.read_text()), reopened)
    assert muster("report", saved, "-o", "page.html").code == 0
    page = (muster.folder / "page.html").read_text()
    assert "&lt;b&gt;" in page and "<b>demo" not in page and "p2p-hang" in page
