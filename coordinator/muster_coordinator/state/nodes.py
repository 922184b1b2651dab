"""What the coordinator knows of one node, and how that looks to the scheduler and to people."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from muster_analysis.planning import health
from muster_analysis.planning.subset import links_among
from muster_coordinator.lifecycle.lost_nodes import Beacon
from muster_coordinator.scheduling import packing
from muster_coordinator.scheduling.host_room import HostRoom
from muster_coordinator.scheduling.needs import Need, matches, need_of
from muster_coordinator.scheduling.rooms import Room, Tenant, set_aside
from muster_proto import hardware_pb2 as hw
from muster_proto.host_share import share_of
from muster_proto.job_pb2 import AttemptNode
from muster_proto.node_pb2 import AttemptStatus
from muster_proto.service_pb2 import NodeInfo, ReportGaps
from muster_proto.state_pb2 import Job, Node
from muster_proto.util import text


@dataclass
class LiveNode:
    """The stored record, and what is only worth knowing while the coordinator runs."""

    record: Node
    # At first, when the coordinator started: its own outage is not held against the node.
    heard_at: float
    connected: bool = False
    prepares_together: bool = False
    # The whole cluster's, as of its latest orders.
    told_gaps: ReportGaps | None = None
    statuses: dict[str, AttemptStatus] = field(default_factory=dict)
    # By attempt id: when its latest new sample came.
    sampled_at: dict[str, float] = field(default_factory=dict)
    beacons: dict[str, Beacon] = field(default_factory=dict)
    # The jobs that have a part on it, by id.
    jobs: dict[str, Job] = field(default_factory=dict)
    # The room as the record and the jobs leave it. Whoever changes either clears it.
    known_room: Room | None = None
    _attempt_ids: set[str] = field(default_factory=set)
    # The latest of every GPU, which the worker sends only while someone looks.
    readings: Sequence[hw.Gpu] = ()
    read_at: float = -math.inf

    @property
    def name(self) -> str:
        return self.record.name

    def hear(self, reported: Iterable[AttemptStatus], now: float) -> bool:
        """Whether it has other attempts than before."""
        old, self.statuses = self.statuses, {status.attempt_id: status for status in reported}
        self.sampled_at = {
            key: self.sampled_at[key] if key in old and old[key].sample == status.sample else now
            for key, status in self.statuses.items()
        }
        self.heard_at, self.connected = now, True
        self.beacons.clear()
        return old.keys() != self.statuses.keys()

    def index_in(self, job: Job) -> int:
        return [node.name for node in job.attempts[-1].nodes].index(self.name)

    def share_of(self, job: Job) -> AttemptNode:
        return job.attempts[-1].nodes[self.index_in(job)]

    def taken(self, but: Job | None = None) -> set[int]:
        others = (job for job in self.jobs.values() if job is not but and not job.post_mortem)
        return {gpu for job in others for gpu in self._gpus_of(job)}

    def _gpus_of(self, job: Job) -> Sequence[int]:
        """Its plan's, or until that is final those that it rehearses on."""
        index = self.index_in(job)
        rehearsing = job.parts[index].assignment.rehearse.placement.gpus
        return job.attempts[-1].nodes[index].gpus or rehearsing

    def machine(self) -> hw.Machine:
        machine = hw.Machine()
        machine.CopyFrom(self.record.machine)
        taken = self.taken()
        for gpu in machine.gpus:
            if gpu.index in self.record.drained_gpus:
                gpu.quarantine = self.record.drained_gpus[gpu.index]
            if gpu.index in taken:
                gpu.ClearField("holders")  # they are the queue's own
        return machine

    def room(self, up: bool) -> Room:
        """A copy, which the scheduler may fill."""
        if self.known_room is None:
            self.known_room = self._room()
            self._attempt_ids = {job.attempts[-1].id for job in self.jobs.values()}
        room = Room(**vars(self.known_room))
        room.open &= up
        # An ended attempt's GPUs are not free until the worker confirms that it has gone. If its
        # processes have, the worker needs only a moment, and takes it before any new order.
        for attempt_id in self.statuses.keys() - self._attempt_ids:
            room.preparing = True
            room.takes_more &= self.statuses[attempt_id].done
        return room

    def _room(self) -> Room:
        machine, taken = self.machine(), self.taken()
        healthy = [gpu for gpu in machine.gpus if not health.fault_of(gpu)]
        unassigned = [gpu for gpu in healthy if gpu.index not in taken]
        room = Room(
            self.name,
            machine.cpus,
            gpus=list(machine.gpus),
            unassigned=unassigned,
            idle=[gpu for gpu in unassigned if not gpu.holders],
            open=not (self.record.HasField("drained") or machine.unfit),
            takes_more=self.prepares_together,
            host=HostRoom.of(machine),
        )
        for job in self.jobs.values():
            share, attempt = self.share_of(job), job.attempts[-1]
            cpus = 0 if job.granted.max else job.spec.cpus or job.spec.ranks_per_node or 1
            room.cpus_taken += cpus
            host = share_of(job.spec, machine, len(share.gpus) or job.granted.max)
            room.host = room.host.less(host)
            limit_s = (
                job.spec.time_limit_s - job.ran_s if job.spec.HasField("time_limit_s") else math.inf
            )
            ends_by = (attempt.launched_at or attempt.began_at) + limit_s
            tenant = Tenant(
                *(len(self._gpus_of(job)), attempt.began_at, ends_by, cpus, host),
                id=job.info.id,
                priority=job.spec.priority,
                preemptible=job.spec.preemptible and not job.post_mortem,
                leaving=bool(attempt.outcome),
                cards=[gpu for gpu in healthy if gpu.index in self._sole_gpus(job)],
                share_bytes=share.share_bytes,
            )
            if job.granted.max and not share.gpus:
                room.takes_more &= not job.post_mortem
                need = need_of(job.spec, (), cluster_has_gpus=True)
                set_aside(room, need, tenant, job.granted.max - tenant.gpus)
            else:
                room.tenants.append(tenant)
        room.shared = packing.open_cards(self._shares(healthy))
        room.tenants = _each_card_once(room.tenants)
        return room

    def _sole_gpus(self, job: Job) -> set[int]:
        """The job's, less those that it has joined an outsider on."""
        share = self.share_of(job)
        joined = {gpu.index for gpu in share.machine.gpus if gpu.holders and job.spec.share_gpus}
        return set() if job.post_mortem else set(self._gpus_of(job)) - joined

    def _shares(self, gpus: Sequence[hw.Gpu], but: Job | None = None) -> list[tuple[hw.Gpu, int]]:
        shares = [
            self.share_of(j) for j in self.jobs.values() if j is not but and not j.post_mortem
        ]
        return [
            (g, s.share_bytes) for s in shares if s.share_bytes for g in gpus if g.index in s.gpus
        ]

    def _card_for(self, job: Job, need: Need, gpus: Sequence[hw.Gpu]) -> list[hw.Gpu]:
        """The one GPU of which the job may have a share, if there is one."""
        usable = [gpu for gpu in gpus if not health.fault_of(gpu)]
        taken, shared = self.taken(but=job), packing.open_cards(self._shares(usable, but=job))
        empty = (gpu for gpu in usable if gpu.index not in taken and not gpu.holders)
        if (gpu := packing.choose(need.share_bytes, shared, empty)) and gpu.index in taken:
            # So that nothing is tested on it, even if its jobs have yet to show.
            gpu.ClearField("holders")
            gpu.holders.add(command="the jobs that share it", claim=True)
        return [gpu] if gpu else []

    def offer(self, machine: hw.Machine, job: Job, need: Need) -> None:
        """Cut a survey down to the GPUs that the queue allows this job."""
        barred = {*self.record.drained_gpus, *(() if need.share_bytes else self.taken(but=job))}
        allowed = [g for g in machine.gpus if g.index not in barred and matches(need, g)]
        allowed = self._card_for(job, need, allowed) if need.share_bytes else allowed
        links = links_among(machine.links, (gpu.index for gpu in allowed))
        kept = hw.Machine(
            gpus=allowed if need.max_gpus else [], links=links if need.max_gpus else []
        )
        machine.ClearField("gpus")
        machine.ClearField("links")
        machine.MergeFrom(kept)

    def state(self, up: bool, now: float) -> tuple[str, str]:
        """With the reason, if it takes no job."""
        if not up:
            return "down", f"silent for {text.duration(now - self.heard_at)}"
        if self.record.HasField("drained"):
            return "drained", self.record.drained
        if self.record.machine.unfit:
            return "unfit", self.record.machine.unfit
        return "busy" if self.jobs else "idle", ""

    def info(self, up: bool, now: float) -> NodeInfo:
        machine, room = self.machine(), self.room(up)
        state, reason = self.state(up, now)
        return NodeInfo(
            name=self.name,
            state=state,
            reason=reason,
            machine=machine,
            free_gpus=[gpu.index for gpu in room.idle] if room.open else [],
            jobs=self.jobs,
            findings=health.examine(machine),
        )


def _each_card_once(tenants: list[Tenant]) -> list[Tenant]:
    sharers = sorted((t for t in tenants if t.share_bytes), key=lambda t: (t.ends_by, -t.since))
    last = {tenant.cards[0].index: tenant.id for tenant in sharers if tenant.cards}.values()
    return [t._replace(gpus=0) if t.share_bytes and t.id not in last else t for t in tenants]
