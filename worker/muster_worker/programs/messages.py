"""What the programs are ordered to do, and what they say. Each is one line of JSON."""

from __future__ import annotations

from typing import Any, Literal, TypedDict, Union


class Order(TypedDict):
    # None removes a variable.
    env: dict[str, str | None]


class AccessOrder(Order):
    """Each path is empty if the job has none."""

    # The program may get its real order afterwards.
    is_question: bool
    script: str
    program: str
    writes: str
    torch_build: str
    # The file whose digest is wanted.
    watched: str


class PackedFile(TypedDict):
    path: str
    link: str
    executable: bool
    # The offset and the size of each, in the pack.
    blocks: list[tuple[int, int]]


class UnpackOrder(Order):
    pack: str
    # Each file goes to its whole path under this folder.
    copy: str
    files: list[PackedFile]
    workdir: str
    # Empty unless it starts a program, which may be a shell script.
    command: list[str]


class LaunchOrder(Order):
    arguments: list[str]
    # Goes before the PYTHONPATH that the program finds, which an image may have set.
    python_path: str
    rank_env: dict[str, str]
    store_variable: str
    streams_variable: str
    # The rest is for the shim: the file of --output, and whether the last descriptor is a beacon.
    output: str
    beacon: bool
    # Where a shim that loses its worker leaves the output, which nobody would upload.
    rescue: str


class DeviceOrder(TypedDict):
    simulation: dict[str, Any] | None
    gpus: list[dict[str, Any]]


class ProbeOrder(Order, DeviceOrder):
    # One GPU alone or a pair, by their places in `gpus`.
    checks: list[list[int]]
    # A pair of this machine has just hung for the whole of its deadline.
    has_hung: bool


class RehearsalOrder(Order, DeviceOrder):
    store: str
    address: tuple[str, int] | None
    first_rank: int
    world_size: int
    slowest_gbps: float
    # Each GPU is a world of its own, and sees no other.
    each_alone: bool


class _Started(TypedDict):
    """It comes with a descriptor for each of `streams`."""

    event: Literal["started"]
    rank: int
    pid: int
    streams: list[int]


class Started(_Started, total=False):
    # Those of them that carry what --tee copies from the rank's files.
    teed: list[int]


class Exited(TypedDict):
    event: Literal["exited"]
    rank: int
    code: int
    at: float


class Entered(TypedDict):
    """The program is in its container, where it is no child of the shim's."""

    event: Literal["entered"]
    pid: int


class Phase(TypedDict):
    event: Literal["phase"]
    rank: int
    name: str
    # None is start-up, which gets the long deadline.
    allow_s: float | None


class Loaded(TypedDict):
    """A rehearsal has imported torch, and waits for its order."""

    event: Literal["loaded"]


class Began(TypedDict):
    """A probe's next check."""

    event: Literal["began"]


class Opening(TypedDict):
    event: Literal["opening"]
    gpu: int


class Result(TypedDict):
    """Which of the kinds below it is follows from the program."""

    event: Literal["result"]


class AccessResult(Result):
    problem: str
    torch: str
    nccl_conf: dict[str, str]
    digest: str


class UnpackResult(Result):
    problem: str
    # Whether the node has the job's own folder.
    has_folder: bool
    command: list[str]


class ProbeResult(Result, total=False):
    advertised: bool
    host_gbps: list[float]
    direct_gbps: list[float]
    widths: list[int | None]
    # After a failure, `phase` and one of `wrong` and `error`.
    phase: str
    wrong: str
    error: str
    no_cuda: bool
    uncorrectable: bool


class RehearsalResult(Result, total=False):
    outcome: str
    detail: str
    bus_gbps: float


ProgramEvent = Union[Started, Exited, Entered, Phase, Loaded, Began, Opening, Result]
