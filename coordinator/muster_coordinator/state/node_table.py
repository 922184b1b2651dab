"""The cluster's nodes. A node's record is committed before anyone can hear of a change to it."""

from muster_coordinator.scheduling.admission import NotFound
from muster_coordinator.scheduling.capacity import Capacity
from muster_coordinator.scheduling.rooms import Room
from muster_coordinator.state.changes import Changes
from muster_coordinator.state.nodes import LiveNode
from muster_coordinator.storage.store import Store
from muster_proto import event_pb2
from muster_proto.event_pb2 import Event, EventKind
from muster_proto.service_pb2 import SyncRequest
from muster_proto.state_pb2 import Node

# After the last look, so that going from page to page does not stop and start NVML's reader.
READINGS_LINGER_S = 60.0


class NodeTable(dict[str, LiveNode]):
    """By name."""

    def __init__(self, store: Store, changes: Changes, timeout_s: float, now: float) -> None:
        super().__init__({node.name: LiveNode(node, now) for node in store.nodes()})
        self._store, self._changes, self.timeout_s = store, changes, timeout_s
        # As last published.
        self._up: set[str] = set()
        # Those whose last report had a rank that stands still.
        self.stalled: set[str] = set()
        # Since when and until when workers read their GPUs.
        self.readings_wanted: tuple[float, float] | None = None
        # Once true it stays so, since a driver may be away for a while.
        self.have_gpus = any(node.record.machine.gpus for node in self.values())
        self.capacity = Capacity()
        for name, node in self.items():
            self.capacity.set(name, node.record.machine)

    def is_silent(self, name: str, now: float) -> bool:
        return now - self[name].heard_at >= self.timeout_s

    def is_up(self, name: str, now: float) -> bool:
        return self[name].connected and not self.is_silent(name, now)

    def rooms(self, now: float) -> dict[str, Room]:
        return {name: node.room(self.is_up(name, now)) for name, node in self.items()}

    def touch(self, name: str) -> None:
        """Its record or its jobs have changed."""
        self[name].known_room = None
        self._changes.nodes.add(name)

    def hear(self, name: str, request: SyncRequest, address: str, now: float) -> LiveNode:
        if node := self.get(name):
            # First, so that the coordinator's own full disk does not make the node seem silent.
            self._changes.needs_scheduling |= not self.is_up(name, now)
            node.heard_at = now
        is_news = request.HasField("machine") and not (
            node and request.machine == node.record.machine
        )
        if node is None or is_news or address != node.record.address:
            record = _copy(node.record if node else Node(name=name))
            record.address, known = address, _quarantined(record)
            was_unfit = bool(record.machine.unfit)
            if is_news:
                record.machine.CopyFrom(request.machine)
            self._save(record)
            if node is None:
                self._publish(event_pb2.EVENT_KIND_NODE_JOINED, name, now)
            if record.machine.unfit and not was_unfit:
                self._publish(event_pb2.EVENT_KIND_NODE_UNFIT, name, now)
            elif was_unfit and not record.machine.unfit:
                self._publish(event_pb2.EVENT_KIND_NODE_FIT, name, now)
            for gpu in sorted(_quarantined(record) - known):
                self._publish(event_pb2.EVENT_KIND_NODE_QUARANTINED, name, now, gpu)
        if request.prepares_together != self[name].prepares_together:
            self[name].prepares_together, self[name].known_room = request.prepares_together, None
        self._changes.needs_scheduling |= self[name].hear(request.attempts, now)
        still = any(rank.heartbeat.still for status in request.attempts for rank in status.ranks)
        (self.stalled.add if still else self.stalled.discard)(name)
        if request.readings:
            self[name].readings, self[name].read_at = request.readings, now
        if name not in self._up:
            self._up.add(name)
            self._publish(event_pb2.EVENT_KIND_NODE_UP, name, now)
        return self[name]

    def disconnect(self, name: str) -> None:
        if name in self:
            self[name].connected = False
            self._changes.needs_scheduling = True

    def want_readings(self, now: float) -> None:
        if self.readings_wanted is None:
            self._changes.nodes.update(self)
        self.readings_wanted = (self.readings_wanted or (now,))[0], now + READINGS_LINGER_S

    def pass_time(self, now: float) -> None:
        if self.readings_wanted and now > self.readings_wanted[1]:
            self.readings_wanted = None
            self._changes.nodes.update(self)
        for name in sorted(name for name in self._up if not self.is_up(name, now)):
            self._up.remove(name)
            self.stalled.discard(name)
            self._publish(event_pb2.EVENT_KIND_NODE_DOWN, name, now)

    def excuse(self, gap_s: float) -> None:
        for node in self.values():
            node.heard_at += gap_s

    def drain(self, name: str, gpu: int | None, reason: str, now: float) -> None:
        record = self._record_with(name, gpu)
        if gpu is None:
            record.drained = reason
        else:
            record.drained_gpus[gpu] = reason
        self._save(record)
        self._publish(event_pb2.EVENT_KIND_NODE_DRAINED, name, now, gpu)

    def resume(self, name: str, gpu: int | None, now: float) -> None:
        record = self._record_with(name, gpu)
        if gpu is None:
            record.ClearField("drained")
        for index in _gpus_of(record) if gpu is None else {gpu}:
            record.drained_gpus.pop(index, None)
            record.resumes[index] += 1
        self._save(record)
        self._publish(event_pb2.EVENT_KIND_NODE_RESUMED, name, now, gpu)

    def forget(self, name: str, now: float) -> None:
        """For a node whose credential was revoked, once no job has a part on it."""
        if not self[name].jobs:
            self._store.remove_node(name)
            del self[name]
            self.capacity.remove(name)
            self._up.discard(name)
            self.stalled.discard(name)
            self._changes.needs_scheduling = True
            self._publish(event_pb2.EVENT_KIND_NODE_REMOVED, name, now)

    def _record_with(self, name: str, gpu: int | None) -> Node:
        """A copy to change."""
        if name not in self:
            raise NotFound(f"there is no node {name[:80]}")
        if gpu is not None and gpu not in _gpus_of(self[name].record):
            raise NotFound(f"{name} has no GPU {gpu}")
        return _copy(self[name].record)

    def _save(self, record: Node) -> None:
        self._store.save_node(record)
        self.setdefault(record.name, LiveNode(record, 0)).record = record
        self.capacity.set(record.name, record.machine)
        self.touch(record.name)
        self._changes.needs_scheduling = True
        self.have_gpus |= bool(record.machine.gpus)

    def _publish(
        self, kind: EventKind.ValueType, name: str, now: float, gpu: int | None = None
    ) -> None:
        self._changes.publish(Event(kind=kind, at=now, nodes=[name], gpu=gpu))


def _copy(record: Node) -> Node:
    return Node.FromString(record.SerializeToString())


def _quarantined(record: Node) -> set[int]:
    return {gpu.index for gpu in record.machine.gpus if gpu.quarantine}


def _gpus_of(record: Node) -> set[int]:
    return {*(gpu.index for gpu in record.machine.gpus), *record.drained_gpus}
