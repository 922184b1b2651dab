"""Deciding which processes are ranks.

Every Python process of the job is armed, and most stay dormant: loader workers, compilers and
helpers. A process wakes if a launcher gave it a rank of its own, or when it joins a process group.
One that is below no rank also wakes when it trains, as under --exec with one device.
"""

from __future__ import annotations

import faulthandler
import functools
import gc
import importlib
import os
import sys

from . import DUMP_SIGNAL, FOLDER, GPU_SHARE, NO_AUDIT, OWNER, STREAMS, hide_from_warnings

TYPE_CHECKING = False  # importing typing would slow every process's start
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, Callable

    from .heartbeat import Sentinel

# "port:run id" of the store that Muster's torchrun hosts.
STORE = "MUSTER_STORE"
# A file that appears when Muster stops the job. Only for one that may start ranks of its own.
STOP_NOTICE = "MUSTER_STOPPING"

# The first optimiser imports the second.
_LARGE_IMPORTS = ("torch", "torch._dynamo")
_SIGTERM = 15
_USE_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"

_sentinel: Sentinel | None = None


def arm() -> None:
    if FOLDER not in os.environ:
        return
    os.register_at_fork(after_in_child=_forget)
    sys.meta_path.insert(
        0,
        _AfterImport(
            {
                "safetensors.torch": _hook_safetensors,
                "torch": _hook_training,
                "torch._dynamo": lambda _: None,
                "torch.accelerator.graphs": lambda module: _hook_graphs(module.Graph),
                "torch.autograd.profiler": lambda module: _profiling().hook_profiler(module),
                "torch.cuda.graphs": lambda module: _hook_graphs(module.CUDAGraph),
                "torch.distributed.distributed_c10d": _hook_c10d,
                "torch.distributed.rendezvous": _hook_rendezvous,
                "torch.multiprocessing": _hook_kill,
                "torch.multiprocessing.spawn": _hook_spawn,
                "torch.utils.data._utils.signal_handling": _hook_loaders,
            }
        ),
    )
    owner, _, identity = os.environ.get(OWNER, "").partition(":")
    rank = _given_rank()
    if rank.isdigit() and (identity != _identity() or owner == str(os.getpid())):
        _wake(int(rank))
        _safely(lambda: _take_streams(int(rank)))
    elif owner.isdigit():
        # A stuck loader worker's stack is part of its rank's verdict.
        dumps = os.open(f"{os.environ[FOLDER]}/{owner}.stacks", os.O_WRONLY | os.O_APPEND)
        faulthandler.register(DUMP_SIGNAL, dumps)


def _given_rank() -> str:
    # Lightning gives the ranks that it starts no RANK, and they may fail long before they join.
    first_node = "WORLD_SIZE" in os.environ and os.environ.get("NODE_RANK", "0") == "0"
    return os.environ.get("RANK", os.environ.get("LOCAL_RANK", "") if first_node else "")


def _identity() -> str:
    return f"{_given_rank()},{os.environ.get('TORCHELASTIC_ERROR_FILE', '')}"


def _forget() -> None:
    global _sentinel
    _sentinel = None
    if hooks := sys.modules.get(f"{__package__}.audit.hooks"):
        hooks.forget()


def _hook_training(torch: ModuleType) -> None:
    if GPU_SHARE in os.environ:
        _safely(lambda: importlib.import_module(".gpu_share", __package__).cap(torch))
    if NO_AUDIT not in os.environ:
        hooks = importlib.import_module(".audit.hooks", __package__)
        hooks.install(torch)
        if _sentinel:
            _sentinel.begin_audit()
        elif OWNER not in os.environ:
            node = os.environ.get("NODE_RANK", "")
            hooks.begin().on_training = lambda: _wake(int(node) if node.isdigit() else 0)


def _hook_safetensors(module: ModuleType) -> None:
    if hooks := sys.modules.get(f"{__package__}.audit.hooks"):
        hooks.hook_safetensors(module)


def _hook_loaders(signal_handling: ModuleType) -> None:
    if NO_AUDIT not in os.environ:
        _profiling().hook_loaders(signal_handling)


def _profiling() -> Any:
    return importlib.import_module(".profiling", __package__)


def _wake(rank: int) -> Sentinel:
    global _sentinel
    if _sentinel is None:
        heartbeat = importlib.import_module(".heartbeat", __package__)
        _sentinel = heartbeat.Sentinel(os.environ[FOLDER], rank)
        if f"{__package__}.audit.hooks" in sys.modules:
            _sentinel.begin_audit()
        _safely(lambda: _profiling().listen("rank"))
    # Every time, since a script may have set RANK itself, and its children inherit that.
    os.environ[OWNER] = f"{os.getpid()}:{_identity()}"
    return _sentinel


def _take_streams(rank: int) -> None:
    if STREAMS in os.environ:
        importlib.import_module(".streams", __package__).take_own(rank)


def _safely(action: Callable[[], object]) -> None:
    try:  # noqa: SIM105
        action()
    except Exception:
        pass


def _hook_c10d(c10d: Any) -> None:
    groups = importlib.import_module(".groups", __package__)
    init, destroy = c10d.init_process_group, c10d.destroy_process_group

    @functools.wraps(init)
    @hide_from_warnings
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        _safely(lambda: _wake(-1).joining(args, kwargs))
        result = init(*args, **kwargs)
        _safely(lambda: _wake(-1).joined(c10d.get_rank(), c10d.get_world_size()))
        _safely(lambda: _take_streams(c10d.get_rank()))
        return result

    @functools.wraps(destroy)
    @hide_from_warnings
    def destroy_process_group(group: Any = None) -> Any:
        if group is None or group is c10d.GroupMember.WORLD:
            caller = sys._getframe().f_back or sys._getframe()  # atexit calls it with none
            _safely(lambda: _sentinel.leaving(caller) if _sentinel else None)
        else:
            _safely(lambda: groups.destroyed.append(groups.describe(group)))
        return destroy(group)

    c10d.init_process_group, c10d.destroy_process_group = init_process_group, destroy_process_group
    make = c10d._new_process_group_helper

    @functools.wraps(make)
    def _new_process_group_helper(*args: Any, **kwargs: Any) -> Any:
        _safely(lambda: groups.note_making(make, args, kwargs))
        return make(*args, **kwargs)

    c10d._new_process_group_helper = _new_process_group_helper


def _hook_graphs(graph_class: type) -> None:
    importlib.import_module(".graphs", __package__).GRAPHS.hook(graph_class)


def _hook_rendezvous(rendezvous: Any) -> None:
    """Let rank 0 host the store when a script names a port of its own.

    torchrun tells its ranks that it hosts the store. It does so on a port that Muster picked, so
    at any other they would all wait for a server that nobody starts.
    """
    create = rendezvous._create_c10d_store

    @functools.wraps(create)
    def _create_c10d_store(hostname: str, port: int, *args: Any, **kwargs: Any) -> Any:
        hosted_port, _, run = os.environ.get(STORE, "").partition(":")
        ours = hosted_port and run == os.environ.get("TORCHELASTIC_RUN_ID")
        if not ours or hosted_port == str(port) or os.environ.get(_USE_AGENT_STORE) != "True":
            return create(hostname, port, *args, **kwargs)
        os.environ[_USE_AGENT_STORE] = "False"
        try:
            return create(hostname, port, *args, **kwargs)
        finally:
            os.environ[_USE_AGENT_STORE] = "True"

    rendezvous._create_c10d_store = _create_c10d_store


def _hook_kill(_: ModuleType) -> None:
    """Keep the job's own launcher from repeating the signal with which Muster stops the ranks.

    Launchers send SIGTERM to every rank once one has exited, in the middle of its checkpoint.
    """

    def guarded(send: Callable[[int, int], None], target_of: Callable[[int], int]) -> Any:
        @functools.wraps(send, assigned=("__name__", "__qualname__", "__doc__"))
        def guard(target: int, number: int) -> None:
            if number != _SIGTERM or not _is_being_stopped(target, target_of):
                send(target, number)

        guard.__module__ = "os"  # where pickle finds it
        return guard

    if STOP_NOTICE in os.environ:
        os.kill, os.killpg = guarded(os.kill, int), guarded(os.killpg, os.getpgid)


def _is_being_stopped(target: int, target_of: Callable[[int], int]) -> bool:
    """Whether the process or group holds another rank, which Muster has told to stop."""
    try:
        if target == target_of(os.getpid()) or not os.path.exists(os.environ[STOP_NOTICE]):
            return False
        record, folder = importlib.import_module(".record", __package__), os.environ[FOLDER]
        for pid in record.pids_in(folder):
            if os.path.exists(f"/proc/{pid}") and target_of(pid) == target:
                beat = record.read(f"{folder}/{pid}{record.SUFFIX}")
                if beat is None or b'"joining":true' in beat[1]:
                    return True
    except Exception:
        pass
    return False


def _hook_spawn(spawn: Any) -> None:
    """mp.spawn catches its children's exceptions, which would otherwise go unseen."""
    wrap = spawn._wrap

    @functools.wraps(wrap)
    def _wrap(function: Any, index: int, *rest: Any) -> Any:
        def run(*args: Any) -> None:
            _safely(lambda: _wake(index))
            try:
                function(*args)
            except Exception as error:
                _safely(functools.partial(_finish, error))
                raise
            _safely(functools.partial(_finish, None))

        return wrap(run, index, *rest)

    spawn._wrap = _wrap


def _finish(error: BaseException | None) -> None:
    if _sentinel:
        _sentinel.finish(error)


def _collect_again() -> None:
    # Makes the new objects old without visiting them, unless the script has frozen its own.
    # Python 3.12 freezes a few hundred by itself.
    if gc.get_freeze_count() < 1000:
        gc.freeze()
        gc.unfreeze()
    gc.enable()


class _AfterImport:
    """An import hook that lets the usual finders do the work, and then edits the module."""

    def __init__(self, hooks: dict[str, Callable[[ModuleType], None]]) -> None:
        self._hooks = hooks

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._hooks:
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                pause = module.__name__ in _LARGE_IMPORTS and gc.isenabled()
                if pause:
                    if module.__name__ != "torch":
                        gc.collect()  # the script's own garbage goes, as it would have meanwhile
                    gc.disable()  # an eighth of the import would go into finding no garbage
                try:
                    execute(module)
                finally:
                    if pause:
                        _collect_again()
                if module.__name__ == name:  # some loaders serve many modules
                    _safely(lambda: self._hooks[name](module))

            spec.loader.exec_module = exec_module
        return spec
