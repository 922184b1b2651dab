"""Which folder is a job's project, and which of its files a snapshot takes."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

import pathspec

from muster.errors import BadInput
from muster.spec import git
from muster_proto.util.decoding import decode
from muster_proto.util.files import FileError, read_whole
from muster_worker.sentinel.muster_sentinel.frozen import CONFIGURATION

IGNORE_FILE = ".musterignore"
# Outside git: the most that a file may have which is not certainly code.
SMALL_BYTES = 1 << 20
# A folder with more entries than this, and no Python file, is a data set.
DATA_SET_ENTRIES = 1000
MAX_SEARCHED = 200_000

_MARKERS = (IGNORE_FILE, "pyproject.toml", "setup.py")
_CODE = (".py", ".pyi", ".pyx", ".sh", ".bash", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh")
_NOT_THE_PROJECTS = {"__pycache__", "node_modules", "site-packages", "wandb", "mlruns"}
_ENVIRONMENTS = ("pyvenv.cfg", "conda-meta")


def repository_of(folder: str) -> str | None:
    """One that ignores the folder, as a repository of dotfiles does, is not its project."""
    top = git.top_folder(folder)
    return top if top and (top == folder or not git.is_ignored(folder)) else None


def root_of(folder: str, workdir: str) -> str:
    """Of the project that holds `folder`. Both are real paths."""
    if top := repository_of(folder):
        return top
    too_wide = {Path(os.path.realpath(os.path.expanduser("~"))), Path("/")}
    around = [each for each in (Path(folder), *Path(folder).parents) if each not in too_wide]
    marked = (each for each in around if any(os.path.exists(each / name) for name in _MARKERS))
    return str(next(marked, workdir if Path(workdir) in around else folder))


def files_of(root: str) -> Iterator[tuple[str, os.stat_result]]:
    """Files and symbolic links, by their whole paths."""
    lines = _patterns(os.path.join(root, IGNORE_FILE))
    try:
        rules = pathspec.GitIgnoreSpec.from_lines(lines)
    except ValueError as error:
        raise BadInput(f"{os.path.join(root, IGNORE_FILE)}: {error}") from error
    if repository_of(root) == root:
        return _listed_by_git(root, lines, rules)
    return _code_and_configuration(root, rules)


def _patterns(path: str) -> list[str]:
    if not os.path.lexists(path):
        return []
    try:
        content = decode(read_whole(path, SMALL_BYTES))
    except FileError as error:
        raise BadInput(str(error)) from error
    lines = (line.strip() for line in content.splitlines())
    return [line for line in lines if line and not line.startswith("#") and "\0" not in line]


def _listed_by_git(
    root: str, lines: list[str], rules: pathspec.GitIgnoreSpec
) -> Iterator[tuple[str, os.stat_result]]:
    if (names := git.files(root, lines)) is None:
        raise BadInput(f"git cannot list the files of {root}; see what `git status` says there")
    # git applies no pattern to a file that it tracks.
    for name in rules.match_files(names, negate=True) if lines else names:
        path = f"{root}/{name}".rstrip("/")
        if "/__pycache__/" in f"/{name}":
            continue  # each run rewrites it, which would make equal code look different
        try:
            found = os.lstat(path)
        except OSError:
            continue  # it is tracked, and has been removed or is out of reach
        if not stat.S_ISDIR(found.st_mode):
            yield path, found
        elif os.path.exists(f"{path}/.git") and not rules.match_file(f"{name.rstrip('/')}/"):
            inner = files_of(path)  # a submodule, or another repository
            yield from (file for file in inner if not rules.match_file(file[0][len(root) + 1 :]))


def _code_and_configuration(
    root: str, rules: pathspec.GitIgnoreSpec
) -> Iterator[tuple[str, os.stat_result]]:
    pending, searched = [root], 0
    while pending:
        folder = pending.pop()
        try:
            entries = list(os.scandir(folder))
        except OSError:
            continue  # what its user cannot list, the job cannot import
        names = [entry.name for entry in entries]
        is_data = len(names) > DATA_SET_ENTRIES and not any(n.endswith(".py") for n in names)
        if folder != root and (is_data or any(name in names for name in _ENVIRONMENTS)):
            continue
        if (searched := searched + len(entries)) > MAX_SEARCHED:
            raise BadInput(
                f"{root} holds over {MAX_SEARCHED:,} files, too many to search for code; "
                f"name its folders of data in {os.path.join(root, IGNORE_FILE)}"
            )
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            relative = os.path.relpath(entry.path, root) if rules.patterns else ""
            ignored = rules.check_file(relative + "/" * is_folder).include if relative else None
            with contextlib.suppress(OSError):  # it has gone meanwhile, or is out of reach
                if ignored or (ignored is None and not _is_the_projects(entry, is_folder)):
                    continue
                if is_folder:
                    pending.append(entry.path)
                else:
                    yield entry.path, entry.stat(follow_symlinks=False)


def _is_the_projects(entry: os.DirEntry[str], is_folder: bool) -> bool:
    if is_folder:
        return not entry.name.startswith(".") and entry.name not in _NOT_THE_PROJECTS
    if entry.name.endswith(_CODE) or entry.is_symlink():
        return True
    return entry.name.endswith(CONFIGURATION) and entry.stat().st_size <= SMALL_BYTES
