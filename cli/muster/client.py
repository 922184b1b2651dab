"""The Python client of a cluster."""

import contextlib
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import tenacity

from muster import places
from muster.errors import (
    BadInput,
    Denied,
    HungUp,
    MusterError,
    Rejected,
    Unauthenticated,
    Unreachable,
)
from muster_proto import (
    job_pb2,
    report_changes,
    service_pb2_grpc,
    sharing_pb2_grpc,
    shell_pb2_grpc,
    snapshots,
    specs,
    sweeps,
)
from muster_proto import service_pb2 as api
from muster_proto import sharing_pb2 as sharing
from muster_proto.event_pb2 import Event
from muster_proto.finding_pb2 import Stack
from muster_proto.job_pb2 import JobInfo, JobSpec, Member, Report
from muster_proto.live_pb2 import LookRequest, LookResponse, SearchRequest
from muster_proto.profile_pb2 import Profile
from muster_proto.rpc import channels
from muster_proto.rpc.channels import grpc
from muster_proto.rpc.tokens import BadToken, NoAnswer, Token, find_route
from muster_proto.service_pb2 import LogChunk, NodeInfo
from muster_proto.shell_pb2 import ShellRequest
from muster_proto.snapshot_pb2 import Manifest
from muster_proto.util import text

if TYPE_CHECKING:
    from muster.spec.submission import Submission

T = TypeVar("T")

CALL_S = 15.0
# For a few megabytes on a slow line.
UPLOAD_S = 120.0
# Longer than the coordinator waits for the ranks.
PROFILE_S = 600.0
# Long enough for a coordinator to restart.
SUBMIT_PATIENCE_S = 10.0
STREAM_PATIENCE_S = 600.0

_ERRORS: dict[grpc.StatusCode, type[MusterError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: BadInput,
    grpc.StatusCode.NOT_FOUND: BadInput,
    grpc.StatusCode.FAILED_PRECONDITION: Rejected,
    grpc.StatusCode.RESOURCE_EXHAUSTED: Rejected,
    grpc.StatusCode.UNAUTHENTICATED: Unauthenticated,
    grpc.StatusCode.PERMISSION_DENIED: Denied,
    grpc.StatusCode.INTERNAL: Unreachable,
    grpc.StatusCode.ABORTED: HungUp,
}


class Stub(
    service_pb2_grpc.JobsStub, service_pb2_grpc.ExperimentsStub, sharing_pb2_grpc.SharingStub
):
    def __init__(self, channel: grpc.Channel) -> None:
        for service in Stub.__bases__:
            vars(self).update(vars(service(channel)))


class _Interrupted(Unreachable):
    """The connection was lost, and the call may be tried again."""


_RETRYING = tenacity.Retrying(
    retry=tenacity.retry_if_exception_type(_Interrupted),
    wait=tenacity.wait_fixed(0.5),
    reraise=True,
)


def saved_token() -> str | None:
    path = places.token_file()
    try:
        return os.environ.get("MUSTER_TOKEN") or path.read_text(errors="replace")
    except FileNotFoundError:
        return None
    except OSError as error:
        raise Denied(f"cannot read your token in {path}: {error.strerror}") from error


class Client:
    """Does what the commands do. Failures raise a MusterError.

    Without a token it uses MUSTER_TOKEN, or the one that `muster login` saved.
    """

    def __init__(self, token: str | None = None, *, run_socket: str | None = None) -> None:
        """`run_socket` reaches the private coordinator of a `muster run` instead."""
        self._socket = run_socket
        self._channel: grpc.Channel | None = None
        self._stub: Stub | None = None
        if run_socket is None:
            if not (token := token or saved_token()):
                raise Denied("you are not logged in to a cluster; run `muster login`")
            try:
                self._token = Token.decode(token, "user")
            except BadToken as error:
                raise Denied(str(error)) from error

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._channel:
            self._channel.close()
            self._channel = self._stub = None

    def submit(self, script: str | os.PathLike[str], *args: object, **options: Any) -> str:
        """Queue a script or a spec file, and return the id. `options` has a spec's other keys."""
        from muster.spec.submission import submission_of

        command = [str(word) for word in (script, *args, *options.pop("args", ()))]
        return self.send(submission_of(command, _with_paths_as_text(options)))

    def rerun(self, job_id: str | int, *args: object, **options: Any) -> str:
        """Queue a job or a sweep again. `options` may have `failed` and `current_code` too."""
        return self.send(self.resubmission(job_id, list(map(str, args)), options))

    def resubmission(
        self,
        job_id: str | int,
        args: Sequence[str],
        options: dict[str, Any],
        note: Callable[[str], None] = lambda _: None,
    ) -> "Submission":
        from muster.spec.rerun import resubmission

        request, given = api.RecallRequest(job_id=str(job_id)), _with_paths_as_text(options)
        past = self._call(lambda jobs: jobs.Recall(request, timeout=CALL_S))
        current, failed = given.pop("current_code", False), given.pop("failed", False)
        report = self.status(job_id) if failed else None
        return resubmission(past, args, given, current_code=current, failed_in=report, note=note)

    def send(self, submission: "Submission", note: Callable[[str], None] = lambda _: None) -> str:
        if submission.snapshot:
            self._store(submission.snapshot.manifest, submission.snapshot.blocks)
        sent = self._send_sweep(submission) if submission.grid else self._send(submission.spec)
        if sent.time_limit_s and not submission.spec.HasField("time_limit_s"):
            note(f"with no --time, your limit of {text.duration(sent.time_limit_s)} applies")
        return sent.job_id

    def submit_spec(self, spec: JobSpec) -> str:
        return self._send(spec).job_id

    def _send_sweep(self, submission: "Submission") -> api.SubmitResponse:
        request = api.SubmitSweepRequest(
            spec=self._checked(submission.spec),
            variables=submission.variables,
            grid=submission.grid,
            request_key=uuid.uuid4().hex,
        )
        return self._insist(lambda jobs: jobs.SubmitSweep(request, timeout=CALL_S))

    def _send(self, spec: JobSpec) -> api.SubmitResponse:
        request = api.SubmitRequest(spec=self._checked(spec), request_key=uuid.uuid4().hex)
        return self._insist(lambda jobs: jobs.Submit(request, timeout=CALL_S))

    def named(self, job_id: str) -> str:
        """The id itself, or for `last` that of your newest job or sweep."""
        if job_id != "last":
            return text.printable(job_id)
        if not (newest := self.newest()):
            raise BadInput("you have submitted no job to this cluster yet")
        return newest.sweep or newest.id

    def hold(self, job_id: str | int) -> int:
        """Keep a queued job, or a sweep's, from starting. Returns how many that is."""
        request = sharing.HoldRequest(job_id=str(job_id))
        return self._call(lambda jobs: jobs.Hold(request, timeout=CALL_S)).jobs

    def release(self, job_id: str | int) -> None:
        """Undo `hold`, or else let a sweep go on whose first jobs all crashed."""
        request = sharing.HoldRequest(job_id=str(job_id), release=True)
        if self._call(lambda jobs: jobs.Hold(request, timeout=CALL_S)).jobs:
            return
        if not sweeps.is_sweep(request.job_id):
            raise BadInput(f"job {job_id} is not held")
        crashed = api.ReleaseRequest(sweep_id=request.job_id)
        self._call(lambda jobs: jobs.Release(crashed, timeout=CALL_S))

    def prioritise(self, job_id: str | int, priority: int) -> int:
        request = sharing.PrioritiseRequest(job_id=str(job_id), priority=priority)
        return self._call(lambda jobs: jobs.Prioritise(request, timeout=CALL_S)).jobs

    def limits(self) -> sharing.LimitTable:
        return self._call(lambda jobs: jobs.GetLimits(sharing.GetLimitsRequest(), timeout=CALL_S))

    def set_limits(self, user: str = "", **values: float | None) -> sharing.LimitTable:
        """With no user, the defaults. Infinity is no limit, and None forgets a value."""
        request = sharing.SetLimitsRequest(
            user=user,
            limits=sharing.Limits(**values),
            clear=[name for name, value in values.items() if value is None],
        )
        return self._call(lambda jobs: jobs.SetLimits(request, timeout=CALL_S))

    def usage(self, since: float = 0) -> sharing.AccountsResponse:
        """From this Unix time on. With none, `days` has only the latest."""
        from muster.spec import period

        days = period.days(since)
        request = sharing.AccountsRequest(since=since, day_starts=days.values())
        found = self._call(lambda jobs: jobs.Accounts(request, timeout=UPLOAD_S))
        for account, date in zip(found.days, days, strict=True):
            account.name = date
        return found

    def compare(
        self, *job_ids: str | int, metric: str = "loss", highest: bool = False
    ) -> list[Member]:
        """The jobs of sweeps, and single ones, best first."""
        from muster_analysis.report import ranking

        members = {m.id: m for job_id in job_ids for m in ranking.members_of(self.status(job_id))}
        return ranking.rank(members.values(), metric, highest=highest).members

    def snapshot(
        self, job_id: str | int, digests: Iterable[bytes] = ()
    ) -> tuple[Manifest, dict[bytes, bytes]]:
        """The list of a job's frozen files, and those of their blocks that `digests` names."""
        request = api.ReadSnapshotRequest(job_id=str(job_id), blocks=digests)
        first, *rest = self._call(lambda jobs: list(jobs.ReadSnapshot(request)))
        return first.manifest, {snapshots.digest(b): b for part in rest for b in part.blocks}

    def shell(
        self, *command: object, job: str | int | os.PathLike[str] = "", **options: Any
    ) -> int:
        """Run a shell or a command on this process's own streams, and return its exit code.

        It gets GPUs from the queue, or runs beside the `job`, which may also be a spec file.
        """
        from muster.spec.shell import shell_request

        words = list(map(str, command))
        return self.open_shell(shell_request(str(job), words, _with_paths_as_text(options)), words)

    def open_shell(
        self,
        request: ShellRequest,
        command: Sequence[str],
        tell: Callable[[Report], None] = lambda _: None,
    ) -> int:
        """If the shell is a job, `tell` gets its reports up to its start, and its last."""
        from muster.console.terminal import LocalTerminal, apart_from_signals

        if request.ByteSize() > specs.MAX_SPEC_BYTES:
            raise BadInput("the job, with its environment, is larger than 1 MiB")
        if request.job_id == "last":
            if not (newest := self.newest()):
                raise BadInput("you have submitted no job to this cluster yet")
            request.job_id = newest.id
        terminal, is_job = LocalTerminal(), request.HasField("spec")
        request.terminal.CopyFrom(terminal.options(command))

        def converse() -> tuple[str, int | None]:
            job_id = next(call).job_id
            for report in self.follow(job_id) if is_job else ():
                if not specs.has_ended(report.job):
                    tell(report)
                if report.job.HasField("started_at"):
                    break
            return job_id, terminal.show(call)

        with self._connected(), contextlib.closing(terminal):
            assert self._channel
            call = shell_pb2_grpc.ShellsStub(self._channel).Open(terminal.requests(request))
            try:
                job_id, code = apart_from_signals(converse)
            finally:
                call.cancel()
        if is_job:
            tell(report := self.wait(job_id))
            if report.job.state not in (job_pb2.JOB_STATE_SUCCEEDED, job_pb2.JOB_STATE_FAILED):
                return specs.exit_code(report.job)
        if code is None:
            raise HungUp(f"job {job_id} gave no terminal; `muster status {job_id}` says why")
        return code

    def jobs(
        self,
        *,
        ended: bool = False,
        mine: bool = False,
        limit: int | None = None,
        fold_sweeps: bool = False,
    ) -> list[JobInfo]:
        """Jobs that have not ended, or with `ended` those that have. Newest first."""
        found: list[JobInfo] = []
        request = api.ListRequest(ended=ended, mine=mine, limit=min(limit or 1000, 1000))
        request.fold_sweeps = fold_sweeps
        while limit is None or len(found) < limit:
            page = self._call(lambda jobs: jobs.List(request, timeout=CALL_S)).jobs
            found += page
            if len(page) < request.limit:
                break
            request.before = page[-1].id
        return found[:limit]

    def newest(self) -> JobInfo | None:
        """The job that you submitted last. If it is one of a sweep's, its `sweep` says which."""
        mine = [
            job for ended in (False, True) for job in self.jobs(ended=ended, mine=True, limit=1)
        ]
        return max(mine, key=lambda job: int(job.id), default=None)

    def search(self, request: SearchRequest) -> list[JobInfo]:
        """One page of the jobs that match, newest first."""
        return list(self._call(lambda jobs: jobs.Search(request, timeout=CALL_S)).jobs)

    def look(
        self,
        job_id: str | int = "",
        *,
        nodes: bool = False,
        ranks: bool = False,
        timeout_s: float = CALL_S,
    ) -> LookResponse:
        """How the jobs that have not ended stand now, or one job with its ranks and curves."""
        request = LookRequest(job_id=str(job_id), nodes=nodes, ranks=ranks)
        return self._call(lambda jobs: jobs.Look(request, timeout=timeout_s))

    def status(self, job_id: str | int) -> Report:
        request = api.FollowRequest(job_id=str(job_id))

        def first(jobs: Stub) -> Report:
            call = jobs.Follow(request, timeout=CALL_S)
            try:
                return next(iter(call)).report
            finally:
                call.cancel()

        return self._call(first)

    def follow(self, job_id: str | int) -> Iterator[Report]:
        """The report now and after each change, until the job ends."""
        request = api.FollowRequest(job_id=str(job_id), changes_only=True)
        return report_changes.reports(self._stream(lambda jobs: jobs.Follow(request)))

    def events(self) -> Iterator[Event]:
        """What happens to jobs and nodes from the first `next` on. It never ends.

        Events between a restart of the coordinator and the new connection are not lost. Those
        from just before the restart may be, and are still in each job's report.
        """
        request = api.EventsRequest()
        for response in self._stream(lambda jobs: jobs.Events(request)):
            request.cursor = response.cursor
            yield from response.events

    def wait(self, job_id: str | int) -> Report:
        """The last report. A sweep's comes also once it is held, with nothing running."""
        for report in self.follow(job_id):  # noqa: B007
            pass
        return report

    def logs(
        self, job_id: str | int, *, follow: bool = False, rank: int | None = None
    ) -> Iterator[LogChunk]:
        """The job's output. After a lost connection it goes on from where it was."""
        pages = self.log_pages(job_id, follow=follow, rank=rank)
        return (chunk for page in pages for chunk in page.chunks)

    def log_pages(
        self, job_id: str | int, *, follow: bool = False, rank: int | None = None, cursor: int = 0
    ) -> Iterator[api.LogsResponse]:
        """The same, with a cursor after each page, from which a later call can go on."""
        request = api.LogsRequest(job_id=str(job_id), follow=follow, rank=rank, cursor=cursor)
        for response in self._stream(lambda jobs: jobs.Logs(request)):
            request.cursor = response.cursor
            yield response

    def log_tail(self, job_id: str | int, size: int) -> int:
        """A cursor for `log_pages` from which about the last `size` bytes follow."""
        request = api.LogTailRequest(job_id=str(job_id), bytes=size)
        return self._call(lambda jobs: jobs.LogTail(request, timeout=CALL_S)).cursor

    def cancel(self, job_id: str | int) -> None:
        """Asking a second time ends the grace period."""
        self._call(lambda jobs: jobs.Cancel(api.CancelRequest(job_id=str(job_id)), timeout=CALL_S))

    def signal(self, job_id: str | int, number: int) -> None:
        request = api.SignalRequest(job_id=str(job_id), signal=number)
        self._call(lambda jobs: jobs.Signal(request, timeout=CALL_S))

    def stacks(self, job_id: str | int) -> list[Stack]:
        request = api.StacksRequest(job_id=str(job_id))
        return list(self._call(lambda jobs: jobs.Stacks(request, timeout=CALL_S)).stacks)

    def profile(
        self,
        job_id: str | int,
        *,
        steps: int | None = None,
        trace: str | os.PathLike[str] | None = None,
    ) -> Profile:
        """Look at a running job's next steps. `trace` is a .json file to write for Perfetto."""
        from muster import traces

        if trace:
            traces.check_destination(Path(trace))
        request = api.TakeProfileRequest(
            job_id=str(job_id), steps=steps or 0, recordings=bool(trace)
        )
        first, *rest = self._call(lambda jobs: list(jobs.TakeProfile(request, timeout=PROFILE_S)))
        if trace:
            traces.write(Path(trace), [response.recording for response in rest])
        return first.profile

    def nodes(self) -> list[NodeInfo]:
        found: list[NodeInfo] = []
        request = api.ListNodesRequest()
        while page := self._call(lambda jobs: jobs.ListNodes(request, timeout=CALL_S)).nodes:
            found += page
            request.after = page[-1].name
        return found

    def node(self, name: str) -> NodeInfo | None:
        request = api.ListNodesRequest(name=name)
        found = self._call(lambda jobs: jobs.ListNodes(request, timeout=CALL_S)).nodes
        return next((node for node in found if node.name == name), None)

    def drain(self, node: str, gpu: int | None = None, reason: str = "") -> None:
        request = api.DrainRequest(node=node, gpu=gpu, reason=reason)
        self._call(lambda jobs: jobs.Drain(request, timeout=CALL_S))

    def resume(self, node: str, gpu: int | None = None) -> None:
        self._call(lambda jobs: jobs.Resume(api.ResumeRequest(node=node, gpu=gpu), timeout=CALL_S))

    def _checked(self, spec: JobSpec) -> JobSpec:
        if spec.ByteSize() > specs.MAX_SPEC_BYTES:
            raise BadInput("the job, with its environment, is larger than 1 MiB")
        if "last" in spec.after:
            if not (newest := self.newest()):
                raise BadInput("--after last: you have submitted no job to this cluster yet")
            spec = JobSpec.FromString(spec.SerializeToString())
            spec.after[:] = [(newest.sweep or newest.id) if j == "last" else j for j in spec.after]
        return spec

    def _store(self, manifest: Manifest, blocks: dict[bytes, bytes]) -> None:
        def send(part: api.SnapshotPart) -> Sequence[bytes]:
            return self._insist(lambda jobs: jobs.StoreSnapshot(part, timeout=UPLOAD_S)).missing

        # A block that was there at first may have been collected by the end.
        for _ in range(4):
            if not (missing := send(api.SnapshotPart(manifest=manifest))):
                return
            for batch in snapshots.batches(blocks[digest] for digest in missing):
                send(api.SnapshotPart(blocks=batch))
        raise Unreachable("the coordinator does not keep the snapshot's files")

    def _insist(self, call: Callable[[Stub], T]) -> T:
        """For a call that does no harm if it is repeated."""
        self._call(lambda _: None)  # a coordinator that is down is not waited for
        retrying = _RETRYING.copy(stop=tenacity.stop_after_delay(SUBMIT_PATIENCE_S))
        return retrying(lambda: self._call(call))

    def _call(self, call: Callable[[Stub], T]) -> T:
        with self._connected() as jobs:
            return call(jobs)

    def _stream(self, start: Callable[[Stub], Any]) -> Iterator[Any]:
        """A stream that has once begun outlasts a restart of the coordinator."""
        self._call(lambda _: None)  # a coordinator that is down from the start is not waited for
        lost_at = None

        def hopeless(state: tenacity.RetryCallState) -> bool:
            nonlocal lost_at
            lost_at = lost_at or time.monotonic()
            return bool(self._socket) or time.monotonic() - lost_at > STREAM_PATIENCE_S

        for attempt in _RETRYING.copy(stop=hopeless):
            with attempt, self._connected() as jobs:
                for response in start(jobs):
                    lost_at = None
                    yield response

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Stub]:
        try:
            if self._channel is None and self._socket:
                self._channel = grpc.insecure_channel(
                    f"unix:{self._socket}", channels.PRIVATE_OPTIONS
                )
            elif self._channel is None:
                route = find_route(self._token)
                self._channel = grpc.secure_channel(route.target, route.credentials, route.options)
            self._stub = self._stub or Stub(self._channel)
            yield self._stub
        except NoAnswer as error:
            raise _Interrupted(str(error)) from error
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                raise Unreachable("the coordinator is of an earlier release; upgrade it") from error
            if error.code() in _ERRORS:
                raise _ERRORS[error.code()](error.details() or "refused") from error
            self._channel = self._stub = None  # other threads may still be using it
            who = (
                "the run does not answer; is it suspended?"
                if self._socket
                else "lost the coordinator"
            )
            raise _Interrupted(f"{who} ({error.details()})") from error


def _with_paths_as_text(options: dict[str, Any]) -> dict[str, Any]:
    return {name: os.fspath(v) if isinstance(v, os.PathLike) else v for name, v in options.items()}
