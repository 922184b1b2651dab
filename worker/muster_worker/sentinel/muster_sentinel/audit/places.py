"""Finding the user's own line from inside a hook."""

from __future__ import annotations

import functools
import os
import sys
from types import FrameType
from typing import Any, Tuple

from ..main_thread import clean

Place = Tuple[str, int]

_SENTINEL = os.path.dirname(os.path.dirname(__file__))
_STDLIB = os.path.dirname(os.__file__)
_OWN, _INSTALLED, _PLUMBING = range(3)


@functools.lru_cache(maxsize=1024)
def _kind(file: str) -> int:
    torch = os.path.dirname(getattr(sys.modules.get("torch"), "__file__", None) or "/torch/")
    if file.startswith(("<", _SENTINEL, torch + os.sep)):
        return _PLUMBING
    if "-packages/" in file:
        return _INSTALLED
    return _PLUMBING if file.startswith(_STDLIB) else _OWN


def is_users(file: str) -> bool:
    return _kind(file) == _OWN


def user_place() -> Place:
    return user_place_in(sys._getframe(1))


def user_place_in(frame: FrameType | None) -> Place:
    """The innermost line of the user's own. Their program may itself be an installed package."""
    installed = "", 0
    while frame:
        kind = _kind(frame.f_code.co_filename)
        if kind == _OWN:
            return frame.f_code.co_filename, frame.f_lineno
        if kind == _INSTALLED and not installed[0]:
            installed = frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return installed


def user_stack() -> tuple[Place, ...]:
    frame: FrameType | None = sys._getframe(1)
    stack = []
    while frame:
        if _kind(frame.f_code.co_filename) != _PLUMBING:
            stack.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return tuple(stack)


def called_from(file: str, function: str) -> bool:
    """`file` is the end of a path."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not (
        frame.f_code.co_name == function and frame.f_code.co_filename.endswith(file)
    ):
        frame = frame.f_back
    return frame is not None


def caller_names(name: str) -> bool:
    """Whether the function that called into torch mentions this global or attribute."""
    frame: FrameType | None = sys._getframe(1)
    while frame and _kind(frame.f_code.co_filename) == _PLUMBING:
        frame = frame.f_back
    return frame is not None and name in frame.f_code.co_names


def calling_file() -> str:
    """The file that called the hooked function."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_SENTINEL):
        frame = frame.f_back
    return frame.f_code.co_filename


def describe(place: Place) -> dict[str, Any]:
    return {"file": clean(place[0][-400:]), "line": place[1] or 0}
