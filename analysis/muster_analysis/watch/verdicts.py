"""Putting a stall into words."""

from collections import defaultdict
from collections.abc import Iterable

from muster_analysis.findings import NOTE, finding, frames
from muster_analysis.watch import operations
from muster_analysis.watch.stalls import Stall
from muster_analysis.watch.waits import (
    QUIET_S,
    group_of,
    has_gone,
    is_fresh,
    is_opaque,
    pending,
    works_on_gpu,
)
from muster_proto import watch_pb2
from muster_proto.finding_pb2 import Finding, Frame, Severity, Stack
from muster_proto.util import text
from muster_proto.watch_pb2 import Collective, RankObservation

MAX_CLAUSES = 3


def verdict(stall: Stall, severity: Severity.ValueType) -> Finding:
    summary, remedy = {
        "collective-mismatch": _mismatch,
        "collective-cycle": _cycle,
        "collective-stalled": _stalled,
        "rank-exited": _exited,
        "rank-stuck": _stuck,
    }[stall.code](stall)
    evidence, blamed = _evidence(stall), stall.culprits
    if raised := _raised(stall):
        blamed, error = set(raised), stall.ranks[raised[0]].heartbeat.handling
        summary += (
            f"; {text.numbered('rank', raised)} got there while handling {frames.headline(error)}"
        )
        summary += frames.at(error.frames)
        remedy = "Fix that error, and call no collective in a `finally` or `except` block."
        evidence += error.traceback.splitlines()
    # The culprits' stacks come first.
    involved = [
        stall.ranks[n]
        for n in (*sorted(stall.culprits), *sorted(set(stall.waits) - stall.culprits))
    ]
    return finding(
        stall.code,
        severity,
        summary,
        remedy=remedy,
        subject="".join(sorted({_at(stall, number) for number in stall.waits})).strip(),
        ranks=sorted(blamed),
        sites=[site for rank in involved for site in frames.sites_of(rank.rank, stack_of(rank))],
        stacks=stacks(involved, stall),
        evidence=evidence,
    )


def _raised(stall: Stall) -> list[int]:
    """The ranks that an exception took off the common path. If all are handling one, none was."""
    involved = sorted({*stall.culprits, *stall.waits})
    raised = [n for n in involved if stall.ranks[n].heartbeat.HasField("handling")]
    return raised if len(raised) < len(involved) else []


def slow_note(stall: Stall, limit: str) -> Finding:
    """The same facts as a verdict, about a wait that may yet end well."""
    found = verdict(stall, NOTE)
    found.code, found.remedy = "rank-slow", finding("rank-slow", NOTE).remedy
    found.subject += " idle" if stall.idle_s >= QUIET_S else " busy"
    found.summary = f"{found.summary.removesuffix('.')}; {limit}."
    return found


def add_dumps(found: Finding, ranks: Iterable[RankObservation]) -> None:
    """Complete a verdict with the stacks that were taken by signal."""
    located = {site.rank for site in found.sites}
    dumps = []
    for rank in ranks:
        if rank.rank in found.ranks:
            dumps += [Stack(ranks=[rank.rank], label=d.label, frames=d.frames) for d in rank.dumps]
            if rank.rank not in located and (own := _own_dump(rank)):
                found.sites.extend(frames.sites_of(rank.rank, own))
    for stack in reversed(frames.grouped(dumps)):
        found.stacks.insert(0, stack)


def stacks(ranks: Iterable[RankObservation], stall: Stall | None = None) -> list[Stack]:
    return frames.grouped(
        Stack(ranks=[rank.rank], label=_doing(rank, stall), frames=stack_of(rank))
        for rank in ranks
        if stack_of(rank)
    )


def places(ranks: Iterable[RankObservation]) -> str:
    return _clauses(
        {r.rank: frames.at(stack_of(r)).strip() or "unseen" for r in ranks}, "is", "are"
    )


def unfinished(ranks: Iterable[RankObservation]) -> list[str]:
    return _entered([(rank, entry) for rank in ranks for entry in pending(rank)[:1]])


def stack_of(rank: RankObservation) -> list[Frame]:
    beat = rank.heartbeat
    if beat.HasField("failure"):
        return list(beat.failure.frames)
    return list(beat.stack) if is_fresh(rank) or beat.dumping else []


def _own_dump(rank: RankObservation) -> list[Frame]:
    return next((list(d.frames) for d in rank.dumps if d.label == "main thread"), [])


def _doing(rank: RankObservation, stall: Stall | None) -> str:
    if stall and rank.rank in stall.waits:
        return f"waiting in {stall.waits[rank.rank][-1].op}"
    if entries := pending(rank):
        return f"in {entries[0].op}"
    return f"in {rank.heartbeat.call.name}" if rank.heartbeat.HasField("call") else _state(rank)


def _state(rank: RankObservation) -> str:
    if has_gone(rank):
        return "gone"
    if rank.state == watch_pb2.PROCESS_STATE_STOPPED:
        return "stopped by a signal"
    if works_on_gpu(rank):
        return "busy on its GPU"
    if is_opaque(rank):
        return "in a call that Muster cannot see into"
    is_idle = rank.idle_s >= QUIET_S
    activity = "idle" if is_idle else "busy"
    if not rank.HasField("heartbeat"):
        return f"{activity} and unwatched"
    if not is_fresh(rank):
        return f"{activity} in native code that holds the GIL"
    if [frame.function for frame in rank.heartbeat.stack[:1]] == ["_shutdown"]:
        return "past the end of its script, kept alive by a thread that is no daemon"
    if _in_loader(rank):
        return "idle, waiting for its DataLoader" if is_idle else "loading data"
    return "waiting on the network" if rank.heartbeat.in_network_call else activity


def _in_loader(rank: RankObservation) -> bool:
    return any(frame.file.endswith("utils/data/dataloader.py") for frame in stack_of(rank))


def _clauses(said: dict[int, str], singular: str, plural: str, joiner: str = ", and ") -> str:
    """One clause for all the ranks of which the same is said, the largest set first."""
    sets = defaultdict(list)
    for number, phrase in sorted(said.items()):
        sets[phrase].append(number)
    clauses = [
        f"{text.numbered('rank', numbers)} {singular if len(numbers) == 1 else plural} {phrase}"
        for phrase, numbers in sorted(sets.items(), key=lambda item: -len(item[1]))
    ]
    if len(clauses) > MAX_CLAUSES:
        clauses[MAX_CLAUSES - 1 :] = ["the others are elsewhere"]
    return joiner.join(filter(None, [", ".join(clauses[:-1]), *clauses[-1:]]))


def _at(stall: Stall, number: int) -> str:
    stack = stack_of(stall.ranks[number])
    return "" if stack and stack[0].function == "_shutdown" else frames.at(stack)


def _waiting(stall: Stall) -> str:
    victims = set(stall.waits) - stall.culprits
    said = {n: f"in {stall.waits[n][-1].op}{_at(stall, n)}" for n in victims}
    return _clauses(said, "waits", "wait")


def _in_ddp(rank: RankObservation, function: str) -> bool:
    return any(
        frame.function == function and frame.file.endswith("parallel/distributed.py")
        for frame in stack_of(rank)
    )


def _mismatch(stall: Stall) -> tuple[str, str]:
    same_op = len({operations.kind_of(entry) for entry in stall.entries.values()}) == 1

    def phrase(number: int, entry: Collective) -> str:
        what = f"{entry.op} of {entry.shape}" if same_op else entry.op
        return what + (_at(stall, number) if entry.pending else " and went on")

    said = {number: phrase(number, entry) for number, entry in stall.entries.items()}
    summary = _clauses(said, "entered", "entered", ", but ")
    ranks = [stall.ranks[number] for number in stall.entries]
    in_backward = [rank.heartbeat.call.name == "backward" for rank in ranks]
    in_forward = [_in_ddp(rank, "_sync_buffers") or _in_ddp(rank, "_pre_forward") for rank in ranks]
    if any(in_forward) and not any(in_backward):
        return summary, (
            "DDP's forward pass is a collective when the model has buffers. To evaluate on some "
            "ranks only, call model.module; otherwise give every rank the same number of batches."
        )
    if any(in_backward) and not all(in_backward):
        return summary, (
            "Some ranks are in a training step that the others did not take. Give every rank the "
            "same number of batches, skip batches on all ranks or none, or train inside "
            "`with model.join():`. Never put a collective under a condition that differs by rank."
        )
    if same_op:
        return summary, "Give this collective the same shape and type on every rank; pad if needed."
    return summary, (
        "Make every rank call the same collectives in the same order. Look for one under a "
        "condition that differs between ranks."
    )


def _cycle(stall: Stall) -> tuple[str, str]:
    said = {}
    for number in stall.culprits:
        wait = stall.waits[number][-1]
        op = "wait() on an isend or irecv" if wait.op == "wait" else wait.op
        whom = f" for {text.numbered('rank', wait.on)}" if wait.on else ""
        said[number] = f"in {op}{_at(stall, number)}{whom}"
    ops = {wait.op for number in stall.culprits for wait in stall.waits[number]}
    remedy = ""
    if "new_group" in ops:
        remedy = "Every rank must call new_group, in the same order, even for groups it is not in."
    elif ops & {"send", "recv", "wait"}:
        remedy = (
            "Pair each send with a receive: let one side send first while the other receives, or "
            "use batch_isend_irecv."
        )
    return f"ranks wait for each other: {_clauses(said, 'waits', 'wait')}", remedy


def _stalled(stall: Stall) -> tuple[str, str]:
    moved = "nothing has moved" if stall.idle_s >= QUIET_S else "it has not finished"
    lasted = text.duration(stall.idle_s if stall.idle_s >= QUIET_S else stall.waited_s)
    return f"{_waiting(stall)}; all have arrived, and {moved} for {lasted}", ""


def _exited(stall: Stall) -> tuple[str, str]:
    gone = all(has_gone(stall.ranks[number]) for number in stall.culprits)
    how = "exited" if gone else "called destroy_process_group"
    return f"{text.numbered('rank', stall.culprits)} {how}, while {_waiting(stall)}", ""


def _stuck(stall: Stall) -> tuple[str, str]:
    culprits = [stall.ranks[number] for number in sorted(stall.culprits)]
    outside = stall.culprits <= set(stall.waits)
    said = {
        rank.rank: ("waiting in a group that reaches outside the job" if outside else _state(rank))
        + _at(stall, rank.rank)
        for rank in culprits
    }
    summary = ", while ".join(filter(None, [_clauses(said, "is", "are"), _waiting(stall)]))
    summary += f" ({text.duration(stall.waited_s)} so far)"
    if outside:
        return summary, (
            "Look at the group's other members, such as an inference server, which Muster cannot "
            "see. If they need this long, raise --busy-timeout and the group's timeout."
        )
    if any(rank.state == watch_pb2.PROCESS_STATE_STOPPED for rank in culprits):
        return summary, "Find what sent SIGSTOP to this rank alone; SIGCONT would have resumed it."
    if stall.idle_s < QUIET_S:
        return summary, (
            "If the rank needs this long, raise --busy-timeout and the process group's timeout. "
            "Otherwise look for an endless loop or a dead server where it stands."
        )
    if any(map(_in_loader, culprits)):
        return summary, (
            "A loader worker is stuck, often on a lock that was held when it forked. Try "
            'multiprocessing_context="spawn", or num_workers=0 to confirm it.'
        )
    if all(waits[-1].op == "init_process_group" for waits in stall.waits.values()):
        return summary, (
            "Every rank must call init_process_group. If this one needs longer to get there, "
            "raise --hang-timeout."
        )
    return summary, ""


def _evidence(stall: Stall) -> list[str]:
    entries = [(stall.ranks[number], entry) for number, entry in stall.entries.items()]
    lines = _entered(entries) or unfinished(stall.ranks[number] for number in stall.waits)
    if any(entry.nccl for number in stall.waits for entry in pending(stall.ranks[number])):
        lines.append("NCCL is asynchronous: a waiting rank's line can lie after its collective.")
    return lines


def _entered(entries: list[tuple[RankObservation, Collective]]) -> list[str]:
    places = defaultdict(list)
    for rank, entry in entries:
        name, marked, _ = entry.group.partition("/")[0].partition("@")
        group = "the default group" if name == "0" else f"group {name}"
        if marked and (own := group_of(rank, entry.group)) and own.ranks and not own.outside:
            group += f" ({text.numbered('rank', own.ranks)})"
        what = "an exchange in" if entry.p2p else f"collective {entry.sequence} of"
        shape = f" of {entry.shape}" if entry.shape else ""
        places[f"{what} {group} is {entry.op}{shape}"].append(rank.rank)
    return [f"{text.numbered('rank', numbers)}: {place}" for place, numbers in places.items()]
