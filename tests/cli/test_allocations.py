"""A run under PBS, Grid Engine and LSF gets its own GPUs, and takes their signals as meant."""

import fcntl
import os
import pty
import shlex
import signal
import termios
from pathlib import Path

import pytest

from harness import BIN, wait_for
from muster.runtime.batch import resource_maps
from muster_proto.hardware_pb2 import Gpu

DEPLOY = Path(__file__).parents[2] / "deploy"
HERE = os.uname().nodename
GRID_ENGINE = {"JOB_ID": "7", "SGE_JOB_SPOOL_DIR": "/"}
LSF = {"LSB_JOBID": "7", "LSB_MCPU_HOSTS": f"{HERE} 4"}
TELLS = ("--no-preflight", "--exec", "sh", "-c", 'echo "$CUDA_VISIBLE_DEVICES"')


def program(muster, name, body):
    muster.write(f"bin/{name}", f"#!/bin/sh\n{body}\n").chmod(0o755)
    return {"PATH": f"{muster.folder}/bin:{muster.env['PATH']}"}


@pytest.mark.parametrize(
    ("named", "seen"),
    [({}, "0,1"), ({"CUDA_VISIBLE_DEVICES": "2,3"}, "2,3"), ({"PBS_GPUFILE": "gpus"}, "1,3")],
    ids=["stock OpenPBS", "cgroups hook", "Torque"],
)
def test_the_pbs_example_gets_its_gpus(muster, named, seen):
    example = (DEPLOY / "pbs/train.pbs").read_text()
    assert "place=scatter:exclhost" in example  # or GPUs 0 and 1 might be another job's
    command = shlex.join(["--simulate", str(muster.machine(4)), *TELLS])
    muster.write("job", example.replace("train.py", command))
    muster.write("gpus", f"{HERE}-gpu1\n{HERE}-gpu3\n")
    (muster.folder / ".venv").symlink_to(BIN.parent)
    env = {"PBS_JOBID": "7", "PBS_O_WORKDIR": str(muster.folder), "PBS_TASKNUM": "1"}
    result = muster(env=env | named, prefix=["bash", "job"])
    assert (result.code, result.out.split()) == (0, [seen]), result.err


@pytest.mark.parametrize(
    ("ids", "of_host", "found"),
    [
        ("GPU1 GPU2", "GPU1 GPU2 GPU3 GPU4", None),
        ("GPU1 GPU2", "", None),
        ("1", "", None),
        ("2.000000", "", None),
        ("left right", "left right top", None),
        ("gpu7", "gpu0 gpu7", None),
        ("a0 b0", "", None),
        ("gpu1 gpu2", "gpu0 gpu1 gpu2 gpu3", {1, 2}),
        ("0 2", "", {0, 2}),
        ("GPU-3a GPU-2a", "", {0, 1}),
        ("GPU1 GPU2 GPU3 GPU4", "", {0, 1, 2, 3}),
    ],
)
def test_a_resource_maps_ids_become_gpus_only_on_evidence(ids, of_host, found):
    gpus = [Gpu(index=index, uuid=f"GPU-{3 - index}a") for index in range(4)]
    assert resource_maps.indices(ids.split(), of_host.split(), gpus) == found


def test_the_complex_is_found_among_the_jobs_other_requests():
    others = {"SGE_HGR_gpu_mem": "4", "SGE_HGR_m_mem_free": "1G", "SGE_HGR_gpu": "0.000000"}
    assert resource_maps.granted(others) is None
    for name in ("SGE_HGR_GPU", "SGE_HGR_gpu_card", "SGE_HGR_cuda", "SGE_HGR_NVIDIA_GPUS"):
        assert resource_maps.granted(others | {name: "a b"}) == (name, ["a", "b"])


@pytest.mark.parametrize(
    ("listed", "env", "seen"),
    [
        ("GPU0:SCCcc \\\n   GPU1:SccCC GPU2", {}, ["1"]),
        ("GPU1 GPU2 GPU3", {"CUDA_VISIBLE_DEVICES": "0"}, ["0"]),
        ("GPU1 GPU2 GPU3", {}, []),
    ],
    ids=["from zero", "named by the site", "a guess"],
)
def test_a_grid_engine_job_gets_its_own_gpu_or_is_refused(muster, listed, env, seen):
    host = muster.write("host", f"complex_values   vgpu=1(v0),gpu=3({listed})\n")
    env = env | GRID_ENGINE | {"SGE_HGR_gpu": "GPU1"} | program(muster, "qconf", f"cat {host}")
    result = muster.run("--simulate", muster.machine(3), *TELLS, env=env)
    assert (result.code, result.out.split()) == (0 if seen else 2, seen), result.err
    assert seen or "granted 'GPU1' in SGE_HGR_gpu" in result.err


def start_saving_job(muster, nodes, save_s, **options):
    """On several nodes, node 0 hears its signals through the command that started it."""
    env = LSF | program(muster, "blaunch", 'shift; exec setsid sh -c "$*"')
    env["LSB_MCPU_HOSTS"] += " other 4" * (nodes - 1)
    script = f"""
        trap 'sleep {save_s}; touch saved.$$; exit' INT
        touch running.$$; while :; do sleep 0.05; done
    """
    arguments = ("--no-preflight", "--shutdown-timeout", "1h", "--exec", "sh", "-c", script)
    job = muster.start_run("--gpus", 0, *arguments, env=env, **options)
    wait_for(lambda: len(list(muster.folder.glob("running.*"))) == nodes, "the job to run")
    return job


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_schedulers_sigint_that_comes_twice_leaves_time_to_save(muster, nodes):
    job = start_saving_job(muster, nodes, 1, start_new_session=True)
    job.process.send_signal(signal.SIGINT)
    wait_for(lambda: "stopping the job" in job.err)
    job.process.send_signal(signal.SIGINT)
    assert job.result().code == 130
    assert len(list(muster.folder.glob("saved.*"))) == nodes


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_second_ctrl_c_in_an_allocation_still_hurries(muster, nodes):
    keyboard, terminal = pty.openpty()
    job = start_saving_job(
        muster, nodes, 1000, stdin=terminal, start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )  # fmt: skip
    os.write(keyboard, b"\x03")
    wait_for(lambda: "stopping the job" in job.err)
    os.write(keyboard, b"\x03")
    assert job.result().code == 130
    os.close(keyboard)
    os.close(terminal)
