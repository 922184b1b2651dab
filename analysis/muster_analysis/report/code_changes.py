"""What differs between two jobs' snapshots."""

import difflib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from muster_proto.snapshot_pb2 import Manifest, SnapshotFile
from muster_proto.util import text

# Files past these are named, and their lines are not shown.
MOST_FILES, MOST_LINES, MOST_BYTES = 20, 200, 256 << 10

Sides = tuple[SnapshotFile | None, SnapshotFile | None]


@dataclass(frozen=True)
class FileChange:
    # Within the project.
    path: str
    # "added", "removed" or "changed", from A to B.
    change: str
    # A unified diff. Empty if the file is not text, or is past the limits.
    diff: list[str]


def differing(a: Manifest, b: Manifest) -> dict[str, Sides]:
    """By path within the project, so that two checkouts compare too. Python files come first."""
    old, new = _by_name(a), _by_name(b)
    names = sorted(old.keys() | new.keys(), key=lambda name: (not name.endswith(".py"), name))
    pairs = {name: (old.get(name), new.get(name)) for name in names}
    return {name: (x, y) for name, (x, y) in pairs.items() if _content(x) != _content(y)}


def blocks_to_show(files: Mapping[str, Sides]) -> list[bytes]:
    shown = itertools.islice(files.values(), MOST_FILES)
    return [file.blocks[0] for sides in shown for file in sides if file and len(file.blocks) == 1]


def changes(files: Mapping[str, Sides], blocks: Mapping[bytes, bytes]) -> list[FileChange]:
    found = []
    for name, (a, b) in files.items():
        old, new = _lines(a, blocks), _lines(b, blocks)
        diff = []
        if old is not None and new is not None:
            diff = list(difflib.unified_diff(old, new, lineterm="", n=2))[2:]
        if len(diff) > MOST_LINES:
            diff[MOST_LINES:] = [f"and {len(diff) - MOST_LINES} more lines"]
        change = "added" if a is None else "removed" if b is None else "changed"
        found.append(FileChange(name, change, [text.visible(line)[:500] for line in diff]))
    return found


def _by_name(manifest: Manifest) -> dict[str, SnapshotFile]:
    root = manifest.roots[0] + b"/"
    return {file.path.removeprefix(root).decode(errors="replace"): file for file in manifest.files}


def _content(file: SnapshotFile | None) -> object:
    return file and (list(file.blocks), file.link)


def _lines(file: SnapshotFile | None, blocks: Mapping[bytes, bytes]) -> list[str] | None:
    if file is None or not file.blocks:
        return [file.link.decode(errors="replace")] if file and file.link else []
    content = blocks.get(file.blocks[0]) if len(file.blocks) == 1 else None
    if content is None or len(content) > MOST_BYTES or b"\0" in content:
        return None
    return content.decode(errors="replace").splitlines()
