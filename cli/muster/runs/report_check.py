"""Whether a report's JSON makes sense, so that what shows a report can trust its shape."""

import functools
import json
import re
import sys
from typing import Any

from google.protobuf.descriptor import FieldDescriptor

from muster_proto.finding_pb2 import Pair
from muster_proto.job_pb2 import Report

# The pair matrix grows with the square of this.
MAX_GPUS = 256
# The year 5138, which every platform's calendar can still print.
_LAST_TIME = 1e11

_KINDS: dict[int, tuple[tuple[type, ...], str]] = {
    FieldDescriptor.CPPTYPE_BOOL: ((bool,), "true or false"),
    FieldDescriptor.CPPTYPE_STRING: ((str,), "text"),
    FieldDescriptor.CPPTYPE_ENUM: ((str,), "a lower-case word"),
    FieldDescriptor.CPPTYPE_DOUBLE: ((int, float), "a number"),
    FieldDescriptor.CPPTYPE_FLOAT: ((int, float), "a number"),
}


def check_report(data: dict[str, Any]) -> None:
    """Raises ValueError, which names the key. Keys that a later release added are skipped."""
    _check_message(Report.DESCRIPTOR, data, "")
    if (data["schema"] or 0) < 1:
        raise _wrong("schema", "1 or more", data["schema"])
    for key in ("id", "state"):
        if not (data["job"] or {}).get(key):
            raise ValueError(f"job.{key} is missing")
    attempts = data.get("attempts") or []
    for place, attempt in enumerate(attempts):
        if not attempt.get("nodes"):
            raise ValueError(f"attempts[{place}] has no node")
    for attempt in (*attempts, data.get("plan") or {}):
        for node in attempt.get("nodes") or []:
            if (gpus := len((node.get("machine") or {}).get("gpus") or [])) > MAX_GPUS:
                raise ValueError(f"a node has {gpus} GPUs")


@functools.cache
def _fields(descriptor: Any) -> dict[str, tuple[Any, type | None]]:
    """For each name, the field and the JSON type that holds its values, if it has several."""
    fields: dict[str, tuple[Any, type | None]] = {}
    for field in descriptor.fields:
        if field.message_type and field.message_type.GetOptions().map_entry:
            fields[field.name] = field.message_type.fields_by_name["value"], dict
        else:
            fields[field.name] = field, list if field.default_value == [] else None
    return fields


def _check_message(descriptor: Any, data: Any, path: str) -> None:
    if descriptor is Pair.DESCRIPTOR:
        if not (isinstance(data, list) and len(data) == 2):
            raise _wrong(path, "two GPU numbers", data)
        for field, value in zip(descriptor.fields, data, strict=True):
            _check_value(field, value, path)
        return
    if not isinstance(data, dict):
        raise _wrong(path, "an object", data)
    for name, (field, holder) in _fields(descriptor).items():
        if (value := data.get(name)) is None:
            continue
        where = f"{path}.{name}" if path else name
        if holder is None:
            _check_value(field, value, where)
        elif not isinstance(data[name], holder):
            raise _wrong(where, "a list" if holder is list else "an object", value)
        else:
            for key, item in value.items() if holder is dict else enumerate(value):
                _check_value(field, item, f"{where}[{key}]")


def _check_value(field: Any, value: Any, path: str) -> None:
    if field.message_type:
        _check_message(field.message_type, value, path)
        return
    types, wanted = _KINDS.get(field.cpp_type, ((int,), "a whole number"))
    if type(value) is float and value.is_integer():
        value = int(value) if types == (int,) else value  # some tools write 2 as 2.0
    if type(value) not in types:
        raise _wrong(path, wanted, value)
    # A later release may add words, which read as unknown; a known one spelled anew must not.
    if field.enum_type and not re.fullmatch(r"[a-z0-9-]+", value):
        raise _wrong(path, wanted, value)
    if type(value) in (int, float) and not abs(value) <= sys.float_info.max:
        raise _wrong(path, "a finite number", value)
    if field.name.endswith("_at") and not 0 <= value < _LAST_TIME:
        raise _wrong(path, "a Unix time in seconds", value)


def _wrong(path: str, wanted: str, value: Any) -> ValueError:
    nested: dict[type, str] = {list: "a list", dict: "an object"}
    shown = nested.get(type(value)) or json.dumps(value)
    return ValueError(f"{path} should be {wanted}, not {shown[:40]}{'...' * (len(shown) > 40)}")
