"""What the instruction at which a sample caught a thread says of where its time went."""

from __future__ import annotations

import dis
import functools
from types import CodeType
from typing import Tuple

from ..main_thread import native_call

# The code, and an instruction's offset in it.
Place = Tuple[CodeType, int]

# Native calls that cannot have taken long.
_INSTANT = {
    "perf_counter", "perf_counter_ns", "monotonic", "time", "time_ns", "process_time", "len",
    "append", "range", "isinstance", "enumerate", "zip",
}  # fmt: skip
_OPERATORS = ("BINARY_", "INPLACE_", "CONTAINS_OP", "COMPARE_OP", "FORMAT_", "LIST_EXTEND")
_ENTRIES = ("RESUME", "RETURN_GENERATOR", "COPY_FREE_VARS", "MAKE_CELL")


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


@functools.lru_cache(maxsize=1024)
def _line_starts(code: CodeType) -> list[tuple[int, int]]:
    return [(offset, line) for offset, line in dis.findlinestarts(code) if line]


def line_of(code: CodeType, offset: int) -> int:
    """A loop's jump may have no line of its own, and then has that of what comes before it."""
    lines = (line for start, line in reversed(_line_starts(code)) if start <= offset)
    return next(lines, code.co_firstlineno)


def _up_to(place: Place) -> list[dis.Instruction]:
    return [one for one in _instructions(place[0]) if one.offset <= place[1]]


def _is_entry(place: Place) -> bool:
    return place[1] < 0 or dis.opname[place[0].co_code[place[1]]] in _ENTRIES


def where_time_went(places: list[Place], held: bool) -> tuple[list[Place], str]:
    """The stack to blame, innermost first, and the native function that it was in.

    Python gives the GIL up only on entering a function, after a native call and at the end of a
    loop. So if an operator has `held` it, as `in` on a long list does, the sample comes at the next
    of those, which may be lines later.
    """
    entering = len(places) > 1 and _is_entry(places[0])
    # The collector's callback, or a finaliser, is no call that the bytecode shows.
    held &= not (entering and places[0][0].co_name in ("_collecting", "__del__"))
    places = places[entering:]
    if not places:
        return places, ""
    owner, callee = native_call(*places[0])
    before = _up_to(places[0])
    if held and before:
        trivial = callee in _INSTANT and not entering
        # Torch gives the GIL up while it works.
        innocent = trivial or entering or not callee or owner == "torch"
        culprit = _culprit(before, or_any=trivial) if innocent else None
        if culprit is not None:
            return [(places[0][0], culprit), *places[1:]], ""
    return places, "" if entering else callee


def _culprit(before: list[dis.Instruction], or_any: bool) -> int | None:
    """The offset of a search or a power since the last call, `or_any` of the nearest work at all.

    That may be the last call itself, since a function in Python keeps the GIL as it returns.
    """
    nearest: int | None = None
    for one in reversed(before[:-1]):
        if one.opname == "CONTAINS_OP" or "POWER" in one.opname or one.argrepr in ("**", "**="):
            return int(one.offset)
        is_call = one.opname.startswith(("CALL", "FOR_ITER"))
        if nearest is None and (is_call or one.opname.startswith(_OPERATORS)):
            nearest = one.offset
        if is_call:
            break
    return nearest if or_any else None
