"""Running one rehearsal, and reading NCCL's account of it."""

import contextlib
import re
import time
from collections.abc import Mapping

from muster_proto import hardware_pb2 as hw
from muster_proto import text
from muster_proto.links import ends, nominal_host_gbps
from muster_proto.node_pb2 import Placement
from muster_worker.deadlines import timed_events
from muster_worker.hardware import Hardware, program_order
from muster_worker.launching import placement_env
from muster_worker.supervised import Context, Event, Supervised

_OUTCOMES = {
    "error": hw.REHEARSAL_OUTCOME_ERROR,
    "wrong-result": hw.REHEARSAL_OUTCOME_WRONG_RESULT,
    "wrong-gpu": hw.REHEARSAL_OUTCOME_WRONG_GPU,
    "not-started": hw.REHEARSAL_OUTCOME_NOT_STARTED,
}
_LOGGING: Mapping[str, str | None] = {
    "NCCL_DEBUG": "INFO",
    "NCCL_DEBUG_SUBSYS": "INIT,ENV",
    "NCCL_DEBUG_FILE": None,
}
_TRANSPORT = re.compile(
    r"NCCL INFO Channel .* via (P2P/\w+|SHM|NET/\w+(?:/\d+)?(?:\(\d+\))?(/GDRDMA)?)"
)


def transports_in(log: str) -> list[str]:
    """Such as "P2P/CUMEM", "SHM" and "NET/IB/GDRDMA"."""
    found = {re.sub(r"/\d+|\(\d+\)", "", match[1]) for match in _TRANSPORT.finditer(log)}
    return sorted(
        found | ({"NVLS"} if "Connected NVLS tree" in log or "NVLS comm" in log else set())
    )


def complaints_in(log: str) -> list[str]:
    """The first lines that are not NCCL's routine chatter, without those that each rank repeats."""
    lines = (line.strip() for line in log.splitlines() if "NCCL INFO" not in line)
    kept: dict[str, str] = {}
    for line in lines:
        if line and not line.startswith("NCCL version"):
            kept.setdefault(re.sub(r"^(\[[^\]]*\] )?\S+:\d+:\d+ \[\d+\] ", "", line), line[:500])
    return list(kept.values())[-12:]


async def rehearse(
    machine: hw.Machine, placement: Placement, hardware: Hardware, context: Context
) -> hw.Rehearsal:
    gpus = [gpu for gpu in machine.gpus if gpu.index in placement.gpus]
    links = [link for link in machine.links if set(ends(link)) <= set(placement.gpus)]
    speeds = [link.host_gbps or nominal_host_gbps(link) for link in links]
    result = hw.Rehearsal(gpus=placement.gpus, env=placement.env)
    program = Supervised("rehearsal", context)
    try:
        program.order(
            program_order(hardware, gpus)
            | {
                "env": {**placement_env(placement), **_LOGGING},
                "store": str(program.work / "store"),
                "slowest_gbps": max(min(speeds, default=10.0), 0.01),
            }
        )
        detail = await _await_outcome(program, len(gpus), result)
    finally:
        await program.close()
    log = program.output()
    result.transports[:] = ["Gloo, simulated"] if hardware.simulated else transports_in(log)
    if result.outcome != hw.REHEARSAL_OUTCOME_PASSED:
        result.detail = text.printable("\n".join([*complaints_in(log), detail]))
    if hardware.simulated or len(gpus) < 2:
        result.ClearField("bus_gbps")  # it would be the speed of the host's memory
    result.finished_at = time.time()
    return result


async def _await_outcome(program: Supervised, ranks: int, result: hw.Rehearsal) -> str:
    passed: list[Event] = []
    async with contextlib.aclosing(timed_events(program)) as events:
        async for event in events:
            if event["event"] == "overdue":
                starting = event["phase"] in ("import", "context")
                result.outcome = (
                    hw.REHEARSAL_OUTCOME_NOT_STARTED if starting else hw.REHEARSAL_OUTCOME_HUNG
                )
                return f"'{event['phase']}' did not finish in {text.duration(event['after_s'])}"
            if event["event"] == "result" and event["outcome"] != "passed":
                result.outcome = _OUTCOMES[event["outcome"]]
                return str(event["detail"])
            if event["event"] == "result":
                passed.append(event)
            if len(passed) == ranks:
                result.outcome = hw.REHEARSAL_OUTCOME_PASSED
                result.bus_gbps = min(event["bus_gbps"] for event in passed)
                return ""
    result.outcome = hw.REHEARSAL_OUTCOME_NOT_STARTED
    last = program.output().strip().rpartition("\n")[2]
    return str((program.end or {}).get("error") or f"the rehearsal ended early: {last}")
