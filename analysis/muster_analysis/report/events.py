"""Events in words, for a job's history and for the daemons' logs."""

from muster_proto import event_pb2
from muster_proto.contract_json import word
from muster_proto.event_pb2 import Event, EventKind

MAX_NODES = 8


def describe(event: Event, *, name_nodes: bool = True) -> str:
    """Without the job or the node that it is about."""
    nodes = ", ".join(event.nodes[:MAX_NODES]) + (", ..." if event.nodes[MAX_NODES:] else "")
    on = f" on {nodes}" if nodes and name_nodes else ""
    codes, gpu = ", ".join(event.codes), f" GPU {event.gpu}" if event.HasField("gpu") else ""
    return {
        event_pb2.EVENT_KIND_JOB_SUBMITTED: f"submitted by {event.owner}"
        if event.owner
        else "submitted",
        event_pb2.EVENT_KIND_JOB_PREFLIGHT: f"preflight began{on}",
        event_pb2.EVENT_KIND_JOB_STARTED: f"attempt {event.attempt} started{on}",
        event_pb2.EVENT_KIND_JOB_FINDING: f"found {codes}{on}",
        event_pb2.EVENT_KIND_JOB_STOPPING: f"attempt {event.attempt} is stopping: {event.outcome}",
        event_pb2.EVENT_KIND_JOB_REQUEUED: "queued again",
        event_pb2.EVENT_KIND_JOB_HELD: "held",
        event_pb2.EVENT_KIND_JOB_RELEASED: "released",
        event_pb2.EVENT_KIND_JOB_REPRIORITISED: "given another priority",
        event_pb2.EVENT_KIND_JOB_ENDED: f"ended: {event.outcome}" + (codes and f" ({codes})"),
    }.get(event.kind) or word(EventKind, event.kind).removeprefix("node-") + gpu
