"""A job that holds GPUs and uses none of them."""

from muster_analysis.findings import ERROR, WARNING, finding
from muster_proto.finding_pb2 import Finding
from muster_proto.util import text

CODE = "gpu-idle"
# The warning comes after this part of the timeout, and the rest must pass after the warning.
WARN_AT = 0.5


def warning(idle_s: float, timeout_s: float) -> Finding:
    left = text.duration(timeout_s * (1 - WARN_AT))
    return finding(CODE, WARNING, f"{_unused(idle_s)}; it is ended if that goes on for {left} more")


def verdict(idle_s: float, timeout_s: float) -> Finding:
    summary = f"{_unused(idle_s)}, and the idle timeout is {text.duration(timeout_s)}"
    return finding(CODE, ERROR, summary, evidence=["Every reading showed a utilisation of 0%."])


def _unused(idle_s: float) -> str:
    return f"the job has used none of its GPUs for {text.duration(round(idle_s))}"
