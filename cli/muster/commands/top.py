import dataclasses
import os
import sys
import time

import click

from muster.console.output import show, show_json, view
from muster.live.lab import Lab, Scene
from muster.live.screen import Screen
from muster.runs import lookup
from muster_analysis.live.contract import look_json
from muster_analysis.report.terminal import top as frames
from muster_analysis.report.terminal.table import UNWRAPPED
from muster_proto.live_pb2 import LookResponse


@click.command()
@click.argument("name", metavar="[JOB]", required=False, shell_complete=lookup.complete_job)
@click.option("--once", is_flag=True, help="Print one frame and exit, as into a pipe.")
@click.option("--json", "as_json", is_flag=True, help="Print one frame, and only JSON.")
def top(name: str | None, once: bool, as_json: bool) -> None:
    """Watch GPUs, running jobs and the queue, or what each of JOB's ranks is doing."""
    lab, job_id = Lab(lookup.cluster()), lookup.find(name).id if name else ""
    job = lab.look_at(job_id) if job_id else None
    if os.isatty(0) and sys.stdout.isatty() and not (once or as_json or _is_dumb()):
        Screen(lab, job_id).run()
        return
    scene = Scene(LookResponse(jobs=[job]), None) if job else _whole_scene(lab, ranks=as_json)
    if as_json:
        show_json(look_json(scene.look))
    else:
        cut = sys.stdout.isatty() or "COLUMNS" in os.environ
        here = view() if cut else dataclasses.replace(view(), columns=UNWRAPPED)
        show(frames.job_lines(job, here) if job else frames.overview(scene.look, here))
    if scene.trouble:
        raise scene.trouble


def _is_dumb() -> bool:
    return os.environ.get("TERM") == "dumb"


def _whole_scene(lab: Lab, *, ranks: bool) -> Scene:
    """Workers begin to read their idle GPUs when someone looks."""
    while (scene := lab.scene(ranks=ranks)).look.readings_awaited and not scene.trouble:
        time.sleep(0.25)
    return scene
