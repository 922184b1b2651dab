"""A job's options. This one model gives the flags, their checks and the job's spec."""

import math
import re
import shlex
import signal
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from muster.spec.notify import Urls
from muster.spec.sweep import parse_sweep
from muster_analysis.findings.training_codes import STOPPABLE
from muster_proto.specs import MAX_METRIC_NAME, MAX_METRICS

# As --nproc-per-node, which only Muster gives: a rank for each usable GPU, or one if there is none.
RANK_PER_GPU = "usable"

_UNITS = {"d": 86400, "h": 3600, "m": 60, "min": 60, "s": 1}
_AMOUNT = r"(\d+(?:\.\d+)?) ?(min|[dhms])"
_QUOTED_WORD = re.compile(r"""(?:\\.|"[^"]*"|'[^']*'|\S)+""")


def parse_duration(value: object) -> float:
    """Seconds; infinity for "off"."""
    text = str(value).strip().lower()
    if text in ("off", "inf"):
        return math.inf
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    if re.fullmatch(f"(?:{_AMOUNT} ?)+", text):
        return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_AMOUNT, text))
    # As in Slurm: M:S, H:M:S, D-H, D-H:M and D-H:M:S.
    if match := re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9}(?::[0-5]?\d){0,2})", text):
        parts = [int(part) for part in match[2].split(":")]
        scales = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
        return int(match[1] or 0) * 86400.0 + sum(
            p * s for p, s in zip(parts, scales, strict=False)
        )
    raise ValueError(f"'{value}' is not a duration such as 90, 90s, 2h, 1:30:00, 1-12:00:00 or off")


def _not_zero(seconds: float) -> float:
    if seconds == 0:
        raise ValueError("0 would end the job at once; use 'off' for no limit")
    return seconds


def parse_range(value: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,6})(?::(\d{1,6}))?", value)
    if not match:
        raise ValueError(f"'{value}' is not a count such as 2, or a range such as 2:4")
    low, high = int(match[1]), int(match[2] or match[1])
    if low > high or low == 0 < high:
        raise ValueError(f"the range '{value}' must rise, from 1 or more")
    return low, high


def _check_gpus(value: str) -> str:
    if re.fullmatch(r"\d+(, ?\d+)+", value):
        raise ValueError(
            f"this is a count, not a list. To choose GPUs, set CUDA_VISIBLE_DEVICES={value} "
            f"and use --gpus {value.count(',') + 1}"
        )
    if value != "all":
        parse_range(value)
    return value


def _check_nnodes(value: str) -> str:
    if parse_range(value)[0] == 0:
        raise ValueError("a job needs at least one node")
    return value


def parse_size(value: object) -> int:
    """Bytes. Vendors' "24 GB" is 24 GiB, and so is a bare 24."""
    match = re.fullmatch(r"(\d{1,7}(?:\.\d+)?) ?(?:([gm])(?:i?b)?)?", str(value).strip().lower())
    if not match:
        raise ValueError(f"'{value}' is not a size such as 24G or 11000M")
    return int(float(match[1]) * (2**20 if match[2] == "m" else 2**30))


def _enough_memory(size: int) -> int:
    if size < 16 << 20:
        raise ValueError("no job can start in less than 16M")
    return size


def _listed(value: object) -> object:
    """One, or several with commas between them, or a list of either."""
    items = value if isinstance(value, list | tuple) else [value]
    return [part.strip() for item in items for part in str(item).split(",") if part.strip()]


def _words(value: object) -> object:
    if not isinstance(value, str):
        return value
    # Linux takes no longer argument, and shlex needs many seconds for one.
    if max(map(len, _QUOTED_WORD.findall(value)), default=0) > 128 << 10:
        raise ValueError("one argument is longer than 128 KiB")
    return shlex.split(value)


def _matching(pattern: str, wanted: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"'{value}' is not {wanted}")
        return value

    return AfterValidator(check)


def _check_signals(value: str) -> str:
    for name in value.split(","):
        if name.strip() not in signal.Signals.__members__:
            raise ValueError(f"'{name}' is not a signal such as SIGUSR1")
    return value


def _check_stoppable(codes: list[str]) -> list[str]:
    for code in codes:
        if code not in STOPPABLE:
            raise ValueError(f"'{code}' is none of the audit's findings: {', '.join(STOPPABLE)}")
    return sorted(set(codes))


def _check_metrics(names: list[str]) -> list[str]:
    for name in names:
        if len(name) > MAX_METRIC_NAME or not name.isprintable() or name[-1] in "=:" or "=" in name:
            raise ValueError(f"'{name[:80]}' is not a short name alone, such as val_acc")
    if len(unique := list(dict.fromkeys(names))) > MAX_METRICS:
        raise ValueError(f"at most {MAX_METRICS} can be followed, not {len(unique)}")
    return unique


def _parse_env(value: object) -> object:
    if isinstance(value, list | tuple):
        if bad := [entry for entry in value if not re.match(r"[^=\0]+=", str(entry))]:
            raise ValueError(f"'{bad[0]}' is not NAME=value")
        return dict(str(entry).split("=", 1) for entry in value)
    return value


Duration = Annotated[float, BeforeValidator(parse_duration)]
Limit = Annotated[Duration, AfterValidator(_not_zero)]
Streams = Annotated[
    str, _matching(r"[0-3]|\d+:[0-3](,\d+:[0-3])*", "0 to 3, or a list such as 0:1,1:2")
]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Names = Annotated[list[str], BeforeValidator(_listed)]


def _option(help: str, metavar: str = "", default: object = None) -> Any:
    return Field(default, description=help, title=metavar or None)


class TorchrunOptions(BaseModel):
    """torchrun's own, each of which a PET_* variable can set."""

    model_config = ConfigDict(
        extra="forbid", defer_build=True, coerce_numbers_to_str=True, hide_input_in_errors=True
    )

    nproc_per_node: (
        Annotated[str, _matching(r"[1-9]\d{0,3}|auto|cpu|gpu", "1 or more, auto, cpu or gpu")]
        | None
    ) = _option("Ranks on each node. Default: one for each GPU.", "N")
    nnodes: Annotated[str, AfterValidator(_check_nnodes)] = _option(
        "How many nodes: N or MIN:MAX.", "N", "1"
    )
    max_restarts: Count = _option("Restarts after a hang or a crash.", "N", 0)
    module: bool = _option("SCRIPT is a module, as for python -m.", default=False)
    no_python: bool = _option("SCRIPT is a program, run as it is.", default=False)
    shutdown_timeout: Duration | None = _option(
        "From SIGTERM to SIGKILL. Default: 30 s, or 2 s after a hang or a crash.", "TIME"
    )
    master_port: Annotated[int, Field(ge=0, le=65535)] | None = _option(
        "Used if it is free; by default Muster picks a port.", "PORT"
    )

    # torchrun gets these as they are.
    role: str | None = None
    log_dir: str | None = None
    redirects: Streams | None = None
    tee: Streams | None = None
    local_ranks_filter: Annotated[str, _matching(r"(\d+(,\d+)*)?", "a list such as 0,1")] | None = (
        None
    )
    rdzv_id: str | None = None
    monitor_interval: Annotated[float, Field(gt=0)] | None = None
    event_log_handler: str | None = None
    duplicate_stdout_filters: str | None = None
    duplicate_stderr_filters: str | None = None
    logs_specs: str | None = None
    numa_binding: Literal["node", "socket", "exclusive", "core-complex"] | None = None
    virtual_local_rank: bool = False

    # Muster arranges the rendezvous, the start and the signals itself.
    node_rank: Count = 0
    standalone: bool = False
    master_addr: str | None = None
    local_addr: str | None = None
    rdzv_backend: str | None = None
    rdzv_endpoint: str | None = None
    rdzv_conf: str | None = None
    start_method: Literal["spawn", "fork", "forkserver"] | None = None
    run_path: bool = False
    signals_to_handle: Annotated[str, AfterValidator(_check_signals)] | None = None


PASSED_TO_TORCHRUN = (
    "role", "log_dir", "redirects", "tee", "local_ranks_filter", "rdzv_id", "monitor_interval",
    "event_log_handler", "duplicate_stdout_filters", "duplicate_stderr_filters", "logs_specs",
    "numa_binding", "virtual_local_rank",
)  # fmt: skip


class JobOptions(TorchrunOptions):
    gpus: Annotated[str, AfterValidator(_check_gpus)] | None = _option(
        "How many GPUs: N, MIN:MAX or all. 0 runs on the CPU.", "N"
    )
    share_gpus: bool = _option("Accept GPUs that others are using, unprobed.", default=False)
    wait: bool = _option("Wait for busy GPUs to become free.", default=False)
    exec: bool = _option("SCRIPT is a command that starts its own ranks.", default=False)
    pass_local_rank: bool = _option("Add --local_rank=N to the script's arguments.", default=False)
    hang_timeout: Limit | None = _option(
        "Kill after waiting this long for an idle rank. Default: 120 s.", "TIME"
    )
    busy_timeout: Limit | None = _option(
        "The same for a busy rank. Default: 30 min, or the group's timeout if longer.", "TIME"
    )
    on_hang: Literal["kill", "warn"] = _option("With warn, no hang is killed.", "kill|warn", "kill")
    time: Limit | None = _option("Stop the job after it has run this long.", "TIME")
    env: Annotated[dict[str, str], BeforeValidator(_parse_env)] = _option(
        "Set a variable for the job. May be repeated.", "NAME=VALUE", {}
    )
    python: str | None = _option(
        "The job's interpreter. Default: the active environment's if it has torch.", "PATH"
    )
    image: Annotated[str, Field(min_length=1)] | None = _option(
        "Run in an Apptainer container of this .sif file or folder, with its Python.", "IMAGE"
    )
    name: str | None = _option("Default: the script's name.", "NAME")
    priority: Annotated[int, Field(gt=-(2**31), lt=2**31)] = _option(
        "Higher goes first in a queue.", "N", 0
    )
    no_preflight: bool = _option("Skip the probes and the rehearsal.", default=False)
    no_audit: bool = _option("Do not measure or check the training loop.", default=False)
    profile: bool = _option(
        "Show which lines take the time, once the job has warmed up.", default=False
    )
    stop_on: Annotated[Names, AfterValidator(_check_stoppable)] = _option(
        "Stop the job at this training finding, such as loss-not-finite. May be repeated.",
        "CODE",
        [],
    )
    metric: Annotated[Names, AfterValidator(_check_metrics)] = _option(
        "Follow a number that the script prints, as in val_acc=0.93. May be repeated.", "NAME", []
    )
    notify: Urls = _option(
        "Tell this Apprise URL of the job's first warning and its end. May be repeated. "
        "Default: `notify` in your config.yaml, which `off` turns off.",
        "URL",
        [],
    )

    @model_validator(mode="after")
    def _validate(self) -> "JobOptions":
        self.check_together()
        return self

    def check_together(self) -> None:
        for first, second in (
            ("module", "no_python"),
            ("exec", "module"),
            ("exec", "no_python"),
            ("exec", "pass_local_rank"),
            ("stop_on", "no_audit"),
            ("profile", "no_audit"),
        ):
            if getattr(self, first) and getattr(self, second):
                raise ValueError(f"{flag(first)} and {flag(second)} cannot be used together")
        if self.gpus == "0" and self.nproc_per_node == "gpu":
            raise ValueError("--nproc-per-node gpu needs GPUs, and --gpus 0 asks for none")


class RunOptions(JobOptions):
    node_rank: Count = _option("This node's number, from 0.", "I", 0)
    master_addr: str | None = _option("Node 0's name or address.", "HOST")
    rdzv_endpoint: str | None = _option("The same, if the nodes have no numbers.", "HOST:PORT")
    hosts: list[str] = _option("Start the job on these machines, over ssh.", "A,B", [])
    hostfile: str | None = _option("The same, with a machine on each line.", "FILE")
    join_timeout: Limit | None = _option(
        "How long nodes wait for each other. Default: 10 min, or 2 min if they start together.",
        "TIME",
    )


class QueueOptions(JobOptions):
    node_rank: Annotated[int, Field(ge=0, le=0)] = 0
    after: Names = _option(
        "Start only once these jobs have succeeded. `last` is your newest.", "JOB", []
    )
    gpu_model: str | None = _option("Only GPUs whose model's name holds this.", "TEXT")
    gpu_memory: Annotated[int, BeforeValidator(parse_size)] | None = _option(
        "Only GPUs with this much memory, such as 24G.", "SIZE"
    )
    cpus: Annotated[int, Field(ge=1, le=10_000)] | None = _option("Cores on each node.", "N")
    memory: Annotated[int, BeforeValidator(parse_size), AfterValidator(_enough_memory)] | None = (
        _option("Host memory on each node, such as 64G.", "SIZE")
    )
    gpu_share: (
        Annotated[int, BeforeValidator(parse_size), AfterValidator(_enough_memory)] | None
    ) = _option(
        "Only this much of one GPU's memory, such as 10G. Other such jobs may share the GPU.",
        "SIZE",
    )
    preemptible: bool = _option(
        "May be stopped and queued again for a job of higher priority.", default=False
    )
    node: Names = _option("Only these nodes.", "NAME", [])
    output: str | None = _option(
        "Append the whole output to this file. %j is the job's id.", "FILE"
    )
    workdir: str | None = _option("The folder to run in. Default: the current one.", "FOLDER")
    snapshot: bool = _option(
        "Run the code and its configuration as they are now, whatever is edited later.",
        default=False,
    )
    sweep: Annotated[dict[str, list[str]], BeforeValidator(parse_sweep)] = _option(
        "One job for each combination, with {NAME} replaced. 1..5 is a range. May be repeated. "
        "It implies --snapshot.",
        "NAME=A,B,C",
        {},
    )
    max_running: Annotated[int, Field(gt=0, lt=2**31)] | None = _option(
        "Run at most this many of the sweep's jobs at once.", "N"
    )

    def check_together(self) -> None:
        super().check_together()
        several = self.nproc_per_node in ("gpu", "auto", "cpu") or self.nnodes not in ("1", "1:1")
        if self.gpu_share and (several or self.gpus not in (None, "1", "1:1")):
            raise ValueError("--gpu-share is a part of one GPU, on one node")
        if self.gpu_share and self.share_gpus:
            raise ValueError("--gpu-share and --share-gpus cannot be used together")


class JobFile(QueueOptions):
    """A job for `muster submit`."""

    script: str = Field(
        description="The script; or with module, no_python or exec, what they name."
    )
    args: Annotated[list[str], BeforeValidator(_words)] = Field(
        [], description="The script's arguments."
    )


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")
