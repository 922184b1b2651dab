"""Every transition of a job, and nothing else changes one.

    queued ─▶ preflight ─▶ running ─▶ succeeded, failed, hung, timed-out, cancelled
      ▲           └─▶ rejected  │
      └─────────────────────────┘ a restart, or a look for the cause with no restart left

A running attempt ends only when its worker confirms that every process is gone. Why it is being
stopped is recorded when the order is given, never guessed afterwards.
"""

import signal
from collections.abc import Iterable

from muster_coordinator.codes import CODES, FATAL_XIDS, Kind
from muster_coordinator.findings import ERROR, NOTE, WARNING, finding, is_hardware
from muster_coordinator.preflight import health, steps
from muster_coordinator.watch import crashes, hangs, verdicts
from muster_proto import job_pb2, specs, text
from muster_proto.finding_pb2 import Finding
from muster_proto.job_pb2 import Attempt, JobSpec, JobState
from muster_proto.node_pb2 import (
    Assignment,
    AttemptStatus,
    Job,
    LaunchOrder,
    ProbeOrder,
    RehearseOrder,
    StopOrder,
    SurveyOrder,
)

# torchrun's own, for a script to save its state.
SHUTDOWN_GRACE_S = 30.0
# A rank blocked in a collective cannot run its signal handler, so waiting longer gains nothing.
BLOCKED_GRACE_S = 2.0
MAX_FINDINGS = 200

_ORDER_FIELDS = {
    SurveyOrder: "survey",
    ProbeOrder: "probe",
    RehearseOrder: "rehearse",
    LaunchOrder: "launch",
}
# Endings that a machine's links or settings can cause, and that a new preflight can therefore find.
_HEALABLE = {"collective-stalled", "nvls-failed", "cumem-host", "p2p-unsupported", "fabric-manager"}


def create(job_id: str, uid: str, spec: JobSpec, command: str, now: float) -> Job:
    job = Job(spec=spec, uid=uid)
    job.info.id, job.info.name, job.info.command = job_id, spec.name, command
    job.info.state, job.info.submitted_at = job_pb2.JOB_STATE_QUEUED, now
    return job


def begin_attempt(job: Job, node: str, simulated: bool, now: float) -> None:
    number = len(job.attempts) + 1
    attempt = job.attempts.add(number=number, id=f"{job.uid}-{number}", began_at=now)
    attempt.nodes.add(name=node)
    job.info.state = job_pb2.JOB_STATE_PREFLIGHT
    job.ClearField("gpu_ceiling")
    if simulated and not job.info.simulated:
        job.info.simulated = True
        _record(job, [finding("simulated", NOTE)])
    job.assignments.append(
        Assignment(attempt_id=attempt.id, attempt_number=number, job_id=job.info.id)
    )
    survey = SurveyOrder(forget_good=job.healing, quarantine=job.quarantine)
    _order(job, survey, "looking for the cause" if job.post_mortem else "")


def hear(job: Job, status: AttemptStatus, watch: hangs.Watch, now: float) -> None:
    """Take in a worker's status. One that answers an earlier order changes nothing."""
    if not job.assignments:
        return
    assignment = job.assignments[0]
    if (status.attempt_id, status.step) != (assignment.attempt_id, assignment.step):
        return
    if status.error:
        _record(job, [finding("launch-failed", ERROR, status.error)])
        _end_unlaunched(job, job_pb2.JOB_STATE_FAILED, now)
    elif status.claim_lost:
        _order(job, SurveyOrder(delay_s=steps.SURVEY_AGAIN_S), "another job took a GPU first")
    elif assignment.HasField("launch"):
        _hear_launch(job, status, watch, now)
    elif status.done:
        _hear_preflight(job, status, now)
    elif status.activity:
        job.info.activity = status.activity


def pass_time(job: Job, now: float) -> None:
    if job.info.state != job_pb2.JOB_STATE_RUNNING or not job.spec.HasField("time_limit_s"):
        return
    attempt = job.attempts[-1]
    if job.ran_s + now - attempt.launched_at >= job.spec.time_limit_s and not attempt.outcome:
        summary = f"the job reached its time limit of {text.duration(job.spec.time_limit_s)}"
        _record(job, [finding("time-limit", ERROR, summary)])
        _stop(job, job_pb2.JOB_STATE_TIMED_OUT, _grace(job, SHUTDOWN_GRACE_S))


def cancel(job: Job, by_signal: int | None, now: float) -> None:
    if specs.has_ended(job.info):
        return
    if by_signal and not job.info.HasField("signal"):
        job.info.signal = by_signal
    if not any(a.HasField("launch") and not a.launch.dry_run for a in job.assignments):
        _end(job, job_pb2.JOB_STATE_CANCELLED, now)
    elif job.attempts[-1].outcome == job_pb2.JOB_STATE_CANCELLED:
        _hurry(job)
    elif job.attempts[-1].outcome:
        job.attempts[-1].outcome = job_pb2.JOB_STATE_CANCELLED  # already stopping; no restart
    else:
        _stop(job, job_pb2.JOB_STATE_CANCELLED, _grace(job, SHUTDOWN_GRACE_S), by_signal)


def pass_signal(job: Job, number: int) -> None:
    if job.info.state == job_pb2.JOB_STATE_RUNNING:
        for assignment in job.assignments:
            assignment.signals.append(number)


def ask_for_stacks(job: Job) -> int:
    for assignment in job.assignments:
        assignment.stack_requests += 1
    return job.assignments[0].stack_requests


def _hear_preflight(job: Job, status: AttemptStatus, now: float) -> None:
    surveyed = job.assignments[0].HasField("survey")
    if status.HasField("machine"):
        job.attempts[-1].nodes[0].machine.CopyFrom(status.machine)
    if surveyed:
        job.ClearField("remembered")
        job.ClearField("quarantine")
    job.remembered.extend(status.rehearsals)

    step = steps.next_step(job, now, surveyed=surveyed)
    if step.order is None or isinstance(step.order, LaunchOrder):
        _record(job, _preflight_findings(job, step))
    if step.order is None:
        _end_unlaunched(job, job_pb2.JOB_STATE_REJECTED, now)
    else:
        _order(job, step.order, step.activity)


def _preflight_findings(job: Job, step: steps.Step) -> list[Finding]:
    attempt = job.attempts[-1]
    if job.spec.purpose == job_pb2.PURPOSE_DOCTOR:
        findings = health.examine(attempt.nodes[0].machine)
        seen = {f.summary for f in findings}
        asked = job.spec.gpus.kind != job_pb2.GpuRequest.KIND_DEFAULT
        if step.order is None and asked:
            findings = [f for f in findings if f.summary not in {s.summary for s in step.findings}]
            return [*step.findings, *findings]
        return findings + [f for f in step.findings if f.summary not in seen]
    if job.post_mortem:
        known = {f.summary for f in job.findings}
        for found in step.findings:
            # A fault that has only now appeared is what ended the job.
            if is_hardware(found) and found.summary not in known and found.severity == WARNING:
                found.severity = ERROR if _touches(found, job.attempts[-2]) else WARNING
    return step.findings


def _touches(found: Finding, attempt: Attempt) -> bool:
    used = set(attempt.nodes[0].gpus)
    return bool(used & set(found.gpus)) or any({p.a, p.b} <= used for p in found.pairs)


def _hear_launch(job: Job, status: AttemptStatus, watch: hangs.Watch, now: float) -> None:
    attempt, assignment = job.attempts[-1], job.assignments[0]
    attempt.nodes[0].command[:] = status.command
    if assignment.launch.dry_run:
        if status.done:
            _end_unlaunched(job, job_pb2.JOB_STATE_SUCCEEDED, now)
        return
    if not attempt.HasField("launched_at"):
        attempt.launched_at, job.info.state = now, job_pb2.JOB_STATE_RUNNING
    _note_gpu_health(job, status)
    if job.HasField("verdict") and (status.dumped or status.done):
        verdicts.add_dumps(job.verdict, status.ranks)
        _record(job, [job.verdict])
        job.ClearField("verdict")
    if status.done:
        _conclude(job, status, watch, now)
    elif watch.is_new(status.sample):
        _judge(job, status, watch, now)


def _judge(job: Job, status: AttemptStatus, watch: hangs.Watch, now: float) -> None:
    assessment = watch.observe(status.ranks, now)
    if job.attempts[-1].outcome:
        if watch.all_blocked_for(status.ranks) >= _grace(job, BLOCKED_GRACE_S):
            _hurry(job)
        return
    _record(job, [*hangs.unwatched(status.ranks, ended=False), *assessment.notes])
    crashed = any(crashes.has_failed(rank) for rank in status.ranks)
    if assessment.verdict is None:
        return
    if crashed and assessment.verdict.code == "rank-exited":
        # The exception says more than the wait for the rank that raised it.
        _stop(job, job_pb2.JOB_STATE_FAILED, _grace(job, BLOCKED_GRACE_S))
    else:
        job.verdict.CopyFrom(assessment.verdict)
        _stop(job, job_pb2.JOB_STATE_HUNG, _grace(job, BLOCKED_GRACE_S), dump=job.verdict.ranks)


def _note_gpu_health(job: Job, status: AttemptStatus) -> None:
    for gpu in status.gpus:
        findings = list(health.gpu_warnings(gpu))
        if fault := health.fault_of(gpu):
            # Until the attempt fails, it has ended nothing.
            fault.severity = WARNING
            findings.append(fault)
        if fatal := [xid for xid in gpu.xids if xid in FATAL_XIDS]:
            job.quarantine[gpu.uuid] = f"it logged Xid {fatal[0]}"
        _record(job, findings)


def _conclude(job: Job, status: AttemptStatus, watch: hangs.Watch, now: float) -> None:
    attempt = job.attempts[-1]
    attempt.ended_at = now
    job.ran_s += now - attempt.launched_at
    if attempt.outcome in (job_pb2.JOB_STATE_UNSPECIFIED, job_pb2.JOB_STATE_FAILED):
        attempt.outcome = _natural_end(job, status, watch)
    if attempt.outcome == job_pb2.JOB_STATE_SUCCEEDED:
        _record(job, hangs.unwatched(status.ranks, ended=True))
    if pids := status.exit.unkillable_pids:
        summary = f"{text.numbered('pid', pids)} outlived SIGKILL, stuck in the kernel"
        remedy = "A wedged GPU or a dead network mount holds them. Only a reboot may free them."
        _record(job, [finding("launch-failed", WARNING, summary, remedy=remedy)])
    if attempt.outcome not in (job_pb2.JOB_STATE_FAILED, job_pb2.JOB_STATE_HUNG):
        _end(job, attempt.outcome, now)
        return

    broken = {fault.summary for gpu in status.gpus if (fault := health.fault_of(gpu))}
    for found in job.findings:
        if found.summary in broken:
            found.severity = ERROR
    errors = [f for f in job.findings if f.attempt == attempt.number and f.severity == ERROR]
    suspect = any(is_hardware(f) or f.code in _HEALABLE for f in errors)
    job.healing = suspect and bool(attempt.nodes[0].gpus) and not job.spec.skip_preflight
    job.post_mortem = attempt.number > job.spec.max_restarts
    if job.post_mortem and not job.healing:
        _end(job, attempt.outcome, now)
    else:
        job.ClearField("assignments")
        job.info.state = job_pb2.JOB_STATE_QUEUED


def _natural_end(job: Job, status: AttemptStatus, watch: hangs.Watch) -> JobState.ValueType:
    end = status.exit
    if end.HasField("code") and end.code == 0 and not job.attempts[-1].outcome:
        return job_pb2.JOB_STATE_SUCCEEDED
    findings = crashes.explain(status.ranks, end, watch.last_stall)
    node = job.attempts[-1].nodes[0]
    for found in findings:
        on_gpu = CODES[found.code].kind is Kind.HARDWARE or found.code == "cuda-oom"
        if on_gpu and node.ranks == len(node.gpus):
            found.gpus[:] = [node.gpus[rank] for rank in found.ranks if 0 <= rank < node.ranks]
    _record(job, findings)
    timed_out = findings[-1].code == "watchdog-timeout"
    return job_pb2.JOB_STATE_HUNG if timed_out else job_pb2.JOB_STATE_FAILED


def _order(job: Job, order: steps.Order, activity: str) -> None:
    job.info.activity = activity
    for assignment in job.assignments:
        assignment.step += 1
        getattr(assignment, _ORDER_FIELDS[type(order)]).SetInParent()
        getattr(assignment, _ORDER_FIELDS[type(order)]).CopyFrom(order)


def _grace(job: Job, default_s: float) -> float:
    return job.spec.shutdown_timeout_s if job.spec.HasField("shutdown_timeout_s") else default_s


def _stop(
    job: Job,
    outcome: JobState.ValueType,
    grace_s: float,
    by_signal: int | None = None,
    dump: Iterable[int] = (),
) -> None:
    job.attempts[-1].outcome = outcome
    order = StopOrder(signal=by_signal or signal.SIGTERM, grace_s=grace_s, dump_ranks=dump)
    for assignment in job.assignments:
        assignment.stop.CopyFrom(order)


def _hurry(job: Job) -> None:
    for assignment in job.assignments:
        assignment.stop.grace_s = 0


def _end_unlaunched(job: Job, state: JobState.ValueType, now: float) -> None:
    job.attempts[-1].ended_at = now
    _end(job, job.attempts[-2].outcome if job.post_mortem else state, now)


def _end(job: Job, state: JobState.ValueType, now: float) -> None:
    job.info.state, job.info.ended_at, job.info.activity = state, now, ""
    if state != job_pb2.JOB_STATE_CANCELLED:
        job.info.ClearField("signal")
    for name in ("assignments", "remembered"):
        job.ClearField(name)
    job.spec.ClearField("environment")


def _record(job: Job, findings: Iterable[Finding]) -> None:
    """Add findings. Only an error is worth repeating in a later attempt."""
    number = len(job.attempts)
    for found in findings:
        error = found.severity == ERROR
        repeated = any(
            (old.code, old.summary) == (found.code, found.summary)
            and (not error or (old.attempt == number and old.severity == ERROR))
            for old in job.findings
        )
        if not repeated and (error or len(job.findings) < MAX_FINDINGS):
            job.findings.append(found)
            job.findings[-1].attempt = number
