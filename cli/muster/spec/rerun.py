"""From a cluster's past job, and what is to change, to a new submission."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from muster.errors import BadInput
from muster.spec import recipes
from muster.spec.options import QueueOptions
from muster.spec.submission import Submission, build_submission, overridden
from muster_proto import job_pb2, specs, sweeps
from muster_proto.job_pb2 import Report
from muster_proto.service_pb2 import RecallResponse


def resubmission(
    past: RecallResponse,
    arguments: Sequence[str],
    given: dict[str, Any],
    *,
    current_code: bool,
    failed_in: Report | None,
    note: Callable[[str], None],
) -> Submission:
    """With `failed_in`, a sweep's report, only the jobs that ended badly there."""
    if past.spec.shell:
        raise BadInput("that job was a shell; `muster shell` opens another")
    only = _failed(failed_in, past) if failed_in else list(past.grid.only)
    if failed_in and "sweep" in given:
        raise BadInput("--failed takes the sweep's own combinations, so --sweep cannot change them")
    spec, known = past.spec, QueueOptions.model_fields.keys()
    stored, command, lost = recipes.read(spec.recipe)
    stored = {name: value for name, value in stored.items() if name in known}
    stored |= {"workdir": os.fsdecode(spec.workdir), "snapshot": bool(spec.code.snapshot)}
    if not (spec.image or "image" in given):
        stored["python"] = spec.python  # whichever environment is active now
    if past.HasField("grid"):
        stored["sweep"] = {one.name: list(one.values) for one in past.grid.parameters}
    elif past.parameters:
        command[1:] = [sweeps.filled(word, past.parameters) for word in command[1:]]
        env = {n: sweeps.filled(v, past.parameters) for n, v in stored.get("env", {}).items()}
        stored |= {"env": env, "name": spec.name, "output": os.fsdecode(spec.output)}
        stored |= {"max_running": None}
    options = overridden(QueueOptions.model_construct(**stored), given)
    if lost := [name for name in lost if name not in options.env]:
        raise BadInput(
            f"the value of its --env {lost[0]} is kept only in the home from which it was "
            f"submitted; give --env {lost[0]}=VALUE"
        )
    if not (spec.code.snapshot or options.snapshot or options.sweep):
        note("the job had no snapshot, so it runs its code as that is now")
    frozen = spec if spec.code.snapshot and not current_code else None
    submission = build_submission(options, [*command, *arguments], note, frozen)
    if submission.grid and submission.grid.parameters == past.grid.parameters:
        submission.grid.only.extend(only)
    return submission


def _failed(report: Report, past: RecallResponse) -> list[int]:
    """Their places among the combinations."""
    if not report.HasField("sweep"):
        raise BadInput(f"--failed is for a sweep, and {report.job.id} is one job")
    bad = specs.EXIT_CODES.keys() - {job_pb2.JOB_STATE_SUCCEEDED, job_pb2.JOB_STATE_CANCELLED}
    first = int(report.job.id.removeprefix("s"))
    places = [int(member.id) - first for member in report.sweep.jobs if member.state in bad]
    if not places:
        raise BadInput(f"no job of sweep {report.job.id} has failed")
    return [past.grid.only[place] for place in places] if past.grid.only else places
