"""An attempt from its launch to its end."""

import signal
from collections.abc import Iterable, Sequence

from muster_analysis.findings import ERROR, WARNING, finding, gave_way, identity, is_hardware
from muster_analysis.findings.codes import CODES
from muster_analysis.findings.kinds import Kind
from muster_analysis.findings.lost_output import output_incomplete
from muster_analysis.findings.xids import FATAL_XIDS
from muster_analysis.planning import health
from muster_analysis.watch import (
    blind_spots,
    crashes,
    gpu_share,
    hangs,
    idle_gpus,
    over_memory,
    verdicts,
)
from muster_coordinator.lifecycle.preflight_failures import requeue, start_again
from muster_coordinator.lifecycle.records import (
    end,
    enqueue,
    is_launching,
    is_stopped_by_finding,
    may_restart,
    record,
    record_audit,
    set_activity,
)
from muster_proto import job_pb2, specs
from muster_proto.finding_pb2 import Finding
from muster_proto.job_pb2 import Attempt, AttemptNode, JobInfo, JobState
from muster_proto.node_pb2 import AttemptStatus, StopOrder
from muster_proto.state_pb2 import Job
from muster_proto.util import text
from muster_proto.watch_pb2 import Exit, RankObservation

# torchrun's own, for a script to save its state.
SHUTDOWN_GRACE_S = 30.0
# A rank blocked in a collective cannot run its signal handler, so waiting longer gains nothing.
BLOCKED_GRACE_S = 2.0
MAX_SIGNALS = 1000

# Endings that a machine's links or settings can cause, and that a new preflight can therefore find.
_HEALABLE = {"collective-stalled", "nvls-failed", "cumem-host", "p2p-unsupported", "fabric-manager"}


def hear(job: Job, index: int, status: AttemptStatus, watch: hangs.Watch, now: float) -> None:
    attempt, part = job.attempts[-1], job.parts[index]
    if status.claim_lost and len(job.parts) == 1 and not attempt.outcome:
        start_again(job, now)
        return
    if not (status.command or status.done):
        return
    if not part.assignment.launch.confirmed:
        part.assignment.launch.confirmed, part.beacon_port = True, status.beacon_port
        attempt.nodes[index].command[:] = status.command
    _mark_launched(job, now)
    _note_gpu_health(job, index, status)
    _note_gpu_use(attempt.nodes[index], status)
    if status.HasField("measures"):
        watch.audit.hear(index, status.measures)
    record_audit(job, watch.audit, now)
    over = gpu_share.outgrown(attempt.nodes[index], status.share_used_bytes)
    if over and not (attempt.outcome or status.done):
        record(job, [over], index)
        _stop(job, job_pb2.JOB_STATE_FAILED, BLOCKED_GRACE_S)
        _hurry(job, BLOCKED_GRACE_S)  # its neighbours cannot wait for a --shutdown-timeout
    if not attempt.outcome and is_stopped_by_finding(job):
        _stop(job, job_pb2.JOB_STATE_FAILED, SHUTDOWN_GRACE_S)
    if not status.done:
        if status.activity:
            set_activity(job, status.activity)
        return
    part.answer.CopyFrom(status)
    if status.error or status.claim_lost:
        name = attempt.nodes[index].name
        part.answer.exit.error = (
            status.error or f"node {name} lost a GPU, its disk or its worker at the launch"
        )
    if not _succeeded(part.answer.exit) and not attempt.outcome:
        _stop(job, job_pb2.JOB_STATE_FAILED, BLOCKED_GRACE_S)
    _conclude_if_over(job, watch, now)


def judge(job: Job, statuses: Sequence[AttemptStatus], watch: hangs.Watch, now: float) -> None:
    """Look at a fresh sample from every node."""
    ranks = [rank for status in statuses for rank in status.ranks]
    if job.HasField("verdict") and all(status.dumped or status.done for status in statuses):
        _publish_verdict(job, ranks)
    assessment = watch.observe(ranks, now)
    if job.attempts[-1].outcome:
        if watch.all_blocked_for(ranks) >= _grace(job, BLOCKED_GRACE_S):
            _hurry(job)
        return
    record(job, [*blind_spots.unwatched(ranks, ended=False), *assessment.notes])
    if assessment.verdict is None:
        return
    if assessment.verdict.code == "rank-exited" and any(map(crashes.has_failed, ranks)):
        # The exception says more than the wait for the rank that raised it.
        _stop(job, job_pb2.JOB_STATE_FAILED, BLOCKED_GRACE_S)
    else:
        job.verdict.CopyFrom(assessment.verdict)
        _stop(job, job_pb2.JOB_STATE_HUNG, BLOCKED_GRACE_S, dump=job.verdict.ranks)


def lose_node(job: Job, index: int, why: str, watch: hangs.Watch, now: float) -> None:
    """Stop waiting for a node. If it returns, its worker stops what is left of the attempt."""
    attempt = job.attempts[-1]
    job.parts[index].lost = True
    _mark_launched(job, now)
    summary = f"node {attempt.nodes[index].name} {why}"
    # Ranks that lose their peer fail long before a node's silence proves anything.
    cause = attempt.outcome in (job_pb2.JOB_STATE_UNSPECIFIED, job_pb2.JOB_STATE_FAILED)
    lost = finding(
        "node-lost", ERROR if cause else WARNING, summary, ranks=_ranks_on(attempt, index)
    )
    record(job, [lost], index)
    if not attempt.outcome:
        _stop(job, job_pb2.JOB_STATE_FAILED, BLOCKED_GRACE_S)
    _conclude_if_over(job, watch, now)


def is_overdue(job: Job, now: float) -> bool:
    if not job.spec.HasField("time_limit_s") or job.info.state != job_pb2.JOB_STATE_RUNNING:
        return False
    attempt = job.attempts[-1]
    return job.ran_s + now - attempt.launched_at >= job.spec.time_limit_s and not attempt.outcome


def pass_time(job: Job, now: float) -> None:
    if is_overdue(job, now):
        summary = f"the job reached its time limit of {text.duration(job.spec.time_limit_s)}"
        record(job, [finding("time-limit", ERROR, summary)])
        _stop(job, job_pb2.JOB_STATE_TIMED_OUT, SHUTDOWN_GRACE_S)


def weigh_idleness(job: Job, idle_s: float, timeout_s: float, now: float) -> None:
    """`idle_s` is for how long every node has seen the job's GPUs unused."""
    if job.info.state != job_pb2.JOB_STATE_RUNNING or job.attempts[-1].outcome:
        return
    if idle_s < timeout_s * idle_gpus.WARN_AT:
        job.idle_warned_at = 0
    elif not job.idle_warned_at or now - job.idle_warned_at > idle_s:  # of an earlier stretch
        job.idle_warned_at = now
        record(job, [idle_gpus.warning(idle_s, timeout_s)])
    elif idle_s >= timeout_s and now - job.idle_warned_at >= timeout_s * (1 - idle_gpus.WARN_AT):
        record(job, [idle_gpus.verdict(idle_s, timeout_s)])
        _stop(job, job_pb2.JOB_STATE_TIMED_OUT, SHUTDOWN_GRACE_S)
        _hurry(job, specs.LONGEST_GRACE_S)


def discount(job: Job, suspended_s: float) -> None:
    """Time for which the whole job stood still does not count towards its limit."""
    if job.info.state == job_pb2.JOB_STATE_RUNNING:
        job.ran_s -= suspended_s


def cancel(job: Job, by_signal: int | None, now: float) -> None:
    if specs.has_ended(job.info):
        return
    if by_signal and not job.info.HasField("signal"):
        job.info.signal = by_signal
    if not is_launching(job):
        end(job, job_pb2.JOB_STATE_CANCELLED, now)
    elif job.attempts[-1].outcome == job_pb2.JOB_STATE_CANCELLED:
        _hurry(job)
    elif job.attempts[-1].outcome:
        job.attempts[-1].outcome = job_pb2.JOB_STATE_CANCELLED  # already stopping; no restart
    else:
        _stop(job, job_pb2.JOB_STATE_CANCELLED, SHUTDOWN_GRACE_S, by_signal)


def preempt(job: Job, by: JobInfo, now: float) -> None:
    if not is_launching(job):
        requeue(job, now)
        return
    job.attempts[-1].preempted_by = by.id
    summary = f"the job gave way to job {by.id}, of priority {by.priority}"
    if by.priority == job.info.priority:
        summary += ", since it ran beyond its owner's limit of GPUs"
    remedy = (
        "It goes back to its place in the queue, and spends no restart. To keep its work, save a "
        "checkpoint on SIGTERM and resume from it."
    )
    record(job, [finding("preempted", ERROR, summary, remedy=remedy, subject="queue")])
    _stop(job, job_pb2.JOB_STATE_QUEUED, SHUTDOWN_GRACE_S)
    _hurry(job, specs.LONGEST_GRACE_S)


def pass_signal(job: Job, number: int) -> None:
    for part in job.parts if job.info.state == job_pb2.JOB_STATE_RUNNING else ():
        if len(part.assignment.signals) < MAX_SIGNALS:
            part.assignment.signals.append(number)


def ask_for_stacks(job: Job) -> None:
    for part in job.parts:
        part.assignment.stack_requests += 1


def _mark_launched(job: Job, now: float) -> None:
    attempt = job.attempts[-1]
    if not attempt.HasField("launched_at"):
        attempt.launched_at, job.info.state = now, job_pb2.JOB_STATE_RUNNING
        job.info.started_at, job.info.running_since = job.info.started_at or now, now
        job.promises = 0
        job.ClearField("promised_nodes")
        places = [(node.name, text.spans(node.gpus) or "CPU") for node in attempt.nodes]
        job.info.place = "; ".join(
            gpus if job.rules.only_node else f"{name}:{gpus}" for name, gpus in places
        )


def _note_gpu_health(job: Job, index: int, status: AttemptStatus) -> None:
    for gpu in status.gpus:
        findings = list(health.gpu_warnings(gpu))
        if fault := health.fault_of(gpu):
            fault.severity = WARNING  # until the attempt fails, it has ended nothing
            findings.append(fault)
        if fatal := [xid for xid in gpu.xids if xid in FATAL_XIDS]:
            job.quarantine[gpu.uuid] = f"it logged Xid {fatal[0]}"
        record(job, findings, index)


def _note_gpu_use(node: AttemptNode, status: AttemptStatus) -> None:
    """Each change is a commit, so a running job's are rare, and rarer as it gets older."""
    gap_s = 0 if status.done else max(60, node.read_s / 50)
    if status.gpus_read_s > node.read_s + gap_s:
        node.read_s = status.gpus_read_s
        node.utilisation_percent = 100 * status.gpus_busy_s / status.gpus_read_s
    if status.gpus_idle_total_s > node.idle_s + gap_s:
        node.idle_s = status.gpus_idle_total_s


def _publish_verdict(job: Job, ranks: Sequence[RankObservation]) -> None:
    verdicts.add_dumps(job.verdict, ranks)
    _name_nodes(job, job.verdict)
    record(job, [job.verdict])
    job.ClearField("verdict")


def _conclude_if_over(job: Job, watch: hangs.Watch, now: float) -> None:
    if not all(part.lost or part.HasField("answer") for part in job.parts):
        return
    attempt = job.attempts[-1]
    answers = [part.answer for part in job.parts]
    halted = job.spec.launcher != job_pb2.LAUNCHER_EXEC and any(a.claim_lost for a in answers)
    if attempt.outcome == job_pb2.JOB_STATE_FAILED and halted:
        # One node could not launch, so torchrun on the others never got past the rendezvous.
        start_again(job, now)
        return
    finished = all(_succeeded(a.exit) and not a.exit.stopped for a in answers)
    if attempt.outcome == job_pb2.JOB_STATE_TIMED_OUT and finished:
        # It had ended by itself, while a daemon was away.
        attempt.outcome = job_pb2.JOB_STATE_SUCCEEDED
        limits = "time-limit", idle_gpus.CODE
        job.findings.remove(
            next(f for f in job.findings if f.code in limits and f.severity == ERROR)
        )
    if attempt.outcome == job_pb2.JOB_STATE_QUEUED and finished:
        # It was done before the signal came. One that exits with 0 after saving is not.
        attempt.outcome = job_pb2.JOB_STATE_SUCCEEDED
        attempt.ClearField("preempted_by")
        for found in [f for f in job.findings if gave_way(f) and f.attempt == attempt.number]:
            job.findings.remove(found)
    ranks = [rank for answer in answers for rank in answer.ranks]
    attempt.ended_at, attempt.outcome = now, attempt.outcome or job_pb2.JOB_STATE_SUCCEEDED
    job.ran_s += now - attempt.launched_at
    job.info.ran_s += now - attempt.launched_at
    for index, answer in enumerate(answers):
        if answer.HasField("measures"):  # a coordinator that has restarted knows them only here
            watch.audit.hear(index, answer.measures)
    record_audit(job, watch.audit, now)
    # A job that ends before the finding can stop it fails all the same.
    if (stopped := is_stopped_by_finding(job)) and attempt.outcome == job_pb2.JOB_STATE_SUCCEEDED:
        attempt.outcome = job_pb2.JOB_STATE_FAILED
    if job.HasField("verdict"):
        _publish_verdict(job, ranks)
    if attempt.outcome == job_pb2.JOB_STATE_SUCCEEDED:
        record(job, blind_spots.unwatched(ranks, ended=True))
    elif attempt.outcome == job_pb2.JOB_STATE_FAILED and not stopped:
        _explain_failure(job, ranks, watch)
    for index, part in enumerate(job.parts):
        lost = part.answer.exit.lost_output
        record(job, [output_incomplete(each, attempt.number) for each in lost], index)
        if pids := part.answer.exit.unkillable_pids:
            summary = f"{text.numbered('pid', pids)} outlived SIGKILL, stuck in the kernel"
            remedy = "A wedged GPU or a dead network mount holds them. Only a reboot may free them."
            found = finding("launch-failed", WARNING, summary, remedy=remedy, subject="unkillable")
            record(job, [found], index)
    if attempt.outcome == job_pb2.JOB_STATE_QUEUED:
        enqueue(job, job.queued_at)
    elif attempt.outcome in (job_pb2.JOB_STATE_FAILED, job_pb2.JOB_STATE_HUNG) and not stopped:
        _restart_or_end(job, now)
    else:
        end(job, attempt.outcome, now)


def _explain_failure(job: Job, ranks: list[RankObservation], watch: hangs.Watch) -> None:
    attempt = job.attempts[-1]
    for index, part in enumerate(job.parts):
        if part.answer.exit.lost:
            summary = f"node {attempt.nodes[index].name} lost the job: {part.answer.exit.error}"
            record(
                job, [finding("node-lost", ERROR, summary, ranks=_ranks_on(attempt, index))], index
            )
    if any(part.lost or part.answer.exit.lost for part in job.parts):
        return
    if job.spec.shell and job.parts[0].answer.exit.HasField("code"):
        code = job.parts[0].answer.exit.code
        ended = f"died of {text.signal_name(-code)}" if code < 0 else f"exited with code {code}"
        remedy = "Nothing, if that is intended. A shell's output is not kept."
        record(job, [finding("rank-crashed", ERROR, f"the shell {ended}", remedy=remedy)])
        return
    for index, part in enumerate(job.parts):
        if part.answer.exit.HasField("over_memory"):
            record(job, [over_memory.explain(part.answer.exit.over_memory)], index)
            return
    # The node that failed of itself says more than those that were then stopped.
    exits = sorted(
        (p.answer.exit for p in job.parts), key=lambda e: (not e.error, e.stopped, _succeeded(e))
    )
    merged = Exit()
    merged.CopyFrom(exits[0])
    merged.oom_kills = sum(end.oom_kills for end in exits)
    findings = crashes.explain(ranks, merged, watch.last_stall)
    gpus = [gpu for node in attempt.nodes if node.ranks == len(node.gpus) for gpu in node.gpus]
    for found in findings:
        if CODES[found.code].kind is Kind.HARDWARE or found.code == "cuda-oom":
            found.gpus[:] = [gpus[rank] for rank in found.ranks if 0 <= rank < len(gpus)]
        watch.audit.explain(attempt, found)
        _name_nodes(job, found)
    record(job, [*gpu_share.refused_by_torch(attempt.nodes[0], findings), *findings])
    if any(found.code == "watchdog-timeout" for found in findings):
        attempt.outcome = job_pb2.JOB_STATE_HUNG


def _restart_or_end(job: Job, now: float) -> None:
    attempt = job.attempts[-1]
    faults = (health.fault_of(gpu) for part in job.parts for gpu in part.answer.gpus)
    broken = {identity(fault, on_any_node=True) for fault in faults if fault}
    for found in job.findings:
        if identity(found, on_any_node=True) in broken:
            found.severity = ERROR
    errors = [f for f in job.findings if f.attempt == attempt.number and f.severity == ERROR]
    suspect = any(is_hardware(found) or found.code in _HEALABLE for found in errors)
    job.healing = suspect and bool(attempt.nodes[0].gpus) and not job.spec.skip_preflight
    job.post_mortem = not may_restart(job)
    job.restarts += may_restart(job)
    if job.post_mortem and (not job.healing or any(part.lost for part in job.parts)):
        end(job, attempt.outcome, now)
    else:
        enqueue(job, now)


def _ranks_on(attempt: Attempt, index: int) -> range:
    first = sum(node.ranks for node in attempt.nodes[:index])
    return range(first, first + attempt.nodes[index].ranks)


def _name_nodes(job: Job, found: Finding) -> None:
    attempt = job.attempts[-1]
    if len(attempt.nodes) > 1 and job.spec.launcher != job_pb2.LAUNCHER_EXEC:
        for index, node in enumerate(attempt.nodes):
            if blamed := [rank for rank in found.ranks if rank in _ranks_on(attempt, index)]:
                found.evidence.append(f"{text.numbered('rank', blamed)} ran on {node.name}")
                if len(blamed) == len(found.ranks):
                    found.node = node.name


def _succeeded(exit: Exit) -> bool:
    return exit.HasField("code") and exit.code == 0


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
    # An interactive shell ignores SIGTERM.
    number = signal.SIGHUP if job.spec.shell else by_signal or signal.SIGTERM
    order = StopOrder(signal=number, grace_s=_grace(job, grace_s), dump_ranks=dump)
    for part in job.parts:
        part.assignment.stop.CopyFrom(order)


def _hurry(job: Job, grace_s: float = 0) -> None:
    for part in job.parts:
        part.assignment.stop.grace_s = min(part.assignment.stop.grace_s, grace_s)
