"""Jobs under Debian's Slurm, on simulated GPUs."""

import contextlib
import json
import shutil
import time

import pytest

from harness import BIN, wait_for
from system.schedulers_bed import DEPLOY, Slurm

pytestmark = pytest.mark.system

TELLS = """
    from lightning.fabric.plugins.environments import SLURMEnvironment
    join()
    slurm = SLURMEnvironment()
    tell("saw", RANK, slurm.global_rank(), slurm.local_rank(), slurm.node_rank(),
         slurm.world_size(), os.environ["CUDA_VISIBLE_DEVICES"])
    slurm.validate_settings(num_devices=2, num_nodes=2)
    leave()
"""
SAVES = """
    def save(*_):
        mark("saving")
        burn(3)  # longer than the grace of a rank whose peer has failed
        mark("saved")
        sys.exit(0)
    signal.signal(signal.SIGUSR1, lambda *_: mark("warned"))
    signal.signal(signal.SIGTERM, save)
    join()
    subprocess.run(["setsid", "-f", "sleep", "1000"])
    mark("running")
    until("never")
"""


@pytest.fixture
def slurm(muster):
    with contextlib.closing(Slurm(muster.folder, muster.env)) as site:
        yield site


def marks(muster, name):
    return [file.read_text().count("x") for file in sorted(muster.folder.glob(f"{name}.*"))]


def seen(output):
    return sorted(line.split()[1:] for line in output.splitlines() if line.startswith("saw"))


def test_the_example_job_keeps_to_its_gpus_and_lightning_sees_its_ranks(muster, slurm):
    holder = slurm.submit("-w n1 --gres=gpu:1", "sleep 1000")
    wait_for(lambda: slurm(f"squeue -h -j {holder} -o %T") == "RUNNING")
    muster.script(TELLS)
    machine = muster.machine(4, [{"kind": "p2p-hang", "pairs": [[0, 2], [0, 3]]}])
    example = (DEPLOY / "slurm/train.sbatch").read_text()
    muster.write("job", example.replace("muster run", f"muster run --simulate {machine}"))
    state, _, output = slurm.ending(job := slurm("sbatch --parsable job"))
    assert state == "COMPLETED" and "warning[" not in output and "as open as" not in output, output
    assert seen(output) == [
        ["0", "0", "0", "0", "4", "1,2"],
        ["1", "1", "1", "0", "4", "1,2"],
        ["2", "2", "0", "1", "4", "0,1"],
        ["3", "3", "1", "1", "4", "0,1"],
    ]
    assert (muster.folder / f"report-{job}.html").exists()
    slurm(f"scancel {holder}")


def test_a_hang_across_nodes_is_named_and_is_the_jobs_exit_code(muster, slurm):
    script = muster.script("""
        join()
        if RANK == 1:
            time.sleep(1000)
        dist.barrier()
    """)
    job = slurm.submit("-N2", f"srun -K muster run --hang-timeout 3 --report r.json {script}")
    state, code, output = slurm.ending(job)
    stuck = json.loads((muster.folder / "r.json").read_text())["findings"][0]
    assert (state, stuck["code"], stuck["ranks"], stuck["node"]) == (
        "FAILED",
        "rank-stuck",
        [1],
        "n2",
    )
    assert code in (4, 128 + 9, 128 + 15), output  # -K kills the task that is slower to exit
    assert output.count("as open as") == 1


@pytest.mark.parametrize(
    ("asked", "second"),
    [("--ntasks-per-node=2 --gpus-per-task=1 -c2", [0, 1]), ("--ntasks=3 --gpus=3", [0])],
)
def test_a_task_for_each_gpu_gets_the_right_line_and_a_bare_run_copes(muster, slurm, asked, second):
    muster.script("")
    run = f"muster run --no-preflight --simulate {muster.machine(4)} --report r.json train.py"
    job = slurm.submit(f"-N2 {asked}", f"srun {run}; echo code $?; {run}")
    state, _, output = slurm.ending(job)
    assert state == "COMPLETED" and "code 2" in output, output
    assert output.count(f"srun --nodes=2 --ntasks=2 --ntasks-per-node=1 {run}") == 1
    nodes = json.loads((muster.folder / "r.json").read_text())["attempts"][0]["nodes"]
    assert [(node["name"], node["gpus"]) for node in nodes] == [("n1", [0, 1]), ("n2", second)]


@pytest.mark.parametrize(
    ("asked", "settings", "seen_by_ranks"),
    [
        ("--ntasks=1 --cpus-per-task=2 --hint=nomultithread", "", [["2", "2"]]),
        ("--nodes=2 --cpus-per-task=2 --hint=nomultithread", "", [["2", "2"]] * 2),
        ("--nodes=1 --ntasks=2 --threads-per-core=1", "", [["2"]]),
        ("--gpus=1 --cpus-per-gpu=2", "TaskPluginParam=threads", [["2", "2"]]),
        ("--ntasks=1 --cpus-per-task=1", "", [["1", "1"]]),
    ],
    ids=["hint", "two nodes", "two tasks", "the site binds", "no more than its own"],
)
def test_ranks_get_the_allocations_cpus(muster, asked, settings, seen_by_ranks):
    tell = "echo saw $(env -u OMP_NUM_THREADS nproc) $SLURM_CPUS_PER_TASK $SLURM_CPUS_PER_GPU"
    run = f"muster run --no-preflight --gpus 0 --exec sh -c '{tell}'"
    with contextlib.closing(Slurm(muster.folder, muster.env, settings)) as slurm:
        state, _, output = slurm.ending(slurm.submit(asked, run))
    assert (state, seen(output)) == ("COMPLETED", seen_by_ranks), output


def test_a_users_own_gpus_and_any_node_as_the_endpoint_are_honoured(muster, slurm):
    line = "--nnodes 2 --rdzv_backend c10d --rdzv_endpoint 10.77.0.3:29500 --no-preflight --dry-run"
    run = f"CUDA_VISIBLE_DEVICES=1 muster run --simulate {muster.machine(4)} {line} train.py"
    muster.script("")
    state, _, output = slurm.ending(slurm.submit("-N2 --gres=gpu:2", run))
    commands = [line.split() for line in output.splitlines() if "torch.distributed.run" in line]
    assert (state, [words[0] for words in commands]) == (
        "COMPLETED",
        ["CUDA_VISIBLE_DEVICES=1"] * 2,
    ), output


@pytest.mark.parametrize(
    ("nodes", "launch", "warning"),
    [(2, "srun", ""), (2, "exec", "--full"), (1, "exec", "--batch"), (1, "", "")],
)
def test_a_warning_and_a_cancel_reach_each_rank_once_with_time_to_save(
    muster, slurm, nodes, launch, warning
):
    options = f"--no-preflight --nproc-per-node {2 // nodes} --report r.json"
    job = slurm.submit(f"-N{nodes}", f"{launch} muster run {options} {muster.script(SAVES)}; true")
    muster.wait_for_file("running.0", "running.1")
    slurm(f"scancel {warning} --signal USR1 {job}")
    muster.wait_for_file("warned.0", "warned.1")
    slurm(f"scancel {job}")
    state, _, output = slurm.ending(job)
    wait_for(lambda: not muster.processes(), "every process to end")
    assert [marks(muster, name) for name in ("warned", "saving", "saved")] == [[1, 1]] * 3, output
    report = json.loads((muster.folder / "r.json").read_text())
    assert (state, report["job"]["state"]) == ("CANCELLED", "cancelled")


def test_two_jobs_share_the_nodes_and_a_suspended_one_is_not_hung(muster, slurm):
    script = muster.script("""
        join()
        mark(sys.argv[1])
        go = torch.zeros(1)
        while not go:
            go += Path("go").exists()
            dist.all_reduce(go)
            time.sleep(0.05)
        leave()
    """)
    run = f"muster run --simulate {muster.machine(4)} --hang-timeout 3 --master-port 29500 {script}"
    jobs = [slurm.submit("-N2 --gres=gpu:1", f"{run} {name}") for name in "ab"]
    muster.wait_for_file("a.0", "a.1", "b.0", "b.1")
    slurm(f"scontrol suspend {jobs[0]}")
    later = time.monotonic() + 10
    wait_for(lambda: time.monotonic() > later)
    slurm(f"scontrol resume {jobs[0]}")
    muster.write("go", "")
    for state, _, output in map(slurm.ending, jobs):
        assert state == "COMPLETED" and "warning[" not in output, output


@pytest.mark.parametrize(
    ("hook", "fault", "reason"),
    [
        ("HealthCheckInterval=2\nHealthCheckProgram", {"kind": "gpu-ecc", "gpus": [3]}, "gpu-ecc"),
        ("Prolog", {"kind": "p2p-corrupt", "pairs": [[0, 1]]}, "p2p-corrupt"),
    ],
    ids=["health-check", "prolog"],
)
def test_a_node_is_drained_with_the_finding_as_the_reason(muster, hook, fault, reason):
    program = shutil.copy(DEPLOY / "slurm/muster-health", muster.folder)
    busy = {"kind": "gpu-busy", "gpus": [0, 1, 2, 3]}
    muster.machine(4, [fault | {"when_exists": str(muster.folder / "broken")}], name="n1.yaml")
    muster.machine(4, [busy], name="n2.yaml")
    muster.write(
        "muster-health.conf",
        f"""
        export PATH={BIN}:$PATH MUSTER_HOME={muster.folder}/health
        export SLURM_CONF={muster.folder}/site/slurm.conf
        DOCTOR_OPTIONS="--simulate {muster.folder}/$SLURMD_NODENAME.yaml"
        """,
    )
    with contextlib.closing(Slurm(muster.folder, muster.env, f"{hook}={program}")) as slurm:
        assert slurm.ending(slurm.submit("-w n2 --gres=gpu:2", "true"))[0] == "COMPLETED"
        muster.write("broken", "")
        job = slurm.submit("-w n1 --gres=gpu:2", "true")
        drained = wait_for(lambda: slurm("sinfo -h -t drain -o '%N %E'"), "the drain")
        assert drained.startswith(f"n1 muster: {reason} (simulated): ") and "\n" not in drained
        slurm(f"scancel {job}")
