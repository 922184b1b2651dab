"""A plain DistributedDataParallel job that saves when it is preempted, and then resumes.

muster submit --preemptible --gpus 2 examples/preemptible.py
"""

import argparse
import os
import signal
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from train import set_up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--cpu", action="store_true", help="stay off the GPUs, if there are any")
    options = parser.parse_args()

    # The handler only takes note, since the signal can come in the middle of a step.
    told_to_stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: told_to_stop.set())

    device = set_up(options.cpu)
    model = nn.parallel.DistributedDataParallel(nn.Linear(16, 1).to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    # The job keeps its id when it is queued again.
    checkpoint, step = Path(f"checkpoint-{os.environ.get('MUSTER_JOB_ID', 'local')}.pt"), 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location=device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
    say(f"starting at step {step}")

    while step < options.steps:
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        inputs = torch.randn(32, 16).to(device)
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        time.sleep(0.1)  # stands for a real model's work

        # Ranks get the signal at different moments, and must all stop after the same step.
        stop = torch.tensor(int(told_to_stop.is_set()), device=device)
        dist.all_reduce(stop)
        if stop:
            if dist.get_rank() == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save(state | {"step": step}, partial := checkpoint.with_suffix(".partial"))
                partial.replace(checkpoint)
            say(f"saved at step {step}")
            break
    else:
        say(f"finished at step {step}")
    dist.destroy_process_group()


def say(words: str) -> None:
    if dist.get_rank() == 0:
        print(words, flush=True)


if __name__ == "__main__":
    main()
