"""What one node's preflight does next: survey, probe, plan and rehearse."""

from dataclasses import dataclass

from muster_analysis.findings import ERROR, NOTE, WARNING, finding, recognising
from muster_analysis.findings.codes import CODES
from muster_analysis.planning import cures, health
from muster_analysis.planning.plan import Plan, Shortage, make_plan, pairs_to_probe, wanted
from muster_proto import hardware_pb2 as hw
from muster_proto import job_pb2
from muster_proto.finding_pb2 import Finding, Severity
from muster_proto.job_pb2 import GpuRequest, JobSpec
from muster_proto.node_pb2 import Placement, ProbeOrder, RehearseOrder, SurveyOrder
from muster_proto.specs import share_bytes, users_settings
from muster_proto.state_pb2 import Job
from muster_proto.util import text

SURVEY_AGAIN_S = 2.0
# How long a restart waits for the driver to clear the killed ranks' contexts.
CONTEXTS_CLEAR_S = 60.0

_RETEST = "`muster doctor --retest`, or on a cluster `muster resume NODE`, has it tested afresh."
_OUTCOMES = {
    hw.REHEARSAL_OUTCOME_PASSED: "passed",
    hw.REHEARSAL_OUTCOME_ERROR: "failed",
    hw.REHEARSAL_OUTCOME_HUNG: "hung",
    hw.REHEARSAL_OUTCOME_WRONG_RESULT: "gave wrong results",
    hw.REHEARSAL_OUTCOME_WRONG_GPU: "ran on other GPUs",
    hw.REHEARSAL_OUTCOME_NOT_STARTED: "could not start",
    hw.REHEARSAL_OUTCOME_INTERRUPTED: "was interrupted",
}


@dataclass(frozen=True)
class Next:
    order: SurveyOrder | ProbeOrder | RehearseOrder
    activity: str
    kind: job_pb2.ActivityKind.ValueType | None = None


@dataclass(frozen=True)
class Ready:
    """The node's plan is in the attempt."""

    findings: list[Finding]


@dataclass(frozen=True)
class Unable:
    findings: list[Finding]
    # GPUs are lacking just now, as opposed to not working for this job.
    shortage: bool = False


def next_step(job: Job, index: int, now: float, *, surveyed: bool) -> Next | Ready | Unable:
    """Decide from all that the latest attempt has learnt of its node `index`."""
    spec, machine = granted_spec(job), job.attempts[-1].nodes[index].machine
    if surveyed and _contexts_linger(job, index, now):
        return Next(SurveyOrder(delay_s=0.5), "waiting for the last attempt to leave the GPUs")
    if surveyed and (links := pairs_to_probe(spec, machine)):
        activity = f"probing {text.counted(len(links), 'GPU pair')}"
        return Next(ProbeOrder(pairs=[link.pair for link in links]), activity)
    plan = make_plan(spec, machine, job.parts[index].gpu_ceiling or None)
    if isinstance(plan, Shortage):
        if plan.awaited and spec.wait_for_gpus and job.rules.waits_on_node and will_launch(job):
            reasons = " ".join(f.summary for f in plan.findings if f.code == "gpu-busy")
            return Next(
                SurveyOrder(delay_s=SURVEY_AGAIN_S),
                f"waiting for GPUs. {reasons}",
                job_pb2.ACTIVITY_KIND_WAITING_FOR_GPUS,
            )
        return Unable(plan.findings, shortage=True)
    return _rehearse(job, index, plan, now)


def granted_spec(job: Job) -> JobSpec:
    spec = JobSpec()
    spec.CopyFrom(job.spec)
    spec.gpus.CopyFrom(job.granted)
    # The queue offers such a job a busy GPU only if it has promised it room there.
    spec.share_gpus |= bool(spec.gpu_share_bytes)
    return spec


def will_launch(job: Job) -> bool:
    return job.spec.purpose == job_pb2.PURPOSE_RUN and not job.post_mortem


def _rehearse(job: Job, index: int, plan: Plan, now: float) -> Next | Ready | Unable:
    attempt, part = job.attempts[-1], job.parts[index]
    node = attempt.nodes[index]
    env, findings, reason = plan.env, list(plan.findings), plan.reason
    shared = any(gpu.holders for gpu in node.machine.gpus if gpu.index in plan.gpus)
    if plan.gpus and not shared and not job.spec.skip_preflight:
        users_env = users_settings(job.spec, node.machine)
        search = cures.search(node.machine, plan.gpus, plan.env, users_env, part.remembered)
        attempt.rehearsals.extend(t for t in search.trials if t not in attempt.rehearsals)
        if search.env is None and (
            len(job.parts) > 1 or not _may_not_need_nccl(plan, search.trials)
        ):
            return _after_failed_search(job, index, plan, search.trials, now)
        if search.env is None:
            findings.append(_warning_for_one_gpu(search.trials))
            reason = "its rehearsal failed, but a job on one GPU may never use NCCL"
        env = plan.env if search.env is None else search.env
        if not search.over:
            activity = f"rehearsing collectives on {text.numbered('GPU', plan.gpus)}"
            activity += f" with {text.settings(env)}" if env else ""
            return Next(RehearseOrder(placement=Placement(gpus=plan.gpus, env=env)), activity)
        if env != plan.env:
            findings.append(rehearsal_finding(search.trials, WARNING, env))
    elif any(gpu.lost for gpu in node.machine.gpus) or node.machine.hidden_lost_gpus:
        # CUDA may skip a lost GPU when it numbers them, and no rehearsal is there to notice.
        env = env | cures.by_uuid(node.machine, plan.gpus)
    if part.gpu_ceiling:
        larger = [trial for trial in attempt.rehearsals if len(trial.gpus) == len(plan.gpus) + 1]
        findings += [rehearsal_finding(larger, WARNING)] if larger else []

    node.gpus[:], node.ranks, node.reason = plan.gpus, plan.ranks, reason
    node.env.update(env)
    if job.spec.gpu_share_bytes:
        node.share_bytes = share_bytes(job.spec)
    cure = {name: value for name, value in env.items() if plan.env.get(name) != value}
    if cure and attempt.rehearsals:
        node.reason += f"; the rehearsal passed only with {text.settings(cure)}"
    return Ready(findings)


def _may_not_need_nccl(plan: Plan, trials: list[hw.Rehearsal]) -> bool:
    """A job on one GPU that CUDA could use is not rejected for NCCL's sake."""
    in_nccl = trials[0].outcome in (hw.REHEARSAL_OUTCOME_ERROR, hw.REHEARSAL_OUTCOME_HUNG)
    return (
        len(plan.gpus) == 1 and in_nccl and "gpu-ecc" not in recognising.recognise(trials[0].detail)
    )


def _warning_for_one_gpu(trials: list[hw.Rehearsal]) -> Finding:
    warning = rehearsal_finding(trials, WARNING)
    if warning.code == "rehearsal-failed":
        warning.remedy = f"Read the evidence if the job fails in NCCL. {_RETEST}"
    return warning


def _after_failed_search(
    job: Job, index: int, plan: Plan, trials: list[hw.Rehearsal], now: float
) -> Next | Ready | Unable:
    part = job.parts[index]
    if any(trial.cached for trial in trials):
        # The machine may have been mended since. Never reject on an old failure.
        for known in (part.remembered, job.attempts[-1].rehearsals):
            for stale in [trial for trial in known if trial.cached and not cures.passed(trial)]:
                known.remove(stale)
        return next_step(job, index, now, surveyed=False)
    fewest, _ = wanted(job.granted, job.attempts[-1].nodes[index].machine)
    began = trials[0].outcome != hw.REHEARSAL_OUTCOME_NOT_STARTED
    if began and len(plan.gpus) > fewest:
        part.gpu_ceiling = len(plan.gpus) - 1
        return next_step(job, index, now, surveyed=False)
    return Unable([*_rejection(trials), *plan.findings])


def _rejection(trials: list[hw.Rehearsal]) -> list[Finding]:
    cause = rehearsal_finding(trials, ERROR)
    if cause.code == "rehearsal-failed":
        return [cause]
    summary = f"no setting made collectives work on {text.numbered('GPU', trials[0].gpus)}"
    return [cause, finding("rehearsal-failed", ERROR, summary, gpus=trials[0].gpus)]


def rehearsal_finding(
    trials: list[hw.Rehearsal],
    severity: Severity.ValueType,
    cure: cures.Env | None = None,
    where: str = "",
) -> Finding:
    first = trials[0]
    where = where or f"on {text.numbered('GPU', first.gpus)}"
    code = next(iter(recognising.recognise(first.detail)), "rehearsal-failed")
    summary = f"the rehearsal {_OUTCOMES[first.outcome]} {where}"
    if first.cached:
        summary += " when it last ran"
    remedy = ""
    if code != "rehearsal-failed":
        summary += f", because {CODES[code].meaning}"
    elif first.outcome == hw.REHEARSAL_OUTCOME_NOT_STARTED:
        summary += f": {first.detail.strip().splitlines()[-1]}"
        remedy = "Use an interpreter whose torch works on these GPUs (--python), or --gpus 0."
    elif cure is not None:
        remedy = f"Muster sets {text.settings(cure)}. {_RETEST}"
    if cure is not None:
        summary += f"; it passes with {text.settings(cure)}"
    evidence = first.detail.splitlines()[-8:] + [
        f"{text.settings(trial.env) or 'no variables'}: {_OUTCOMES[trial.outcome]}"
        for trial in trials
    ]
    return finding(
        code,
        severity,
        summary,
        remedy=remedy,
        gpus=first.gpus,
        evidence=evidence,
        subject=text.settings(cure or {}) or None,
    )


def world_size_change(job: Job) -> list[Finding]:
    sizes = [sum(node.ranks for node in attempt.nodes) for attempt in job.attempts[-2:]]
    if sizes[0] != sizes[-1]:
        summary = f"the world size changes from {sizes[0]} to {sizes[-1]}"
        return [finding("world-size-changed", WARNING, summary, subject=str(sizes))]
    request, count = job.spec.gpus, len(job.attempts[-1].nodes[0].gpus)
    if len(sizes) == 1 and request.kind == GpuRequest.KIND_COUNT and count < request.max:
        summary = (
            f"the job gets {count} of up to {request.max} GPUs, so its world size is {sizes[0]}"
        )
        return [finding("world-size-changed", NOTE, summary)]
    return []


def _contexts_linger(job: Job, index: int, now: float) -> bool:
    if len(job.attempts) < 2 or now - job.attempts[-1].began_at > CONTEXTS_CLEAR_S:
        return False
    node = job.attempts[-1].nodes[index]
    ours = {
        gpu.index
        for before in job.attempts[-2].nodes
        for gpu in before.machine.gpus
        if before.name == node.name and gpu.index in before.gpus and not gpu.holders
    }
    # A holder with no command has died, and the driver has not noticed yet.
    return any(
        gpu.index in ours and not health.fault_of(gpu)
        for gpu in node.machine.gpus
        if any(not holder.command and not holder.claim for holder in gpu.holders)
    )
