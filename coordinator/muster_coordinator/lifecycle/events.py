"""The events that a change to a job amounts to. They are stored with the job, in one commit."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from muster_analysis.findings import ERROR, WARNING, cause_first
from muster_analysis.report.contents import outcome_of
from muster_proto import event_pb2, job_pb2, specs
from muster_proto.contract_json import word
from muster_proto.event_pb2 import Event, EventKind
from muster_proto.job_pb2 import JobState
from muster_proto.state_pb2 import Job

KEPT_FIRST, KEPT_LAST = 20, 80

_ENTERING = {
    job_pb2.JOB_STATE_QUEUED: event_pb2.EVENT_KIND_JOB_REQUEUED,
    job_pb2.JOB_STATE_PREFLIGHT: event_pb2.EVENT_KIND_JOB_PREFLIGHT,
}


class Mark(NamedTuple):
    """As much of a job as tells what has happened to it since. The default is no job at all."""

    state: JobState.ValueType = job_pb2.JOB_STATE_UNSPECIFIED
    launches: int = 0
    # Code, node and severity of each warning or error. One may be withdrawn, or grow worse.
    alarms: tuple[tuple[str, str, int], ...] = ()
    stopping: bool = False
    held: bool = False
    priority: int = 0


def mark(job: Job) -> Mark:
    launches = sum(attempt.HasField("launched_at") for attempt in job.attempts)
    stopping = bool(job.parts and job.attempts[-1].outcome)
    alarms = tuple((f.code, f.node, f.severity) for f in job.findings if f.severity >= WARNING)
    return Mark(
        job.info.state, launches, alarms, stopping, bool(job.info.held_by), job.info.priority
    )


def note_events(job: Job, before: Mark, now: float) -> list[Event]:
    events = list(_events(job, before, mark(job), now))
    job.events.extend(events)
    del job.events[KEPT_FIRST:-KEPT_LAST]
    return events


def _events(job: Job, before: Mark, after: Mark, now: float) -> Iterator[Event]:
    attempt = job.attempts[-1] if job.attempts else None
    nodes = [node.name for node in attempt.nodes] if attempt else []

    def event(kind: EventKind.ValueType, **fields: Any) -> Event:
        number = attempt.number if attempt else None
        return Event(
            kind=kind, at=now, job_id=job.info.id, owner=job.info.owner, attempt=number, **fields
        )

    if not before.state:
        yield event(event_pb2.EVENT_KIND_JOB_SUBMITTED)
        return
    # A short job's launch and its end can be heard together.
    if after.launches > before.launches:
        yield event(event_pb2.EVENT_KIND_JOB_STARTED, nodes=nodes)
    for code, node, _ in (Counter(after.alarms) - Counter(before.alarms)).elements():
        yield event(event_pb2.EVENT_KIND_JOB_FINDING, codes=[code], nodes=[node] if node else [])
    if attempt and after.stopping and not before.stopping:
        yield event(event_pb2.EVENT_KIND_JOB_STOPPING, outcome=outcome_of(attempt))
    if after.held != before.held and not specs.has_ended(job.info):
        yield event(
            event_pb2.EVENT_KIND_JOB_HELD if after.held else event_pb2.EVENT_KIND_JOB_RELEASED
        )
    if after.priority != before.priority:
        yield event(event_pb2.EVENT_KIND_JOB_REPRIORITISED)
    if after.state == before.state:
        return
    if specs.has_ended(job.info):
        codes = dict.fromkeys(f.code for f in cause_first(job.findings) if f.severity == ERROR)
        yield event(
            event_pb2.EVENT_KIND_JOB_ENDED, outcome=word(JobState, after.state), codes=codes
        )
    elif after.state in _ENTERING:
        yield event(_ENTERING[after.state], nodes=nodes if job.parts else [])
