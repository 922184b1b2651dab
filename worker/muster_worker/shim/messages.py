"""What the worker and a shim tell each other. Each is one line of JSON.

Either may be of an earlier release than the other. So no key changes its meaning, and a new one is
optional.
"""

from typing import TYPE_CHECKING, Literal, TypedDict, Union, final

if TYPE_CHECKING:  # making these types would be a tenth of a shim's start
    from muster_worker.programs.messages import ProgramEvent


class Account(TypedDict):
    uid: int
    gid: int
    groups: list[int]


class Container(TypedDict):
    image: str
    # Of the host, beside the working folder.
    folders: list[str]
    gpus: bool


class Bounds(TypedDict):
    # Empty means every core.
    cores: list[int]
    # Without a cpuset the job starts on its cores, and could leave them.
    cpuset: bool
    # Zero means no limit.
    memory_bytes: int


class _Start(TypedDict):
    program: str
    python: str
    workdir: str
    env: dict[str, str]
    account: Account | None
    umask: int | None
    # A shim that loses its worker removes this folder.
    scratch: str
    folder: str
    logs: str
    attempt: int
    # Pass the output on to the shim's own.
    echo: bool
    # Once ordered, outlive the worker.
    detached: bool
    # A scheduler may signal all of the job's processes at once.
    scheduled: bool
    # For ranks that outlive a failure, and for SIGKILL to work.
    grace_s: float
    patience_s: float


class Start(_Start, total=False):
    """The first message on the socket. The second is the program's order."""

    # Then `python` is a path inside it.
    container: Container | None
    bounds: Bounds | None


# Requests, through the control pipe.


@final
class Stop(TypedDict):
    signal: int
    grace_s: float


@final
class Suspend(TypedDict):
    """SIGSTOP or SIGCONT, for every process."""

    signal: int


@final
class PassSignal(TypedDict):
    signal: int
    # Among all signals for the ranks, so that a second worker's repeat is known.
    place: int


@final
class Release(TypedDict):
    release: bool


Request = Stop | Suspend | PassSignal | Release


# Events, in the events file, among the program's.


class Stopping(TypedDict):
    event: Literal["stopping"]
    at: float
    # The ranks' processes that had exited by then.
    gone: list[int]


class Lost(TypedDict):
    """Output that could not be written."""

    path: str
    # Zero if it is not known.
    bytes: int
    reason: str


class OverMemory(TypedDict):
    limit_bytes: int
    peak_bytes: int | None


class _Ended(TypedDict):
    event: Literal["ended"]


class Ended(_Ended, total=False):
    """The last event. It has `error` if the program did not start or the shim was lost."""

    code: int | None
    # The end of each rank's output, and under "-1" of the launcher's.
    tails: dict[str, str]
    survivors: list[int]
    error: str
    lost: bool
    lost_output: list[Lost]
    over_memory: OverMemory | None
    # For the worker's log.
    warnings: list[str]


Event = Union["ProgramEvent", Stopping, Ended]
