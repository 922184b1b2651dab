"""From several tools' readings to a machine: its faults, its plans, and what stays unproven."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from muster_analysis.diagnose.reading import BANDWIDTH, PEER_ACCESS, SIMPLE, TOPOLOGY, Reading
from muster_analysis.findings import ERROR, NOTE, WARNING, finding, is_hardware
from muster_analysis.findings.known.gpus import P2P_CURE
from muster_analysis.planning import health
from muster_analysis.planning.plan import Shortage, make_plan
from muster_proto import hardware_pb2 as hw
from muster_proto.finding_pb2 import Finding, Pair
from muster_proto.job_pb2 import AttemptNode, GpuRequest, JobSpec
from muster_proto.links import FAULTY, ends
from muster_proto.util import text

# Where tools disagree the later wins: a fast copy does not excuse a wrong one.
_STATES = (
    hw.LINK_STATE_UNKNOWN,
    hw.LINK_STATE_GOOD,
    hw.LINK_STATE_SLOW,
    hw.LINK_STATE_HUNG,
    hw.LINK_STATE_CORRUPT,
)
_BUS = re.compile(r"\b([\da-f]{4}:[\da-f]{2}:[\da-f]{2})\b")


@dataclass
class Described:
    """A machine as saved output shows it."""

    machine: hw.Machine
    files: list[str]
    findings: list[Finding] = field(default_factory=list)
    plans: list[AttemptNode] = field(default_factory=list)
    # What the files cannot prove, a sentence each.
    unproven: list[str] = field(default_factory=list)


def describe(
    readings: Sequence[Reading], log_findings: Sequence[Finding], gpus: int | None
) -> list[Described]:
    """The machines, largest first. Findings that name a GPU's address gain its number."""
    groups: list[list[Reading]] = []
    for reading in sorted(readings, key=lambda r: (not r.counted, -len(r.gpus))):
        group = next((g for g in groups if all(_agree(known, reading) for known in g)), None)
        if group is None:
            groups.append(group := [])
        group.append(reading)
    # With several machines, nothing says whose kernel wrote a log.
    return [_describe(group, log_findings if len(groups) == 1 else (), gpus) for group in groups]


def _agree(known: Reading, new: Reading) -> bool:
    if known.counted and not (
        new.gpus.keys() == known.gpus.keys()
        if new.counted
        else new.gpus.keys() <= known.gpus.keys()
    ):
        return False
    paths = [(k.path, new.links[pair].path) for pair, k in known.links.items() if pair in new.links]
    buses = [(g.bus_id, new.gpus[i].bus_id) for i, g in known.gpus.items() if i in new.gpus]
    return not any(a and b and a != b for a, b in (*paths, *buses))


def _describe(group: list[Reading], log_findings: Sequence[Finding], gpus: int | None) -> Described:
    numbers = _smi_numbers(group)
    machine = _merged(group, numbers)
    described = Described(machine, list(dict.fromkeys(reading.file for reading in group)))
    stalls, suspects = _stalls(group, machine, numbers)
    described.findings = [*health.link_findings(machine), *stalls, *_gaps(group)]
    _mark_faulty_gpus(machine, log_findings)

    cautious = hw.Machine()
    cautious.CopyFrom(machine)
    for link in cautious.links:
        if ends(link) in suspects:
            link.state = hw.LINK_STATE_HUNG
    for count in [gpus] if gpus and machine.gpus else _usual_counts(machine):
        plan = make_plan(JobSpec(gpus=GpuRequest(min=count, max=count)), cautious)
        if isinstance(plan, Shortage):
            usable = _usable(machine)
            summary = f"--gpus asks for {count}, and the files show {usable} that can be used"
            remedy = "Ask for fewer."
            described.findings.append(finding("too-few-gpus", ERROR, summary, remedy=remedy))
        else:
            reason = plan.reason
            node = AttemptNode(gpus=plan.gpus, env=plan.env, ranks=plan.ranks, reason=reason)
            described.plans.append(node)
    described.unproven = list(_unproven(group, machine, numbers, bool(suspects)))
    return described


def _smi_numbers(group: list[Reading]) -> dict[int, int]:
    """CUDA puts the fastest GPU first, and nvidia-smi goes by address. Empty if unknown."""
    for reading in group:
        if reading.gpus and all(gpu.bus_id for gpu in reading.gpus.values()):
            by_address = sorted(reading.gpus, key=lambda index: reading.gpus[index].bus_id)
            return dict(zip(by_address, sorted(reading.gpus), strict=True))
    return {}


def _renumbered(reading: Reading, gpus: Iterable[int], numbers: dict[int, int]) -> list[int]:
    by_cuda = reading.tool in (BANDWIDTH, SIMPLE)
    return sorted(numbers.get(gpu, gpu) if by_cuda else gpu for gpu in gpus)


def _merged(group: list[Reading], numbers: dict[int, int]) -> hw.Machine:
    gpus: dict[int, hw.Gpu] = {}
    for reading in group:
        for old, gpu in reading.gpus.items():
            (index,) = _renumbered(reading, [old], numbers)
            gpus.setdefault(index, hw.Gpu()).MergeFrom(gpu)
            gpus[index].index = index
    links = {(a, b): hw.Link() for a, b in itertools.combinations(sorted(gpus), 2)}
    for reading in group:
        for pair, link in reading.links.items():
            a, b = _renumbered(reading, pair, numbers)
            milder, worse = sorted((links[a, b], link), key=lambda k: _STATES.index(k.state))
            links[a, b] = merged = hw.Link()
            merged.MergeFrom(milder)
            merged.MergeFrom(worse)
            if milder.advertised:
                merged.advertised = True
    for (a, b), link in links.items():
        link.pair.CopyFrom(Pair(a=a, b=b))
        if link.HasField("advertised") and not link.advertised and link.state not in FAULTY:
            link.state = hw.LINK_STATE_NOT_ADVERTISED
    return hw.Machine(gpus=[gpus[index] for index in sorted(gpus)], links=links.values())


def _stalls(
    group: list[Reading], machine: hw.Machine, numbers: dict[int, int]
) -> tuple[list[Finding], set[tuple[int, int]]]:
    """Mark the links that a stall convicts. Return the other stalls, and the pairs they suspect."""
    findings: list[Finding] = []
    suspects: set[tuple[int, int]] = set()
    for reading in group:
        if not (stall := reading.stall):
            continue
        pairs = [_renumbered(reading, pair, numbers) for pair in stall.suspects]
        links = [link for link in machine.links if list(ends(link)) in pairs]
        where = f'the output in {reading.file} ends at "{stall.last_line}"'
        # Pairs that crawl are the likely reason for a test that never ends.
        faulty = [link for link in links if link.state in FAULTY]
        stuck = [k for k in faulty if k.HasField("direct_gbps") and not k.direct_gbps]
        if faulty or (stall.direct and len(links) == 1):
            for link in stuck if faulty else links:
                link.state = max(link.state, hw.LINK_STATE_HUNG, key=_STATES.index)
                link.detail = link.detail or where
            summary = f"{where}: the test stalled there, unless the text was cut"
            remedy = "Do not wait for it. `muster doctor` tests every pair under a deadline."
            findings.append(finding("output-incomplete", NOTE, summary, remedy=remedy))
        elif links or stall.direct:
            suspects.update(map(ends, links))
            findings.append(
                finding(
                    "p2p-hang",
                    ERROR if stall.direct else WARNING,
                    f"the test stalled {'in' if stall.direct else 'after'} direct copies, "
                    "unless the text was cut, and its output does not say on which pair",
                    remedy="`muster doctor` finds the pair. Until then, set NCCL_P2P_DISABLE=1. "
                    + P2P_CURE,
                    evidence=[where],
                )
            )
        else:
            summary = f"{where}: the test stalled without using P2P, or the text was cut"
            findings.append(finding("output-incomplete", WARNING, summary))
    return findings, suspects


def _gaps(group: list[Reading]) -> Iterator[Finding]:
    gaps = (f"the output of {r.tool} in {r.file} {gap}" for r in group for gap in r.gaps)
    return (finding("output-incomplete", NOTE, summary) for summary in dict.fromkeys(gaps))


def _mark_faulty_gpus(machine: hw.Machine, log_findings: Iterable[Finding]) -> None:
    for found in log_findings:
        if found.severity == ERROR and is_hardware(found):
            addresses = _BUS.findall(" ".join(found.evidence).lower())
            for gpu in machine.gpus:
                if gpu.bus_id.removesuffix(".0") in addresses:
                    gpu.quarantine = f"the kernel's log shows {found.code}"
                    found.gpus.append(gpu.index)


def _usable(machine: hw.Machine) -> int:
    return sum(not health.fault_of(gpu) for gpu in machine.gpus)


def _usual_counts(machine: hw.Machine) -> list[int]:
    usable = _usable(machine)
    return [count for count in (2, 4, 8) if count < usable] + ([usable] if usable else [])


def _unproven(
    group: list[Reading], machine: hw.Machine, numbers: dict[int, int], cautious: bool
) -> Iterator[str]:
    tools = {reading.tool for reading in group}
    if machine.links:
        if cautious:
            yield "Which pair stalled. The plan treats every pair that offers P2P as faulty."
        if not tools & {BANDWIDTH, SIMPLE}:
            yield "That P2P works. A pair can be wired for it, advertise it, and still hang."
        if BANDWIDTH in tools:
            yield f"That copies arrive intact. {BANDWIDTH} never compares the bytes."
        if SIMPLE in tools:
            yield f"That any other pair works, or how fast. {SIMPLE} tries one, with no control."
        if TOPOLOGY not in tools:
            yield f"How the GPUs are wired, and so how much P2P can stay on. Add `{TOPOLOGY}`."
        if tools == {TOPOLOGY}:
            yield f"Which pairs offer P2P at all. Add `{PEER_ACCESS} r`."
        if tools & {BANDWIDTH, SIMPLE} and not numbers:
            yield "That CUDA numbered the GPUs as nvidia-smi does; with mixed models it may not."
    if moved := [f"{cuda} is GPU {smi}" for cuda, smi in sorted(numbers.items()) if cuda != smi]:
        yield (
            "That the test saw every GPU. They are numbered here by address, as nvidia-smi "
            f"does: CUDA's device {', '.join(moved)}."
        )
    which = "NCCL works on them, or that they are" if machine.links else "it is"
    yield text.sentence(f"that {which} healthy and free now. `muster doctor` tests that")
