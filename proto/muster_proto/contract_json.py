"""The contract's JSON, written from messages and read back into them.

It differs from protobuf's own mapping in three ways: enums are lower-case words ("timed-out"),
a pair is a list, and 64-bit numbers stay numbers.
"""

import functools
import math
import re
from typing import Any, TypeVar

from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from muster_proto.finding_pb2 import Pair

SCHEMA = 1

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
    """Fill `message`, skipping keys that a later release added. Raises ValueError."""
    try:
        json_format.ParseDict(_read(message.DESCRIPTOR, data), message, ignore_unknown_fields=True)
    except (json_format.ParseError, TypeError, AttributeError, IndexError, KeyError) as error:
        raise ValueError(str(error)) from error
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


def _read(descriptor: Any, data: Any) -> Any:
    if descriptor is Pair.DESCRIPTOR:
        return {"a": data[0], "b": data[1]}
    result = dict(data.items())
    for field in descriptor.fields:
        value = data.get(field.name)
        if value is not None and not _is_map(field):
            one = functools.partial(_read_value, field)
            result[field.name] = [one(v) for v in value] if _is_repeated(field) else one(value)
    return result


def _read_value(field: Any, value: Any) -> Any:
    if field.type == FieldDescriptor.TYPE_MESSAGE:
        return _read(field.message_type, value)
    if field.type == FieldDescriptor.TYPE_ENUM:
        return next((n for n, name in _words(field.enum_type).items() if name == value), 0)
    return value
