"""Everything that a set of saved files shows, taken together."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from muster_analysis.diagnose import (
    bandwidth,
    logs,
    nccl_tests,
    py_spy,
    simple_p2p,
    smi_table,
    topology,
)
from muster_analysis.diagnose.causes import explain
from muster_analysis.diagnose.machines import Described, describe
from muster_analysis.diagnose.passages import passages
from muster_analysis.diagnose.reading import Reading
from muster_analysis.diagnose.seen import MAX_KEPT
from muster_analysis.findings import NOTE, cause_first, finding, identity
from muster_proto.finding_pb2 import Finding

LANDMARKS = (
    logs.LANDMARKS
    | topology.LANDMARKS
    | bandwidth.LANDMARKS
    | simple_p2p.LANDMARKS
    | smi_table.LANDMARKS
)
# A job can print its machine's topology from every rank.
MAX_READINGS = 64


@dataclass
class Saved:
    """What one file holds. It can be several kinds of output at once."""

    name: str
    log: logs.Log
    readings: list[Reading] = field(default_factory=list)
    dumps: list[py_spy.Dump] = field(default_factory=list)
    # The tools whose output needs no other file to be judged, and what it shows, by identity.
    tools: set[str] = field(default_factory=set)
    shown: dict[str, Finding] = field(default_factory=dict)
    empty: bool = True
    # Why the rest of the file could not be read, if it could not.
    damage: str = ""

    @property
    def kinds(self) -> list[str]:
        log = self.log
        kinds = [*sorted(log.kinds), *dict.fromkeys(reading.tool for reading in self.readings)]
        kinds += [*sorted(self.tools), *([py_spy.TOOL] if self.dumps else [])]
        telling = log.failures or log.fallbacks or log.hints or log.xids or log.stops
        errors = log.consequences or log.cuda_errors or log.unknown.fatal or log.unknown.worrying
        return kinds or (["log"] if telling or errors or log.figures.spent_scale else [])


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]
    machines: list[Described]


def read(name: str, chunks: Iterable[bytes]) -> Saved:
    saved = Saved(name, logs.Log(name))
    for text in passages(chunks, LANDMARKS):
        saved.empty = saved.empty and not text.lines
        saved.log.read(text)
        for parse in (
            topology.read_topologies,
            bandwidth.read_bandwidths,
            simple_p2p.read_simple_p2p,
        ):
            for reading in parse(text, name):
                if len(saved.readings) < MAX_READINGS and reading not in saved.readings:
                    saved.readings.append(reading)
        saved.dumps += py_spy.read_dumps(text)[: MAX_KEPT - len(saved.dumps)]
        for tool, present, judge in (
            (smi_table.TOOL, smi_table.is_table, smi_table.findings),
            (nccl_tests.TOOL, nccl_tests.is_test, nccl_tests.findings),
        ):
            if present(text):
                saved.tools.add(tool)
                saved.shown |= {identity(found): found for found in judge(text, name)}
        del text  # or two passages would be in memory at once
    return saved


def diagnose(files: Sequence[Saved], gpus: int | None = None) -> Diagnosis:
    """`gpus` is the size of the job to plan for; without it, the usual sizes are planned."""
    from_logs = explain([file.log for file in files])
    machines = describe([r for file in files for r in file.readings], from_logs, gpus)
    findings = []
    for described in machines:
        for found in described.findings:
            if len(machines) > 1:
                found.evidence.append(f"From {', '.join(described.files)}.")
            findings.append(found)
    # simple_p2p names the pair, which the table's pattern for the same line cannot.
    if any(found.code == "p2p-corrupt" for found in findings):
        from_logs = [found for found in from_logs if found.code != "p2p-corrupt"]
    findings += [found for file in files for found in file.shown.values()]
    findings += py_spy.findings([dump for file in files for dump in file.dumps])
    if any(found.severity > NOTE for found in findings):
        from_logs = [f for f in from_logs if (f.code, f.severity) != ("unrecognised", NOTE)]
    findings += from_logs
    for file in files:
        if file.damage:
            findings.append(
                finding("output-incomplete", NOTE, f"the file {file.name} {file.damage}")
            )
        if not file.kinds:
            what = "there is no text" if file.empty else "Muster recognises nothing"
            findings.append(finding("unrecognised", NOTE, f"{what} in {file.name}"))
    return Diagnosis(cause_first(findings), [m for m in machines if m.machine.gpus])
