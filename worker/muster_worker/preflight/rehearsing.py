"""Running one rehearsal, and reading NCCL's account of it."""

import contextlib
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import cast

from muster_proto import hardware_pb2 as hw
from muster_proto.links import ends, nominal_host_gbps
from muster_proto.node_pb2 import Placement, RehearseOrder
from muster_proto.specs import placement_env
from muster_proto.util import text
from muster_worker.hardware import Hardware, program_order
from muster_worker.preflight.deadlines import timed_events
from muster_worker.programs.messages import RehearsalOrder, RehearsalResult
from muster_worker.sentinel.muster_sentinel.record import read_untrusted
from muster_worker.shim_client import Supervised
from muster_worker.shim_process import ShimProcess

_OUTCOMES = {
    "error": hw.REHEARSAL_OUTCOME_ERROR,
    "wrong-result": hw.REHEARSAL_OUTCOME_WRONG_RESULT,
    "wrong-gpu": hw.REHEARSAL_OUTCOME_WRONG_GPU,
    "not-started": hw.REHEARSAL_OUTCOME_NOT_STARTED,
}
SLOWEST_NETWORK_GBPS = 0.01  # 100 Mbit/s
_TRANSPORT = re.compile(r"NCCL INFO Channel .* via (.+)")
_NETWORK = re.compile(r"(NET/.+?)/\d+(?:\(\d+\))?(/GDRDMA)?")
# An optional time, then host:pid:tid [device].
_PREFIX = re.compile(r"^(\[[^\]]*\] )?\S+:\d+:\d+ \[\d+\] ")
# The cause is usually among the first complaints, and the last ones tell how it ended.
FIRST_COMPLAINTS, LAST_COMPLAINTS = 8, 4


def transports_in(log: str) -> list[str]:
    """Such as "P2P/CUMEM", "SHM" and "NET/IB/GDRDMA"."""
    found = {"NVLS"} if "Connected NVLS tree" in log or "NVLS comm" in log else set()
    for way in _TRANSPORT.findall(log):
        if way.startswith(("SHM", "direct shared memory")):
            found.add("SHM")
        elif network := _NETWORK.match(way):
            found.add(network[1] + (network[2] or ""))
        elif peer := re.match(r"P2P/\w+", way):
            found.add(peer[0])
    return sorted(found)


def complaints_in(log: str) -> list[str]:
    """The lines that are not NCCL's routine chatter, once each however many ranks repeat them."""
    lines = (line.strip() for line in log.splitlines() if "NCCL INFO" not in line)
    words = (_PREFIX.sub("", line)[:500] for line in lines if not line.startswith("NCCL version"))
    kept = list(dict.fromkeys(filter(None, words)))
    return kept[:FIRST_COMPLAINTS] + kept[FIRST_COMPLAINTS:][-LAST_COMPLAINTS:]


def _logging_to(folder: Path) -> dict[str, str]:
    """NCCL buffers its standard output, which ranks that are killed would take with them."""
    return {
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_SUBSYS": "INIT,ENV",
        "NCCL_DEBUG_FILE": f"{str(folder).replace('%', '%%')}/nccl.%p.log",
    }


def _logs_in(folder: Path) -> list[str]:
    paths = sorted(folder.glob("nccl.*.log"))[:64]
    return [read_untrusted(str(path), 0, 4 << 20).decode(errors="replace") for path in paths]


async def rehearse(
    machine: hw.Machine,
    order: RehearseOrder,
    hardware: Hardware,
    start: Callable[[], ShimProcess],
    guests: Callable[[], list[int]],
) -> hw.Rehearsal:
    """`guests` are other jobs' GPUs, which are asked for once the program has imported torch."""
    gpus, meeting = order.placement.gpus, order.rendezvous
    result = hw.Rehearsal(gpus=gpus, env=order.placement.env)
    program = Supervised.of(start())

    def begin() -> int:
        asked = _program_order(machine, order, hardware, guests(), program.work)
        program.order(asked)
        return max(len(asked["gpus"]), 1)

    try:
        detail = await _await_outcome(program, begin, result)
    finally:
        await program.close()
    log = "\n".join([*_logs_in(program.work), program.output()])
    on_gloo = ["Gloo, simulated"] if gpus and hardware.simulated else [] if gpus else ["Gloo"]
    result.transports[:] = on_gloo or transports_in(log)
    if result.outcome != hw.REHEARSAL_OUTCOME_PASSED:
        result.detail = text.printable("\n".join([*complaints_in(log), detail]))
    if on_gloo or (len(gpus) < 2 and not meeting.nodes):
        result.ClearField("bus_gbps")  # it would be the speed of the host's memory
    result.finished_at = time.time()
    return result


def _program_order(
    machine: hw.Machine, order: RehearseOrder, hardware: Hardware, guests: list[int], work: Path
) -> RehearsalOrder:
    own, meeting = order.placement, order.rendezvous
    placement = Placement(gpus=sorted({*own.gpus, *guests}), env=own.env) if guests else own
    links = [link for link in machine.links if set(ends(link)) <= set(own.gpus)]
    speeds = [link.host_gbps or nominal_host_gbps(link) for link in links]
    if meeting.nodes:
        speeds.append(SLOWEST_NETWORK_GBPS)
    ranks = max(len(own.gpus), 1)  # a CPU job's network is rehearsed too
    return RehearsalOrder(
        **program_order(hardware, [gpu for gpu in machine.gpus if gpu.index in placement.gpus]),
        env={**placement_env(placement), **_logging_to(work)},
        store=str(work / "store"),
        address=(meeting.address, meeting.port) if meeting.nodes else None,
        first_rank=order.first_rank or meeting.node_rank * ranks,
        world_size=order.world_size or max(meeting.nodes, 1) * ranks,
        slowest_gbps=max(min(speeds, default=10.0), 0.01),
        each_alone=bool(guests),
    )


async def _await_outcome(
    program: Supervised, begin: Callable[[], int], result: hw.Rehearsal
) -> str:
    """`begin` gives the order, and says how many ranks will answer."""
    speeds: list[float] = []
    ranks = None
    async with contextlib.aclosing(timed_events(program)) as events:
        async for event in events:
            if event["event"] == "overdue":
                starting = event["phase"] in ("import", "context")
                result.outcome = (
                    hw.REHEARSAL_OUTCOME_NOT_STARTED if starting else hw.REHEARSAL_OUTCOME_HUNG
                )
                return f"'{event['phase']}' did not finish in {text.duration(event['after_s'])}"
            if event["event"] == "loaded" and ranks is None:
                ranks = begin()
            if event["event"] == "result":
                said = cast(RehearsalResult, event)
                if said["outcome"] != "passed":
                    result.outcome = _OUTCOMES[said["outcome"]]
                    return str(said["detail"])
                speeds.append(said["bus_gbps"])
            if len(speeds) == ranks:
                result.outcome, result.bus_gbps = hw.REHEARSAL_OUTCOME_PASSED, min(speeds)
                return ""
    result.outcome = hw.REHEARSAL_OUTCOME_NOT_STARTED
    return f"the rehearsal ended early: {program.last_words()}"
