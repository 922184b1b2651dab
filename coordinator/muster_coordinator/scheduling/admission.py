"""What may enter the queue, and the ways in which a request is refused."""

import itertools
from collections.abc import Mapping

from muster_proto import job_pb2, snapshots, specs, sweeps
from muster_proto.job_pb2 import Grid, JobSpec
from muster_proto.snapshot_pb2 import Manifest
from muster_proto.state_pb2 import Job

# For each user, among the jobs that have not ended.
MAX_JOBS = specs.MAX_JOBS
MAX_BYTES = 128 << 20


class Refused(Exception):
    """The request is at fault."""


class NeverFits(Refused):
    pass


class TooMany(Refused):
    pass


class OverLimit(Refused):
    pass


class NotFound(Refused):
    pass


class Quota:
    """What one owner has in the queue or running."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}
        self.bytes = 0

    def count(self, job: Job, size: int) -> None:
        if specs.has_ended(job.info):
            self.bytes -= self.sizes.pop(job.info.id, 0)
        elif job.info.id not in self.sizes:
            self.sizes[job.info.id] = size
            self.bytes += self.sizes[job.info.id]


def check(spec: JobSpec, quota: Quota) -> None:
    jobs, size = len(quota.sizes), quota.bytes
    if spec.ByteSize() > specs.MAX_SPEC_BYTES:
        raise Refused(
            f"the job, with its environment, is larger than {specs.MAX_SPEC_BYTES >> 20} MiB"
        )
    if jobs >= MAX_JOBS or size + spec.ByteSize() > MAX_BYTES:
        raise TooMany(f"you have {jobs} jobs that have not ended, which is as many as one user may")
    if not (spec.command and spec.python.startswith("/") and spec.workdir.startswith(b"/")):
        raise Refused("a job needs a command, and whole paths for its interpreter and its folder")
    if any(b"\0" in item for item in (*spec.command, *spec.environment, spec.workdir, spec.output)):
        raise Refused("a path, an argument or a variable holds a NUL character")
    # A doctor's job could clear a quarantine that binds everyone.
    if spec.retest or spec.purpose not in (job_pb2.PURPOSE_RUN, job_pb2.PURPOSE_DRY_RUN):
        raise Refused("a queue takes only jobs that run")
    counts = spec.gpus.min, spec.gpus.max, spec.ranks_per_node, spec.min_nodes, spec.max_nodes
    fixed = spec.gpus.kind == job_pb2.GpuRequest.KIND_COUNT
    reversed_range = fixed and (spec.gpus.min > spec.gpus.max or spec.gpus.min == 0 < spec.gpus.max)
    unasked = spec.gpus.kind == job_pb2.GpuRequest.KIND_DEFAULT and spec.gpus.min < 1
    if not all(0 <= count <= 10_000 for count in counts) or reversed_range or unasked:
        raise Refused("a count of GPUs, ranks or nodes is out of range")
    if min(spec.cpus, spec.memory_bytes) < 0:
        raise Refused("--cpus and --memory cannot be negative")
    one_gpu = fixed and spec.gpus.max == 1 and max(spec.min_nodes, spec.max_nodes) <= 1
    if spec.gpu_share_bytes and not (
        0 < spec.gpu_share_bytes < 2**60 and one_gpu and not spec.share_gpus
    ):
        raise Refused("a share is of one GPU, on one node, that nobody outside the queue uses")
    times = spec.hang_timeout_s, spec.busy_timeout_s, spec.time_limit_s, spec.shutdown_timeout_s
    if not all(seconds >= 0 for seconds in times) or spec.max_restarts < 0 or len(spec.after) > 100:
        raise Refused("a duration, --max-restarts or the number of --after jobs is out of range")


def check_sweep(spec: JobSpec, template: sweeps.Template, grid: Grid, quota: Quota) -> None:
    """By arithmetic alone, before any of its jobs is made."""
    if fault := sweeps.fault_of(template, grid.parameters):
        raise Refused(fault)
    whole, jobs = sweeps.size(grid.parameters), len(quota.sizes)
    rising = all(a < b for a, b in itertools.pairwise([-1, *grid.only, whole]))
    if not rising or grid.max_running < 0:
        raise Refused("a sweep's --max-running, or its choice of combinations, is out of range")
    if jobs + (count := len(grid.only) or whole) > MAX_JOBS:
        raise TooMany(
            f"the sweep has {count:,} jobs and you have {jobs:,} that have not ended, "
            f"but one user may have {MAX_JOBS:,}"
        )
    longest = {one.name: max(len(v.encode()) for v in one.values) for one in grid.parameters}
    largest = spec.ByteSize() + sum(longest.get(name, 0) for name in (*template.uses, *longest))
    if largest > specs.MAX_SPEC_BYTES or quota.bytes + count * largest > MAX_BYTES:
        raise TooMany(
            f"the sweep's {count:,} jobs have up to {largest >> 10} KiB each, with their "
            f"environment, and one user's jobs may have {MAX_BYTES >> 20} MiB until they end"
        )


def check_snapshot(manifest: Manifest, sizes: Mapping[bytes, int]) -> None:
    """`sizes` has those of its blocks that have arrived."""
    blocks = [block for file in manifest.files for block in file.blocks]
    too_many = len(manifest.files) > snapshots.MAX_FILES or len(blocks) > 2 * snapshots.MAX_FILES
    if too_many or sum(sizes.get(block, 0) for block in blocks) > snapshots.MAX_BYTES:
        raise Refused(
            f"a snapshot may have {snapshots.MAX_FILES:,} files and {snapshots.MAX_BYTES >> 20} MiB"
        )
    if not all(map(snapshots.is_plain, (*manifest.roots, *(one.path for one in manifest.files)))):
        raise Refused("a snapshot's paths must be whole, with no . or .. in them")
