"""Reading PyTorch's flight recorders: Gloo's, and NCCL's separate one. Both are private API."""

from __future__ import annotations

import json
import os
import sys
from typing import Any, Callable

from . import entries, groups
from .graphs import GRAPHS

# The major version of the recorder's format, from torch 2.5 on.
FORMAT = "2"
# The counters do not show every start of a queued operation.
LOOKS_BETWEEN_DUMPS = 8

_READERS = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}
_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


class Recorder:
    def __init__(self) -> None:
        self._groups: list[groups.Group] = []
        self._identity: object = None
        self._backends: set[str] = set()
        self._counters: object = None
        self._counts: dict[str, int] = {}
        # By backend, the ids of the groups that have begun more than they have finished.
        self._behind: dict[str, frozenset[int]] = {}
        self._summaries: list[entries.Summary] | None = None
        self._dumped_in: dict[str, Any] = {}
        self._looks = 0
        # Why the recorders are no longer read.
        self._error = ""

    @property
    def nccl(self) -> bool:
        return "nccl" in self._backends

    def poll(self) -> bool:
        """Whether anything began or ended since the last poll. It touches no CUDA event."""
        self._counts = groups.counts()
        identity = [id(group) for group in list(groups.c10d()._pg_group_ranks)], list(self._counts)
        if identity != self._identity:
            self._identity, self._groups = identity, groups.live()
            self._backends = {backend for group in self._groups for backend in group.backends}
        statuses = {backend: self._status(backend) for backend in _READERS}
        counters = statuses, self._counts, identity
        if counters == self._counters:
            return False
        self._counters, self._summaries = counters, None
        self._behind = {
            backend: frozenset(int(key) for key, (begun, done) in status.items() if begun != done)
            for backend, status in statuses.items()
        }
        return True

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
            return bool(call) or any(self._behind.values())
        queued = any(e.get("queued") for one in self._summaries for e in one.collectives)
        moved = call.get("communicates") != self._dumped_in.get("communicates")
        return moved or (queued and self._looks >= LOOKS_BETWEEN_DUMPS)

    def dump(self, call: dict[str, Any]) -> None:
        self._dumped_in, self._looks = call, 0
        self._summaries = self._summarise("gloo", None)
        in_call = bool(call.get("communicates"))
        # Reading queries the CUDA event of every entry that has not retired, so it needs a reason.
        if self._behind["nccl"] or in_call:
            facts = entries.Nccl(
                self._behind["nccl"],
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
        described, exchanges = [], False
        for group in self._groups:
            count, replays = self._counts.get(group.name, 0), GRAPHS.replays_in[group.name]
            for backend in sorted(group.backends):
                key = entries.key_of(group, backend == "nccl")
                fields = {"name": key, "entered": count, "outside": group.outside}
                fields.update(read.get(key, {}))
                if backend == "nccl" and group.name in GRAPHS.replays_in:
                    # A capture takes numbers, and a replay takes none.
                    fields.update(graph_replays=replays, unnumbered=True)
                if key in awaited or replays:
                    fields["ranks"] = group.ranks
                described.append(fields)
                if backend == "gloo":
                    # The count of a group with two backends is NCCL's.
                    surplus = count > read.get(key, {}).get("entered", 0)
                    exchanges |= surplus or len(group.backends) > 1
        described += [
            dict(read[key], name=key, outside=True)
            for key in awaited
            if key.startswith(entries.UNREGISTERED)
        ]
        return {"groups": described, "collectives": collectives, "exchanges": exchanges}

    @classmethod
    def last_words(cls) -> dict[str, Any]:
        """How far a rank that leaves has got. A slower peer may not have finished what it did."""
        recorder = cls()
        recorder.poll()
        recorder._summaries = recorder._summarise("gloo", None)
        return dict(recorder.abilities(), groups=recorder.observe()["groups"])

    def _status(self, backend: str) -> dict[str, tuple[str, str]]:
        def counters(trace: dict[str, Any]) -> dict[str, tuple[str, str]]:
            return {
                key: (status["last_enqueued_collective"], status["last_completed_collective"])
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
