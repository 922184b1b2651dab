"""The JSON of `muster top`. A job's figures are always there, and null where they are unknown."""

from typing import Any

from muster_proto.contract_json import SCHEMA, to_json
from muster_proto.live_pb2 import LiveJob, LookResponse

_FIGURES = (
    "step", "steps_per_s", "loss", "loss_not_finite", "paused_s", "age_s", "stale", "time_left_s",
    "expected_start_at",
)  # fmt: skip


def look_json(look: LookResponse) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "nodes": [to_json(node) for node in look.nodes],
        "jobs": [_job_json(job) for job in look.jobs],
        "queued": look.queued,
    }


def figures_json(job: LiveJob) -> dict[str, Any]:
    known = to_json(job)
    known |= known.get("progress") or to_json(job.progress)
    metrics = {metric["name"]: metric.get("last") for metric in known["metrics"]}
    return {name: known.get(name) for name in _FIGURES} | {"metrics": metrics}


def _job_json(job: LiveJob) -> dict[str, Any]:
    newest = to_json(job.finding) if job.HasField("finding") else None
    ranks = [to_json(rank) for rank in job.ranks]
    return {**to_json(job.info), **figures_json(job), "finding": newest, "ranks": ranks}
