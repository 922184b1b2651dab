"""What the benchmarks share. Each module's `measure()` returns (measure, target, measured) rows."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

Row = tuple[str, str, str]

MUSTER = str(Path(sys.executable).with_name("muster"))


@contextlib.contextmanager
def workplace() -> Iterator[Path]:
    """An empty folder that is also Muster's home, so that every cache starts cold."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def start(folder: Path, *arguments: object, stderr: int = subprocess.DEVNULL) -> subprocess.Popen:
    return subprocess.Popen(
        [MUSTER, *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"MUSTER_HOME": str(folder / "home")},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=stderr,
    )


def timed(folder: Path, *arguments: object, code: int = 0) -> float:
    began = time.perf_counter()
    if (got := start(folder, *arguments).wait()) != code:
        raise RuntimeError(f"muster {arguments} exited with {got}, not {code}")
    return time.perf_counter() - began


def write(path: Path, text: str) -> Path:
    path.write_text(textwrap.dedent(text))
    return path


def spread(values: Sequence[float], unit: str = "s", digits: int = 2) -> str:
    median, low, high = (f"{f(values):.{digits}f}" for f in (statistics.median, min, max))
    return f"{median} {unit} ({low} to {high}, n={len(values)})"
