"""FSDP and tensor parallelism, both on DTensor, a pipeline, and a slow asynchronous checkpoint."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from faults import outlast_hang_timeout
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))


dist.init_process_group("gloo")
torch.manual_seed(0)
mesh = init_device_mesh("cpu", (2,))
sharded = network()
for module in (sharded[0], sharded[2], sharded):
    fully_shard(module, mesh=mesh)
split = parallelize_module(network(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
for model in (sharded, split):
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(5):
        if model is sharded and step == 2 and dist.get_rank() == 0:
            outlast_hang_timeout()
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


class SlowWriter(checkpoint.FileSystemWriter):
    def write_data(self, plan, planner):
        if dist.get_rank() == 1:
            outlast_hang_timeout()
        return super().write_data(plan, planner)


# Its thread has collectives of its own, while the pipeline runs.
saving = checkpoint.async_save(
    {"sharded": sharded.state_dict()},
    storage_writer=SlowWriter("trained"),
    process_group=dist.new_group(),
)
stage = PipelineStage(network(), dist.get_rank(), 2, torch.device("cpu"))
schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
for step in range(4):
    if step == 2 and stage.is_first:
        outlast_hang_timeout()
    schedule.step(torch.randn(8, 8)) if stage.is_first else schedule.step(target=torch.ones(8, 8))
saving.result()
dist.barrier()
dist.destroy_process_group()
