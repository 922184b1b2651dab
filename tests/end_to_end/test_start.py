"""torchrun loads early and with little of torch, and no script can tell."""

import json
import subprocess

import pytest

from harness import BIN, JOBS

# What a rank finds at its first line, and what its torchrun has loaded.
LOOK = """
    import sys
    loaded = "torch" in sys.modules
    import json, os, socket
    socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))).close()
    seen = {"torch": loaded, "env": dict(os.environ), "argv": sys.argv, "torchrun": os.getppid()}
    json.dump(seen, open(f"seen{os.environ['RANK']}.json", "w"))
"""
# Notes each start of a torchrun, and whether it goes on to load all of torch.
SPY = """
    import os, sys
    def note(what):
        with open("launchers", "a") as file:
            print(os.getpid(), what, file=file)
    if "launcher" in sys.orig_argv:
        note("started")
        def hook(event, args):
            if event == "import" and args[0] == "torch.nn":
                note("whole")
            if event == "ctypes.dlopen" and "global_deps" in str(args[0]) and "BREAK" in os.environ:
                if "torch" not in sys.modules:
                    raise OSError("a library is missing")
        sys.addaudithook(hook)
"""


@pytest.fixture
def spied(muster):
    muster.env["PYTHONPATH"] = f"{muster.write('spy/sitecustomize.py', SPY).parent}:{JOBS}"
    muster.write("look.py", LOOK)
    return muster


def notes(muster):
    return [line.split() for line in (muster.folder / "launchers").read_text().splitlines()]


def seen(muster, rank=0):
    return json.loads((muster.folder / f"seen{rank}.json").read_text())


def test_a_rank_starts_as_it_does_under_torchrun(spied):
    options = ["--nproc-per-node=2", "--role=trainer", "look.py", "--lr", "1"]
    torchrun = [BIN / "torchrun", "--standalone", *options]
    subprocess.run(torchrun, cwd=spied.folder, env=spied.env, check=True, capture_output=True)
    theirs = seen(spied, 1)

    assert spied.run("--gpus=0", *options).code == 0
    ours = seen(spied, 1)
    assert notes(spied) == [[str(ours["torchrun"]), "started"]]
    assert (ours["torch"], ours["argv"]) == (False, theirs["argv"])
    assert theirs["env"].keys() <= ours["env"].keys()
    changed = {name for name, value in theirs["env"].items() if ours["env"][name] != value}
    of_each_run = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_RUN_ID"}
    assert changed <= {*of_each_run, "PYTHONPATH"}


def test_a_torchrun_that_was_started_on_a_wrong_guess_is_not_used(spied):
    result = spied.run("--gpus=0", "look.py", env={"PET_SHUTDOWN_TIMEOUT": "7"})
    assert result.code == 0
    assert notes(spied)[-1] == [str(seen(spied)["torchrun"]), "started"]
    assert "Traceback" not in result.err


@pytest.mark.parametrize(
    ("options", "env"),
    [
        ([], {"BREAK": "1"}),
        ([], {"MUSTER_WHOLE_TORCH": "1"}),
        (["--logs-specs=default"], {}),
        ([], {"LOGLEVEL": "INFO"}),
    ],
)
def test_torchrun_gets_all_of_torch_where_it_needs_it(spied, options, env):
    result = spied.run("--gpus=0", *options, "look.py", env=env)
    assert (result.code, "Traceback" in result.err) == (0, False)
    assert notes(spied)[-1] == [str(seen(spied)["torchrun"]), "whole"]
    assert "MUSTER_WHOLE_TORCH" not in seen(spied)["env"]
    assert ("Starting worker group" in result.err) == ("LOGLEVEL" in env)


def test_the_slim_torchrun_serves_every_other_option_and_needs_no_plugin(spied):
    spied.write("spy/plugin.py", "import torch.nn")
    spied.write("spy/plugin-1.dist-info/METADATA", "Name: plugin\nVersion: 1\n")
    spied.write("spy/plugin-1.dist-info/entry_points.txt", "[torchrun.handlers]\nx = plugin:x\n")
    source = """
        from torch.distributed.elastic import control_plane, timer
        from torch.distributed.elastic.multiprocessing.errors import record

        print("kept", "dropped", sep="\\n", flush=True)
        print("kept too", file=sys.stderr)
        timer.configure(timer.FileTimerClient(os.environ["TORCHELASTIC_TIMER_FILE"]))
        with control_plane.worker_main(), timer.expires(after=600):
            record(int)("no number")
    """
    options = [
        "--log-dir=logs", "--tee=3", "--redirects=3", "--local-ranks-filter=0", "--role=trainer",
        "--duplicate-stdout-filters=kept", "--duplicate-stderr-filters=too",
        "--event-log-handler=console", "--virtual-local-rank",
    ]  # fmt: skip
    env = {
        "TORCHELASTIC_ENABLE_FILE_TIMER": "1",
        "TORCHELASTIC_TIMER_FILE": "timer",
        "TORCHELASTIC_HEALTH_CHECK_PORT": "0",
        "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "<${role_name}>",
        "TORCH_WORKER_SERVER_SOCKET": "control",
    }
    result = spied.job(source, *options, ranks=1, env=env)
    assert [what for _, what in notes(spied)] == ["started"]
    assert (result.code, result.alarms) == (1, ["rank-crashed"]), result.err
    assert result.out == "<trainer>kept\n<trainer>dropped\n"
    assert "plugin.py" not in result.err and "launcher.py" not in result.err
    [error_file] = spied.folder.glob("logs/**/error.json")
    assert "no number" in error_file.read_text()
    kept = {path.name: path.read_text() for path in spied.folder.glob("logs/**/filtered_*")}
    assert kept == {
        "filtered_stdout.log": "<trainer>kept\n",
        "filtered_stderr.log": "<trainer>kept too\n",
    }


def test_a_restart_gets_the_torchrun_that_was_loaded_during_the_wait(spied):
    source = """
        import json
        join()
        if ATTEMPT:
            json.dump({"torchrun": os.getppid()}, open(f"seen{RANK}.json", "w"))
        elif RANK == 0:
            dist.barrier()
        else:
            while open("launchers").read().count("started") < 2:
                time.sleep(0.02)
            dist.all_reduce(torch.ones(1))
    """
    assert spied.job(source, "--max-restarts=1").code == 0
    assert notes(spied)[1:] == [[str(seen(spied)["torchrun"]), "started"]]


def test_bad_input_leaves_nothing_of_the_head_start(muster):
    result = muster("run", "--gpus=0", "missing.py")
    assert (result.code, result.err.count("\n")) == (2, 1)
    assert not muster.processes()


@pytest.mark.parametrize(("whole", "loaded"), [("", "False"), ("1", "True")])
def test_preflight_leaves_out_the_meta_kernels_and_the_rest_of_torch_still_loads(whole, loaded):
    source = """if True:
        from muster_worker.programs import slim_torch
        slim_torch.load_for_preflight()
        import torch, torch._decomp, torch._dynamo
        print(hasattr(torch._meta_registrations, "register_meta"), torch.ones(3).sum().item())
        """
    env = {"MUSTER_WHOLE_TORCH": whole}
    said = subprocess.check_output([BIN / "python", "-c", source], env=env, text=True)
    assert said.split() == [loaded, "3.0"]
