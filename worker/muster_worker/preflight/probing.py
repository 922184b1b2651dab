"""Probing pairs of GPUs in disposable processes, and judging what comes back."""

import collections
import contextlib
import time
from collections.abc import Callable, Sequence
from typing import cast

from muster_proto import hardware_pb2 as hw
from muster_proto.links import SLOW_RATIO, ends
from muster_proto.util import text
from muster_worker.hardware import Hardware, program_order
from muster_worker.preflight.cache import Cache, pair_key
from muster_worker.preflight.deadlines import Overdue, timed_events
from muster_worker.programs.messages import ProbeOrder, ProbeResult
from muster_worker.shim_client import Supervised
from muster_worker.shim_process import Context

# Without NVSwitch, a process can map only this many peers for each GPU.
MAX_PEERS = 8

# One GPU alone, or a pair.
Check = tuple[int, ...]


def judge_pair(result: ProbeResult | Overdue) -> hw.Link:
    """What one result says of a pair. Only trouble in a direct copy is the pair's fault."""
    direct = result.get("phase") == "direct"
    if result["event"] == "overdue":
        what = "a direct copy" if direct else f"the step '{result['phase']}'"
        detail = f"{what} did not finish in {text.duration(result['after_s'])}"
        return hw.Link(state=hw.LINK_STATE_HUNG if direct else hw.LINK_STATE_UNKNOWN, detail=detail)
    if "wrong" in result:
        state = hw.LINK_STATE_CORRUPT if direct else hw.LINK_STATE_UNKNOWN
        return hw.Link(
            state=state, detail=result["wrong"] + ("" if direct else " through the host")
        )
    if "error" in result:
        return hw.Link(detail=text.printable(result["error"]))
    if not result["advertised"]:
        return hw.Link(state=hw.LINK_STATE_NOT_ADVERTISED)
    link = hw.Link(
        state=hw.LINK_STATE_GOOD,
        direct_gbps=min(result["direct_gbps"]),
        host_gbps=min(result["host_gbps"]),
    )
    for own, host in zip(result["direct_gbps"], result["host_gbps"], strict=True):
        if own < SLOW_RATIO * host:
            link.state = hw.LINK_STATE_SLOW
            link.detail = f"{own:.2f} GB/s directly, and {host:.2f} GB/s through the host"
    return link


def judge_alone(result: ProbeResult | Overdue) -> str:
    """Why the GPU is out of use, or nothing if this does not show that it should be."""
    if result["event"] == "overdue":
        return "" if result["phase"] == "import" else "it stopped answering after a probe"
    if "wrong" in result:
        return "it changed bytes within its own memory"
    return "a probe met an uncorrectable error" if result.get("uncorrectable") else ""


def next_batch(checks: Sequence[Check]) -> list[Check]:
    """As many of the first checks as one process can do."""
    peers: collections.Counter[int] = collections.Counter()
    for count, check in enumerate(checks):
        peers.update(check if len(check) == 2 else ())
        if any(peers[gpu] > MAX_PEERS for gpu in check):
            return list(checks[:count])
    return list(checks)


class Prober:
    """Fills in `machine` as results arrive."""

    def __init__(
        self,
        machine: hw.Machine,
        hardware: Hardware,
        context: Context,
        cache: Cache,
        say: Callable[[str], None],
    ) -> None:
        self._machine, self._hardware, self._context = machine, hardware, context
        self._cache, self._say = cache, say
        self._gpus = {gpu.index: gpu for gpu in machine.gpus}
        self._links: dict[Check, hw.Link] = {ends(link): link for link in machine.links}
        self._checks: list[Check] = []
        self._total, self._has_hung = 0, False
        self._spare: Supervised | None = None

    async def probe(self, pairs: Sequence[tuple[int, int]]) -> None:
        # A pair that was being probed when an earlier run died goes last, so it hides no other.
        unfinished = self._cache.read().unfinished
        self._checks = sorted(pairs, key=lambda pair: self._key(pair) in unfinished)
        self._total = len(pairs)
        try:
            while self._checks:
                program, self._spare = self._spare or Supervised.start("probe", self._context), None
                try:
                    await self._run(program, next_batch(self._checks))
                finally:
                    await program.close()
        finally:
            if self._spare:
                await self._spare.close()

    async def _run(self, program: Supervised, batch: list[Check]) -> None:
        indices = sorted({gpu for check in batch for gpu in check})
        gpus = [self._gpus[index] for index in indices]
        program.order(
            ProbeOrder(
                **program_order(self._hardware, gpus),
                env={"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in gpus)},
                checks=[[indices.index(gpu) for gpu in check] for check in batch],
                has_hung=self._has_hung,
            )
        )
        if self._has_hung and any(len(check) == 2 for check in batch):
            self._start_spare()
        current: Check = ()
        opening = -1
        try:
            async with contextlib.aclosing(timed_events(program, self._start_spare)) as events:
                async for event in events:
                    if event["event"] == "began":
                        current = self._begin()
                    elif event["event"] == "opening":
                        opening = indices[event["gpu"]]
                    elif event["event"] != "stopping":
                        result = cast(ProbeResult | Overdue, event)
                        if event["event"] == "ended":
                            why = f"code {event.get('code')}: {program.last_words()[:300]}"
                            result = ProbeResult(
                                event="result", error=f"the probe ended with {why}"
                            )
                        healthy = self._settle(current, result, opening)
                        current = self._finish(current)
                        batch.pop(0)
                        if not healthy or not batch:
                            return
        finally:
            self._finish(current)  # an interruption is not a hang

    def _start_spare(self) -> None:
        """The next process imports torch while this one's deadline runs out."""
        self._spare = self._spare or Supervised.start("probe", self._context)

    def _begin(self) -> Check:
        check = self._checks[0]
        if len(check) == 1:
            self._say(f"checking that GPU {check[0]} still works")
            return check
        done = self._total - sum(len(other) == 2 for other in self._checks)
        self._say(f"probing GPUs {check[0]}↔{check[1]} ({done + 1} of {self._total})")
        with self._cache.edit() as memory:
            memory.unfinished[self._key(check)] += 1
        return check

    def _finish(self, check: Check) -> Check:
        if len(check) == 2:
            with self._cache.edit() as memory:
                memory.unfinished.pop(self._key(check), None)
        return ()

    def _settle(self, check: Check, result: ProbeResult | Overdue, opening: int) -> bool:
        """Take in one result. Returns whether the process can go on with its batch."""
        if not check:
            self._give_up(list(self._checks), judge_pair(result).detail)  # it never got going
            return False
        self._checks.pop(0)
        if len(check) == 1:
            if reason := judge_alone(result):
                self._quarantine(check[0], reason)
            return not reason and "error" not in result and result["event"] == "result"
        link = judge_pair(result)
        self._has_hung |= link.state == hw.LINK_STATE_HUNG
        said = result if result["event"] == "result" else ProbeResult(event="result")
        self._remember(check, link, said.get("widths", (None, None)))
        if result.get("phase") == "context":
            everyone = said.get("no_cuda")
            self._give_up([c for c in self._checks if everyone or opening in c], link.detail)
            if said.get("uncorrectable"):
                self._quarantine(opening, judge_alone(result))
        elif link.state == hw.LINK_STATE_HUNG or link.state == hw.LINK_STATE_UNKNOWN:
            self._checks[:0] = [(gpu,) for gpu in check]
        return link.state not in (hw.LINK_STATE_HUNG, hw.LINK_STATE_UNKNOWN)

    def _remember(self, pair: Check, result: hw.Link, widths: Sequence[int | None]) -> None:
        result.probed_at = time.time()
        self._links[pair].MergeFrom(result)
        if result.state == hw.LINK_STATE_UNKNOWN:
            return  # the cause may be this interpreter, or gone by next time
        with self._cache.edit() as memory:
            memory.links[self._key(pair)].CopyFrom(result)
            for index, width in zip(pair, widths, strict=True):
                gpu = self._gpus[index]
                if width:
                    gpu.pcie_loaded_width = max(width, gpu.pcie_loaded_width)
                    memory.loaded_widths[gpu.uuid] = gpu.pcie_loaded_width

    def _quarantine(self, index: int, reason: str) -> None:
        self._gpus[index].quarantine = reason
        with self._cache.edit() as memory:
            memory.quarantine[self._gpus[index].uuid] = reason
        self._give_up(
            [check for check in self._checks if index in check], f"GPU {index} is out of use"
        )

    def _give_up(self, checks: list[Check], detail: str) -> None:
        for check in checks:
            self._checks.remove(check)
            if len(check) == 2:
                self._links[check].detail = detail

    def _key(self, pair: Check) -> str:
        return pair_key(self._machine, self._links[pair])
