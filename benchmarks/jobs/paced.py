"""A DDP job whose steps wait 20 ms, as a host does for its GPU. It writes down when things happen.

`paced.py STEPS [STEP:FAULT]...` plants one fault in each attempt, and resumes from its checkpoint.
"""

import datetime
import hashlib
import json
import os
import sys
import time
from pathlib import Path

FIRST_LINE_AT = time.time()

# ruff: noqa: E402
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

STEP_S, BATCH, SAVE_EVERY = 0.02, 32, 50

steps, faults = int(sys.argv[1]), [fault.split(":") for fault in sys.argv[2:]]
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def note(event: str, **facts: object) -> None:
    with open("events", "a") as file:
        file.write(json.dumps({"event": event, "at": time.time(), "rank": rank, **facts}) + "\n")


# torchrun keeps one store through its restarts, in which an earlier attempt's addresses linger.
store, _, world = next(dist.rendezvous("env://"))
dist.init_process_group(
    "gloo",
    store=dist.PrefixStore(f"attempt{attempt}", store),
    rank=rank,
    world_size=world,
    timeout=datetime.timedelta(seconds=60),
)
dist.all_reduce(torch.ones(1))
note("collective")

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
first = 0
if faults and Path("checkpoint").exists():
    first, weights, momentum = torch.load("checkpoint")
    model.load_state_dict(weights)
    optimizer.load_state_dict(momentum)
replica = torch.nn.parallel.DistributedDataParallel(model)
inputs = torch.randn(steps * BATCH, 32, generator=torch.Generator().manual_seed(rank + 1))
batches = DataLoader(TensorDataset(inputs[first * BATCH :]), batch_size=BATCH)

ends = []
for step, (batch,) in enumerate(batches, first):
    if faults[attempt:] and faults[attempt][0] == str(step) and rank == 1:
        note("fault")
        if faults[attempt][1] == "crash":
            raise RuntimeError("a planted crash")
        dist.barrier()  # while rank 0 reduces its gradients
    optimizer.zero_grad()
    loss = (replica(batch).squeeze(1) - batch.sum(1)).square().mean()
    time.sleep(STEP_S)
    loss.backward()
    optimizer.step()
    ends.append(time.perf_counter())
    if step == first:
        note("first step", began=FIRST_LINE_AT)
    if faults and rank == 0 and (step + 1) % SAVE_EVERY == 0:
        torch.save((step + 1, model.state_dict(), optimizer.state_dict()), "checkpoint.new")
        os.replace("checkpoint.new", "checkpoint")

values = [parameter.tolist() for parameter in model.parameters()]
note("last step", ends=ends, weights=hashlib.sha256(repr(values).encode()).hexdigest())
dist.destroy_process_group()
