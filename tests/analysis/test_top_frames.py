"""What `muster top` draws, and how its sources are put together."""

from dataclasses import replace

import click
import pytest
from rich.cells import cell_len

from machines import machine
from made_reports import VIEW
from muster_analysis.live import activity, merging, nodes
from muster_analysis.report.terminal import top
from muster_proto import job_pb2, live_pb2
from muster_proto.hardware_pb2 import Holder
from muster_proto.live_pb2 import LookResponse
from muster_proto.watch_pb2 import RankObservation

NARROW = replace(VIEW, columns=80)


def node(name, count=8, job=""):
    made = nodes.of_machine(name, machine(count))
    made.state = "idle"
    for gpu in made.gpus:
        gpu.uuid, gpu.model = f"{name}-{gpu.index}", "NVIDIA RTX 6000 Ada Generation"
        gpu.utilisation_percent, gpu.used_bytes, gpu.temperature_c = 100, 23 << 30, 80
        nodes.add_tenants(gpu, [nodes.Tenant(job, "ada")] * bool(job))
    return made


def lab(size):
    look = LookResponse(nodes=[node(f"a-long-node-name-{n}", job=str(n)) for n in range(size)])
    for number in range(2 * size):
        job = look.jobs.add(time_left_s=1e5)
        info = job.info
        info.id, info.owner, info.name = str(number), "ada.lovelace", "模型\x1b[2J\n\t" * 20
        info.state = job_pb2.JOB_STATE_RUNNING if number < size else job_pb2.JOB_STATE_QUEUED
        info.place, info.activity = "gpu01:0-7; " * 9, "a long reason " * 9
        job.progress.step, job.progress.steps_per_s, job.progress.loss = 1234567, 1234.5, -1e-7
    look.queued = 100 * size
    return look


@pytest.mark.parametrize("size", [0, 1, 3, 256])
@pytest.mark.parametrize("rows", [23, 60])
def test_a_frame_fits_its_window_and_shows_the_selected_job(size, rows):
    look = lab(size)
    for selected in {0, size - 1, 2 * size - 1} if size else [""]:
        frame = top.overview(look, NARROW, rows, str(selected))
        lines = [click.unstyle(line) for line in frame]
        assert len(lines) <= rows and max(map(cell_len, lines)) <= 80
        assert "\x1b[2J" not in "".join(frame) and "\n" not in "".join(frame)
        marked = [click.unstyle(line).split()[0] for line in frame if line.startswith("\x1b[7m")]
        assert marked == [str(selected)] * bool(size)
        assert not size or any("1,234,567" in line and "-1e-07" in line for line in lines)


def test_an_own_run_shows_on_the_clusters_gpu_and_is_no_foreign_process():
    cluster = LookResponse(nodes=[node("a", 2)])
    for gpu, user in zip(cluster.nodes[0].gpus, ("ada", "bob"), strict=True):
        nodes.set_processes(gpu, [Holder(pid=7, user=user)])
    run = LookResponse(nodes=[node("a", 2, job="r1"), node("far", 1, job="r1")])
    look = merging.merged(cluster, [run], node("a", 2), "ada")
    assert [(n.name, n.local, len(n.gpus)) for n in look.nodes] == [
        ("a", False, 2),
        ("far", True, 1),
    ]
    assert [(g.jobs, len(g.foreign)) for g in look.nodes[0].gpus] == [(["r1"], 0), (["r1"], 1)]
    assert not cluster.nodes[0].gpus[0].jobs


def test_a_stepping_rank_is_loading_if_that_takes_most_of_its_time():
    ranks = {number: RankObservation(rank=number) for number in range(4)}
    for number, share in enumerate((0.1, 0.8)):
        pace = ranks[number].heartbeat.pace
        pace.steps_per_s, pace.data_share = 5, share
    ranks[2].heartbeat.beat, ranks[2].idle_s = 1, 30
    assert [rank.activity for rank in activity.of_ranks(ranks).values()] == [
        live_pb2.RANK_ACTIVITY_COMPUTING,
        live_pb2.RANK_ACTIVITY_LOADING,
        live_pb2.RANK_ACTIVITY_IDLE,
        live_pb2.RANK_ACTIVITY_UNKNOWN,
    ]
