"""Other ways to start ranks, and signals on their way to a script."""

import json
import shutil
import signal
import socket

import pytest

from harness import JOBS, wait_for
from muster_analysis.findings.frames import user_frame
from muster_proto.finding_pb2 import Frame

WATCHED = ("--gpus", 0, "--hang-timeout", 3)
TORCHRUN = ("torchrun", "--standalone", "--nproc-per-node", 2)


@pytest.fixture(autouse=True)
def scripts(muster):
    shutil.copytree(JOBS / "frameworks", muster.folder, dirs_exist_ok=True)


@pytest.mark.parametrize(
    "command",
    [("python", "ranks_job.py", "spawn"), (*TORCHRUN, "ranks_job.py")],
    ids=["mp.spawn", "torchrun"],
)
def test_exec_names_a_hang_and_a_crash_and_lets_a_healthy_attempt_finish(muster, command):
    env = {"FAULTS": "hang raise"}
    result = muster.run(*WATCHED, "--max-restarts", 2, "--exec", *command, env=env)
    assert (result.code, sorted(result.alarms)) == (0, ["rank-crashed", "rank-stuck"]), result.err
    hang, crash = result.finding("rank-stuck"), result.finding("rank-crashed")
    assert hang["ranks"] == crash["ranks"] == [1]
    assert muster.blamed_lines(hang, "faults.py") == {1: "threading.Event().wait()"}
    assert muster.blamed_lines(hang, "ranks_job.py") == {0: "dist.all_reduce(torch.ones(4))"}
    assert muster.blamed_lines(crash, "faults.py") == {1: 'raise KeyError("label")'}
    assert muster("logs", "last", "--rank", 1).out == "rank 1 trained\n"
    assert "rank 1 trained" in result.out


def test_script_that_spawns_ranks_on_its_own_port_needs_no_exec(muster):
    env = {"FAULTS": "segfault"}
    result = muster.run(*WATCHED, "--max-restarts", 1, "ranks_job.py", "spawn", env=env)
    assert (result.code, [f["code"] for f in result.findings]) == (0, ["rank-killed"]), result.err
    assert muster.blamed_lines(result.findings[0], "faults.py") == {1: "ctypes.string_at(0)"}
    assert "rank 1 trained" in result.out


def test_module_gets_its_local_rank_its_own_arguments_and_its_own_port(muster):
    muster.script(
        """
        import json

        join(init_method=f"tcp://127.0.0.1:{sys.argv[-1]}", rank=RANK, world_size=2)
        Path(f"arguments.{RANK}").write_text(json.dumps(sys.argv[1:]))
        leave()
        """,
        name="package/train.py",
    )
    with socket.create_server(("127.0.0.1", 0)) as server:
        # To torchrun's parser, --m could be the start of several of its own options.
        own = ["--m", "3", "--", "two words", str(server.getsockname()[1])]
    options = ("--nproc-per-node", 2, "--pass-local-rank", "-m")
    result = muster.run(*WATCHED, *options, "package.train", *own)
    assert (result.code, result.alarms) == (0, []), result.err
    for rank in (0, 1):
        seen = json.loads((muster.folder / f"arguments.{rank}").read_text())
        assert seen == [f"--local_rank={rank}", *own]


def test_rendezvous_and_tee_options_show_one_labelled_rank(muster):
    options = "--rdzv_backend c10d --rdzv_endpoint=localhost:0 --local-ranks-filter 0 --role rank"
    options += " --tee 3 --nproc_per_node=2"
    result = muster.run(*WATCHED, *options.split(), "ranks_job.py")
    assert (result.code, result.alarms) == (0, []), result.err
    assert result.out.splitlines() == ["[rank0]:rank 0 trained"]
    assert muster("logs", "last", "--rank", 0).out == result.out


def test_hang_behind_a_shell_wrapper_is_named(muster):
    command = ("--nproc-per-node", 2, "--no-python", "wrapper.sh", "ranks_job.py")
    result = muster.run(*WATCHED, *command, env={"FAULTS": "hang"})
    assert result.code == 4, result.err
    hang = result.finding("rank-stuck")
    assert hang["ranks"] == [1]
    assert muster.blamed_lines(hang, "faults.py") == {1: "threading.Event().wait()"}


@pytest.mark.parametrize(
    ("ranks", "command"),
    [
        pytest.param(2, "--nproc-per-node 2 checkpoint_job.py", id="script"),
        pytest.param(
            2, "--nproc-per-node 2 --no-python wrapper.sh checkpoint_job.py", id="wrapper"
        ),
        pytest.param(2, "--exec python checkpoint_job.py spawn", id="mp.spawn"),
        pytest.param(
            2, "--exec torchrun --standalone --nproc-per-node 2 checkpoint_job.py", id="torchrun"
        ),
        pytest.param(1, "--exec wrapper.sh checkpoint_job.py alone", id="no-process-group"),
    ],
)
def test_each_signal_reaches_the_checkpoint_handler_once(muster, ranks, command):
    job = muster.start_run(*WATCHED, *command.split())
    notes = [muster.folder / f"signals.{rank}" for rank in range(ranks)]
    muster.wait_for_file(*(f"ready.{rank}" for rank in range(ranks)))
    job.process.send_signal(signal.SIGUSR1)
    wait_for(lambda: all(note.exists() for note in notes), "SIGUSR1 to arrive")
    job.process.send_signal(signal.SIGTERM)
    result = job.result()
    assert (result.code, result.alarms) == (128 + signal.SIGTERM, []), result.err
    for note in notes:
        assert note.read_text().split() == ["SIGUSR1", "SIGTERM", "saved"]


@pytest.mark.parametrize(
    "generated",
    [
        "/tmp/torchinductor_user/l5/module.py",
        "/cache/l5/cl5v5l42agnqekitdmsbyx2aqfptzs2yzpzyquoirbgcj76tw7ds.py",
    ],
)
def test_code_that_torch_compile_generated_is_not_the_users(generated):
    stack = [Frame(file="/home/user/train.py"), Frame(file=generated)]
    assert user_frame(stack) == stack[0]
