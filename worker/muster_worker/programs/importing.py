"""Importing torch as quickly as it can be, since a job's start waits for it."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from typing import Iterator


@contextlib.contextmanager
def quickly(**settings: str) -> Iterator[None]:
    """The `settings` are variables for the import alone, unless the user has set them."""
    # numpy would start a spinning thread for each core.
    wanted = {"OPENBLAS_NUM_THREADS": "1", **settings}
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    gc.disable()  # the import makes no garbage, and looking for it costs an eighth of the time
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        for name in added:
            del os.environ[name]


@contextlib.contextmanager
def without(name: str) -> Iterator[None]:
    """As if a module that torch can do without were not installed."""
    hidden = sys.modules.setdefault(name, None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if hidden:
            del sys.modules[name]
