"""The service for users."""

import collections
import contextlib
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator

from muster_analysis.report.contents import report_of
from muster_coordinator import lifecycle
from muster_coordinator.auth.credentials import Identity
from muster_coordinator.scheduling.admission import Refused, TooMany
from muster_coordinator.server.board import Board
from muster_coordinator.server.coordinator import Context, Coordinator
from muster_coordinator.server.job_index import JobIndex
from muster_coordinator.state import worker_sync
from muster_proto import event_pb2, job_pb2, report_changes, service_pb2_grpc, specs
from muster_proto import service_pb2 as api
from muster_proto.event_pb2 import Event
from muster_proto.job_pb2 import Report
from muster_proto.live_pb2 import LookRequest, LookResponse, SearchRequest, SearchResponse
from muster_proto.rpc.channels import grpc
from muster_proto.state_pb2 import Job
from muster_proto.util import text

JOBS_PAGE = 1000
NODES_PAGE = 100
MAX_STREAMS = 200  # for each user


class JobsApi(service_pb2_grpc.JobsServicer):
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator, self._cluster, self._now = (
            coordinator,
            coordinator.cluster,
            coordinator.now,
        )
        self._streams: collections.Counter[str] = collections.Counter()
        self._board, self._index = Board(coordinator), JobIndex(self._cluster)

    async def Submit(self, request: api.SubmitRequest, context: Context) -> api.SubmitResponse:
        async with self._call(context) as user:
            if request.spec.shell:
                raise Refused("a shell needs a terminal; open one with `muster shell`")
            key, uid = request.request_key[:100], uuid.uuid4().hex
            urls, notes = self._coordinator.notices.take_urls(request.spec)
            job_id = self._cluster.submit(request.spec, user.name, key, uid, self._now())
            self._coordinator.notices.subscribe(job_id, urls, notes)
        return api.SubmitResponse(job_id=job_id, time_limit_s=request.spec.time_limit_s or None)

    async def List(self, request: api.ListRequest, context: Context) -> api.ListResponse:
        async with self._call(context) as user:
            numbered = (
                request.before.isascii() and request.before.isdigit() and len(request.before) < 18
            )
            jobs = self._cluster.store.page(
                ended=request.ended,
                owner=user.name if request.mine else None,
                before=int(request.before) if numbered else 2**62,
                limit=min(request.limit, JOBS_PAGE) if request.limit > 0 else JOBS_PAGE,
            )
        return api.ListResponse(jobs=[self._board.info_for(user, info) for info in jobs])

    async def Search(self, request: SearchRequest, context: Context) -> SearchResponse:
        async with self._call(context) as user:
            limit = min(request.limit, JOBS_PAGE) if request.limit > 0 else JOBS_PAGE
            jobs = self._index.search(request, user, limit)
        return SearchResponse(jobs=[self._board.info_for(user, info) for info in jobs])

    async def Look(self, request: LookRequest, context: Context) -> LookResponse:
        async with self._call(context) as user:
            if not request.job_id:
                return self._board.look(request, user)
            return self._board.look_at(await self._job(request.job_id, user, context), user)

    async def Follow(
        self, request: api.FollowRequest, context: Context
    ) -> AsyncIterator[api.FollowResponse]:
        async with self._stream(request.job_id, context) as job:

            def read() -> Report:
                report = report_of(job)
                self._coordinator.explain(report.job)
                return report

            sent = None
            async for report in self._coordinator.changes(
                f"job {job.info.id}", read, context, "user"
            ):
                if sent and request.changes_only:
                    yield api.FollowResponse(change=report_changes.between(sent, report))
                else:
                    yield api.FollowResponse(report=report)
                if specs.has_ended(report.job):
                    return
                sent = report

    async def Events(
        self, request: api.EventsRequest, context: Context
    ) -> AsyncIterator[api.EventsResponse]:
        feed = self._coordinator.feed
        cursor = request.cursor if request.HasField("cursor") else feed.cursor
        async with self._streaming(context) as user:
            yield api.EventsResponse(cursor=cursor)
            async for _ in self._coordinator.wakings("events", context, "user"):
                while (page := feed.after(cursor)).cursor != cursor:
                    cursor, events = page.cursor, list(_visible(page.events, user))
                    yield api.EventsResponse(events=events, cursor=cursor, missed=page.missed)

    async def Logs(
        self, request: api.LogsRequest, context: Context
    ) -> AsyncIterator[api.LogsResponse]:
        async with self._stream(request.job_id, context) as job:
            cursor = request.cursor
            async for _ in self._coordinator.wakings(f"job {job.info.id}", context, "user"):
                last = specs.has_ended(job.info) or not request.follow
                while (page := self._coordinator.logs.read(job.info.id, cursor))[0]:
                    chunks, cursor = page
                    wanted = [
                        chunk
                        for chunk in chunks
                        if not request.HasField("rank")
                        or chunk.rank == request.rank
                        or chunk.lost_bytes
                    ]
                    yield api.LogsResponse(chunks=wanted, cursor=cursor)
                if last:
                    return

    async def LogTail(self, request: api.LogTailRequest, context: Context) -> api.LogTailResponse:
        async with self._call(context) as user:
            job = await self._job(request.job_id, user, context)
            cursor = self._coordinator.logs.tail(job.info.id, max(request.bytes, 0))
        return api.LogTailResponse(cursor=cursor)

    async def Cancel(self, request: api.CancelRequest, context: Context) -> api.CancelResponse:
        async with self._call(context) as user:
            if request.signal not in (0, *specs.ENDING_SIGNALS):
                raise Refused(f"signal {request.signal} does not cancel a job")
            job = await self._job(request.job_id, user, context)
            with self._cluster.jobs.changing(self._now(), job):
                lifecycle.cancel(job, request.signal or None, self._now())
        return api.CancelResponse()

    async def Signal(self, request: api.SignalRequest, context: Context) -> api.SignalResponse:
        async with self._call(context) as user:
            if request.signal not in (*specs.ENDING_SIGNALS, *specs.WARNING_SIGNALS):
                raise Refused(f"signal {request.signal} is not one that Muster passes on")
            job = await self._job(request.job_id, user, context)
            with self._cluster.jobs.changing(self._now(), job):
                lifecycle.pass_signal(job, request.signal)
        return api.SignalResponse()

    async def Stacks(self, request: api.StacksRequest, context: Context) -> api.StacksResponse:
        stacks = None
        async with self._stream(request.job_id, context) as job:
            with self._cluster.jobs.changing(self._now(), job):
                lifecycle.ask_for_stacks(job)
            self._coordinator.settle()
            async for _ in self._coordinator.wakings(f"job {job.info.id}", context, "user"):
                if job.info.state != job_pb2.JOB_STATE_RUNNING:
                    raise Refused(f"job {job.info.id} has no running ranks")
                if (stacks := worker_sync.stacks(job, self._cluster.nodes)) is not None:
                    break
        return api.StacksResponse(stacks=stacks)

    async def TakeProfile(
        self, request: api.TakeProfileRequest, context: Context
    ) -> AsyncIterator[api.TakeProfileResponse]:
        async with self._stream(request.job_id, context) as job:
            with self._coordinator.profiles.asking(job, request.steps) as taking:
                self._coordinator.settle()
                async for _ in self._coordinator.wakings(f"job {job.info.id}", context, "user"):
                    if taking.refusal:
                        raise Refused(taking.refusal)
                    if taking.profile is not None:
                        break
            yield api.TakeProfileResponse(profile=taking.profile)
            for recording in taking.recordings.values() if request.recordings else ():
                yield api.TakeProfileResponse(recording=recording)

    async def ListNodes(
        self, request: api.ListNodesRequest, context: Context
    ) -> api.ListNodesResponse:
        async with self._call(context):
            names = [name for name in sorted(self._cluster.nodes) if name > request.after]
            names = [name for name in names if request.name in ("", name)]
            nodes, now = [self._cluster.nodes[name] for name in names[:NODES_PAGE]], self._now()
        return api.ListNodesResponse(
            nodes=[n.info(self._cluster.nodes.is_up(n.name, now), now) for n in nodes]
        )

    async def Drain(self, request: api.DrainRequest, context: Context) -> api.DrainResponse:
        async with self._call(context, admin=True) as user:
            reason = f"drained by {user.name}" + (f": {request.reason}" if request.reason else "")
            gpu = request.gpu if request.HasField("gpu") else None
            self._cluster.nodes.drain(request.node, gpu, text.printable(reason)[:300], self._now())
        return api.DrainResponse()

    async def Resume(self, request: api.ResumeRequest, context: Context) -> api.ResumeResponse:
        async with self._call(context, admin=True):
            gpu = request.gpu if request.HasField("gpu") else None
            self._cluster.nodes.resume(request.node, gpu, self._now())
        return api.ResumeResponse()

    @contextlib.asynccontextmanager
    async def _call(self, context: Context, *, admin: bool = False) -> AsyncIterator[Identity]:
        async with self._coordinator.request(context):
            user = await self._coordinator.caller(context, "user")
            if admin and not user.admin:
                await context.abort(
                    grpc.StatusCode.PERMISSION_DENIED, "only an administrator may do that"
                )
            yield user

    @contextlib.asynccontextmanager
    async def _streaming(self, context: Context) -> AsyncIterator[Identity]:
        async with self._call(context) as user:
            if self._streams[user.name] >= MAX_STREAMS:
                raise TooMany(f"you are already following {MAX_STREAMS} jobs or logs")
            self._streams[user.name] += 1
            try:
                yield user
            finally:
                self._streams[user.name] -= 1

    @contextlib.asynccontextmanager
    async def _stream(self, job_id: str, context: Context) -> AsyncIterator[Job]:
        async with self._streaming(context) as user:
            yield await self._job(job_id, user, context)

    async def _job(self, job_id: str, user: Identity, context: Context) -> Job:
        job = self._cluster.jobs.find(job_id)
        if not user.may_read(job.info.owner):
            await context.abort(
                grpc.StatusCode.PERMISSION_DENIED, f"job {job_id} belongs to {job.info.owner}"
            )
        return job


def _visible(events: Iterable[Event], user: Identity) -> Iterator[Event]:
    for event in events:
        if not event.job_id or user.may_read(event.owner):
            yield event
        elif event.kind != event_pb2.EVENT_KIND_JOB_FINDING:
            event.ClearField("codes")  # of the page's own copy
            yield event
