"""All ranks' stacks as one tree, small enough to keep in a report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from muster_analysis.findings.frames import is_library
from muster_analysis.profiling.blame import BACKWARD_PASS, LOADER_WORKERS, SLOWER_RANKS, Blame
from muster_analysis.profiling.recordings import Place
from muster_proto.profile_pb2 import FlameBox

MAX_BOXES = 300
LEAST_SHARE = 0.002
# Of each run of a library's frames: the way in.
LIBRARY_FRAMES = 2

_WRAPPERS = ("_wrapped_call_impl", "_call_impl", "wrapper", "decorate_context", "inner")


@dataclass
class _Node:
    share: float = 0.0
    below: dict[Place, "_Node"] = field(default_factory=dict)


def boxes(blames: Sequence[Blame]) -> list[FlameBox]:
    root = _Node()
    for blame in blames:
        for (places, callee), share in blame.paths.items():
            node = root
            for place in _shown(places, callee):
                node = node.below.setdefault(place, _Node())
                node.share += share / len(blames)
    shares = sorted((node.share for _, _, node in _walk(root, 0, LEAST_SHARE)), reverse=True)
    kept = _walk(root, 0, shares[:MAX_BOXES][-1] if shares else 1)
    found = [FlameBox(depth=depth, frame=at.frame(), share=node.share) for depth, at, node in kept]
    return found[:MAX_BOXES]


def _shown(places: Sequence[Place], callee: str) -> Iterator[Place]:
    """A library's frames stand for their functions, and not for each of their lines."""
    run = 0
    for place in places:
        if place in (LOADER_WORKERS, SLOWER_RANKS, BACKWARD_PASS) or not is_library(place.file):
            run = 0
            yield place
        elif place.function not in _WRAPPERS and (run := run + 1) <= LIBRARY_FRAMES:
            yield Place(place.file, 0, place.function)
    if callee and not run:
        yield Place("<native>", 0, callee)


def _walk(node: _Node, depth: int, least: float) -> Iterator[tuple[int, Place, _Node]]:
    for place, inner in sorted(node.below.items()):
        if inner.share >= least:
            yield depth, place, inner
            yield from _walk(inner, depth + 1, least)
