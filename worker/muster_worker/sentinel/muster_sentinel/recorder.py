"""Reading PyTorch's flight recorders: Gloo's, and NCCL's separate one. Both are private API."""

from __future__ import annotations

import json
import math
import os
import sys
from typing import Any, Callable

# Of each group.
MAX_PENDING = 4
MAX_FINISHED = 6

_ITEM_BYTES = {
    **dict.fromkeys(("Double", "Long", "ComplexFloat"), 8),
    **dict.fromkeys(("Float", "Int"), 4),
    **dict.fromkeys(("Half", "BFloat16", "Short"), 2),
}


def c10d() -> Any:
    return sys.modules["torch.distributed.distributed_c10d"]


class Recorder:
    def __init__(self) -> None:
        self.nccl = False
        self._covered = False
        self._counters: object = None
        self._sequences: dict[str, int] = {}
        self._behind = {False: False, True: False}
        self._entries: list[dict[str, Any]] | None = None
        self._dumped_in_call = False

    def poll(self) -> bool:
        """Whether anything began or ended since the last poll. It touches no CUDA event."""
        statuses = {nccl: _status(nccl) for nccl in (False, True)}
        # These also count Gloo's sends and receives, which its recorder misses.
        sequences = {name: _sequence(group) for group, name in list(c10d()._pg_names.items())}
        if (statuses, sequences) == self._counters:
            return False
        self._counters, self._sequences, self._entries = (statuses, sequences), sequences, None
        backends = " ".join(str(info[0]) for info in list(c10d()._pg_map.values()))
        self.nccl = "nccl" in backends or bool(statuses[True])
        self._covered = _reader(self.nccl) is not None
        for nccl, status in statuses.items():
            self._behind[nccl] = any(
                s.get("last_enqueued_collective") != s.get("last_completed_collective")
                for s in status.values()
            )
        return True

    @staticmethod
    def probe() -> dict[str, bool]:
        """The abilities before the first poll."""
        nccl = "nccl" in " ".join(str(info[0]) for info in list(c10d()._pg_map.values()))
        return {"nccl": nccl, "recorder": _reader(nccl) is not None}

    def abilities(self) -> dict[str, bool]:
        return {"nccl": self.nccl, "recorder": self._covered}

    def needs_dump(self, calling: bool) -> bool:
        """Once for each stall. The counters only hint: Gloo's can be level with work pending."""
        if self._entries is not None and (self._dumped_in_call or not calling):
            return False
        return self._covered and (calling or any(self._behind.values()))

    def dump(self, calling: bool) -> None:
        self._entries, self._dumped_in_call = [], calling
        for nccl in (False, True):
            read = _reader(nccl)
            # NCCL's unfinished entries query CUDA events, which must not happen during graph
            # capture. torch lets pending work finish before a capture, so there are none then.
            if read and (not nccl or self._behind[True] or calling):
                entries = json.loads(read(True, False)).get("entries", [])
                if nccl and calling and entries and not entries[-1]["retired"]:
                    # A call that is still connecting has recorded no event, which reads as done.
                    entries[-1]["state"] = "scheduled"
                self._entries += summarise(entries, nccl, self._sequences, _blocking_wait())

    def observe(self, calling: bool) -> dict[str, Any]:
        entries = self._entries or []
        if self.nccl and _blocking_wait() and not calling:
            entries = [dict(entry, pending=False) for entry in entries]
        groups = []
        for group, name in list(c10d()._pg_names.items()):
            for key in (name, f"{name}/nccl") if self.nccl else (name,):
                own = [entry for entry in entries if entry["group"] == key]
                seen = [entry["entered"] for entry in own]
                fields = {"name": key, "entered": max(seen or [self._sequences.get(name, 0)])}
                if any(entry["pending"] for entry in own):
                    fields.update(ranks=members(group), timeout_s=own[-1]["timeout_s"])
                groups.append(fields)
        return {"groups": groups, "collectives": entries}


def members(group: Any) -> list[int]:
    return sorted(c10d()._pg_group_ranks.get(group, ()))


def _reader(nccl: bool) -> Callable[[bool, bool], bytes] | None:
    name = "_dump_nccl_trace_json" if nccl else "_dump_fr_trace_json"
    return getattr(sys.modules.get("torch._C._distributed_c10d"), name, None)


def _status(nccl: bool) -> dict[str, Any]:
    read = _reader(nccl)
    return dict(json.loads(read(False, False)).get("pg_status") or {}) if read else {}


def _sequence(group: Any) -> int:
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return 0  # a backend that does not count


def _blocking_wait() -> bool:
    names = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
    return any(os.environ.get(name, "0").lower() in ("1", "y", "yes", "true") for name in names)


def summarise(
    entries: list[dict[str, Any]], nccl: bool, sequences: dict[str, int], blocking_wait: bool
) -> list[dict[str, Any]]:
    """Each live group's first pending entries and last finished ones, in the order entered."""
    by_group: dict[str, list[tuple[int, dict[str, Any]]]] = {}
    for place, entry in enumerate(entries):
        own = by_group.setdefault(entry["process_group"][0], [])
        if "coalesced" in entry["profiling_name"] and own and own[-1][1]["is_p2p"]:
            # The entry that closes batch_isend_irecv is not marked as what it is.
            entry = dict(entry, is_p2p=entry["is_p2p"] or not own[-1][1]["retired"])
        own.append((place, entry))
    kept = []
    for name, own in by_group.items():
        # A group made again takes its old name, and a new pg_id once it has an entry.
        if name not in sequences or (sequences[name] == 0 and not nccl):
            continue
        newest = max(entry["pg_id"] for _, entry in own)
        own = [(place, entry) for place, entry in own if entry["pg_id"] == newest]
        # With blocking wait nothing retires, and only the call in progress can be unfinished.
        unfinished = {len(entries) - 1} if nccl and blocking_wait else _unfinished(own, nccl)
        entered = max((e["collective_seq_id"] for _, e in own if not e["is_p2p"]), default=0)
        pending = [item for item in own if item[0] in unfinished][:MAX_PENDING]
        finished = [item for item in own if item[0] not in unfinished][-MAX_FINISHED:]
        for place, entry in pending + finished:
            fields = _describe(entry, f"{name}/nccl" if nccl else name)
            kept.append(
                (place, dict(fields, pending=place in unfinished, nccl=nccl, entered=entered))
            )
    return [fields for _, fields in sorted(kept, key=lambda item: item[0])]


def _unfinished(own: list[tuple[int, dict[str, Any]]], nccl: bool) -> set[int]:
    places: dict[int, bool] = {}
    for place, entry in own:
        if not (entry["retired"] or (nccl and entry["state"] == "completed")):
            places[place] = entry["is_p2p"]
        elif nccl and "coalesced" in entry["profiling_name"]:
            places.clear()  # its parts have no events of their own, and never retire
        elif nccl and not entry["is_p2p"]:
            # Collectives finish in order. Sends and receives can have another communicator.
            places = {earlier: p2p for earlier, p2p in places.items() if p2p}
    return set(places)


def _describe(entry: dict[str, Any], group: str) -> dict[str, Any]:
    inputs = list(zip(entry.get("input_dtypes") or (), entry.get("input_sizes") or ()))
    return {
        "group": group,
        "sequence": entry["collective_seq_id"],
        "op": entry["profiling_name"].partition(":")[2].partition(" ")[0],
        "p2p": entry["is_p2p"],
        "bytes": sum(_ITEM_BYTES.get(kind, 1) * math.prod(size) for kind, size in inputs),
        "shape": ", ".join(f"{kind.lower()}{size}" for kind, size in inputs[:2]),
        "timeout_s": entry.get("timeout_ms", 0) / 1000,
    }
