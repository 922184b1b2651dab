"""`with stopwatch.timed():` notes when a line began and ended, in a file for each rank."""

import contextlib
import functools
import os
import time


@functools.cache
def _notes():
    return open(f"timed.{os.environ['RANK']}", "w", buffering=1)


@contextlib.contextmanager
def timed():
    began = time.time()
    yield
    print(began, time.time(), file=_notes())
