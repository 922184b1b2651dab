"""Saying what part of a job's output was not kept."""

from collections.abc import Iterable

from muster_analysis.findings import NOTE, WARNING, finding
from muster_proto.finding_pb2 import Finding
from muster_proto.watch_pb2 import LostOutput


def output_incomplete(lost: LostOutput, attempt: int) -> Finding:
    amount = f"{lost.bytes} bytes" if lost.bytes else "an unknown part"
    return finding(
        "output-incomplete",
        NOTE if lost.over_limit else WARNING,
        f"{amount} of the job's output did not reach {lost.path or 'its log'}: {lost.reason}",
        remedy="To keep all of a large output, write it to a file with --output or the shell's >."
        if lost.over_limit
        else "Make room there, or write elsewhere. The log and a file that you named are written "
        "apart, so the other may be whole.",
        subject=f"{attempt} {lost.over_limit} {lost.path}",
        attempt=attempt,
    )


def failed_writes(findings: Iterable[Finding]) -> list[Finding]:
    """Without the output that was only more than Muster keeps."""
    return [f for f in findings if f.code == "output-incomplete" and f.severity == WARNING]
