"""Reports as messages, for tests of what compares and shows them."""

import math
from datetime import datetime

from machines import machine
from muster_analysis.report.view import View
from muster_proto import job_pb2
from muster_proto.audit_pb2 import StepTime
from muster_proto.job_pb2 import Report

START = 1_700_000_000
GIB = 2**30

VIEW = View(now=1.8e9, columns=100, folder="/home/ada", local_time=datetime.fromtimestamp)


def step_time(data, compute, peers):
    return StepTime(total_s=data + compute + peers, data_s=data, compute_s=compute, peers_s=peers)


def report(ranks=1, *, nodes=1, gpus=True, batch=32, steps=200, step=(0.01, 0.09, 0), **fields):
    """A job that succeeded. `batch` is one rank's, and `fields` override those of its training."""
    result = Report(schema=1)
    job = result.job
    job.id, job.name, job.command, job.state = (
        "r1",
        "train",
        "train.py",
        job_pb2.JOB_STATE_SUCCEEDED,
    )
    job.submitted_at, job.ended_at = START, START + 60
    attempt = result.attempts.add(
        number=1, began_at=START, launched_at=START + 10, ended_at=START + 60, outcome=job.state
    )
    each, training = ranks // nodes, attempt.training
    for place in range(nodes):
        count = each if gpus else 0
        node = attempt.nodes.add(
            name=f"gpu{place:02}", ranks=each, gpus=range(count), machine=machine(count)
        )
        for link in node.machine.links:
            link.direct_gbps = 12 - (link.pair.b - link.pair.a) % 8
        for index in range(each):
            _add_rank(training, node, index, step_time(*step), batch)

    training.step.CopyFrom(step_time(*step))
    samples = batch and ranks * batch * fields.get("accumulation", 1)
    values = {
        "world_size": ranks,
        "steps": steps,
        "global_batch": samples,
        "samples_per_s": samples and samples / sum(step),
        "steady_samples_per_s": samples and samples / sum(step),
        "steps_per_epoch": samples and 65536 // samples,
        "accumulation": 1,
        "learning_rate": 0.1,
        "optimizer": "SGD",
        "parallelism": "DDP",
    }
    for name, value in (values | fields).items():
        if value is not None:
            setattr(training, name, value)
    training.wall_clock.add(kind="start-up", seconds=8)
    training.wall_clock.add(kind="steps", seconds=steps * sum(step), count=steps)
    # The same loss after the same number of steps, whatever the batch.
    training.loss.scaling_known = True
    for number in range(1, steps + 1):
        seen = samples and number * samples
        training.loss.points.add(step=number, samples=seen, loss=0.2 + 2 * math.exp(-number / 50))
    return result


def _add_rank(training, node, index, step, batch):
    rank = training.ranks.add(rank=len(training.ranks), node=node.name, step=step)
    rank.host_memory_bytes = 3 * GIB
    for at in range(0, 50, 5):
        rank.host_memory.add(at_s=at, value=min(at / 10, 2 + index / 16) * GIB)
    if batch:
        rank.batch_shape, rank.samples_per_s = f"float32[{batch}, 8]", batch / step.total_s
    if node.gpus:
        rank.gpu = index
        gpu = training.gpus.add(node=node.name, index=index, total_bytes=24 * GIB)
        gpu.peak_bytes, gpu.utilisation_percent = (12 + index) * GIB, 80
        for at in range(0, 50, 5):
            gpu.memory.add(at_s=at, value=min(at, 12 + index) * GIB)
            gpu.utilisation.add(at_s=at, value=min(at * 8, 90 - index))
