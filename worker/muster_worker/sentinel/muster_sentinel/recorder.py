"""Reading PyTorch's flight recorders: Gloo's, and NCCL's separate one. Both are private API."""

from __future__ import annotations

import json
import os
import sys
import time
from typing import Any, Callable

from . import entries, groups
from .graphs import GRAPHS

# The major version of the recorder's format, from torch 2.5 on.
FORMAT = "2"
# The counters do not show every start of a queued operation.
LOOKS_BETWEEN_DUMPS = 8
# A count is seen to change up to about this long after it did.
POLL_NS = 500_000_000

_READERS = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}
_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


class Recorder:
    def __init__(self) -> None:
        self._groups: list[groups.Group] = []
        self._identity: object = None
        self._backends: set[str] = set()
        self._counts: dict[str, int] = {}
        self._single: set[tuple[str, int]] = set()
        # When each count was last seen to change.
        self._counted_ns: dict[str, int] = {}
        # By backend and group id, the numbers of the operations last begun and last finished.
        self._statuses: dict[str, dict[int, tuple[int, int]]] = {}
        self._exchanges = False
        self._summaries: list[entries.Summary] | None = None
        self._dumped_in: dict[str, Any] = {}
        self._looks = 0
        # Why the recorders are no longer read.
        self._error = ""

    @property
    def nccl(self) -> bool:
        return "nccl" in self._backends

    def poll(self, lightly: bool = False) -> bool:
        """Whether anything began or ended since the last poll. It touches no CUDA event.

        If counts have moved, a light poll leaves the recorders unread. The next that finds them
        level then has nothing to compare with, and does not see what ended in between.
        """
        if not lightly:
            self._single.clear()
        counts = groups.counts(self._single)
        identity = [id(group) for group in list(groups.c10d()._pg_group_ranks)], list(counts)
        begun = (counts, identity) != (self._counts, self._identity)
        before = self._statuses
        self._statuses = {} if begun and lightly else {one: self._status(one) for one in _READERS}
        if not begun and before in ({}, self._statuses):
            return False
        if identity != self._identity:
            self._single.clear()
            self._groups = groups.live()
            self._backends = {backend for group in self._groups for backend in group.backends}
        self._counted_ns = {
            name: self._counted_ns[name] if self._counts.get(name) == count else time.time_ns()
            for name, count in counts.items()
        }
        self._counts, self._identity = counts, identity
        self._summaries = None
        return True

    def _is_behind(self, backend: str) -> bool:
        return any(begun != done for begun, done in self._statuses.get(backend, {}).values())

    def abilities(self) -> dict[str, Any]:
        """The heartbeat's fields that say what can be seen."""
        used = self._backends & groups.UNDERSTOOD
        spots = [("UNKNOWN_BACKEND", backend) for backend in sorted(self._backends - used)]
        spots += [("NO_RECORDER", backend) for backend in sorted(used) if not _reader(backend)]
        spots += [("OUTSIDERS", group.name) for group in self._groups if group.outside][:4]
        spots += [("UNREADABLE_RECORDER", self._error)] if self._error else []
        return {
            "nccl": self.nccl,
            "recorder": not self._error and bool(_reader("nccl" if self.nccl else "gloo")),
            "blind_spots": [{"kind": f"KIND_{kind}", "detail": detail} for kind, detail in spots],
        }

    def needs_dump(self, call: dict[str, Any]) -> bool:
        """Once for each stall. The counters only hint: Gloo's can be level with work pending."""
        self._looks += 1
        if self._summaries is None:
            return bool(call) or any(map(self._is_behind, _READERS))
        queued = any(e.get("queued") for one in self._summaries for e in one.collectives)
        moved = call.get("communicates") != self._dumped_in.get("communicates")
        return moved or (queued and self._looks >= LOOKS_BETWEEN_DUMPS)

    def dump(self, call: dict[str, Any]) -> None:
        self._dumped_in, self._looks = call, 0
        self._summaries = self._summarise("gloo", None)
        if "gloo" in self._backends:
            self._exchanges |= not self._summaries or self._has_exchanged(self._summaries[0])
        in_call = bool(call.get("communicates"))
        # Reading queries the CUDA event of each entry that has not retired, even a captured one.
        if self._is_behind("nccl") or in_call or (call and not GRAPHS.captures):
            facts = entries.Nccl(
                self._statuses["nccl"],
                list(GRAPHS.captures),
                in_call,
                blocking_wait=_is_set("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"),
                timed=_is_set("TORCH_NCCL_ENABLE_TIMING", "TORCH_NCCL_DESYNC_DEBUG"),
            )
            with GRAPHS.held_off() as safe:
                self._summaries += self._summarise("nccl", facts) if safe else []

    def observe(self) -> dict[str, Any]:
        summaries = self._summaries or []
        collectives = [entry for one in summaries for entry in one.collectives]
        read = {key: facts for one in summaries for key, facts in one.groups.items()}
        awaited = {entry["group"] for entry in collectives if entry.get("pending")}
        described = []
        for group in self._groups:
            replays = GRAPHS.replays_in[group.name]
            for backend in sorted(group.backends):
                key = entries.key_of(group, backend == "nccl")
                count = self._counts.get(self._counter(group, backend), 0)
                fields = {"name": key, "entered": count, "outside": group.outside}
                fields.update(read.get(key, {}))
                if backend == "nccl" and group.name in GRAPHS.replays_in:
                    # A capture takes numbers, and a replay takes none.
                    fields.update(graph_replays=replays, unnumbered=True)
                if key in awaited or replays:
                    fields["ranks"] = group.ranks
                described.append(fields)
        # How far the rank got in these is not known.
        described += [
            {"name": entries.key_of(group, backend == "nccl"), "unnumbered": True}
            for group in list(groups.destroyed)
            for backend in group.backends
        ]
        described += [
            dict(read[key], name=key, outside=True)
            for key in awaited
            if key.startswith(entries.UNREGISTERED)
        ]
        exchanges = self._exchanges or bool(self._backends - groups.UNDERSTOOD)
        return {"groups": described, "collectives": collectives, "exchanges": exchanges}

    def _counter(self, group: groups.Group, backend: str) -> str:
        own = f"{group.name}/{backend}"
        return own if own in self._counts else group.name

    def _has_exchanged(self, gloo: entries.Summary) -> bool:
        """Whether a group has counted more than it has recorded, and not just lost its entries."""
        for group in self._groups:
            if "gloo" in group.backends:
                counter, facts = self._counter(group, "gloo"), gloo.groups.get(group.key, {})
                whole = facts or self._counted_ns.get(counter, 0) > gloo.lost_ns + POLL_NS
                if whole and self._counts.get(counter, 0) > facts.get("entered", 0):
                    return True
        return False

    @classmethod
    def last_words(cls) -> dict[str, Any]:
        """How far a rank that leaves has got. A slower peer may not have finished what it did."""
        recorder = cls()
        recorder.poll()
        recorder._summaries = recorder._summarise("gloo", None)
        return dict(recorder.abilities(), groups=recorder.observe()["groups"])

    def _status(self, backend: str) -> dict[int, tuple[int, int]]:
        def counters(trace: dict[str, Any]) -> dict[int, tuple[int, int]]:
            return {
                int(key): (
                    int(status["last_enqueued_collective"]),
                    int(status["last_completed_collective"]),
                )
                for key, status in (trace["pg_status"] or {}).items()
            }

        return dict(self._read(backend, False, counters) or {})

    def _summarise(self, backend: str, nccl: entries.Nccl | None) -> list[entries.Summary]:
        def summary(trace: dict[str, Any]) -> entries.Summary:
            # The key is left out while there are none.
            found = trace["entries"] if trace["pg_status"] else trace.get("entries", [])
            return entries.summarise(found, self._groups, nccl)

        found = self._read(backend, True, summary)
        return [found] if found else []

    def _read(self, backend: str, whole: bool, use: Callable[[dict[str, Any]], Any]) -> Any:
        read = _reader(backend)
        if read is None or self._error:
            return None
        try:
            trace = json.loads(read(whole, False))
            if str(trace["version"]).partition(".")[0] != FORMAT:
                raise ValueError(f"its format is version {trace['version']}")
            return use(trace)
        except Exception as error:
            self._error = f"{type(error).__name__}: {error}"[:200]
            return None


def _reader(backend: str) -> Callable[[bool, bool], bytes] | None:
    if next(filter(None, map(os.environ.get, _SIZES)), "") == "0":
        return None  # the script has switched it off
    return getattr(sys.modules.get("torch._C._distributed_c10d"), _READERS[backend], None)


def _is_set(*names: str) -> bool:
    return any(os.environ.get(name, "0").lower() in ("1", "y", "yes", "true") for name in names)
