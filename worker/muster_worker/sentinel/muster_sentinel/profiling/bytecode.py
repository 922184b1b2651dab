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
    "append", "range", "isinstance", "bool", "enumerate", "zip", "get",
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


def callee_of(place: Place) -> str:
    return native_call(*place)[1]


def where_time_went(places: list[Place], late: bool) -> tuple[list[Place], str]:
    """The stack to blame, innermost first, and the native function that it was in.

    Python gives the GIL up only on entering a function, after a call and at the end of a loop. So
    a slow operator, such as `in` on a long list, is seen `late`, at the next of those.
    """
    entering = len(places) > 1 and _is_entry(places[0])
    places = places[entering:]
    if not places:
        return places, ""
    before = _up_to(places[0])
    callee = "" if entering else callee_of(places[0])
    innocent = entering or callee in _INSTANT or any("JUMP" in i.opname for i in before[-1:])
    if late and innocent and (operator := _slowest_operator(before[:-1])):
        return [(places[0][0], operator.offset), *places[1:]], ""
    return places, callee


def _slowest_operator(before: list[dis.Instruction]) -> dis.Instruction | None:
    """Of those since the last call. A search or a power is likelier than the nearest other."""
    operators = []
    for one in reversed(before):
        if one.opname.startswith(("CALL", "FOR_ITER")):
            break
        if one.opname.startswith(_OPERATORS):
            operators.append(one)
    likely = (one for one in operators if one.opname == "CONTAINS_OP" or "**" in one.argrepr)
    return next(likely, operators[0] if operators else None)
