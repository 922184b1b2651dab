"""A job that the kernel killed at its own memory limit."""

from muster_analysis.findings import ERROR, finding
from muster_proto.finding_pb2 import Finding
from muster_proto.util import quantities
from muster_proto.watch_pb2 import OverMemory


def explain(over: OverMemory) -> Finding:
    """It blames no rank, since all are killed at once whichever took the last page."""
    peak = quantities.size(over.peak_bytes if over.HasField("peak_bytes") else None)
    return finding(
        "host-oom",
        ERROR,
        f"the job was killed at its limit of {quantities.size(over.limit_bytes)} of host memory "
        f"(its peak was {peak})",
        remedy="Ask for more with --memory, use fewer loader workers, or load less into each rank. "
        "Shared memory counts too.",
        evidence=["The job's own cgroup counted the kill. No other job was touched."],
    )
