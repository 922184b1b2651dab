"""What the audit costs a training loop. One CPU rank under DDP, with a DataLoader.

The audit's share of a step is far below the difference between two runs. So one process takes
turns, a few steps with the hooks in place and as many with torch's own functions put back.
"""

import json
import statistics

from common import Row, at_most, single, spread, timed, workplace, write

RUN = "run", "--gpus", 0, "--nproc-per-node", 1

TRAINING = """
import json, sys, time, torch, torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
torch.set_num_threads(1)
dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 4)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def batches(size):
    data = TensorDataset(torch.randn(4096, 16), torch.randint(4, (4096,)))
    sampler = DistributedSampler(data)
    loader = DataLoader(data, size, sampler=sampler)
    for epoch in range(10**9):
        sampler.set_epoch(epoch)
        yield from loader

def step(source):
    inputs, labels = next(source)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs), labels).backward()
    optimizer.step()
"""

# The arguments are the number of turns, the steps in each, and the products that pad a step.
TURNS = """
from torch.optim.optimizer import _global_optimizer_post_hooks as step_hooks
from torch.utils.data.dataloader import _BaseDataLoaderIter
turns, steps, products = map(int, sys.argv[1:])
owners = (torch.autograd, dist, dist.Work, DataLoader, _BaseDataLoaderIter, type(model))
owners += (torch.optim.Optimizer, nn.Module)
tally = sys.modules["muster_sentinel.audit.hooks"]._tally
# The audit is in place for half of the time, and should wake for the live loss half as often.
sys.modules["muster_sentinel.audit.writer"].LOSS_PERIOD_S *= 2
wrappers = [
    (owner, name, value) for owner in owners for name, value in vars(owner).items()
    if type(value) is type(step) and value.__code__.co_name == "audited"
]
assert len(wrappers) > 20 and len(step_hooks) == 1
registered = dict(step_hooks)
sources, spent, matrix = {True: batches(32), False: batches(32)}, [], torch.randn(256, 256)

def turn(audited):
    for owner, name, wrapper in wrappers:
        setattr(owner, name, wrapper if audited else wrapper.__wrapped__)
    step_hooks.clear()
    step_hooks.update(registered if audited else {})
    own, padding, turn_began = 0, 0, time.perf_counter()
    for _ in range(steps):
        began = time.thread_time()
        for _ in range(products):
            matrix @ matrix
        padded = time.thread_time()
        step(sources[audited])
        own, padding = own + time.thread_time() - padded, padding + padded - began
    if not audited:  # or the audit would take this turn for a pause, and look into it
        away = time.perf_counter() - turn_began
        tally.stepped_at, tally.due = tally.stepped_at + away, tally.due + away
    return own / steps, padding / steps

turn(False)
for number in range(turns):
    order = (True, False) if number % 2 else (False, True)
    times = {audited: turn(audited) for audited in order}
    spent.append((times[True][0] - times[False][0], sum(times[False])))
json.dump(spent, open("spent.json", "w"))
"""

MILLION = """
import psutil
source, resident = batches(1), {}
for number in range(1, 1_000_001):
    step(source)
    if number in (10_000, 100_000, 1_000_000):
        resident[number] = psutil.Process().memory_info().rss / 1e6
json.dump(resident, open("resident.json", "w"))
"""


def turns(count: int, steps: int, products: int) -> list[tuple[float, float]]:
    """For each turn, the seconds that the audit adds to a step, and those of a plain step."""
    with workplace() as folder:
        timed(folder, *RUN, write(folder / "train.py", TRAINING + TURNS), count, steps, products)
        return json.loads((folder / "spent.json").read_text())


def added_us(spent: list[tuple[float, float]]) -> float:
    return 1e6 * statistics.fmean(added for added, _ in spent)


def cost() -> list[Row]:
    short = [turns(400, 25, 0) for _ in range(3)]
    padded = [turns(400, 5, 45) for _ in range(3)]
    step_ms = [1e3 * statistics.fmean(plain for _, plain in run) for run in padded]
    shares = [added_us(run) / 200 for run in padded]
    tiny, first = [*map(added_us, short)], [added_us(run[:5]) for run in short]
    return [
        Row("Added to a step, over 10,000 tiny steps", at_most(50, "µs"), spread(tiny, "µs", 0)),
        Row("The same, in the first 125", None, spread(first, "µs", 0)),
        Row(
            "Added over 2,000 long steps, as a share of 20 ms",
            at_most(0.5, "%"),
            spread(shares, "%"),
        ),
        Row("The length of those steps", None, spread(step_ms, "ms", 0)),
    ]


def million() -> list[Row]:
    with workplace() as folder:
        script = write(folder / "train.py", TRAINING + MILLION)
        timed(folder, *RUN, "--report", "report.json", script)
        resident = json.loads((folder / "resident.json").read_text())
        report = (folder / "report.json").read_text()
    if (steps := json.loads(report)["attempts"][0]["training"]["steps"]) != 1_000_000:
        raise RuntimeError(f"the audit counted {steps} steps")
    sizes = ", ".join(f"{megabytes:.1f}" for megabytes in resident.values())
    growth = single(resident["1000000"] - resident["10000"], "MB", 1, sizes)
    return [
        Row("The rank's growth from 10,000 steps to a million", at_most(1, "MB"), growth),
        Row(
            "The report after a million steps",
            at_most(100, "kB"),
            single(len(report) / 1e3, "kB", 0),
        ),
    ]


def measure() -> list[Row]:
    return [*cost(), *million()]
