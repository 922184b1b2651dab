"""Real frameworks, unmodified. Imports are slow, so a job fails first and then runs to its end."""

import shutil
import subprocess

import pytest

from harness import BIN, JOBS, LIMIT_S

WATCHED = ("--gpus", 0, "--hang-timeout", 3)
TWO_RANKS = (*WATCHED, "--nproc-per-node", 2)
HANG = "threading.Event().wait()"
RAISE = 'raise KeyError("label")'


@pytest.fixture(autouse=True)
def scripts(muster):
    shutil.copytree(JOBS / "frameworks", muster.folder, dirs_exist_ok=True)
    muster.env["HF_HUB_OFFLINE"] = "1"


def recovered(muster, faults, *arguments, **env):
    """Run a job through its faults to a healthy attempt, which must raise no alarm."""
    result = muster.run(
        "--max-restarts", len(faults.split()), *arguments, env=env | {"FAULTS": faults}
    )
    assert result.code == 0, result.err
    assert len(result.alarms) == len(faults.split()), result.err
    return result


def assert_hang(muster, result, script, waiting_line):
    hang = result.finding("rank-stuck")
    assert hang["ranks"] == [1]
    assert muster.blamed_lines(hang, "faults.py") == {1: HANG}
    assert muster.blamed_lines(hang, script)[0].startswith(waiting_line)


def assert_crash(muster, result):
    crash = result.finding("rank-crashed")
    assert crash["ranks"] == [1]
    assert muster.blamed_lines(crash, "faults.py") == {1: RAISE}


def test_lightning_hang_is_named(muster):
    result = muster.run(*TWO_RANKS, "lightning_job.py", env={"FAULTS": "hang"})
    assert result.code == 4, result.err
    assert_hang(muster, result, "lightning_job.py", "self.log(")


def test_rank_that_lightning_starts_is_watched_before_it_joins(muster):
    command = ("--exec", "python", "lightning_job.py")
    result = recovered(muster, "raise", *WATCHED, *command, EARLY="1")
    assert_crash(muster, result)
    assert (muster.folder / "trained.ckpt").exists()


def test_accelerate_launch_hang_and_crash_are_named_and_the_restart_trains(muster):
    # Only --multi_gpu makes it start several ranks. The script then chooses the CPU.
    launch = ("accelerate", "launch", "--multi_gpu", "--num_processes=2", "--main_process_port=0")
    result = recovered(muster, "hang raise", *WATCHED, "--exec", *launch, "accelerate_job.py")
    assert_hang(muster, result, "accelerate_job.py", "accelerator.backward(")
    assert_crash(muster, result)
    assert (muster.folder / "trained.pt").exists()


def test_hugging_face_trainer_hang_is_named_and_the_restart_trains(muster):
    result = recovered(muster, "hang", *TWO_RANKS, "trainer_job.py")
    assert_hang(muster, result, "trainer_job.py", "trainer.train()")
    assert (muster.folder / "trained/checkpoint-6").exists()


def test_fsdp_tensor_parallelism_pipelines_and_async_saves_survive_a_busy_rank(muster):
    result = muster.run(*TWO_RANKS, "sharded_job.py", env={"WORK_S": "5"})
    assert (result.code, result.alarms) == (0, []), result.err
    assert (muster.folder / "trained/.metadata").exists()


def test_compiled_model_survives_one_rank_compiling_again(muster):
    # This backend traces as the default one does, and needs no C++ compiler.
    result = muster.run(*TWO_RANKS, "compiled_job.py", "aot_eager")
    assert (result.code, result.alarms) == (0, []), result.err


def test_weights_with_spawned_loader_workers_equal_those_under_torchrun(muster):
    result = muster.run(*TWO_RANKS, "loader_job.py", "watched")
    assert (result.code, result.alarms) == (0, []), result.err
    torchrun = [BIN / "torchrun", "--standalone", "--nproc-per-node=2", "loader_job.py", "plain"]
    subprocess.run(torchrun, cwd=muster.folder, env=muster.env, check=True, timeout=LIMIT_S)
    for rank in (0, 1):
        watched, plain = (muster.folder / f"{name}.{rank}" for name in ("watched", "plain"))
        assert "nan" not in plain.read_text()
        assert watched.read_bytes() == plain.read_bytes()
