"""The audit as a user meets it. test_audit_hooks.py has the kinds of fault."""

import subprocess
import sys

from harness import BIN, LIMIT_S, wait_for

LOOP = """
from torch.utils.data import DataLoader, DistributedSampler
join()
model = ddp()
optimizer = torch.optim.SGD(model.parameters(), lr=3e-5)

def step(batch):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
"""

# It draws on the random generator all along, and compiles a model, a step and a collective.
COMPILED = """
import json
from torch._dynamo.utils import counters
from torch.utils.data import DataLoader, DistributedSampler
join()
torch.manual_seed(RANK)

class Layer(torch.nn.Module):
    def forward(self, rows):
        total = rows.detach().sum(0)
        dist.all_reduce(total)
        return torch.nn.functional.dropout(rows).sin() + total / 100

model = ddp(Layer())
compiled = torch.compile(model, backend="eager")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
scaler = torch.amp.GradScaler("cpu")

@torch.compile(backend="eager")
def whole_step(rows):
    optimizer.zero_grad()
    scaler.scale(model(rows).square().mean()).backward()
    scaler.unscale_(optimizer)
    optimizer.step()

data = torch.randn(96, 4, generator=torch.Generator().manual_seed(0))
sampler = DistributedSampler(data)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for rows in DataLoader(data, 4, sampler=sampler):
        if epoch:
            whole_step(rows)
            scaler.update()
        else:
            optimizer.zero_grad()
            compiled(rows).square().mean().backward()
            optimizer.step()
outcome = {
    "weights": [parameter.tolist() for parameter in model.parameters()],
    "next_random": torch.rand(1).item(),
    "graphs": counters["stats"]["unique_graphs"],
    "breaks": sum(counters["graph_break"].values()),
}
Path(f"{sys.argv[1]}.{RANK}").write_text(json.dumps(outcome, allow_nan=False))
leave()
"""


def test_a_warning_comes_while_the_job_runs_and_the_report_describes_the_training(muster):
    job = muster.start_job(
        LOOP
        + """
data = torch.randn(160, 4, generator=torch.Generator().manual_seed(0))
for batch in DataLoader(data, 4):
    step(batch)
until("go")
leave()
"""
    )
    wait_for(lambda: "warning[data-duplicated]" in job.err, "the warning")
    muster.write("go", "")
    result = job.result()
    assert (result.code, result.alarms) == (0, ["data-duplicated"])
    assert result.err.count("warning[") == 1 and "warned of data-duplicated" in result.err
    line = "for batch in DataLoader(data, 4):"
    assert muster.blamed_lines(result.finding("data-duplicated")) == {0: line, 1: line}
    training = result.report["attempts"][0]["training"]
    assert (training["steps"], training["global_batch"], training["learning_rate"]) == (40, 8, 3e-5)
    assert all(rank["host_memory_bytes"] > 1 << 20 for rank in training["ranks"])
    shown = muster("report", "last").out
    assert "training: 40 steps of" in shown and "usual batch: float32[4, 4]" in shown


def test_a_correct_job_gets_no_warning_while_other_processes_take_the_cores(muster):
    # Bursts, so that first one rank is held up and then the other.
    noise = "import time\nwhile True:\n sum(range(3_000_000 + time.time_ns() % 9_000_000))"
    job = muster.start_job(
        LOOP
        + """
data = torch.randn(400, 4, generator=torch.Generator().manual_seed(0))
sampler = DistributedSampler(data)
mark("ready"), until("noisy")
for epoch in range(2):
    sampler.set_epoch(epoch)
    for batch in DataLoader(data, 4, sampler=sampler, num_workers=1):
        sum(range(500_000))
        step(batch)
        dist.all_reduce(torch.ones(1))
leave()
"""
    )
    muster.wait_for_file("ready.0", "ready.1")
    hogs = [subprocess.Popen([sys.executable, "-c", f"{noise}; time.sleep(0.02)"]) for _ in "abc"]
    try:
        muster.write("noisy", "")
        result = job.result()
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
    assert (result.code, result.findings) == (0, []), result.err
    assert result.report["attempts"][0]["training"]["steps"] == 100


def test_results_and_compiled_graphs_equal_those_under_torchrun(muster):
    script = muster.script(COMPILED)
    result = muster.run("--gpus", 0, "--nproc-per-node", 2, script, "audited")
    assert (result.code, result.findings) == (0, []), result.err
    training = result.report["attempts"][0]["training"]
    assert (training["steps"], training["global_batch"]) == (24, 8)
    torchrun = [BIN / "torchrun", "--standalone", "--nproc-per-node=2", script, "plain"]
    subprocess.run(torchrun, cwd=muster.folder, env=muster.env, check=True, timeout=LIMIT_S)
    for rank in (0, 1):
        audited, plain = (muster.folder / f"{name}.{rank}" for name in ("audited", "plain"))
        assert audited.read_text() == plain.read_text()


def test_a_failing_hook_says_so_and_the_rest_still_explains_running_out_of_memory(muster):
    result = muster.job(
        LOOP
        + """
model.module.named_parameters = None  # which the checksums call
for number in range(20):
    batch = torch.randn(4, 900 if number == 15 else 7, 4)
    loss = model(batch).mean()
    if batch.shape[1] > 7:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    loss.backward()
    optimizer.step()
""",
        ranks=1,
    )
    assert result.alarms == ["cuda-oom"]
    shapes = "was float32[4, 900, 4], where the usual one is float32[4, 7, 4]"
    assert shapes in result.finding("cuda-oom")["summary"]
    assert "checksums" in result.finding("audit-incomplete")["summary"]
    assert result.report["attempts"][0]["training"]["steps"] == 15


def test_a_stray_context_is_named_when_the_first_step_runs_out_of_memory(muster):
    source = """
        # A stand-in for CUDA's accounts, in which each rank has loaded a checkpoint onto GPU 0.
        join()
        model = ddp()
        cuda = torch.cuda
        cuda.is_initialized, cuda.is_current_stream_capturing = lambda: True, lambda: False
        cuda.device_count, cuda.current_device = lambda: 2, lambda: RANK
        cuda.memory_allocated = lambda: 1
        cuda.max_memory_allocated = cuda.max_memory_reserved = lambda index: 3 << 30
        torch._C._cuda_hasPrimaryContext = lambda index: index in (0, RANK)
        loss = model(torch.randn(4, 4)).mean()
        if RANK == 0:
            until("go")
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        loss.backward()
        """
    options = "--gpus=2", "--no-preflight", "--simulate", muster.machine(2)
    job = muster.start_run(*options, muster.script(source))
    wait_for(lambda: "warning[stray-context]" in job.err, "the warning")
    muster.write("go", "")
    result = job.result()
    stray = result.finding("stray-context")
    assert (stray["ranks"], stray["gpus"]) == ([1], [0]) and "3 GiB" in stray["evidence"][0]
    assert "before its first step ended" in result.finding("cuda-oom")["summary"]


def test_no_audit_leaves_torch_as_it_is(muster):
    source = """
        from torch.optim.optimizer import _global_optimizer_post_hooks as hooks
        loader = torch.utils.data.DataLoader
        functions = torch.autograd.backward, dist.all_reduce, loader.__iter__
        print(len(hooks), sum("sentinel" in f.__code__.co_filename for f in functions))
        print([name for name in sys.modules if name.startswith("muster_sentinel.audit")])
        print(torch.utils.data._utils.signal_handling._set_worker_signal_handlers.__module__)
        torch.nn.DataParallel(torch.nn.Linear(1, 1))
        """
    result = muster.job(source, "--no-audit", ranks=1)
    assert (result.code, result.findings, result.out) == (0, [], "0 0\n[]\ntorch._C\n")
    assert "training" not in result.report["attempts"][0]
