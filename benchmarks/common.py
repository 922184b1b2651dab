"""What the benchmarks share. Each module's `measure()` returns a list of `Row`."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn

import psutil

# An installed Muster has its bytecode, as torch has. A checkout gets it from the first run.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

MUSTER = str(Path(sys.executable).with_name("muster"))


@dataclass(frozen=True)
class Figure:
    """`value` is held against the target, and `words` are printed."""

    # None if it cannot be measured on this machine, or is no single number.
    value: float | None
    unit: str
    words: str


@dataclass(frozen=True)
class Target:
    side: Literal["at most", "at least"]
    limit: float
    unit: str

    def met_by(self, value: float) -> bool:
        return value <= self.limit if self.side == "at most" else value >= self.limit

    def __str__(self) -> str:
        return f"{self.side} {self.limit:g} {self.unit}".strip()


@dataclass(frozen=True)
class Row:
    name: str
    target: Target | None
    measured: Figure

    def __post_init__(self) -> None:
        if self.target and self.target.unit != self.measured.unit:
            raise ValueError(f"{self.name}: {self.target} is not in {self.measured.unit!r}")

    @property
    def result(self) -> Literal["", "met", "MISSED", "not measured"]:
        if self.target is None:
            return ""
        if self.measured.value is None:
            return "not measured"
        return "met" if self.target.met_by(self.measured.value) else "MISSED"


def at_most(limit: float, unit: str = "s") -> Target:
    return Target("at most", limit, unit)


def at_least(limit: float, unit: str) -> Target:
    return Target("at least", limit, unit)


def single(value: float, unit: str = "s", digits: int = 2, note: str = "") -> Figure:
    words = f"{value:,.{digits}f} {unit}".strip()
    return Figure(value, unit, f"{words} ({note})" if note else words)


def spread(values: Sequence[float], unit: str = "s", digits: int = 2) -> Figure:
    """The median is what meets or misses a target."""
    note = f"{min(values):,.{digits}f} to {max(values):,.{digits}f}, n={len(values)}"
    return single(statistics.median(values), unit, digits, note)


def print_table(rows: Iterable[Row]) -> int:
    """Prints each row as it comes. Returns the exit status, which is 1 if a target was missed."""
    print("| Measure | Target | Measured: median (range) | Result |\n|---|---|---|---|")
    missed = []
    for row in rows:
        cells = row.name, str(row.target or ""), row.measured.words, row.result
        print(f"| {' | '.join(cells)} |", flush=True)
        if row.result == "MISSED":
            missed.append(row)
    for row in missed:
        print(f"Missed: {row.name}: {row.measured.words}, not {row.target}", file=sys.stderr)
    return int(bool(missed))


def run_part(*parts: Callable[..., Iterable[Row]]) -> NoReturn:
    """For `python benchmarks/NAME.py PART [NUMBER...]`."""
    named = {part.__name__: part for part in parts}
    if len(sys.argv) < 2 or sys.argv[1] not in named:
        sys.exit(f"Name a part: {', '.join(named)}.")
    sys.exit(print_table(named[sys.argv[1]](*map(int, sys.argv[2:]))))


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
