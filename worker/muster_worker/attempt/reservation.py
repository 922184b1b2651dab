"""What an attempt holds on its node: the turn to probe, its GPUs and a port."""

import socket

from muster_proto import hardware_pb2 as hw
from muster_proto.node_pb2 import Placement
from muster_worker.preflight import claims, survey


class Reservation:
    def __init__(self, turn: survey.Turn, gpus: claims.GpuClaims) -> None:
        """`gpus` are the job's, and outlast the attempt."""
        self.turn, self.gpus = turn, gpus
        self._port: tuple[int, socket.socket] | None = None

    def claim(self, machine: hw.Machine, placement: Placement) -> bool:
        """False if someone has taken a GPU since the survey."""
        gpus = [gpu for gpu in machine.gpus if gpu.index in placement.gpus]
        taken = self.gpus.hold(gpu.uuid for gpu in gpus)
        # A GPU that was busy in the survey is shared by choice.
        for gpu in gpus:
            if gpu.uuid in taken and gpu.holders:
                self.gpus.join(gpu.uuid)
        return not any(gpu.uuid in taken and not gpu.holders for gpu in gpus)

    def take_port(self, preferred: int) -> int:
        self._port = self._port or claims.take_port(preferred)
        return self._port[0]

    def fds(self) -> list[int]:
        return self.gpus.fds() + ([self._port[1].fileno()] if self._port else [])

    def give_port(self) -> None:
        if self._port:
            self._port[1].close()
