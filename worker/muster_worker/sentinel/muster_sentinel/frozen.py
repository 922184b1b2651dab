"""Makes a process read code and configuration from its job's snapshot.

Every path stays what it would be without a snapshot: the working folder, `__file__`, `sys.path`
and those in tracebacks. So data is found, and outputs land, where they always do. Only the reading
of a file that the snapshot holds is turned to the copy, which has the whole path under its folder.
"""

from __future__ import annotations

import builtins
import io
import os
import sys
from importlib import machinery

TYPE_CHECKING = False  # importing typing would slow every process's start
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any, Callable

# "Unix time at which it was taken:the copy's folder".
SNAPSHOT = "MUSTER_SNAPSHOT"
# Any other file is data, such as a checkpoint that the next attempt must find as it is now.
CONFIGURATION = (
    ".yaml", ".yml", ".json", ".json5", ".jsonnet", ".toml", ".ini", ".cfg", ".conf", ".gin",
    ".args", ".env", ".txt", ".xml", ".j2", ".jinja",
)  # fmt: skip
FROZEN = (".py", *CONFIGURATION)

_RUNNER = os.path.join(os.path.dirname(__file__), "run_frozen.py")
_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)
_MAX_FOLDERS = 10_000

_open, _stat = io.open, os.stat
_taken_at, _, _copy = os.environ.get(SNAPSHOT, "").partition(":")
# Each folder's twin in the copy, or "" if it has none.
_twins: dict[str, str] = {}
_written: set[str] = set()


def install() -> None:
    """Does not return if the process's script is in the snapshot."""
    script = sys.argv[0] if getattr(sys, "argv", None) else ""
    if script not in ("", "-c", "-m", _RUNNER) and _kept(script):
        # The interpreter would open the script itself, where nothing can turn it to the copy.
        with _open("/proc/self/cmdline", "rb") as file:
            words = file.read().split(b"\0")[:-1]
        words.insert(len(words) - len(sys.argv), os.fsencode(_RUNNER))
        os.execv(sys.executable, words)
    _hook_imports()
    _hook_files()


def script_code(main: dict[str, Any]) -> CodeType:
    """Sets the process up as the interpreter does for a script."""
    del sys.argv[0]
    path = os.path.abspath(sys.argv[0])
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    main.update(
        __file__=path, __doc__=None, __loader__=machinery.SourceFileLoader("__main__", path)
    )
    with _open(_kept(path) or path, "rb") as file:
        return compile(file.read(), path, "exec", dont_inherit=True)


def _twin(folder: str) -> str:
    folder = folder if os.path.isabs(folder) else os.path.join(os.getcwd(), folder)
    twin = _twins.get(folder)
    if twin is None:
        if len(_twins) > _MAX_FOLDERS:
            _twins.clear()
        twin = _copy + os.path.realpath(folder)
        twin = _twins[folder] = twin if os.access(twin, os.F_OK) else ""
    return twin


def _in_copy(path: str) -> str:
    folder, name = os.path.split(path)
    twin = _twin(folder)
    return f"{twin}/{name}" if twin and os.access(f"{twin}/{name}", os.F_OK) else ""


def _kept(path: str) -> str:
    """The file to read in place of this one, if any."""
    kept = _in_copy(path)
    if not kept or kept in _written or os.path.isdir(kept):
        return ""
    try:
        return "" if _stat(_mark_of(kept)).st_mtime >= float(_taken_at) else kept
    except OSError:
        return kept


def _frozen_name(file: Any) -> str:
    path = os.fsdecode(file) if isinstance(file, (str, bytes, os.PathLike)) else ""
    return path if path.endswith(FROZEN) else ""


def _to_read(file: Any) -> str:
    path = _frozen_name(file)
    return path and _kept(path)


def _note_writing(file: Any) -> None:
    """It is an output, then. Other ranks, later attempts and later jobs learn so from a mark."""
    path = _frozen_name(file)
    kept = path and _in_copy(path)
    if kept and kept not in _written:
        _written.add(kept)
        try:
            os.makedirs(os.path.dirname(_mark_of(kept)), 0o700, exist_ok=True)
            _open(_mark_of(kept), "w").close()
        except OSError:
            pass  # the home is full or missing, and the job must go on


def _mark_of(kept: str) -> str:
    home = os.environ.get("MUSTER_HOME")
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.path.expanduser(f"{home}/cache" if home else f"{caches}/muster")
    return f"{folder}/written/" + kept[len(_copy) :].replace("/", "%")[-200:]


class _Finder(machinery.FileFinder):
    """For a folder that the snapshot has. It also finds modules that have since been removed."""

    def __init__(self, folder: str) -> None:
        twin = _twin(folder)
        if not (twin and os.path.isdir(twin)):
            raise ImportError("not in the snapshot")
        super().__init__(os.path.abspath(folder), *_LOADERS)
        self._in_twin = machinery.FileFinder(twin, _LOADERS[1])

    def find_spec(self, fullname: str, target: Any = None) -> machinery.ModuleSpec | None:
        live, kept = super().find_spec(fullname, target), self._in_twin.find_spec(fullname)
        # What is built, such as an extension, and what git ignores are taken as they are now.
        built = live and isinstance(live.loader, machinery.ExtensionFileLoader)
        if not kept or built or (live and not kept.origin):
            return live
        inside = len(self._in_twin.path)
        origin = self.path + kept.origin[inside:] if kept.origin else None
        loader = machinery.SourceFileLoader(fullname, origin) if origin else None
        spec = machinery.ModuleSpec(fullname, loader, origin=origin)
        spec.has_location = bool(origin)
        if kept.submodule_search_locations:
            folders = kept.submodule_search_locations
            spec.submodule_search_locations = [self.path + each[inside:] for each in folders]
        return spec


def _hook_imports() -> None:
    loader: Any = machinery.SourceFileLoader
    get_code, get_data = loader.get_code, loader.get_data

    def frozen_code(self: Any, fullname: str) -> Any:
        # With no bytecode, since what is cached beside the file belongs to the file as it is now.
        if _to_read(self.path):
            return self.source_to_code(self.get_data(self.path), self.path)
        return get_code(self, fullname)

    loader.get_code = frozen_code
    loader.get_data = lambda self, path: get_data(self, _to_read(path) or path)
    sys.path_hooks.insert(0, _Finder)
    sys.path_importer_cache.clear()


class _Builtin:
    """Like the function that it stands for, it does not become a method when a class holds it."""

    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        self.__wrapped__, self._call, self.__name__ = original, call, original.__name__
        # Where pickle will find it.
        self.__module__ = "io" if hasattr(io, original.__name__) else "os"

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._call(self.__wrapped__, *arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> str:
        return str(self.__name__)


def _opening(original: Any, file: Any, mode: str = "r", *more: Any, **options: Any) -> Any:
    if set(mode) & set("wax+"):
        _note_writing(file)
    elif kept := _to_read(file):
        options.pop("opener", None)  # pathlib's, before Python 3.10, ignores the name
        opened = original(kept, mode, *more, **options)
        # Loaders find a file's includes by its name.
        binary = getattr(opened, "buffer", opened)
        getattr(binary, "raw", binary).name = os.fspath(file)
        return opened
    return original(file, mode, *more, **options)


def _looking(original: Any, path: Any, **options: Any) -> Any:
    try:
        return original(path, **options)
    except FileNotFoundError:
        if options.get("dir_fd") is None and (kept := _to_read(path)):
            return original(kept)
        raise


def _renaming(original: Any, src: Any, dst: Any, **options: Any) -> None:
    original(src, dst, **options)
    if options.get("dst_dir_fd") is None:
        _note_writing(dst)


def _removing(original: Any, path: Any, **options: Any) -> None:
    if options.get("dir_fd") is None:  # rmtree's names are not in the working folder
        _note_writing(path)
    original(path, **options)


def _hook_files() -> None:
    calls: dict[Any, Callable[..., Any]] = {
        io.open: _opening,
        io.open_code: lambda original, path: original(_to_read(path) or path),
        os.stat: _looking,
        os.rename: _renaming,
        os.replace: _renaming,
        os.remove: _removing,
        os.unlink: _removing,
    }
    stand_ins = {id(original): _Builtin(original, call) for original, call in calls.items()}
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        able.update([stand_ins[id(original)] for original in calls if original in able])
    # These two keep the functions that they found, and a .pth file may have imported them.
    early = (
        sys.modules.get("tokenize"),
        getattr(sys.modules.get("pathlib"), "_NormalAccessor", None),
    )
    for holder in filter(None, (builtins, io, os, *early)):
        for name, value in list(vars(holder).items()):
            if id(value) in stand_ins:
                setattr(holder, name, stand_ins[id(value)])
