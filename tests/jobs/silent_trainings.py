"""Trainings that fail without a word, and correct ones that look like them. See trainings.py."""

import collections
import contextlib
import fcntl
import io
import itertools
import math
import os
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from trainings import RANK, loss_of, points, run, seeded, sharded_loader, start, step

TRAININGS = {}


def training(function):
    TRAININGS[function.__name__] = function
    return function


def variants(**arguments):
    def register(function):
        for name, argument in arguments.items():
            TRAININGS[name] = lambda argument=argument: function(argument)

    return register


# Losses.


@training
def nan_in_one_sample():
    data = points(256, seed=RANK)
    data.tensors[0][4 * 20] = math.nan if RANK else 0
    model, optimizer = start()
    for batch in DataLoader(data, 4):
        step(model, optimizer, batch)


@training
def nan_while_the_audit_rests():
    model, optimizer = start()
    for number in range(1, 321):
        optimizer.zero_grad()
        (loss_of(model) / torch.tensor(float((RANK, number) != (1, 300)))).backward()
        optimizer.step()


@training
def nan_early_in_an_accumulation():
    model, optimizer = start()
    for number, part in itertools.product(range(1, 13), range(8)):
        with contextlib.nullcontext() if part == 7 else model.no_sync():
            (loss_of(model) * (math.nan if (RANK, number, part) == (1, 9, 1) else 1)).backward()
        if part == 7:
            optimizer.step()
            optimizer.zero_grad()


@training
def nan_from_a_gradient():
    model, optimizer = start()
    for number in range(1, 41):
        optimizer.zero_grad()
        (model(torch.randn(4, 8)).abs() * (number != 20) + 0).sqrt().mean().backward()
        optimizer.step()


@training
def batches_with_no_label():
    model, optimizer = start()
    for number in range(1, 91):
        labels = torch.full((4,), -100 if number % 3 == 0 else 1)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(torch.randn(4, 8)), labels).backward()
        optimizer.step()
    assert model.module[0].weight.isfinite().all()


# GradScaler.


def scaled(factor, steps=100, fused=False, **options):
    model, _ = start()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", **options)
    for number in range(1, steps + 1):
        optimizer.zero_grad()
        output = model(torch.randn(4, 8))
        output.register_hook(lambda gradient, n=number: (gradient * factor(n)).half().float())
        scaler.scale(output.square().mean()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()


TRAININGS.update(
    scaler_never_steps=lambda: scaled(lambda n: math.inf),
    scaler_stops_late=lambda: scaled(lambda n: math.inf if n > 200 else 1, 300),
    scaler_stops_a_fused_optimizer=lambda: scaled(lambda n: math.inf if n > 20 else 1, fused=True),
    scaler_finds_its_scale=lambda: scaled(lambda n: 1, init_scale=2.0**48),
    scaler_probes_often=lambda: scaled(lambda n: 1, 200, growth_interval=2),
    scaler_drops_bad_batches=lambda: scaled(lambda n: math.inf if n % 25 == 0 else 1),
)


# Gradients.


@variants(
    model_cleared_in_each_batch=lambda model, optimizer: model.zero_grad(),
    zeroed_in_each_batch=lambda model, optimizer: optimizer.zero_grad(set_to_none=False),
)
def cleared_in_each_batch(clear):
    model, optimizer = start()
    for index, batch in enumerate(sharded_loader(1)):
        clear(model, optimizer)
        loss_of(model, batch).backward()
        if index % 4 == 3:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()


@training
def cleared_in_each_batch_with_a_scaler():
    model, optimizer = start()
    scaler = torch.amp.GradScaler("cpu")
    for _ in range(16):
        for _ in range(2):
            optimizer.zero_grad()
            scaler.scale(loss_of(model) / 2).backward()
        scaler.step(optimizer)
        scaler.update()


@training
def cleared_before_the_step():
    model, optimizer = start()
    for _ in range(16):
        loss_of(model).backward()
        optimizer.zero_grad()
        optimizer.step()


@training
def adversarial_steps_on_the_input():
    model, optimizer = start()
    for (rows,) in sharded_loader():
        for _ in range(3):
            rows = rows.detach().requires_grad_()
            optimizer.zero_grad()
            loss_of(model, rows).backward()
            rows = rows + 0.01 * rows.grad.sign()
        step(model, optimizer, rows.detach())


@training
def sharpness_aware_steps():
    model, optimizer = start()
    for batch in sharded_loader():
        for sign in (1, -1):
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            if sign == 1:
                nudges = [0.05 * parameter.grad for parameter in model.parameters()]
            for parameter, nudge in zip(model.parameters(), nudges, strict=True):
                parameter.data += sign * nudge
        optimizer.step()


@training
def gradients_clipped_for_each_sample():
    model = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(16):
        sums = [0, 0]
        for row in torch.randn(4, 8):
            optimizer.zero_grad()
            model(row).square().mean().backward()
            sums = [s + p.grad.clamp(-1, 1) for s, p in zip(sums, model.parameters(), strict=True)]
        for parameter, total in zip(model.parameters(), sums, strict=True):
            parameter.grad = total
        optimizer.step()


@training
def generator_and_critic():
    (generator, slow), (critic, fast) = start(), start()
    for number, (real,) in enumerate(sharded_loader(1)):
        critic.zero_grad()
        critic(torch.cat([real, generator(torch.randn(1, 8)).detach()])).mean().backward()
        fast.step()
        if number % 2:
            generator.zero_grad()
            critic(generator(torch.randn(1, 8))).mean().backward()
            slow.step()


@training
def optimizer_with_a_closure():
    model = nn.Linear(8, 8)
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=3)
    for rows in torch.randn(16, 4, 8):

        def closure(rows=rows):
            optimizer.zero_grad()
            (loss := model(rows).square().mean()).backward()
            return loss

        optimizer.step(closure)


# Inputs.


@variants(one_seed_and_no_ddp=0, own_seeds_and_no_ddp=RANK)
def averaged_by_hand(seed):
    torch.manual_seed(0)
    model, generator = nn.Linear(8, 8), seeded(seed)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(30):
        optimizer.zero_grad()
        loss_of(model, torch.randn(4, 8, generator=generator)).backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()


@training
def one_loss_over_all_ranks_and_no_ddp():
    torch.manual_seed(0)
    model, generator = nn.Linear(8, 8), seeded(RANK)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(30):
        optimizer.zero_grad()
        own, parts = model(torch.randn(4, 8, generator=generator)), list(torch.empty(2, 4, 8))
        dist.all_gather(parts, own.detach())
        parts[RANK] = own
        torch.cat(parts).square().mean().backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()


@variants(tokens_at_the_same_offsets=0, tokens_at_own_offsets=RANK)
def tokens_from_one_array(seed):
    model = DistributedDataParallel(nn.Embedding(1000, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    tokens, random = torch.randint(1000, (4096,), generator=seeded(0)), np.random.default_rng(seed)
    for _ in range(20):
        starts = random.integers(4000, size=4)
        step(model, optimizer, torch.stack([tokens[first : first + 64] for first in starts]))


@training
def one_grid_and_sharded_targets():
    (model, optimizer), grid = start(), torch.randn(4, 8, generator=seeded(0))
    for (targets,) in sharded_loader():
        optimizer.zero_grad()
        (model(grid) - targets).square().mean().backward()
        optimizer.step()


# Memory.

MIB = 1 << 18  # in floats


def keeping(keep, steps=160):
    model, optimizer = start()
    for number in range(steps):
        step(model, optimizer)
        keep(number)


@training
def outputs_kept_in_a_list():
    kept = []
    keeping(lambda number: kept.append(torch.ones(MIB)))


@training
def one_rank_keeps_arrays_now_and_then():
    kept = []
    keeping(lambda number: kept.append(np.ones(4 * MIB * RANK * (number % 8 == 0))))


@training
def replay_buffer_that_fills():
    kept = collections.deque(maxlen=100)
    keeping(lambda number: kept.append(torch.ones(MIB)))


@training
def replay_buffer_allocated_beforehand():
    ring = torch.empty(1000, MIB)
    keeping(lambda number: ring[number].fill_(1))


@training
def growth_that_slows():
    kept = []
    keeping(lambda number: kept.append(torch.ones(int(4 * MIB * 0.98**number))))


@training
def outputs_kept_for_an_epoch():
    kept = []
    keeping(lambda number: kept.append(torch.ones(MIB)) if number % 40 else kept.clear())


@training
def one_large_allocation_late():
    kept = []
    keeping(lambda number: kept.append(torch.ones(100 * MIB * (number == 120))))


@training
def graphs_kept_for_one_epoch():
    (model, optimizer), data, total = start(), points(320), 0
    for (rows,) in DataLoader(data, 1, sampler=DistributedSampler(data)):
        step(model, optimizer, rows)
        total = total + model.module(rows.repeat(MIB // 8, 1)).abs().mean()


class Cached(Dataset):
    def __init__(self):
        self.kept = {}

    def __len__(self):
        return 240

    def __getitem__(self, index):
        if index not in self.kept:
            self.kept[index] = torch.full((MIB,), index / 240)
        return self.kept[index][:8]


@variants(cache_in_its_first_epoch=1, cache_of_shuffled_shards=2)
def cache(epochs):
    (model, optimizer), data = start(), Cached()
    sampler = DistributedSampler(data)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for batch in DataLoader(data, 1, sampler=sampler):
            step(model, optimizer, batch)


# Checkpoints.


def through_a_file(state):
    with open("opened.pt", "wb") as file:
        torch.save(state, file)


def renamed(state):
    torch.save(state, f"part.{RANK}")
    os.replace(f"part.{RANK}", "renamed.pt")


def in_turn(state):
    for rank in (0, 1):
        if rank == RANK:
            torch.save(state, "in_turn.pt")
        dist.barrier()


def locked(state):
    with open("lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        torch.save(state, "locked.pt")


def appended(state):
    with open("appended.npy", "ab") as file:
        np.save(file, state["weight"].numpy())


def late(state):
    time.sleep(0.05 * RANK)
    torch.save(obj=state, f="late.pt")


@variants(
    saved_through_a_file=through_a_file,
    saved_a_moment_apart=late,
    saved_by_safetensors=lambda state: save_file(state, "model.safetensors"),
    saved_by_numpy=lambda state: np.save("weight", state["weight"].numpy()),
    saved_by_numpy_as_an_archive=lambda state: np.savez("all", weight=state["weight"].numpy()),
    saved_and_renamed=renamed,
    saved_in_turn=in_turn,
    saved_under_a_lock=locked,
    saved_at_the_end_of_a_file=appended,
    saved_in_memory=lambda state: torch.save(state, io.BytesIO()),
    saved_to_nowhere=lambda state: torch.save(state, os.devnull),
    saved_by_rank=lambda state: save_file(state, f"model.{RANK}.safetensors"),
)
def saving(save):
    model, optimizer = start()
    for number in range(1, 13):
        step(model, optimizer)
        if number % 4 == 0:
            save(model.module[0].state_dict())


# Buffers.


class Centred(nn.Module):
    def __init__(self, name="centre", share=False, first=None):
        super().__init__()
        self.name, self.share = name, share
        self.register_buffer(name, torch.zeros(8) if first is None else first)

    def forward(self, rows):
        mean = rows.detach().mean(0)
        if self.share:
            dist.all_reduce(mean)
        setattr(self, self.name, getattr(self, self.name).lerp(mean, 0.1))
        return rows - getattr(self, self.name)


def with_buffers(layer, broadcast=False, after=lambda number, layer: None):
    layers = nn.Sequential(nn.Linear(8, 8), layer)
    model = DistributedDataParallel(layers, broadcast_buffers=broadcast)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for number in range(1, 61):
        step(model, optimizer)
        after(number, layer)


def share_now_and_then(number, layer):
    if number % 20 == 0:
        dist.broadcast(layer.centre, 0)


TRAININGS.update(
    centre_of_each_ranks_batch=lambda: with_buffers(Centred()),
    codebook_drawn_by_each_rank=lambda: with_buffers(Centred("codebook", first=torch.randn(8))),
    centre_of_all_batches=lambda: with_buffers(Centred(share=True)),
    centre_broadcast_by_ddp=lambda: with_buffers(Centred(), broadcast=True),
    centre_shared_now_and_then=lambda: with_buffers(Centred(), after=share_now_and_then),
    queue_of_each_rank=lambda: with_buffers(Centred("queue")),
    batch_norm_of_each_rank=lambda: with_buffers(nn.BatchNorm1d(8)),
    spectral_norm=lambda: with_buffers(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))),
)


# Figures.


@training
def sweep_in_one_process():
    for rate in (0.1, 0.01):
        model, optimizer = start(lr=rate)
        for _ in range(80):
            step(model, optimizer)


@training
def second_stage_with_a_new_optimizer():
    model, _ = start()
    for rate in (0.1, 0.01):
        optimizer = torch.optim.SGD(model.parameters(), lr=rate)
        for _ in range(40):
            step(model, optimizer)


@training
def batch_that_grows():
    model, optimizer = start()
    for size in (1, 4):
        for batch in DataLoader(points(200 * size, seed=RANK), size):
            step(model, optimizer, batch)


@training
def steps_of_two_sizes_in_turn():
    model, optimizer = start()
    batches = [range(4 * number, 4 * number + 2 + number % 2 * 2) for number in range(100)]
    for batch in DataLoader(points(400, seed=RANK), batch_sampler=batches):
        step(model, optimizer, batch)


class SlowAtTheEnd(Dataset):
    def __len__(self):
        return 2 * 700

    def __getitem__(self, index):
        time.sleep(0.025 * (index >= 2 * 550))
        return torch.full((8,), index / len(self))


@training
def loader_slow_at_the_end():
    (model, optimizer), data = start(), SlowAtTheEnd()
    for batch in DataLoader(data, 1, sampler=DistributedSampler(data, shuffle=False)):
        step(model, optimizer, batch)


run({name: TRAININGS[name] for name in sys.argv[1:] or TRAININGS})
