"""What a `muster run` makes of its options and of its scheduler's variables and files."""

import pytest

from muster.errors import BadInput
from muster.runtime import roles
from muster.runtime.batch import hosts, schedulers, srun
from muster.runtime.batch.schedulers import Scheduler
from muster.runtime.roles import Start
from muster.spec.options import RunOptions

BATCH = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOB_NODELIST": "n[1-2]",
    "SLURMD_NODENAME": "n1",
    "SLURM_PROCID": "0",
    "SLURM_JOB_GPUS": "1,2",
}
STEP = BATCH | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "n[1-2]",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURMD_NODENAME": "n2",
    "SLURM_NODEID": "1",
    "SLURM_PROCID": "1",
}


def role(env=None, listed=(), pod=None, **options):
    allocation = schedulers.allocation_in(env or {}, "login")
    given = RunOptions(**options)
    return roles.decide(given, allocation, listed, pod, ["t.py"], can_start_step=False)


def test_a_step_gives_the_seat_and_its_own_gpus_not_the_batch_nodes():
    node = role(STEP)
    assert (node.min_nodes, node.max_nodes, node.rank, node.addresses) == (2, 2, 1, ["n1"])
    assert schedulers.allocation_in(STEP, "n2").gpus == {}
    assert schedulers.allocation_in(STEP | {"SLURM_STEP_GPUS": "0,3"}, "n2").gpus == {"n2": {0, 3}}


def test_two_steps_try_other_ports_even_if_both_ask_for_one():
    one, other = (role(STEP | {"SLURM_STEP_ID": n}, master_port=29500) for n in "01")
    assert one.key != other.key and set(one.ports) & set(other.ports) == {29500}


@pytest.mark.parametrize(
    "env",
    [
        BATCH,
        {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-2]"},
        STEP | {"SLURM_STEP_ID": "4294967290"},
        STEP | {"SLURM_PTY_PORT": "1", "SLURM_PROCID": "0"},
    ],
    ids=["sbatch", "salloc", "interactive step", "srun --pty"],
)
def test_a_shell_in_an_allocation_starts_a_step(env):
    assert role(env) == Start(("n1", "n2"), Scheduler.SLURM)
    assert role(env, nnodes="2", rdzv_backend="c10d", rdzv_endpoint="n1:29500") == role(env)


def test_a_job_that_asks_for_one_node_stays_here_but_never_on_a_login_node():
    assert role(STEP, standalone=True) is role(BATCH, nnodes="1") is None
    login = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-2]"}
    assert (
        role(login, nnodes="1") == role(login, standalone=True) == Start(("n1",), Scheduler.SLURM)
    )


def test_torchruns_forms_keep_their_meaning():
    static = role(nnodes="2", node_rank=1, master_addr="a")
    c10d = role(nnodes="1:3", node_rank=0, rdzv_backend="c10d", rdzv_endpoint="[::1]")
    assert (static.rank, static.addresses, static.ports) == (1, ["a"], [29500])
    assert (c10d.rank, c10d.addresses, c10d.ports, c10d.min_nodes) == (None, ["::1"], [29400], 1)
    assert role(nnodes="1:3") is role(nnodes="1:3", rdzv_endpoint="localhost:0") is None
    one_step_each = STEP | {"SLURM_STEP_NODELIST": "n2", "SLURM_STEP_NUM_TASKS": "1"}
    assert role(one_step_each, nnodes="2", node_rank=1, master_addr="a") == static


def test_a_pod_finds_pod_0_by_its_own_name():
    env = {"JOB_COMPLETION_INDEX": "2"}
    pod = schedulers.first_pod(env, "my-job-2.svc.lab.svc.cluster.local", needed=True)
    node = role(pod=pod, nnodes="3")
    assert (node.rank, node.addresses) == (2, ["my-job-0.svc.lab.svc.cluster.local"])
    with pytest.raises(BadInput, match="subdomain"):
        schedulers.first_pod(env, "my-job-2", needed=True)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"nnodes": "2"}, "--master-addr"),
        ({"node_rank": 1}, "needs --nnodes"),
        ({"nnodes": "2", "node_rank": 2, "master_addr": "a"}, "counts from 0"),
        ({"nnodes": "2", "standalone": True}, "--standalone"),
        ({"nnodes": "2", "rdzv_endpoint": "a:0"}, "port 0"),
        ({"nnodes": "2", "rdzv_endpoint": "a:b"}, "HOST:PORT"),
        ({"nnodes": "2", "rdzv_endpoint": "a", "rdzv_backend": "etcd"}, "not through etcd"),
        ({"nnodes": "3", "env": STEP}, "srun started 2 tasks"),
        ({"nnodes": "3", "env": BATCH}, "n1, n2"),
        ({"env": STEP | {"SLURM_STEP_NUM_TASKS": "8"}}, "--ntasks-per-node=1 muster run t.py"),
        ({"env": {"LSB_JOBID": "1", "LSB_HOSTS": "a a b", "LSF_PM_TASKID": "1"}}, "once"),
    ],
)
def test_what_cannot_work_is_refused_with_its_fix(given, words):
    with pytest.raises(BadInput, match=words):
        role(**given)


def test_each_schedulers_hosts_and_gpus_are_read(tmp_path):
    def file(text):
        path = tmp_path / str(len(text))
        path.write_text(text)
        return str(path)

    torque = {"PBS_JOBID": "7.head", "PBS_NODEFILE": file("a.lab\na.lab\nb-gpu.lab\n")}
    torque["PBS_GPUFILE"] = file("a-gpu1\na-gpu3\nb-gpu-gpu0\n")
    lsf = {"LSB_JOBID": "7", "LSB_DJOB_HOSTFILE": file("a\na\nb\n")}
    grid = {"JOB_ID": "7", "SGE_JOB_SPOOL_DIR": "/", "SGE_GPU": "0,2"}
    grid["PE_HOSTFILE"] = file("a 4 all.q@a UNDEFINED\nb 2 all.q@b 0,0:0,1\n")
    found = [schedulers.allocation_in(env, "a") for env in (torque, lsf, grid)]
    assert [(each.hosts, each.here, each.gpus) for each in found] == [
        (("a.lab", "b-gpu.lab"), "a.lab", {"a.lab": {1, 3}, "b-gpu.lab": {0}}),
        (("a", "b"), "a", {}),
        (("a", "b"), "a", {"a": {0, 2}}),
    ]
    assert schedulers.allocation_in({"JOB_ID": "a build's"}, "a") is None


def test_each_nodes_count_of_gpus_is_read_from_scontrol():
    details = """
       Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:3090:2(IDX:0,2),gpu:a100:1(IDX:3)
       Nodes=n3 CPU_IDs=0 Mem=0 GRES=gpu:4(IDX:0-3),tmpfs:10
       Nodes=n4 CPU_IDs=0 Mem=0 GRES=
    """
    assert srun.counts_in(details) == {"n1": 3, "n2": 3, "n3": 4, "n4": 0}


def test_slurms_lists_expand():
    assert hosts.expand("a,gpu[08-10,3],r[1-2]n[1-2]") == [
        "a", "gpu08", "gpu09", "gpu10", "gpu3", "r1n1", "r1n2", "r2n1", "r2n2",
    ]  # fmt: skip


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_hostfile_reads_the_same_however_it_was_saved(tmp_path, encoding):
    text = "# café\r\n\r\n a slots = 2\t\r\nann@b:2 # two\r\na\r\nfe80::1\r\nc[1-2] slots=2"
    (tmp_path / "hosts").write_bytes(text.encode(encoding))
    listed = hosts.read_hostfile(str(tmp_path / "hosts"))
    assert listed == {"a": 2, "ann@b": 2, "fe80::1": None, "c1": 2, "c2": 2}


@pytest.mark.parametrize(
    ("line", "words"),
    [("-oProxyCommand=x", "not a host"), ("a;b", "not a host"), ("a b", "one host on each line"),
     ("n[3-1]", "must rise"), ("n[1-", "not a host"), ("n[1-999999]", "more than")],
)  # fmt: skip
def test_a_bad_line_of_a_hostfile_is_named(tmp_path, line, words):
    (tmp_path / "hosts").write_text(f"good\n{line}\n")
    with pytest.raises(BadInput, match=f"hosts:2: .*{words}"):
        hosts.read_hostfile(str(tmp_path / "hosts"))
