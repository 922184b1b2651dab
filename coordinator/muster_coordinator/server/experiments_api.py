"""What a cluster offers users beyond a run's service: snapshots, sweeps and reruns."""

import asyncio
import uuid
from collections.abc import AsyncIterator

from muster_coordinator import lifecycle
from muster_coordinator.auth.credentials import Identity
from muster_coordinator.placement.shared_queue import SharedQueue
from muster_coordinator.scheduling import admission
from muster_coordinator.scheduling.admission import NotFound, Refused, TooMany
from muster_coordinator.server.coordinator import Context, Coordinator
from muster_coordinator.server.jobs_api import JOBS_PAGE, JobsApi
from muster_coordinator.storage.snapshots import USER_BYTES, NoRoom
from muster_proto import job_pb2, service_pb2_grpc, snapshots, specs, sweeps
from muster_proto import service_pb2 as api
from muster_proto.job_pb2 import JobInfo
from muster_proto.rpc.channels import grpc
from muster_proto.snapshot_pb2 import Manifest
from muster_proto.state_pb2 import Job, Sweep
from muster_proto.util.quantities import size

# A sweep's report is large and changes often, so a follower waits this many times its making.
REST_FACTOR = 20


class ExperimentsApi(JobsApi, service_pb2_grpc.ExperimentsServicer):
    """It is also the Jobs service, in which a sweep's id then stands for all of its jobs."""

    def __init__(self, coordinator: Coordinator, queue: SharedQueue) -> None:
        super().__init__(coordinator)
        self._queue, self._sweeps, self._snapshots = queue, queue.sweeps, queue.snapshots

    async def StoreSnapshot(
        self, request: api.SnapshotPart, context: Context
    ) -> api.StoreSnapshotResponse:
        async with self._call(context) as user:
            if any(len(block) > snapshots.BLOCK_BYTES for block in request.blocks):
                raise Refused(f"a block is larger than {size(snapshots.BLOCK_BYTES)}")
            try:
                if request.blocks:
                    self._snapshots.add_blocks(user.name, request.blocks, self._now())
                missing = self._add(user.name, request.manifest) if request.manifest.roots else []
            except NoRoom:
                raise TooMany(
                    f"the snapshots of your jobs that have not ended fill the {size(USER_BYTES)} "
                    "that one user may have"
                ) from None
        return api.StoreSnapshotResponse(missing=missing)

    async def ReadSnapshot(
        self, request: api.ReadSnapshotRequest, context: Context
    ) -> AsyncIterator[api.SnapshotPart]:
        async with self._stream(request.job_id, context) as job:
            owner = job.info.owner
            if (manifest := self._snapshots.manifest(owner, job.spec.code.snapshot)) is None:
                raise NotFound(f"job {job.info.id} has no snapshot, or it is no longer kept")
            yield api.SnapshotPart(manifest=manifest)
            wanted = set(request.blocks)
            digests = [digest for digest in snapshots.blocks_of(manifest) if digest in wanted]
            for batch in self._snapshots.read(owner, digests):
                yield api.SnapshotPart(blocks=batch)

    async def SubmitSweep(
        self, request: api.SubmitSweepRequest, context: Context
    ) -> api.SubmitResponse:
        async with self._call(context) as user:
            if request.spec.shell:
                raise Refused("a shell cannot be a sweep's job")
            key, uid = request.request_key[:100], uuid.uuid4().hex
            urls, notes = self._coordinator.notices.take_urls(request.spec)
            sweep_id = self._queue.submit_sweep(request, user.name, key, uid, self._now())
            self._coordinator.notices.subscribe(sweep_id, urls, notes)
        return api.SubmitResponse(job_id=sweep_id, time_limit_s=request.spec.time_limit_s or None)

    async def Release(self, request: api.ReleaseRequest, context: Context) -> api.ReleaseResponse:
        async with self._call(context) as user:
            sweep = await self._sweep(request.sweep_id, user, context)
            if not (sweep.released or self._sweeps.hold_of(sweep.info.id)):
                raise Refused(f"sweep {sweep.info.id} is not held")
            self._sweeps.release(sweep)
        return api.ReleaseResponse()

    async def Recall(self, request: api.RecallRequest, context: Context) -> api.RecallResponse:
        async with self._call(context) as user:
            job_id, response = request.job_id, api.RecallResponse()
            if sweeps.is_sweep(job_id):
                response.grid.CopyFrom((await self._sweep(job_id, user, context)).grid)
                job_id = self._sweeps.stored.members(job_id)[-1].id
            job = await self._job(job_id, user, context)
            if job.info.owner != user.name:
                raise Refused(f"only {job.info.owner} can run {request.job_id} again")
            response.spec.CopyFrom(job.spec)
            response.spec.ClearField("environment")
            response.parameters.update(job.info.parameters)
        return response

    async def List(self, request: api.ListRequest, context: Context) -> api.ListResponse:
        if not request.fold_sweeps:
            return await super().List(request, context)
        async with self._call(context) as user:
            before = request.before.removeprefix("s")
            ids = self._sweeps.stored.folded_page(
                ended=request.ended,
                owner=user.name if request.mine else None,
                before=int(before) if sweeps.is_sweep(f"s{before}") else 2**62,
                limit=min(request.limit, JOBS_PAGE) if request.limit > 0 else JOBS_PAGE,
            )
            infos = map(self._explained, filter(None, map(self._queue.info_of, ids)))
            return api.ListResponse(jobs=[self._board.info_for(user, info) for info in infos])

    async def Follow(
        self, request: api.FollowRequest, context: Context
    ) -> AsyncIterator[api.FollowResponse]:
        if not sweeps.is_sweep(sweep_id := request.job_id):
            async for response in super().Follow(request, context):
                yield response
            return
        async with self._streaming(context) as user:
            await self._sweep(sweep_id, user, context)
            sent = None
            async for _ in self._coordinator.wakings(f"job {sweep_id}", context, "user"):
                began, report = self._now(), self._sweeps.report(sweep_id)
                self._explained(report.job)
                rest_s = (self._now() - began) * REST_FACTOR
                if report != sent:
                    yield api.FollowResponse(report=(sent := report))
                if specs.has_ended(report.job) or specs.is_held(report.job):
                    return
                await asyncio.sleep(rest_s)

    async def Cancel(self, request: api.CancelRequest, context: Context) -> api.CancelResponse:
        if not sweeps.is_sweep(request.job_id):
            return await super().Cancel(request, context)
        async with self._call(context) as user:
            await self._sweep(request.job_id, user, context)
            ids = sorted(self._sweeps.open.get(request.job_id, ()), key=int)
            with self._queue.jobs.changing(self._now(), *map(self._queue.jobs.find, ids)):
                for job_id in ids:
                    lifecycle.cancel(self._queue.jobs[job_id], None, self._now())
        return api.CancelResponse()

    def _explained(self, info: JobInfo) -> JobInfo:
        """A sweep of which nothing runs has the place and the reason of its first job."""
        if (going := self._sweeps.open.get(info.id)) and info.state == job_pb2.JOB_STATE_QUEUED:
            self._coordinator.explain(first := JobInfo(id=min(going, key=int)))
            info.MergeFrom(JobInfo(queue_place=first.queue_place or None))
            info.activity = info.activity or first.activity
        return info

    def _add(self, owner: str, manifest: Manifest) -> list[bytes]:
        """The blocks that must come first."""
        if self._snapshots.touch(owner, snapshots.id_of(manifest), self._now()):
            return []
        digests = snapshots.blocks_of(manifest)
        sizes = self._snapshots.sizes(owner, digests[: 2 * snapshots.MAX_FILES])
        admission.check_snapshot(manifest, sizes)
        if len(sizes) == len(digests) and self._snapshots.add(owner, manifest, self._now()):
            return []
        sizes = self._snapshots.sizes(owner, digests)  # making room may have taken some
        return [digest for digest in digests if digest not in sizes]

    async def _job(self, job_id: str, user: Identity, context: Context) -> Job:
        if sweeps.is_sweep(job_id):
            await self._sweep(job_id, user, context)
            raise Refused(f"{job_id} is a sweep; name one of its jobs, which `muster status` lists")
        return await super()._job(job_id, user, context)

    async def _sweep(self, sweep_id: str, user: Identity, context: Context) -> Sweep:
        if not sweeps.is_sweep(sweep_id):
            raise Refused(f"{sweep_id[:40]} is no sweep's id, which looks like s17")
        sweep = self._sweeps.find(sweep_id)
        if not user.may_read(sweep.info.owner):
            await context.abort(
                grpc.StatusCode.PERMISSION_DENIED, f"sweep {sweep_id} belongs to {sweep.info.owner}"
            )
        return sweep
