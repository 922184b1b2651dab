"""For real, idle NVIDIA GPUs: `make test-gpu`. docs/hardware.md says where they have run."""

import itertools
import os
import shutil
import statistics
import subprocess
import sys
import textwrap

import pytest

import watch_cases
from harness import wait_for

pytestmark = pytest.mark.gpu

# The first collective connects the ranks, so that what follows meets a working group.
JOIN = """
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
data = torch.ones(1024, device="cuda")
dist.all_reduce(data)
assert data[0].item() == dist.get_world_size()
"""


def query(*fields):
    command = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    answer = subprocess.run(command, capture_output=True, text=True, timeout=120)
    if answer.returncode:
        pytest.fail(f"nvidia-smi failed: {answer.stdout}{answer.stderr}", pytrace=False)
    return [line.split(", ") for line in answer.stdout.splitlines()]


@pytest.fixture(scope="module")
def gpu_count():
    """A failure rather than a skip, so that a run on the wrong machine never looks green."""
    if not shutil.which("nvidia-smi"):
        pytest.fail("these tests need an NVIDIA GPU, and there is no nvidia-smi", pytrace=False)
    ask = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    count = int(subprocess.check_output(ask))
    if not count:
        pytest.fail("this torch sees no GPU; install a build for CUDA", pytrace=False)
    return count


@pytest.fixture
def muster(muster, gpu_count):
    """The command, kept to the GPUs that the tests were given."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        muster.env["CUDA_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"]
    return muster


@pytest.fixture
def two_gpus(gpu_count):
    if gpu_count < 2:
        pytest.skip("this needs two GPUs, and there is one")


def nccl_job(muster, source, gpus, *options):
    return muster.run("--gpus", gpus, *options, muster.script(JOIN + textwrap.dedent(source)))


def test_the_inventory_agrees_with_nvidia_smi(muster, gpu_count):
    machine = muster("doctor", "--json", "--quick").json["machine"]
    rows = query("index", "uuid", "name", "pci.bus_id", "memory.total", "driver_version")
    theirs = {int(index): rest for index, *rest in rows}
    assert len(machine["gpus"]) == gpu_count
    for gpu in machine["gpus"]:
        uuid, name, bus_id, mib, driver = theirs[gpu["index"]]
        assert (gpu["uuid"], gpu["model"], machine["driver"]) == (uuid, name, driver)
        assert bus_id.lower().endswith(gpu["bus_id"]) and len(gpu["bus_id"]) >= 12
        assert abs((gpu["memory_bytes"] >> 20) - int(mib)) <= 1
        assert not gpu["lost"]


def test_the_links_agree_with_nvidia_smi(muster, two_gpus):
    matrix = subprocess.check_output(["nvidia-smi", "topo", "-m"], text=True, timeout=120)
    rows = [line.split() for line in matrix.splitlines() if line.startswith("GPU")]
    cells = {row[0]: row[1:] for row in rows}
    links = muster("doctor", "--json", "--quick").json["machine"]["links"]
    assert links
    for link in links:
        a, b = link["pair"]
        ours = f"NV{link['nvlinks']}" if link["path"] == "nvl" else link["path"].upper()
        assert ours == cells[f"GPU{a}"][b]


def test_an_nccl_job_is_rehearsed_watched_and_not_accused(muster, gpu_count):
    source = """
        model = DistributedDataParallel(torch.nn.Linear(64, 64).cuda())
        for _ in range(200):
            model(torch.randn(8, 64, device="cuda")).sum().backward()
            time.sleep(0.01)
        leave()
        mark("done")
    """
    result = nccl_job(muster, source, gpu_count)
    assert result.state == "succeeded", result.err
    assert len(list(muster.folder.glob("done.*"))) == gpu_count
    assert "passed" in [r["outcome"] for r in result.report["attempts"][0]["rehearsals"]]
    assert not [f for f in result.findings if f["code"].startswith(("rank-", "collective-"))]


def test_a_gpu_is_busy_while_another_process_computes_on_it(muster):
    hold = "import torch; x = torch.ones(3 << 28, device='cuda'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold], **pipes) as holder:
        assert holder.stdout.readline()
        result = muster("doctor", "--json", "--quick")
        holder.communicate(b"\n")
    assert len(result.finding("gpu-busy")["gpus"]) == 1


def test_every_pair_is_judged_and_nccl_names_its_transports(muster, two_gpus):
    report = muster("doctor", "--json", "--retest").json
    indices = [gpu["index"] for gpu in report["machine"]["gpus"]]
    links = {tuple(link["pair"]): link for link in report["machine"]["links"]}
    assert list(links) == list(itertools.combinations(indices, 2))
    for link in links.values():
        assert link["state"] != "unknown", link["detail"]
        if link["state"] == "good":
            assert link["direct_gbps"] > 0 and link["host_gbps"] > 0
    assert report["plan"], report["findings"]
    passed = [r for r in report["rehearsals"] if r["outcome"] == "passed"]
    assert passed and all(r["transports"] and r["bus_gbps"] > 0 for r in passed)


@pytest.mark.parametrize("name", watch_cases.CASES)
def test_two_nccl_ranks_on_one_gpu_get_the_right_verdict(muster, name):
    watch_cases.run_and_record(muster, name, "nccl")


def test_ranks_in_different_nccl_collectives_are_a_mismatch(muster, two_gpus):
    # Each rank waits for data that the other never sends. Both kinds have run before, since NCCL
    # connects at first use and torch does not count a call until it has connected.
    source = """
        dist.broadcast(data, 0)
        dist.reduce(data, 0)
        torch.cuda.synchronize()
        if RANK == 0:
            dist.reduce(data, 0)
        else:
            dist.broadcast(data, 0)
        torch.cuda.synchronize()
    """
    result = nccl_job(muster, source, 2, "--hang-timeout", 60)
    assert result.state == "hung", result.err
    assert result.finding("collective-mismatch")["ranks"] == [0, 1]


def test_an_idle_rank_is_named_while_its_peer_spins_in_nccl(muster, two_gpus):
    source = """
        if RANK == 1:
            threading.Event().wait()
        dist.all_reduce(data)
        torch.cuda.synchronize()
    """
    result = nccl_job(muster, source, 2, "--hang-timeout", 15)
    assert result.state == "hung", result.err
    stuck = result.finding("rank-stuck")
    assert stuck["ranks"] == [1]
    assert muster.blamed_lines(stuck)[1] == "threading.Event().wait()"


# Long enough on any GPU that the host runs ahead of it.
TRAINING = """
from torch.utils.data import DataLoader, DistributedSampler
nn = torch.nn

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 80 * dist.get_world_size()

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.full((8, 64), index / 100)

def fit(*layers, load_s=0.0, spin=0):
    Rows.seconds = load_s
    model = DistributedDataParallel(nn.Sequential(nn.Linear(64, 64), *layers).cuda())
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=1e-4), torch.amp.GradScaler()
    for rows in DataLoader(Rows(), None, sampler=DistributedSampler(Rows()), pin_memory=True):
        torch.cuda._sleep(spin)
        optimizer.zero_grad()
        scaler.scale(model(rows.cuda(non_blocking=True)).square().mean()).backward()
        for parameter in model.parameters():
            parameter.grad /= scaler._scale  # scaler.step would synchronise
        optimizer.step()
"""


def training_job(muster, source, gpus):
    result = nccl_job(muster, TRAINING + textwrap.dedent(source), gpus)
    assert "audit-incomplete" not in [found["code"] for found in result.findings], result.err
    return result


def test_the_audit_never_synchronises_and_a_hidden_wait_for_data_is_not_input_bound(muster):
    source = """
        torch.cuda.set_sync_debug_mode("warn")
        import warnings
        warnings.filterwarnings("error", "called a synchronizing", module="muster_sentinel")
        fit(load_s=0.02, spin=200_000_000)
        torch.cuda.synchronize()
    """
    result = training_job(muster, source, 1)
    assert (result.code, result.alarms) == (0, []), result.err
    training = result.report["attempts"][0]["training"]
    assert training["step"]["data_s"] < training["step"]["total_s"] / 10
    assert training["loss"]["scaling_known"] and training["loss"]["points"][0]["loss"] < 10
    assert training["ranks"][0]["gpu_allocated_bytes"] and training["gpus"][0]["peak_bytes"]


def test_a_gpu_that_waits_for_data_is_input_bound(muster):
    assert training_job(muster, "fit(load_s=0.05)", 1).alarms == ["input-bound"]


def test_a_whole_step_can_be_captured_in_a_graph(muster):
    source = """
        model = nn.Linear(8, 8).cuda()
        optimizer, rows = torch.optim.SGD(model.parameters(), lr=0.1), torch.ones(4, 8).cuda()

        def step():
            model(rows).mean().backward()
            optimizer.step()

        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(11):
                step()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        graph.replay()
    """
    result = training_job(muster, source, 1)
    assert (result.code, result.alarms) == (0, []), result.err


def test_sync_batch_norm_is_named(muster, two_gpus):
    result = training_job(muster, "fit(*(nn.SyncBatchNorm(64) for _ in range(50)))", 2)
    assert "SyncBatchNorm" in result.finding("extra-collectives")["summary"]


def test_a_slow_gpu_a_stray_context_and_uneven_memory_are_found(muster, two_gpus):
    source = """
        kept = torch.empty(2 << 30 if RANK == 0 else 1, dtype=torch.uint8, device="cuda:0")
        fit(spin=50_000_000 * (1 + 2 * RANK))
        torch.cuda.synchronize()
    """
    result = training_job(muster, source, 2)
    blamed = {found["code"]: found["ranks"] for found in result.findings}
    wanted = {"straggler": [1], "stray-context": [1], "memory-imbalance": [0]}
    assert wanted.items() <= blamed.items()


PROFILED = """
import itertools
model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))).cuda()
model = DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters())
batch = torch.randn(4 * WIDTH, WIDTH)
batch = batch if WIDTH > 1000 else batch.cuda()
for step in itertools.count():
    began = time.perf_counter()
    optimizer.zero_grad()
    loss = model(batch.cuda()).square().mean()
    loss.backward()
    optimizer.step()
    if WIDTH > 1000:
        loss.item()  # read
    with open("times", "a") as times:
        print(time.perf_counter() - began, file=times)
"""


def profiled(muster, width, layers):
    """The profile, and the median step before and after it."""

    def step_s():
        def read():
            return [float(line) for line in (muster.folder / "times").read_text().split("\n")[:-1]]

        first = len(read())
        wait_for(lambda: len(read()) >= first + 300, "more steps")
        return statistics.median(read()[first:])

    source = f"{JOIN}WIDTH, LAYERS = {width}, {layers}{PROFILED}"
    run = muster.start_run("--gpus", 1, muster.script(source))
    muster.wait_for_file("times")
    before, profile, after = step_s(), muster("profile", "--json"), step_s()
    muster("cancel", "r1")
    assert run.result().state == "cancelled"
    assert not profile.json["omissions"]
    return profile, before, after


def test_a_profile_sees_kernels_copies_reads_and_memory(muster):
    profile, _, _ = profiled(muster, width=4096, layers=1)
    [rank] = profile.json["ranks"]
    assert rank["gpu"]["compute_s"] > 0 and rank["gpu"]["copies_s"] > 0
    assert any(operator["on_gpu"] for operator in profile.json["operators"])
    assert muster.blamed_lines(profile.finding("host-sync")) == {0: "loss.item()  # read"}
    profile.finding("unpinned-copies")
    [[capability]] = query("compute_cap")[:1]
    assert ("float32-products" in profile.alarms) == (float(capability) >= 7)
    memory = rank["memory"]
    assert memory["parameters"] == memory["gradients"] == 4 * 4096 * 4097
    assert (
        memory["peak"] >= memory["parameters"] + memory["optimizer_state"] + memory["activations"]
    )


def test_a_profile_leaves_a_job_that_is_bound_by_launches_as_fast_as_it_was(muster):
    profile, before, after = profiled(muster, width=16, layers=100)
    assert profile.alarms == ["launch-bound"]
    assert after < 1.05 * before  # CUPTI, if it stayed, would slow each launch by far more


def test_a_profile_declines_during_a_capture_and_takes_replays_by_the_second(muster):
    source = """
    graph, total = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    with torch.cuda.graph(graph):
        total += 1
        mark("capturing")
        until("captured")
    mark("replaying")
    while not Path("stop").exists():
        graph.replay()
    assert total.item() > 0
    """
    run = muster.start_run("--gpus", 1, muster.script(source))
    muster.wait_for_file("capturing.0")
    assert "a CUDA graph is being captured" in muster("profile").err
    muster.write("captured", "")
    muster.wait_for_file("replaying.0")
    assert muster("profile", "--json").json["steps"] == 0
    muster.write("stop", "")
    assert run.result().state == "succeeded"
