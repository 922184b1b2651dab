"""What the nodes could run if they were empty, healthy and up."""

import functools

from muster_coordinator.scheduling.host_room import HostRoom
from muster_coordinator.scheduling.needs import Need
from muster_coordinator.scheduling.rooms import Room, why_never
from muster_proto.hardware_pb2 import Machine


class Capacity:
    """It seldom changes, and each submission and each pass asks. So its answers are kept."""

    def __init__(self) -> None:
        self.rooms: dict[str, Room] = {}
        self.why_never = functools.lru_cache(maxsize=4096)(self._why_never)

    def set(self, name: str, machine: Machine) -> None:
        old = self.rooms.get(name)
        new = self.rooms[name] = Room(name, 0, machine.gpus, host=HostRoom.of(machine))
        if old is None or _size(old) != _size(new):
            self.why_never.cache_clear()

    def remove(self, name: str) -> None:
        del self.rooms[name]
        self.why_never.cache_clear()

    def _why_never(self, need: Need) -> str | None:
        return why_never(need, self.rooms)


def _size(room: Room) -> object:
    return room.host, [(gpu.model, gpu.memory_bytes) for gpu in room.gpus]
