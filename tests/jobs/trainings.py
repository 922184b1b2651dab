"""Many small trainings in one pair of ranks, since starting torch takes longer than any of them.

Each gets a new audit, and its measures go to NAME.RANK.json.
"""

import contextlib
import gc
import itertools
import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
)

dist.init_process_group("gloo")
RANK = dist.get_rank()
TRAININGS = []


def training(function):
    TRAININGS.append(function)
    return function


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def points(size=128, seed=0):
    return TensorDataset(torch.randn(size, 8, generator=seeded(seed)))


def start(*layers, lr=0.01):
    model = DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), *layers))
    return model, torch.optim.SGD(model.parameters(), lr=lr)


def loss_of(model, batch=None):
    batch = batch[0] if isinstance(batch, list) else batch
    return model(torch.randn(4, 8) if batch is None else batch).square().mean()


def step(model, optimizer, batch=None):
    optimizer.zero_grad()
    loss_of(model, batch).backward()
    optimizer.step()


def fit(loader, epochs=2, set_epoch=None, take=lambda batch: batch):
    model, optimizer = start()
    for epoch in range(epochs):
        if set_epoch:
            set_epoch(epoch)
        for batch in loader:
            step(model, optimizer, take(batch))


def sharded(data, epochs=2, batch=4, **options):
    sampler = DistributedSampler(data, **options)
    fit(DataLoader(data, batch, sampler=sampler), epochs, sampler.set_epoch)


class Stream(IterableDataset):
    def __init__(self, first=0, stride=1, shuffled=False):
        self.rows = points().tensors[0][first::stride]
        self.shuffled, self.epoch = shuffled, 0

    def __iter__(self):
        order = torch.randperm(len(self.rows), generator=seeded(self.epoch))
        return iter(self.rows[order] if self.shuffled else self.rows)


class ShuffledStream(Stream):
    def set_epoch(self, epoch):
        self.epoch = epoch


class Augmented(Dataset):
    def __init__(self, seed=0):
        self.rows = points(seed=seed).tensors[0]
        self.labels = torch.randint(10, (128,), generator=seeded(seed))

    def __len__(self):
        return 128

    def __getitem__(self, index):
        return self.rows[index] + torch.randn(8) / 10, self.labels[index]


class Slow(Dataset):
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 120

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.full((8,), index / 120)


class Synchronised(nn.Module):
    def __init__(self, async_op=False):
        super().__init__()
        self.async_op = async_op

    def forward(self, batch):
        work = dist.all_reduce(batch.detach().mean(0), async_op=self.async_op)
        if work:
            work.wait()
        return batch


# Correct.


@training
def distributed_sampler():
    sharded(points())


@training
def padded_unshuffled_shards():
    sharded(points(129), epochs=3, shuffle=False)


@training
def own_dataset_on_each_rank():
    fit(DataLoader(points(seed=RANK), 4))


@training
def own_augmented_dataset_on_each_rank():
    fit(DataLoader(Augmented(RANK), 4, shuffle=True, generator=seeded(0)))


@training
def few_distinct_samples():
    rows = points(60).tensors[0][torch.randint(60, (256,), generator=seeded(1))]
    sharded(TensorDataset(rows))


@training
def drawn_with_replacement():
    fit(DataLoader(points(), 4, sampler=WeightedRandomSampler([1] * 128, 128)))


@training
def sharded_stream():
    stream = ShuffledStream(RANK, 2, shuffled=True)
    fit(DataLoader(stream, 4), set_epoch=stream.set_epoch)


@training
def batch_sliced_by_rank():
    fit(DataLoader(points(), 8), take=lambda batch: batch[0][RANK::2])


@training
def same_validation_on_every_rank():
    model, optimizer = start(nn.BatchNorm1d(8))
    data = points()
    sampler = DistributedSampler(data)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for batch in DataLoader(data, 4, sampler=sampler):
            step(model, optimizer, batch)
        for batch in DataLoader(data, 2):
            with torch.no_grad():
                loss_of(model.module, batch)


@training
def accumulation_with_a_scaler():
    model, optimizer = start(lr=0.0)
    nn.init.zeros_(model.module[0].weight), nn.init.constant_(model.module[0].bias, 3)
    scaler, data = torch.amp.GradScaler("cpu"), points(320)
    for index, batch in enumerate(DataLoader(data, 4, sampler=DistributedSampler(data))):
        last = index % 4 == 3
        with contextlib.nullcontext() if last else model.no_sync():
            scaler.scale(loss_of(model, batch) / 4).backward()
        if last:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


@training
def accumulation_with_no_loader():
    model, optimizer = start()
    for _ in range(12):
        optimizer.zero_grad()
        for _ in range(3):
            (loss_of(model) * torch.tensor(0.5).exp().requires_grad_()).sum().backward()
        optimizer.step()


@training
def uneven_epochs_with_join():
    model, optimizer = start()
    for _ in range(3):
        with model.join():
            for _ in range(6 + 8 * RANK):
                step(model, optimizer)


@training
def sharded_optimizer_and_a_hook():
    model, _ = start(nn.Linear(8, 8))
    model.register_comm_hook(None, allreduce_hook)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    for _ in range(20):
        step(model, optimizer)


@training
def two_optimizers_and_checkpointing():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    optimizers = [torch.optim.SGD(layer.parameters(), lr=0.01) for layer in model]
    for _ in range(30):
        checkpoint(model[1], model[0](torch.randn(4, 8)), use_reentrant=True).mean().backward()
        for optimizer in optimizers:
            optimizer.step()


@training
def gradients_averaged_by_hand():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(5)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in DataLoader(points(240, seed=RANK), 4):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()


@training
def rank_0_saves_now_and_then():
    model, optimizer = start()
    for number in range(60):
        step(model, optimizer)
        time.sleep(0.05 * (RANK == 0 and number % 10 == 0))


def backward_in_torchscript(loss: torch.Tensor):
    torch.autograd.backward([loss])


@training
def scripted():
    model, optimizer = start()
    backward = torch.jit.script(backward_in_torchscript)
    for _ in range(10):
        backward(loss_of(model))
        optimizer.step()


@training
def warmed_up_on_the_first_batches():
    data = points()
    sampler = DistributedSampler(data)
    loader = DataLoader(data, 4, sampler=sampler)
    model, optimizer = start()
    for epoch, most in ((0, 3), (0, None), (1, None)):
        sampler.set_epoch(epoch)
        for batch in itertools.islice(loader, most):
            step(model, optimizer, batch)


@training
def many_steps():
    sharded(points(1600), epochs=3, batch=2)


def draw(batches, steps=30):
    model, optimizer = start()
    for batch in itertools.islice(batches, steps):
        step(model, optimizer, batch)


def sharded_loader(batch=4, **options):
    data = points()
    return DataLoader(data, batch, sampler=DistributedSampler(data, **options))


@training
def cycle_that_shuffles_anew():
    def cycle(loader):
        for epoch in itertools.count():
            loader.sampler.set_epoch(epoch)
            yield from loader

    draw(cycle(sharded_loader()), 50)


@training
def cycle_of_an_unshuffled_loader():
    draw(itertools.cycle(sharded_loader(shuffle=False)))


@training
def short_loader_cycled_beside_a_long_one():
    short = DataLoader(points(16, seed=RANK + 1), 4, shuffle=True)
    pairs = zip(itertools.cycle(short), sharded_loader(2), strict=False)
    draw(torch.cat([a[0], b[0]]) for a, b in pairs)


@training
def a_new_random_pass_in_each_step():
    loader = DataLoader(points(seed=RANK), 8, shuffle=True)
    draw(next(iter(loader)) for _ in itertools.count())


@training
def epochs_of_one_batch():
    fit(sharded_loader(64), epochs=12)


# Wrong.


@training
def cycle_of_a_shuffled_loader():
    draw(itertools.cycle(sharded_loader()))


@training
def first_batch_in_each_step():
    loader = sharded_loader()
    draw(next(iter(loader)) for _ in itertools.count())


@training
def wrapper_bypassed():
    model, optimizer = start()
    for _ in range(10):
        step(model.module, optimizer)


@training
def one_rank_changes_a_weight_late():
    model, optimizer = start()
    for number in range(1, 61):
        step(model, optimizer)
        if number == 38 and RANK == 1:
            model.module[0].bias.data += 0.01


@training
def one_rank_changes_a_weight_among_sparse_samples():
    model, optimizer = start()
    for number in range(1, 701):
        step(model, optimizer)
        if number == 300 and RANK == 1:
            model.module[0].bias.data += 0.01


@training
def no_set_epoch_in_long_epochs():
    data = points(800)
    fit(DataLoader(data, 2, sampler=DistributedSampler(data)))


@training
def no_sampler():
    fit(DataLoader(points(), 4))


@training
def every_rank_shuffles_everything():
    fit(DataLoader(points(2000), 8, shuffle=True), epochs=1)


@training
def every_rank_augments_everything():
    fit(DataLoader(Augmented(), 4, shuffle=True))


@training
def sampler_seeded_by_rank():
    data = points(100_000)
    loader = DataLoader(data, 4, sampler=DistributedSampler(data, seed=RANK))
    model, optimizer = start()
    for _, batch in zip(range(20), loader, strict=False):
        step(model, optimizer, batch)


@training
def shards_overlap():
    fit(DataLoader(Subset(points(256), range(100 * RANK, 100 * RANK + 156)), 4))


@training
def stream_not_sharded():
    fit(DataLoader(Stream(), 4))


@training
def stream_not_shared_among_workers():
    fit(DataLoader(Stream(RANK, 2), 4, num_workers=2), epochs=1)


@training
def one_seed_and_no_loader():
    model, optimizer = start()
    generator = seeded(0)
    for _ in range(20):
        step(model, optimizer, torch.randn(4, 8, generator=generator))


@training
def no_set_epoch_under_a_batch_sampler():
    data = points()
    fit(DataLoader(data, batch_sampler=BatchSampler(DistributedSampler(data), 4, False)))


@training
def no_set_epoch_with_lasting_workers():
    data = Augmented()
    options = {"num_workers": 1, "persistent_workers": True}
    fit(DataLoader(data, 4, sampler=DistributedSampler(data), **options))


@training
def no_set_epoch_on_a_stream():
    fit(DataLoader(ShuffledStream(RANK, 2, shuffled=True), 4))


# Slow.


@training
def slow_data():
    sharded(Slow(0.03), epochs=1, batch=1)


@training
def slow_data_on_one_rank():
    sharded(Slow(0.03 * RANK), epochs=1, batch=1)


@training
def slow_compute_on_one_rank():
    model, optimizer = start(nn.BatchNorm1d(8))
    for _ in range(60):
        time.sleep(0.03 * RANK)
        step(model, optimizer)


@training
def collectives_in_layers():
    model, optimizer = start(*(Synchronised(async_op=True) for _ in range(20)))
    for _ in range(60):
        step(model, optimizer)


@training
def row_numbers_of_each_ranks_own_shard():
    rows = points(seed=RANK).tensors[0]
    fit(DataLoader(range(len(rows)), 4, shuffle=True), take=lambda numbers: rows[numbers])


@training
def noise_from_one_seed_beside_sharded_data():
    data, noise = points(), seeded(0)
    loader = DataLoader(data, 4, sampler=DistributedSampler(data))
    fit(loader, epochs=1, take=lambda batch: batch[0] + torch.randn(4, 8, generator=noise))


@training
def latents_from_one_seed_beside_sharded_data():
    noise = seeded(0)
    fit(sharded_loader(), epochs=1, take=lambda _: torch.randn(4, 8, generator=noise))


@training
def every_rank_shuffles_padded_text():
    text = torch.zeros(256, 512, dtype=torch.long)
    text[:, 1:9] = torch.randint(1000, (256, 8), generator=seeded(0))
    fit(DataLoader(text, 4, shuffle=True), epochs=1, take=lambda batch: batch[:, 1:9] / 1000)


@training
def wrapper_dropped_and_weights_reloaded_once():
    model, optimizer = start()
    model = model.module
    gc.collect()
    for number in range(60):
        step(model, optimizer)
        for parameter in model.parameters() if number == 11 else ():
            dist.broadcast(parameter.data, 0)


@training
def loss_times_the_world_size():
    model, optimizer = start()
    for _ in range(20):
        (loss_of(model) * dist.get_world_size()).backward()
        optimizer.step()


@training
def time_first():
    data = TensorDataset(torch.randn(256, 2, 8, generator=seeded(0)))
    loader = DataLoader(data, 4, sampler=DistributedSampler(data))
    fit(loader, epochs=1, take=lambda batch: batch[0].transpose(0, 1))


def run(trainings):
    hooks = sys.modules["muster_sentinel.audit.hooks"]
    for name, function in trainings.items():
        torch.manual_seed(1000 + RANK)
        audit = hooks.begin()
        function()
        measures = dict(audit.describe(), rank=RANK)
        Path(f"{name}.{RANK}.json").write_text(json.dumps(measures))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    run({function.__name__: function for function in TRAININGS})
