"""Reading a YAML file into a model, with errors that name the line.

Every scalar is read as text, and the model converts it. So `NCCL_P2P_DISABLE: 1`, `1:30:00` and
`off` mean what their author meant, and not what YAML 1.1 would make of them.
"""

import contextlib
import difflib
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import yaml

from muster_proto.util.decoding import decode
from muster_proto.util.files import FileError, read_whole

MAX_BYTES = 1 << 20
# Aliases can make a small file expand without limit.
MAX_VALUES = 50_000
MAX_TEXT = 4 * MAX_BYTES
MAX_DEPTH = 100

Model = TypeVar("Model", bound=pydantic.BaseModel)
Place = Sequence[str | int]

_MERGE = "tag:yaml.org,2002:merge"
_NULL = "tag:yaml.org,2002:null"


class YamlFile:
    def __init__(self, path: Path, *, may_be_empty: bool = False) -> None:
        self._path = path
        self._values = self._text = 0
        # Text pasted from a web page is indented with no-break spaces.
        content = decode(read_whole(path, MAX_BYTES)).replace("\u00a0", " ")
        self._check_size(content)
        try:
            self._root: Any = yaml.compose(content, yaml.SafeLoader)
            if self._root is None and may_be_empty:
                self._root = yaml.compose("{}", yaml.SafeLoader)
            if not isinstance(self._root, yaml.MappingNode):
                raise FileError(f"{path} must hold `key: value` lines, and holds none")
            self._data = self._plain(self._root)
        except yaml.MarkedYAMLError as error:
            line = (
                error.problem_mark or error.context_mark or yaml.Mark("", 0, 0, 0, None, 0)
            ).line
            problem = error.problem or ""
            hint = "; indent with spaces" if "\\t" in problem else ""
            raise FileError(
                f"{path}:{line + 1}: this is not valid YAML: {problem}{hint}"
            ) from error
        except (yaml.YAMLError, RecursionError) as error:
            raise FileError(f"{path} is not a YAML text file, or is nested too deeply") from error

    def read_as(self, model: type[Model]) -> Model:
        try:
            return model.model_validate(self._data)
        except pydantic.ValidationError as invalid:
            # A misspelt key is also a missing one, and the misspelling says more.
            errors = sorted(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
            raise self.error(errors[0]["loc"], explain(errors[0], model)) from invalid

    def error(self, place: Place, problem: str) -> FileError:
        node, line, names = self._root, self._root.start_mark.line, ""
        for step in place:
            if isinstance(node, yaml.MappingNode):
                for key, value in [pair for pair in node.value if pair[0].value == step]:
                    node, line, names = value, key.start_mark.line, f"{names}.{step}"
            elif isinstance(step, int) and isinstance(node, yaml.SequenceNode):
                node = node.value[step]
                line, names = node.start_mark.line, f"{names}[{step}]"
            elif isinstance(step, int) and getattr(node, "style", None) == "|":
                rows = [n for n, row in enumerate(node.value.splitlines()) if row.strip()]
                line = node.start_mark.line + 1 + rows[step]
        return FileError(f"{self._path}:{line + 1}: {names[1:]}{': ' if names else ''}{problem}")

    def _check_size(self, content: str) -> None:
        """With the quick parser. The slow one, whose errors are clearer, then reads the file."""
        nodes = depth = 0
        with contextlib.suppress(yaml.YAMLError):
            for event in yaml.parse(content, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
                nodes += isinstance(event, yaml.NodeEvent)
                depth += isinstance(event, yaml.CollectionStartEvent)
                depth -= isinstance(event, yaml.CollectionEndEvent)
                if nodes > MAX_VALUES:
                    raise FileError(f"{self._path} holds more than {MAX_VALUES} keys and values")
                if depth > MAX_DEPTH:
                    raise FileError(f"{self._path} is nested too deeply")

    def _plain(self, node: yaml.Node) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise FileError(f"{self._path} expands to more than {MAX_VALUES} values")
        if isinstance(node, yaml.SequenceNode):
            return [self._plain(item) for item in node.value]
        if not isinstance(node, yaml.MappingNode):
            self._text += len(node.value)
            if self._text > MAX_TEXT:
                raise FileError(f"{self._path} expands to more than {MAX_TEXT >> 20} MiB")
            return node.value
        if node.flow_style and len(node.value) == 1:
            key, value = node.value[0]
            if isinstance(key, yaml.ScalarNode) and value.end_mark.index == key.end_mark.index:
                return f"{{{key.value}}}"  # a sweep's {lr}, which YAML takes for a mapping
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            place = f"{self._path}:{key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise FileError(f"{place}: a key must be a word")
            if key.value in own:
                raise FileError(f"{place}: the key '{key.value}' appears twice; keep one")
            if key.tag == _MERGE and isinstance(value, yaml.MappingNode):
                merged |= self._plain(value)
            else:
                own[key.value] = None if value.tag == _NULL else self._plain(value)
        # A key with nothing after it is a key left out.
        return {key: value for key, value in (merged | own).items() if value is not None}


def explain(error: Any, model: type[pydantic.BaseModel]) -> str:
    """One of pydantic's errors, in plain words."""
    kind, last = error["type"], error["loc"][-1] if error["loc"] else ""
    if kind == "extra_forbidden":
        keys = sorted(set(_keys(model)) - {last})
        close = difflib.get_close_matches(str(last).lower(), keys, 1)
        return f"unknown key here; did you mean '{close[0]}'?" if close else "unknown key here"
    if kind == "missing":
        return f"the key '{last}' is missing"
    if kind == "union_tag_not_found":
        return f"the key {error['ctx']['discriminator']} is missing"
    if kind == "union_tag_invalid":
        return f"'{error['ctx']['tag']}' is not one of {error['ctx']['expected_tags']}"
    if kind == "value_error":
        return str(error["ctx"]["error"])
    wanted = error["msg"].removeprefix("Input ").partition(", unable")[0]
    return f"{error['input']!r:.60} {wanted[0].lower()}{wanted[1:]}"


def _keys(annotation: Any) -> Iterator[str]:
    if typing.get_origin(annotation) is None and hasattr(annotation, "model_fields"):
        for name, field in annotation.model_fields.items():
            yield name
            yield from _keys(field.annotation)
    for argument in typing.get_args(annotation):
        yield from _keys(argument)
