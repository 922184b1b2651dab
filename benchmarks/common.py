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

import psutil

Row = tuple[str, str, str]

# An installed Muster has its bytecode, as torch has. A checkout gets it from the first run.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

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
    return f"{median} {unit}".strip() + f" ({low} to {high}, n={len(values)})"


def _over_family(process: psutil.Process, read) -> float:
    total = read(process)
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += read(child)
    return total


def cpu_s(process: psutil.Process) -> float:
    """The first four times include those of children that have ended."""
    return _over_family(process, lambda member: sum(member.cpu_times()[:4]))


def megabytes(process: psutil.Process) -> float:
    return _over_family(process, lambda member: member.memory_info().rss) / 1e6
