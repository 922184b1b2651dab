"""Machine-wide claims on GPUs, ports and the turn to probe.

A claim is an abstract Unix socket: any user can take or see one, and it vanishes with its holder.
NVML alone would show a job only once its ranks had started.
"""

import errno
import os
import random
import socket
from collections.abc import Iterable

from muster_proto.hardware_pb2 import Holder
from muster_proto.rpc.sockets import listen_everywhere, peer_of
from muster_proto.specs import MAX_SHARERS, SHELL_GPUS
from muster_worker.hardware.holders import describe_process

# Below the kernel's ephemeral range, so that no outgoing connection takes the port before torchrun
# binds it, and clear of other tools' defaults.
PORTS = range(20000, 25000)


def take(name: str) -> socket.socket | None:
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0muster/{name}")
    except OSError as error:
        claim.close()
        if error.errno == errno.EADDRINUSE:
            return None
        raise
    claim.listen(socket.SOMAXCONN)
    return claim


def holder_of(name: str) -> Holder | None:
    with socket.socket(socket.AF_UNIX) as visitor:
        visitor.setblocking(False)
        try:
            visitor.connect(f"\0muster/{name}")
        except ConnectionRefusedError:
            return None
        except BlockingIOError:
            return Holder(claim=True)  # the holder accepts no calls, and its backlog is full
        pid = peer_of(visitor).pid
    holder = describe_process(pid)
    holder.claim = True
    return holder


class GpuClaims:
    """One job's GPUs. They outlast an attempt, so that nobody takes them before its restart."""

    def __init__(self, kind: str = "gpu") -> None:
        self._kind = kind
        self._held: dict[str, socket.socket] = {}
        self._of_shell = os.environ.get(SHELL_GPUS, "").split(",")

    def hold(self, uuids: Iterable[str]) -> set[str]:
        """Hold these and no others. Returns those that someone else has."""
        wanted = set(uuids)
        for uuid in set(self._held) - wanted:
            self._held.pop(uuid).close()
        for uuid in wanted - set(self._held):
            if claim := take(self._name(uuid)):
                self._held[uuid] = claim
        return wanted - set(self._held)

    def join(self, uuid: str) -> None:
        """Claim a GPU beside its holder, so that it stays claimed when that one has gone."""
        if claim := next(filter(None, map(take, self._places(uuid))), None):
            self._held[uuid] = claim

    def rival(self, uuid: str) -> Holder | None:
        holders = () if uuid in self._held else map(holder_of, self._places(uuid))
        return next(filter(None, holders), None)

    def _places(self, uuid: str) -> list[str]:
        name = self._name(uuid)
        return [name, *(f"{name}/{place}" for place in range(1, MAX_SHARERS))]

    def fds(self) -> list[int]:
        return [claim.fileno() for claim in self._held.values()]

    def _name(self, uuid: str) -> str:
        """A shell holds its GPUs for the runs inside it, which claim them among themselves."""
        return f"{self._kind}/{uuid}" + ("/in-shell" if uuid in self._of_shell else "")


def take_port(preferred: int) -> tuple[int, socket.socket]:
    """A free TCP port, and the claim that keeps other Muster jobs off it."""
    for port in filter(None, [preferred, *random.sample(PORTS, 200)]):
        if claim := claim_port(port):
            return port, claim
    raise OSError(errno.EADDRINUSE, f"no port from {PORTS[0]} to {PORTS[-1]} is free")


def claim_port(port: int) -> socket.socket | None:
    if claim := take(f"port/{port}"):
        try:
            listen_everywhere(port).close()
        except OSError:
            claim.close()
            return None
    return claim
