"""Making findings, and putting them in order."""

from collections.abc import Iterable
from typing import Any

from muster_analysis.findings.codes import CODES
from muster_analysis.findings.kinds import Kind
from muster_proto import finding_pb2
from muster_proto.finding_pb2 import Finding, Pair, Severity
from muster_proto.util import text

NOTE = finding_pb2.SEVERITY_NOTE
WARNING = finding_pb2.SEVERITY_WARNING
ERROR = finding_pb2.SEVERITY_ERROR


def finding(
    code: str,
    severity: Severity.ValueType,
    summary: str = "",
    *,
    remedy: str = "",
    pairs: Iterable[tuple[int, int]] = (),
    **fields: Any,
) -> Finding:
    """A finding whose summary and remedy are the table's, unless better ones are given."""
    return Finding(
        code=code,
        severity=severity,
        summary=text.sentence(summary or CODES[code].meaning),
        remedy=remedy or CODES[code].remedy,
        pairs=[Pair(a=a, b=b) for a, b in sorted(pairs)],
        **fields,
    )


def identity(found: Finding, *, on_any_node: bool = False) -> str:
    """Equal for two findings of one thing, whatever their wording, numbers and ranks."""
    # A training finding spreads to more GPUs as more ranks show it.
    hardware = (
        []
        if found.code in CODES and CODES[found.code].kind is Kind.TRAINING
        else [*found.gpus, *((p.a, p.b) for p in found.pairs)]
    )
    return repr((found.code, "" if on_any_node else found.node, found.subject, *hardware))


def is_hardware(found: Finding) -> bool:
    return CODES[found.code].kind is Kind.HARDWARE


def gave_way(found: Finding) -> bool:
    """A preemption in Muster's own queue ends an attempt, and never a job."""
    return found.code == "preempted" and found.subject == "queue"


def cause_first(findings: Iterable[Finding]) -> list[Finding]:
    """Errors first, and among them broken hardware before what it broke; otherwise as found."""
    return sorted(findings, key=lambda f: (-f.severity, gave_way(f), not is_hardware(f)))
