"""Reading a job's code and configuration into a snapshot."""

import collections
import contextlib
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass

from muster.errors import BadInput
from muster.spec import project
from muster.spec.provenance import script_of
from muster_proto import snapshots
from muster_proto.job_pb2 import JobSpec
from muster_proto.snapshot_pb2 import Manifest
from muster_proto.util.quantities import size
from muster_worker.sentinel.muster_sentinel.frozen import FROZEN

NAMED = 5


@dataclass(frozen=True)
class Snapshot:
    manifest: Manifest
    # By digest. They are kept, so that an edit during the upload changes nothing.
    blocks: dict[bytes, bytes]


def take(spec: JobSpec) -> Snapshot:
    """Raises BadInput, before any file is read if there is too much."""
    workdir, script = os.path.realpath(os.fsdecode(spec.workdir)), script_of(spec)
    home = os.path.dirname(os.path.realpath(script)) if script else workdir
    roots = [project.root_of(home, workdir)]
    if not _is_inside(workdir, roots) and (other := project.repository_of(workdir)):
        roots.append(other)
    files = {path: found for root in roots for path, found in project.files_of(root)}
    for path in (*filter(None, [script]), *_named_elsewhere(spec, workdir, roots)):
        files[_by_real_folder(path)] = os.stat(path)
    for path, found in files.items():
        # A link to code is frozen as the code. Any other, as to a data set, stays a link.
        if stat.S_ISLNK(found.st_mode) and path.endswith(FROZEN) and os.path.isfile(path):
            files[path] = os.stat(path)
    _check_size(files, roots[0])
    snapshot = Snapshot(Manifest(roots=map(os.fsencode, roots)), {})
    for path, found in sorted(files.items()):
        try:
            _add(snapshot, path, found.st_mode)
        except FileNotFoundError:
            continue  # such as an editor's, which has gone meanwhile
        except OSError as error:
            raise BadInput(
                f"cannot read {path} for the snapshot: {error.strerror}; "
                f"{project.IGNORE_FILE} can leave it out"
            ) from error
    return snapshot


def _add(snapshot: Snapshot, path: str, mode: int) -> None:
    name, digests = os.fsencode(path), []
    if stat.S_ISLNK(mode):
        snapshot.manifest.files.add(path=name, link=os.readlink(name))
    elif stat.S_ISREG(mode):
        with open(name, "rb", buffering=0) as file:
            content = file.readall()
        for start in range(0, len(content), snapshots.BLOCK_BYTES):
            block = content[start : start + snapshots.BLOCK_BYTES]
            digests.append(snapshots.digest(block))
            snapshot.blocks[digests[-1]] = block
        snapshot.manifest.files.add(path=name, blocks=digests, executable=bool(mode & 0o100))


def _named_elsewhere(spec: JobSpec, workdir: str, roots: list[str]) -> Iterator[str]:
    """Configuration files that the arguments name, and that belong to no project."""
    for word in map(os.fsdecode, spec.command[1:]):
        path = os.path.join(workdir, word.rpartition("=")[2])
        with contextlib.suppress(OSError):
            small = os.path.isfile(path) and os.path.getsize(path) <= project.SMALL_BYTES
            if small and path.endswith(FROZEN) and not _is_inside(_by_real_folder(path), roots):
                yield path


def _by_real_folder(path: str) -> str:
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def _is_inside(path: str, roots: list[str]) -> bool:
    return any(os.path.commonpath([path, root]) == root for root in roots)


def _check_size(files: dict[str, os.stat_result], root: str) -> None:
    total = sum(found.st_size for found in files.values())
    if total <= snapshots.MAX_BYTES and len(files) <= snapshots.MAX_FILES:
        return
    names = {path.removeprefix(f"{root}/"): found.st_size for path, found in files.items()}
    largest = collections.Counter(names).most_common(NAMED)
    lines = ["The largest files:", *(f"  {size(amount):>10}  {name}" for name, amount in largest)]
    if len(files) > snapshots.MAX_FILES:
        folders = collections.Counter(name.partition("/")[0] for name in names if "/" in name)
        lines += ["The fullest folders:"]
        lines += [f"  {count:>10,}  {name}/" for name, count in folders.most_common(NAMED)]
    raise BadInput(
        f"the snapshot would have {size(total)} in {len(files):,} files, and the limits are "
        f"{size(snapshots.MAX_BYTES)} and {snapshots.MAX_FILES:,} files. Name data and outputs in "
        f"{os.path.join(root, project.IGNORE_FILE)}; the job still finds them where they are.\n"
        + "\n".join(lines)
    )
