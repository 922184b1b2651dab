"""The contract's JSON, written from messages and read back into them.

It differs from protobuf's own mapping in three ways: enums are lower-case words ("timed-out"),
a pair is a list, and 64-bit numbers stay numbers.
"""

import functools
import math
import re
import reprlib
import sys
from typing import Any, TypeVar

from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from muster_proto.finding_pb2 import Pair

SCHEMA = 1
# The year 5138, which every platform's calendar can still print.
_LAST_TIME = 1e11

M = TypeVar("M", bound=Message)


def to_json(message: Message) -> Any:
    if isinstance(message, Pair):
        return [message.a, message.b]
    result: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if _is_map(field):
            result[field.name] = dict(sorted(value.items()))
        elif _is_repeated(field):
            result[field.name] = [_write(field, item) for item in value]
        elif not field.has_presence or message.HasField(field.name):
            result[field.name] = _write(field, value)
    return result


def from_json(data: Any, message: M) -> M:
    """Fill `message`, skipping keys that a later release added. A ValueError names the key."""
    try:
        json_format.ParseDict(_read(message.DESCRIPTOR, data), message, ignore_unknown_fields=True)
    except json_format.ParseError as error:
        *keys, problem = re.split(r"(?:^| field: )(?:Failed to parse )?", str(error))[1:]
        raise ValueError(f"{'.'.join(keys)}: {problem.rstrip('.')}") from error
    return message


def word(enum: Any, number: int) -> str:
    """The contract's word for a value of an enum, such as "timed-out"."""
    return _words(enum.DESCRIPTOR)[number]


@functools.cache
def _words(enum: Any) -> dict[int, str]:
    prefix = re.sub(r"(?<!^)(?=[A-Z])", "_", enum.name).upper() + "_"
    return {v.number: v.name.removeprefix(prefix).lower().replace("_", "-") for v in enum.values}


def _is_repeated(field: Any) -> bool:
    # protobuf 7 dropped `label`, and protobuf 5 lacks `is_repeated`.
    return bool(field.is_repeated if hasattr(field, "is_repeated") else field.label == 3)


def _is_map(field: Any) -> bool:
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def _write(field: Any, value: Any) -> Any:
    if field.type == FieldDescriptor.TYPE_MESSAGE:
        return to_json(value)
    if field.type == FieldDescriptor.TYPE_ENUM:
        return _words(field.enum_type)[value]
    if isinstance(value, float):
        return _rounded(value) if math.isfinite(value) else None
    return value


def _rounded(value: float) -> float:
    """A time keeps its milliseconds, and a learning rate its digits."""
    return round(value, 3) if abs(value) >= 100 else float(f"{value:.6g}")


def _read(descriptor: Any, data: Any, path: str = "") -> Any:
    """Protobuf's own mapping, whose parser then checks the types and the ranges."""
    if descriptor is Pair.DESCRIPTOR:
        _expect(isinstance(data, list) and len(data) == 2, path, "two GPU numbers", data)
        return {"a": data[0], "b": data[1]}
    _expect(isinstance(data, dict), path, "an object", data)
    result = {}
    for name, value in data.items():
        if (field := descriptor.fields_by_name.get(name)) is None or value is None:
            continue
        where = f"{path}.{name}" if path else name
        if _is_map(field):
            result[name] = value
        elif _is_repeated(field):
            _expect(isinstance(value, list), where, "a list", value)
            result[name] = [_read_value(field, v, f"{where}[{n}]") for n, v in enumerate(value)]
        else:
            result[name] = _read_value(field, value, where)
    return result


def _read_value(field: Any, value: Any, path: str) -> Any:
    if field.type == FieldDescriptor.TYPE_MESSAGE:
        return _read(field.message_type, value, path)
    if field.type == FieldDescriptor.TYPE_ENUM:
        # A later release may add words, which read as unknown; a known one spelled anew must not.
        _expect(re.fullmatch(r"[a-z][a-z0-9-]*", str(value)), path, "a lower-case word", value)
        return next((n for n, name in _words(field.enum_type).items() if name == value), 0)
    if field.cpp_type in (FieldDescriptor.CPPTYPE_DOUBLE, FieldDescriptor.CPPTYPE_FLOAT):
        finite = type(value) in (int, float) and abs(value) <= sys.float_info.max
        _expect(finite, path, "a finite number", value)
        if field.name.endswith("_at"):
            _expect(0 <= value < _LAST_TIME, path, "a Unix time in seconds", value)
    return value


def _expect(holds: object, path: str, wanted: str, value: Any) -> None:
    if not holds:
        raise ValueError(f"{path} should be {wanted}, not {reprlib.repr(value)}")
