"""Just as much of torch as Muster's own programs use. Each rank is a new interpreter, with all.

torchrun needs torch's native store and no tensors. So the native library and torchrun's own modules
are the real ones, and the packages around them are entered without running their `__init__`. That
takes a quarter of the time. Probes and rehearsals need tensors, and leave out one module.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import importlib.util
import multiprocessing
import os
import runpy
import sys
from types import ModuleType
from typing import Any

# Set for a job whose torchrun needs the rest as well.
WHOLE_TORCH = "MUSTER_WHOLE_TORCH"
# Another release may use more, and find that out only when its ranks are running.
TESTED_RELEASES = ("2.13.",)

_META_KERNELS = "torch._meta_registrations"
_STORES = ("FileStore", "PrefixStore", "Store", "TCPStore")
_SPAWNING = (
    "ProcessContext", "ProcessExitedException", "ProcessRaisedException", "start_processes",
)  # fmt: skip


def is_tested() -> bool:
    """Whether it is that release, and no start-up hook has imported it already."""
    if "torch" in sys.modules:
        return False
    version = runpy.run_path(os.path.join(_folder(), "version.py"))["__version__"]
    return str(version).startswith(TESTED_RELEASES)


def load() -> None:
    """After a failure this process cannot import torch at all."""
    ctypes.CDLL(os.path.join(_folder(), "lib", "libtorch_global_deps.so"), ctypes.RTLD_GLOBAL)
    _enter("torch")
    native = importlib.import_module("torch._C")

    distributed = _enter("torch.distributed")
    native._c10d_init()
    for name in _STORES:
        setattr(distributed, name, getattr(native._distributed_c10d, name))

    processes = _enter("torch.multiprocessing")
    native._multiprocessing_init()
    spawn = importlib.import_module("torch.multiprocessing.spawn")
    for name in _SPAWNING:
        setattr(processes, name, getattr(spawn, name))
    processes.Queue, processes.SimpleQueue = multiprocessing.Queue, multiprocessing.SimpleQueue
    processes._set_thread_name = native._set_thread_name

    # torchrun asks only to choose a default NUMA binding, which is none either way.
    _enter("torch.cuda").is_available = lambda: False
    # For a count of ranks that is given as a kind of device, and Muster gives a number.
    _enter("torch.utils")
    _enter("torch.utils.backend_registration")._get_custom_mod_func = None
    _import_rendezvous_without_plugins()


def load_for_preflight() -> None:
    """All but the shapes of results for the meta device, which are a third of the import."""
    is_slim = False
    with contextlib.suppress(OSError, ImportError):  # the usual import says what is wrong
        is_slim = not os.environ.get(WHOLE_TORCH) and is_tested()
    if is_slim:
        # It stays empty: the real one can be imported only before those that it imports.
        sys.modules[_META_KERNELS] = ModuleType(_META_KERNELS)


def _import_rendezvous_without_plugins() -> None:
    """A plugin may import the rest of torch, and Muster uses only the static rendezvous."""
    metadata: Any = importlib.import_module("importlib.metadata")
    entry_points, metadata.entry_points = metadata.entry_points, lambda **_: ()
    importlib.import_module("torch.distributed.elastic.rendezvous")
    metadata.entry_points = entry_points


def _folder() -> str:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'torch'")
    return os.path.dirname(spec.origin)


def _enter(name: str) -> Any:
    spec = importlib.util.find_spec(name)
    assert spec is not None, name
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
    return module
