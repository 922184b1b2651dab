"""What may enter the queue, and the ways in which a request is refused."""

from muster_proto import job_pb2, specs
from muster_proto.job_pb2 import JobSpec
from muster_proto.state_pb2 import Job

# For each user, among the jobs that have not ended.
MAX_JOBS = 10_000
MAX_BYTES = 128 << 20


class Refused(Exception):
    """The request is at fault."""


class NeverFits(Refused):
    pass


class TooMany(Refused):
    pass


class NotFound(Refused):
    pass


class Quota:
    """What one owner has in the queue or running."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}
        self.bytes = 0

    def count(self, job: Job) -> None:
        if specs.has_ended(job.info):
            self.bytes -= self.sizes.pop(job.info.id, 0)
        elif job.info.id not in self.sizes:
            self.sizes[job.info.id] = job.spec.ByteSize()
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
    times = spec.hang_timeout_s, spec.busy_timeout_s, spec.time_limit_s, spec.shutdown_timeout_s
    if not all(seconds >= 0 for seconds in times) or spec.max_restarts < 0 or len(spec.after) > 100:
        raise Refused("a duration, --max-restarts or the number of --after jobs is out of range")
