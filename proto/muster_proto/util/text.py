"""Small pieces of wording."""

import functools
import re
import signal
from collections.abc import Iterable, Mapping

from muster_proto.util import quantities

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
# These turn the text after them around, or break its line in some terminals.
_HIDDEN = "\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069"

# Of a wait or a limit, where a measurement's digits would be noise.
duration = functools.partial(quantities.seconds, rough=True)


def printable(text: str) -> str:
    """Text that cannot drive a terminal, and that protobuf accepts."""
    return _CONTROLS.sub("\ufffd", _ESCAPES.sub("", text.replace("\r\n", "\n").replace("\r", "\n")))


def uncoloured(text: str) -> str:
    return _ESCAPES.sub("", text)


def visible(text: str, also: str = "") -> str:
    r"""For showing: with characters that would rearrange the text spelt out, as in \u202e."""
    return printable(re.sub(f"[{_HIDDEN}{also}]", lambda hidden: ascii(hidden[0])[1:-1], text))


def one_line(text: str) -> str:
    """So that a name cannot pass for another line or row."""
    return visible(text, also="\n\r")


def spans(numbers: Iterable[int]) -> str:
    """Such as "0-3, 6, 7", so that 64 ranks read as easily as 2."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ", ".join(f"{r[0]}-{r[-1]}" if len(r) > 2 else ", ".join(map(str, r)) for r in runs)


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """Such as "rank 1" or "ranks 0-3"."""
    unique = set(numbers)
    return f"{noun}{'' if len(unique) == 1 else 's'} {spans(unique)}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", "?", "!")) else ".")


def signal_name(number: int) -> str:
    """Zero stands for one that is unknown."""
    other = f"signal {number}" if number else "a signal"
    return next((known.name for known in signal.Signals if known == number), other)


def settings(env: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in sorted(env.items()))
