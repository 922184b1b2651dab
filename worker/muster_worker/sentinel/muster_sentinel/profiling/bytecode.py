"""What the instruction at which a sample caught a thread says of where its time went."""

from __future__ import annotations

import dis
import functools
from types import CodeType, FunctionType, ModuleType
from typing import Any, Iterator, Tuple

from ..main_thread import native_call

# The code, and an instruction's offset in it.
Place = Tuple[CodeType, int]

# Native calls that cannot have taken long.
_INSTANT = {
    "perf_counter", "perf_counter_ns", "monotonic", "time", "time_ns", "process_time", "len",
    "append", "range", "isinstance", "enumerate", "zip",
}  # fmt: skip
_READ_LISTS = ("tensor", "Tensor", "asarray", "stack", "cat", "save", "load")
_OPERATORS = ("BINARY_", "INPLACE_", "CONTAINS_OP", "FORMAT_", "LIST_EXTEND")
_ENTRIES = ("RESUME", "RETURN_GENERATOR", "COPY_FREE_VARS", "MAKE_CELL")
_RETURNS = ("RETURN_VALUE", "RETURN_CONST")
# The next instruction does not follow these.
_LEAVING = (*_RETURNS, "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "RAISE_VARARGS", "RERAISE")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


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


def where_time_went(
    places: list[Place], held: bool, names: dict[str, Any]
) -> tuple[list[Place], str]:
    """The stack to blame, innermost first, and the native function that it was in.

    Python gives the GIL up only on entering a function, after a native call and at the end of a
    loop. So the sample for an operator such as `in` on a long list comes at the next of those,
    which may be lines later, or in the caller. `held` says that the sampler was kept waiting, and
    `names` are the globals of the frame that is at work.
    """
    entering = is_entering(places)
    # The collector's callback, or a finaliser, is no call that the bytecode shows.
    unseen = entering and places[0][0].co_name in ("_collecting", "__del__")
    places = places[entering:]
    if not places:
        return places, ""
    owner, callee = native_call(*places[0])
    before = _up_to(places[0])
    if before and not unseen:
        trivial = callee in _INSTANT and not entering
        looping = before[-1].opcode in _JUMPS and before[-1].opname != "FOR_ITER"
        # Torch gives the GIL up while it works, but not while it reads a list.
        in_torch = not callee or (owner == "torch" and not callee.endswith(_READ_LISTS))
        # So the time cannot have gone on this very instruction.
        passed = trivial or entering or looping
        if passed or (held and in_torch):
            work = list(_work_before(places[0][0], before, names if passed else {}))
            # With no long hold to show for it, only a search that nothing follows is believed.
            for one, at in work if held else work[:1]:
                if one.opname == "CONTAINS_OP" or (held and passed and _is_power(one)):
                    return [*at, *places[1:]], ""
            if held and trivial and (nearest := _nearest_work(before)) is not None:
                return [(places[0][0], nearest), *places[1:]], ""
    return places, "" if entering else callee


def is_entering(places: list[Place]) -> bool:
    """Whether the innermost function has yet to do anything."""
    return len(places) > 1 and _is_entry(places[0])


def _is_power(one: dis.Instruction) -> bool:
    return "POWER" in one.opname or one.argrepr in ("**", "**=")


def _nearest_work(before: list[dis.Instruction]) -> int | None:
    """That may be the last call itself, since a function in Python keeps the GIL as it returns."""
    working = (*_OPERATORS, "COMPARE_OP", "CALL", "FOR_ITER")
    return next((one.offset for one in before[-2::-1] if one.opname.startswith(working)), None)


def _work_before(
    code: CodeType, before: list[dis.Instruction], names: dict[str, Any]
) -> Iterator[tuple[dis.Instruction, list[Place]]]:
    """The operators that can have run with no chance for a sample since, nearest first.

    Each has its places, which are two if it is at the end of a function that has returned.
    """
    reached, falls_into = {before[-1].offset}, True
    for one in before[-2::-1]:
        jumps_in = one.opcode in _JUMPS and one.argval in reached
        falls_into = jumps_in or (falls_into and not one.opname.startswith(_LEAVING))
        if not falls_into:
            continue
        reached.add(one.offset)
        if one.opname.startswith(_OPERATORS):
            yield one, [(code, one.offset)]
        elif one.opname == "FOR_ITER":
            falls_into = False
        elif one.opname.startswith("CALL"):
            callee = native_call(code, one.offset)[1]
            falls_into = callee in _INSTANT
            if called := _function_named(callee, names):
                for last in (one for one in _instructions(called) if one.opname in _RETURNS):
                    for found, inner in _work_before(called, _up_to((called, last.offset)), {}):
                        yield found, [*inner, (code, one.offset)]


def _function_named(name: str, names: dict[str, Any]) -> CodeType | None:
    """In a module, or in its classes and the modules it imports, if there is only one.

    Types are compared and dictionaries read, so that none of the script's code runs.
    """
    values = list(names.values())
    owners = [vars(value) for value in values if type(value) is ModuleType]
    owners += [vars(type)["__dict__"].__get__(v) for v in values if issubclass(type(v), type)]
    functions = (owner.get(name) for owner in (names, *owners))
    codes = {function.__code__ for function in functions if type(function) is FunctionType}
    return codes.pop() if len(codes) == 1 else None
