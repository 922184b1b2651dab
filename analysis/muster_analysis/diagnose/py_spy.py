"""Dumps of `py-spy dump`: which process the others wait for."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from muster_analysis.findings import NOTE, WARNING, finding, frames
from muster_analysis.findings.lines import Text
from muster_proto.finding_pb2 import Finding, Frame
from muster_proto.util import text

TOOL = "py-spy dump"

_PROCESS = re.compile(r"\s*Process (\d{1,9}): (.*)")
_THREAD = re.compile(r'\s*Thread (\w{1,20}) \((?:idle|active)[^)]*\)(?:: "([^"]*)")?')
_FRAME = re.compile(r"\s*(\S+) \(([^()]+\.py):(\d{1,9})\)\s*$")
_RANK = re.compile(r"--(?:local[-_])?rank[= ](\d{1,6})")
_NO_RANK = {"_worker_loop", "launch_agent", "sigkill_handler", "simple_launcher"}
# Without --full-filenames a path is cut to its package, so these tell a library's frames.
_LIBRARY = re.compile(
    r"^(?:torch|multiprocessing|concurrent|accelerate|deepspeed|transformers|\w*lightning\w*)/"
    r"|^(?:threading|queue|selectors|socket|ssl|subprocess|runpy|contextlib)\.py"
)


@dataclass
class Dump:
    name: str
    rank: int | None = None
    # Of the main thread, innermost first.
    stack: list[Frame] = field(default_factory=list)

    @property
    def collective(self) -> str:
        calls = [f.function for f in self.stack if f.file.endswith("distributed_c10d.py")]
        return calls[-1] if calls else ""

    @property
    def waits(self) -> bool:
        """NCCL's calls return at once, so a rank also waits wherever it next needs its GPU."""
        inner = self.stack[0].function
        return bool(self.collective) or inner in ("synchronize", "_engine_run_backward", "backward")

    @property
    def in_loader(self) -> bool:
        return any(frame.file.endswith("dataloader.py") for frame in self.stack)

    @property
    def place(self) -> str:
        own = (f for f in self.stack if not (_LIBRARY.search(f.file) or frames.is_library(f.file)))
        doing = "its DataLoader" if self.in_loader else self.collective or self.stack[0].function
        return f"in {doing}{frames.at_frame(next(own, self.stack[0]))}"


def read_dumps(passage: Text) -> list[Dump]:
    dumps: list[Dump] = []
    headed = reading = False
    for line in passage.lines if "Thread " in passage.plain else ():
        if process := _PROCESS.match(line.body):
            rank = _RANK.search(process[2])
            dumps.append(Dump(f"process {process[1]}", int(rank[1]) if rank else None))
            headed, reading = True, False
        elif thread := _THREAD.match(line.body):
            reading = thread[2] == "MainThread" or (headed and not thread[2])
            if reading and not headed:
                dumps.append(Dump(f"thread {thread[1]}"))
            headed = headed and not reading
        elif reading and (frame := _FRAME.match(line.body)):
            dumps[-1].stack.append(Frame(function=frame[1], file=frame[2], line=int(frame[3])))
    return [d for d in dumps if d.stack and _NO_RANK.isdisjoint(f.function for f in d.stack)]


def findings(dumps: Sequence[Dump]) -> Iterator[Finding]:
    """A dump shows one moment, so it proves no hang, and these are warnings."""
    # A process that was dumped twice stands where it stood last.
    dumps = list({dump.name: dump for dump in dumps}.values())
    places: dict[str, list[Dump]] = {}
    for dump in dumps:
        places.setdefault(dump.place, []).append(dump)
    evidence = [f"{', '.join(d.name for d in there)}: {place}" for place, there in places.items()]
    apart = [dump for dump in dumps if not dump.waits]
    if len(apart) == len(dumps) and len(places) == 2:
        fewer, more = sorted(places.values(), key=len)
        apart = fewer if len(fewer) < len(more) and not more[0].in_loader else apart
    if 0 < len(apart) < len(dumps):
        # Beside a rank in its loader, one in the script's own code may only be waiting for its GPU.
        apart = [dump for dump in apart if dump.in_loader] or apart
        waiting = next(dump for dump in dumps if dump not in apart)
        summary = f"{apart[0].name} is {apart[0].place}, while others wait {waiting.place}"
        ranks = sorted({dump.rank for dump in apart if dump.rank is not None})
        remedy = "Dump it again. If it has not moved, that line is where the job hangs."
        yield finding("rank-stuck", WARNING, summary, remedy=remedy, ranks=ranks, evidence=evidence)
    elif len({dump.collective for dump in dumps} - {""}) > 1:
        summary = "the processes wait in different collectives"
        yield finding("collective-mismatch", WARNING, summary, evidence=evidence)
    elif len(dumps) > 1 and all(dump.collective for dump in dumps):
        summary = f"all {text.counted(len(dumps), 'dump')} wait in {dumps[0].collective}"
        found = finding("collective-stalled", WARNING, summary, evidence=evidence)
        found.remedy = f"If the job has more ranks, dump those. {found.remedy}"
        yield found
    elif dumps:
        summary = "these dumps do not show whom the job waits for"
        remedy = "Dump every rank, and give all the dumps together."
        yield finding("output-incomplete", NOTE, summary, remedy=remedy, evidence=evidence)
