"""What the entries of a flight recorder mean. The fields are those of Collective in watch.proto."""

from __future__ import annotations

import math
import re
from typing import Any, Dict, NamedTuple, Sequence

from .groups import Group

Entry = Dict[str, Any]

# Of each group.
MAX_PENDING = 4
MAX_FINISHED = 6
# The key of groups that a library made without telling torch.distributed.
UNREGISTERED = "unregistered"

_ITEM_BYTES = {
    "ComplexDouble": 16,
    **dict.fromkeys(("Double", "Long", "ComplexFloat"), 8),
    **dict.fromkeys(("Float", "Int"), 4),
    **dict.fromkeys(("Half", "BFloat16", "Short"), 2),
    **dict.fromkeys(("Byte", "Char", "Bool", "Float8_e4m3fn", "Float8_e5m2"), 1),
}
_PEER = re.compile(r"\d+(?:->|<-)(\d+)$")


class Nccl(NamedTuple):
    """What NCCL's entries cannot be read without."""

    # By group id, the numbers of the operations that its watchdog last took and last saw finish.
    watchdog: dict[int, tuple[int, int]]
    captures: Sequence[tuple[int, int]] = ()
    # The rank stands in a call of torch.distributed, which may still be connecting.
    in_call: bool = False
    # Nothing ever retires, and only the call in progress can be unfinished.
    blocking_wait: bool = False
    # Start events tell an operation that the GPU has reached from one that it has not.
    timed: bool = False


class Summary(NamedTuple):
    # Each group's first pending entries and last finished ones, in the order entered.
    collectives: list[Entry]
    # By key: `entered`, `timeout_s` and `unnumbered`.
    groups: dict[str, dict[str, Any]]
    # Entries older than this have left the buffer.
    lost_ns: int = 0


def key_of(group: Group, nccl: bool) -> str:
    """The two backends of one group count apart."""
    return f"{group.key}/nccl" if nccl else group.key


def summarise(entries: list[Entry], groups: list[Group], nccl: Nccl | None = None) -> Summary:
    known = {group.name: group for group in groups}
    by_name: dict[str, list[Entry]] = {}
    for entry in entries:
        by_name.setdefault(entry["process_group"][0], []).append(entry)
    kept: list[tuple[int, Entry]] = []
    # A group that is younger than the oldest entry has lost none.
    lost_ns = entries[0]["time_created_ns"] if entries and entries[0]["record_id"] else 0
    facts = {g.key: {"entered": 0} for g in groups if not nccl and g.since_ns >= lost_ns}
    for name, own in by_name.items():
        group = known.get(name) or Group(name, UNREGISTERED, [], True, frozenset(), 0)
        # A group made again takes its old name, and a new id.
        newest = max(entry["pg_id"] for entry in own)
        own = [e for e in own if e["pg_id"] == newest and e["time_created_ns"] >= group.since_ns]
        if not own:
            continue
        key = key_of(group, bool(nccl))
        facts[key] = {
            "entered": max(entry["collective_seq_id"] for entry in own),
            "timeout_s": own[-1]["timeout_ms"] / 1000,
            "unnumbered": bool(nccl) and _has_batched(own),
        }
        if nccl:
            own = _whole_operations([e for e in own if not _was_captured(e, nccl)])
            pending = _unfinished_on_nccl(own, entries[-1], nccl)
        else:
            pending = [entry for entry in own if not entry["retired"]]
        waiting = {entry["record_id"] for entry in pending}
        finished = [e for e in own if e["record_id"] not in waiting and name in known]
        for entry in pending[:MAX_PENDING] + finished[-MAX_FINISHED:]:
            fields = dict(_describe(entry, group), group=key, nccl=bool(nccl))
            if entry["record_id"] in waiting:
                queued = bool(nccl and nccl.timed) and entry["state"] == "scheduled"
                fields.update(pending=True, queued=queued)
            kept.append((entry["record_id"], fields))
    return Summary([fields for _, fields in sorted(kept, key=lambda item: item[0])], facts, lost_ns)


def _was_captured(entry: Entry, nccl: Nccl) -> bool:
    return any(began <= entry["time_created_ns"] <= ended for began, ended in nccl.captures)


def _closes_batch(entry: Entry) -> bool:
    """A call such as allreduce_coalesced has a like name, but inputs of its own and no parts."""
    return "coalesced" in entry["profiling_name"] and not entry["input_sizes"]


def _has_batched(own: list[Entry]) -> bool:
    """Whether members may give one collective different numbers.

    A batch takes one number, whatever it holds, and in some releases a batch of sends takes a
    collective's. Each part still takes an op_id, which shows batches that the buffer has lost.
    """
    last = own[-1]
    counted = last["collective_seq_id"] + last["p2p_seq_id"]
    return last["op_id"] != counted or any(map(_closes_batch, own))


def _whole_operations(own: list[Entry]) -> list[Entry]:
    """A batch's parts have no events and never retire, so its closing entry stands for them."""
    whole: list[Entry] = []
    for entry in own:
        parts = []
        while _closes_batch(entry) and whole and _is_part_of(whole[-1], entry):
            parts.append(whole.pop())
        if parts:
            # Some releases do not mark the end of batch_isend_irecv as what it is.
            entry = dict(entry, parts=parts, is_p2p=any(part["is_p2p"] for part in parts))
        whole.append(entry)
    return whole


def _is_part_of(entry: Entry, closing: Entry) -> bool:
    numbers = ("collective_seq_id", "p2p_seq_id")
    return not _closes_batch(entry) and all(entry[name] == closing[name] for name in numbers)


def _unfinished_on_nccl(own: list[Entry], newest: Entry, nccl: Nccl) -> list[Entry]:
    pending: list[Entry] = []
    watched = bool(own) and not nccl.blocking_wait and _watchdog_has_work(own[-1], nccl)
    for entry in own:
        if nccl.in_call and entry["record_id"] == newest["record_id"] and not entry["retired"]:
            # A call that is still connecting has recorded no event, which reads as done.
            pending.append(entry if entry["state"] != "completed" else dict(entry, state="started"))
        elif not watched:
            continue  # no watchdog has it, so it would stay as it is for ever
        elif not entry["retired"] and entry["state"] != "completed":
            pending.append(entry)
        elif not entry["is_p2p"]:
            # Collectives finish in order. Sends and receives can have another communicator.
            pending = [earlier for earlier in pending if earlier["is_p2p"]]
    return pending


def _watchdog_has_work(last: Entry, nccl: Nccl) -> bool:
    """Sends and collectives are numbered apart, so equal counters can be a coincidence."""
    taken, finished = nccl.watchdog.get(last["pg_id"], (0, 0))
    return (
        taken != finished or taken == last["p2p_seq_id" if last["is_p2p"] else "collective_seq_id"]
    )


def _describe(entry: Entry, group: Group) -> Entry:
    inputs = list(zip(entry["input_dtypes"], entry["input_sizes"]))
    named = (_PEER.search(part["profiling_name"]) for part in entry.get("parts", [entry]))
    places = {int(match[1]) for match in named if match}
    fields = {
        "sequence": entry["collective_seq_id"],
        "op": entry["profiling_name"].partition(":")[2].partition(" ")[0],
        "p2p": entry["is_p2p"],
        "shape": ", ".join(f"{kind.lower()}{size}" for kind, size in inputs[:2]),
        "peers": [rank for place, rank in enumerate(group.ranks) if place in places],
    }
    if all(kind in _ITEM_BYTES for kind, _ in inputs):
        fields["bytes"] = sum(_ITEM_BYTES[kind] * math.prod(size) for kind, size in inputs)
    return fields
