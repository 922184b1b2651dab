"""A sweep's combinations, and what each makes of the job's spec."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

from muster_proto.job_pb2 import JobSpec, Parameter

NAME = r"[A-Za-z_][A-Za-z0-9_.-]{0,59}"
MAX_PARAMETERS, MAX_VALUE = 32, 1000

# After a dollar sign, braces are Hydra's or a shell's.
_PLACEHOLDER = re.compile(rf"(?<!\$)\{{({NAME})\}}")
_ID = re.compile(r"s[1-9][0-9]{0,16}")


def is_sweep(job_id: str) -> bool:
    """A sweep's id is its first job's with an "s" before it."""
    return bool(_ID.fullmatch(job_id))


def size(parameters: Iterable[Parameter]) -> int:
    return math.prod(len(parameter.values) for parameter in parameters)


def combination(parameters: Sequence[Parameter], place: int) -> dict[str, str]:
    """The last parameter changes fastest, as in nested loops."""
    values = {}
    for parameter in reversed(parameters):
        place, index = divmod(place, len(parameter.values))
        values[parameter.name] = parameter.values[index]
    return dict(reversed(values.items()))


def filled(text: str, values: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), text)


def names_in(texts: Iterable[str]) -> set[str]:
    return {name for text in texts for name in _PLACEHOLDER.findall(text)}


def in_words(values: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


def member_name(name: str, values: Mapping[str, str]) -> str:
    """No two jobs of a sweep should pass for each other in a list."""
    return filled(name, values) if names_in([name]) & set(values) else f"{name} {in_words(values)}"


class Template:
    """A spec with placeholders in its arguments, name and output, and in the `variables`."""

    def __init__(self, spec: JobSpec, variables: Iterable[str]) -> None:
        self._spec, given = spec, {_encoded(name) for name in variables}
        places = [("command", n) for n in range(1, len(spec.command))] + [
            ("environment", n)
            for n, entry in enumerate(spec.environment)
            if entry.partition(b"=")[0] in given
        ]
        texts = {(field, n): _decoded(getattr(spec, field)[n]) for field, n in places}
        self._texts = {place: text for place, text in texts.items() if names_in([text])}
        self._output = _decoded(spec.output)
        # Each placeholder's name, as often as it occurs.
        self.uses = [
            name
            for text in (*self._texts.values(), spec.name, self._output)
            for name in _PLACEHOLDER.findall(text)
        ]

    def member(self, values: Mapping[str, str]) -> JobSpec:
        spec = JobSpec()
        spec.CopyFrom(self._spec)
        for (field, n), text in self._texts.items():
            getattr(spec, field)[n] = _encoded(filled(text, values))
        spec.name = member_name(spec.name, values)
        spec.output = _encoded(filled(self._output, values))
        return spec


def fault_of(template: Template, parameters: Sequence[Parameter]) -> str | None:
    """What is wrong with a sweep, if anything."""
    names = [parameter.name for parameter in parameters]
    if not 0 < len(set(names)) == len(names) <= MAX_PARAMETERS:
        return f"a sweep has 1 to {MAX_PARAMETERS} parameters, each with a name of its own"
    for one in parameters:
        if not re.fullmatch(NAME, one.name) or not one.values:
            return "each parameter of a sweep needs a name such as lr, and a value"
        if not all(len(value) <= MAX_VALUE and value.isprintable() for value in one.values):
            return f"a value of {one.name} is not one line of at most {MAX_VALUE} characters"
        if one.name not in template.uses:
            return (
                f"the parameter {one.name} is used nowhere, so its jobs would all be the same; "
                f"put {{{one.name}}} in the arguments, --env, --name or --output"
            )
    return None


def _decoded(word: bytes) -> str:
    return word.decode(errors="surrogateescape")


def _encoded(word: str) -> bytes:
    return word.encode(errors="surrogateescape")
