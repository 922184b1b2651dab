"""Prometheus metrics. They name no user and no job, since the port is open to all."""

import collections
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from muster_analysis.planning.health import fault_of
from muster_coordinator.server.coordinator import Coordinator
from muster_proto import event_pb2, job_pb2, specs
from muster_proto.contract_json import word
from muster_proto.event_pb2 import Event, EventKind
from muster_proto.links import FAULTY

_OPEN = job_pb2.JOB_STATE_QUEUED, job_pb2.JOB_STATE_PREFLIGHT, job_pb2.JOB_STATE_RUNNING


class EventCounts:
    """Since the coordinator started."""

    def __init__(self) -> None:
        self._kinds = collections.Counter({word(EventKind, k): 0 for k in EventKind.values() if k})
        self._endings = collections.Counter(
            {word(job_pb2.JobState, s): 0 for s in specs.EXIT_CODES}
        )
        self._errors: collections.Counter[str] = collections.Counter()

    def add(self, event: Event) -> None:
        self._kinds[word(EventKind, event.kind)] += 1
        if event.kind == event_pb2.EVENT_KIND_JOB_ENDED:
            self._endings[event.outcome] += 1
            self._errors.update(event.codes)

    def collect(self) -> Iterator[Metric]:
        for name, meaning, label, counts in (
            ("muster_events", "Events of jobs and nodes.", "kind", self._kinds),
            ("muster_jobs_ended", "Jobs by how they ended.", "state", self._endings),
            ("muster_job_errors", "Ended jobs with each error.", "code", self._errors),
        ):
            family = CounterMetricFamily(name, meaning, labels=[label])
            for value, count in sorted(counts.items()):
                family.add_metric([value], count)
            yield family


def collect(coordinator: Coordinator) -> Iterator[Metric]:
    cluster, now = coordinator.cluster, coordinator.now()
    states = collections.Counter(job.info.state for job in cluster.jobs.values())
    jobs = GaugeMetricFamily("muster_jobs", "Jobs that have not ended.", labels=["state"])
    for state in _OPEN:
        jobs.add_metric([word(job_pb2.JobState, state)], states[state])
    queued = (
        j.queued_at for j in cluster.jobs.values() if j.info.state == job_pb2.JOB_STATE_QUEUED
    )
    yield jobs
    yield GaugeMetricFamily(
        "muster_longest_wait_seconds", "Of any queued job.", now - min(queued, default=now)
    )
    yield CounterMetricFamily(
        "muster_store_errors", "Failed writes to the database.", coordinator.store_errors
    )

    up = GaugeMetricFamily("muster_node_up", "Whether its worker reports.", labels=["node"])
    drained = GaugeMetricFamily("muster_node_drained", "Whether it is drained.", labels=["node"])
    unfit = GaugeMetricFamily("muster_node_unfit", "Whether it cannot write.", labels=["node"])
    gpus = GaugeMetricFamily("muster_gpus", "GPUs by state.", labels=["node", "state"])
    pairs = GaugeMetricFamily("muster_faulty_pairs", "GPU pairs with faulty P2P.", labels=["node"])
    for name, node in sorted(cluster.nodes.items()):
        machine, taken = node.machine(), node.taken()
        counts = dict.fromkeys(("free", "assigned", "foreign", "drained", "faulty"), 0)
        for gpu in machine.gpus:
            if gpu.index in node.record.drained_gpus:
                counts["drained"] += 1
            elif fault_of(gpu):
                counts["faulty"] += 1
            else:
                counts[
                    "assigned" if gpu.index in taken else "foreign" if gpu.holders else "free"
                ] += 1
        up.add_metric([name], cluster.nodes.is_up(name, now))
        drained.add_metric([name], node.record.HasField("drained"))
        unfit.add_metric([name], bool(machine.unfit))
        pairs.add_metric([name], sum(link.state in FAULTY for link in machine.links))
        for label, count in counts.items():
            gpus.add_metric([name, label], count)
    yield from (up, drained, unfit, gpus, pairs)
