"""Finding the user's own code in stacks, and grouping the stacks of many ranks."""

import re
from collections.abc import Iterable, Sequence

from muster_proto.finding_pb2 import Frame, Site, Stack
from muster_proto.watch_pb2 import Failure

_INSTALLED = re.compile(r"/(?:site|dist)-packages/")
_PLUMBING = re.compile(
    r"^<|/lib(?:64)?/python\d[\d.t]*/(?!(?:site|dist)-packages/)|/muster_sentinel/"
    r"|-packages/torch/|/torch/(?:nn|distributed|autograd|utils)/"
    # What torch.compile generates, in its default cache or under a hashed name in any other.
    r"|/torchinductor_[^/]*/|/[a-z2-7]{2}/c[a-z2-7]{51}\.py$"
    r"|/bin/(?:accelerate|deepspeed|torchrun)$"
)


def is_library(file: str) -> bool:
    return bool(_INSTALLED.search(file) or _PLUMBING.search(file))


def user_frame(frames: Sequence[Frame]) -> Frame | None:
    """The innermost frame of the user's own. Their program may itself be an installed package."""
    inward = list(reversed(frames))
    own = (frame for frame in inward if not is_library(frame.file))
    installed = (frame for frame in inward if not _PLUMBING.search(frame.file))
    return next(own, None) or next(installed, None) or next(iter(inward), None)


def sites_of(rank: int, frames: Sequence[Frame]) -> list[Site]:
    frame = user_frame(frames)
    return [Site(rank=rank, file=frame.file, line=frame.line)] if frame else []


def at(frames: Sequence[Frame]) -> str:
    """Such as " at train.py:41", or nothing for an empty stack."""
    return at_frame(user_frame(frames) or Frame())


def at_frame(frame: Frame) -> str:
    return f" at {frame.file.rpartition('/')[2]}:{frame.line}" if frame.file else ""


def headline(failure: Failure) -> str:
    line = failure.message.partition("\n")[0].strip()
    return line if len(line) <= 200 else line[:197] + "..."


def grouped(stacks: Iterable[Stack]) -> list[Stack]:
    """One entry for each different stack, in order of first appearance."""
    merged: dict[object, Stack] = {}
    for stack in stacks:
        key = stack.label, tuple((frame.file, frame.line) for frame in stack.frames)
        entry = merged.setdefault(key, Stack(label=stack.label, frames=stack.frames))
        entry.ranks[:] = sorted({*entry.ranks, *stack.ranks})
    return list(merged.values())
