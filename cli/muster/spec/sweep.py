"""Reading --sweep. A range is counted before it is listed."""

import math
import re
from collections.abc import Mapping, Sequence

from muster_proto import sweeps
from muster_proto.specs import MAX_JOBS

_RANGE = re.compile(r"(-?\d{1,18})\.\.(-?\d{1,18})")
_NEARLY_A_RANGE = re.compile(r"-?\d[\d.eE+-]*\.\.+-?[\d.eE+-]*")
_CLOSERS = {"[": "]", "(": ")", "{": "}"}

# One value or a range of them, and the digits that a number is padded to.
_Part = tuple[Sequence[object], int]


def parse_sweep(value: object) -> object:
    """From NAME=A,B,C, a list of such, or a mapping of names to that text or to lists."""
    if isinstance(value, Mapping):
        given = [(str(name), values) for name, values in value.items()]
    else:
        entries = map(str, value if isinstance(value, list | tuple) else [value])
        given = [(entry.partition("=")[0].strip(), entry.partition("=")[2]) for entry in entries]
    parts: dict[str, list[_Part]] = {}
    for name, values in given:
        if not re.fullmatch(sweeps.NAME, name) or values in ("", [], ()):
            raise ValueError(f"'{name[:80]}' is not a name and its values, such as lr=1e-3,3e-4")
        if name in parts:
            raise ValueError(f"{name} is given twice; list its values once, with commas")
        if isinstance(values, range):
            parts[name] = [(values, 0)]
        elif isinstance(values, list | tuple):
            parts[name] = [_part(name, item) for item in values]
        else:
            parts[name] = [_part(name, item.strip()) for item in _split(str(values))]
    count = math.prod(sum(len(items) for items, _ in each) for each in parts.values())
    if not 0 < count <= MAX_JOBS:
        raise ValueError(f"that would be {count:,} jobs, and one user may have 1 to {MAX_JOBS:,}")
    return {name: _values(name, each) for name, each in parts.items()}


def _split(listed: str) -> list[str]:
    """At commas, but not those of a value such as [64,64]."""
    items, awaited = [""], []
    for character in listed:
        if character in _CLOSERS:
            awaited.append(_CLOSERS[character])
        elif [character] == awaited[-1:]:
            awaited.pop()
        if character == "," and not awaited:
            items.append("")
        else:
            items[-1] += character
    return items


def _part(name: str, item: object) -> _Part:
    if isinstance(item, list | tuple | Mapping):
        raise ValueError(f"a value of {name} is itself a list or a mapping; put it in quotes")
    if not (text := str(item)):
        raise ValueError(f"{name} has an empty value")
    if (ends := _RANGE.fullmatch(text)) and int(ends[1]) <= int(ends[2]):
        return range(int(ends[1]), int(ends[2]) + 1), len(ends[1]) * ends[1].startswith("0")
    if _NEARLY_A_RANGE.fullmatch(text):
        raise ValueError(f"'{text[:80]}' is not a rising range of whole numbers, such as 1..5")
    return [text], 0


def _values(name: str, parts: list[_Part]) -> list[str]:
    values: dict[str, None] = {}
    for value in (str(item).zfill(digits) for items, digits in parts for item in items):
        if value in values:
            raise ValueError(f"{name} has the value {value[:80]} twice")
        values[value] = None
    return list(values)
