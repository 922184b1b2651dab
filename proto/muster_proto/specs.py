"""The meaning of a job's fields."""

import math
import re
import signal
from collections.abc import Iterable

from muster_proto import job_pb2
from muster_proto.hardware_pb2 import Machine
from muster_proto.node_pb2 import Placement

MAX_SPEC_BYTES = 1 << 20
# For each user, among the jobs that have not ended.
MAX_JOBS = 10_000
MAX_METRICS, MAX_METRIC_NAME = 16, 60
MAX_NOTICE_URLS, MAX_NOTICE_URL = 8, 2000

# Beside a job's share of a GPU, for each of its ranks' CUDA contexts.
CONTEXT_BYTES = 512 << 20
# On one GPU.
MAX_SHARERS = 16
# The most that --shutdown-timeout can hold GPUs against an urgent job, or past a limit.
LONGEST_GRACE_S = 300.0

HANG_TIMEOUT_S = 120.0
BUSY_TIMEOUT_S = 1800.0
# From the end of a shell to SIGKILL for what it has left.
HANG_UP_GRACE_S = 5.0

# In a shell, for a `muster run` there: the UUIDs of the shell's GPUs, and on a simulated node its
# machine file and twin, as a JSON list.
SHELL_GPUS, SHELL_MACHINE = "MUSTER_SHELL_GPUS", "MUSTER_SHELL_MACHINE"

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# Schedulers warn with these, so that a script can save its state and go on.
WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
# One signal that comes by several ways, or to several nodes, does so within this time.
SAME_SIGNAL_S = 2.0

EXIT_CODES = {
    job_pb2.JOB_STATE_SUCCEEDED: 0,
    job_pb2.JOB_STATE_FAILED: 1,
    job_pb2.JOB_STATE_REJECTED: 3,
    job_pb2.JOB_STATE_HUNG: 4,
    job_pb2.JOB_STATE_TIMED_OUT: 5,
    job_pb2.JOB_STATE_CANCELLED: 7,
}


def has_ended(job: job_pb2.JobInfo) -> bool:
    return job.state in EXIT_CODES


def is_held(sweep: job_pb2.JobInfo) -> bool:
    """Whether nothing more happens in a sweep until its owner acts."""
    held = sweep.activity_kind == job_pb2.ACTIVITY_KIND_SWEEP_HELD
    return held and sweep.state == job_pb2.JOB_STATE_QUEUED


def exit_code(job: job_pb2.JobInfo) -> int:
    if is_held(job):
        return EXIT_CODES[job_pb2.JOB_STATE_FAILED]
    return 128 + job.signal if job.HasField("signal") else EXIT_CODES[job.state]


def share_bytes(spec: job_pb2.JobSpec) -> int:
    """The memory that the job is promised on a shared GPU, or zero if it takes whole ones."""
    contexts = max(spec.ranks_per_node, 1) * CONTEXT_BYTES
    return spec.gpu_share_bytes + contexts if spec.gpu_share_bytes else 0


def hang_timeout_s(spec: job_pb2.JobSpec) -> float:
    return spec.hang_timeout_s if spec.HasField("hang_timeout_s") else HANG_TIMEOUT_S


def wedged_timeout_s(spec: job_pb2.JobSpec) -> float:
    """How long a job waits for a node whose kernel answers and whose processes do not."""
    if spec.only_warn:
        return math.inf
    return spec.busy_timeout_s if spec.HasField("busy_timeout_s") else BUSY_TIMEOUT_S


def checked_notice_urls(urls: Iterable[str]) -> list[str]:
    """Each once. Raises ValueError, which quotes none."""
    if len(unique := list(dict.fromkeys(urls))) > MAX_NOTICE_URLS:
        raise ValueError(f"at most {MAX_NOTICE_URLS} URLs can be told, not {len(unique)}")
    for url in unique:
        if len(url) > MAX_NOTICE_URL:
            raise ValueError(f"a URL is longer than {MAX_NOTICE_URL} characters")
        if not (url.isprintable() and re.fullmatch(r"[A-Za-z0-9]{1,32}://\S*", url)):
            raise ValueError("give one Apprise URL, with no spaces, such as ntfys://HOST/TOPIC")
    return unique


def notice_service(url: str) -> str:
    """The only part of a checked URL that may be shown."""
    return url.partition("://")[0].lower()


def placement_env(placement: Placement) -> dict[str, str]:
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, placement.gpus))}
    order = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if placement.gpus else {}
    return visible | order | dict(placement.env)


def environment_of(spec: job_pb2.JobSpec) -> dict[str, str]:
    entries = (entry.decode(errors="surrogateescape").partition("=") for entry in spec.environment)
    return {name: value for name, _, value in entries}


def users_settings(spec: job_pb2.JobSpec, *machines: Machine) -> dict[str, str]:
    """The job's environment, over what NCCL's configuration files set on these nodes."""
    return {k: v for node in machines for k, v in node.nccl_conf.items()} | environment_of(spec)
