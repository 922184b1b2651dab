"""Limits, holds, priorities and accounts, for a cluster's users."""

import asyncio
import contextlib
import itertools
import math
from collections.abc import AsyncIterator

from muster_coordinator.auth import credentials
from muster_coordinator.auth.credentials import Identity
from muster_coordinator.lifecycle import queued
from muster_coordinator.placement.shared_queue import SharedQueue
from muster_coordinator.scheduling import accounts
from muster_coordinator.scheduling.admission import Refused
from muster_coordinator.server.coordinator import Context, Coordinator, log
from muster_proto import job_pb2, sharing_pb2_grpc, sweeps
from muster_proto import sharing_pb2 as api
from muster_proto.contract_json import word
from muster_proto.rpc.channels import grpc
from muster_proto.state_pb2 import Job


class SharingApi(sharing_pb2_grpc.SharingServicer):
    def __init__(self, coordinator: Coordinator, queue: SharedQueue) -> None:
        self._coordinator, self._queue, self._now = coordinator, queue, coordinator.now

    async def GetLimits(self, request: api.GetLimitsRequest, context: Context) -> api.LimitTable:
        async with self._call(context):
            return self._queue.limits

    async def SetLimits(self, request: api.SetLimitsRequest, context: Context) -> api.LimitTable:
        async with self._call(context, admin=True) as user:
            if request.user and not credentials.NAME.fullmatch(request.user):
                raise Refused(f"'{request.user[:80]}' is not an account's name")
            self._queue.set_limits(request.user, request.limits, request.clear)
            log.info("%s changed the limits of %s", user.name, request.user or "everyone")
            return self._queue.limits

    async def Hold(self, request: api.HoldRequest, context: Context) -> api.HoldResponse:
        async with self._call(context) as user:
            jobs = await self._queued(request.job_id, user, context)
            if request.release:
                jobs = [job for job in jobs if job.info.held_by]
                if by := [job.info.held_by for job in jobs if job.held_by_admin and not user.admin]:
                    await _deny(
                        context, f"{by[0]} holds it, so only an administrator may release it"
                    )
            with self._queue.jobs.changing(self._now(), *jobs):
                for job in jobs:
                    if request.release:
                        queued.release(job)
                    else:
                        queued.hold(job, user.name, admin=user.admin)
        return api.HoldResponse(jobs=len(jobs))

    async def Prioritise(
        self, request: api.PrioritiseRequest, context: Context
    ) -> api.PrioritiseResponse:
        async with self._call(context, admin=True) as user:
            jobs = await self._queued(request.job_id, user, context)
            with self._queue.jobs.changing(self._now(), *jobs):
                for job in jobs:
                    queued.prioritise(job, request.priority)
        return api.PrioritiseResponse(jobs=len(jobs))

    async def Accounts(
        self, request: api.AccountsRequest, context: Context
    ) -> api.AccountsResponse:
        async with self._call(context):
            days = request.day_starts
            rising = all(a < b for a, b in itertools.pairwise([-math.inf, *days, math.inf]))
            if len(days) > accounts.MAX_DAYS or not (rising and math.isfinite(request.since)):
                raise Refused(f"give a finite time, and at most {accounts.MAX_DAYS:,} rising days")
            tally = accounts.Tally(request.since, days)
            for page in self._queue.ledger.pages(
                self._queue.jobs.values(), request.since, self._now()
            ):
                tally.add(page)
                await asyncio.sleep(0)
            return tally.result()

    @contextlib.asynccontextmanager
    async def _call(self, context: Context, *, admin: bool = False) -> AsyncIterator[Identity]:
        async with self._coordinator.request(context):
            user = await self._coordinator.caller(context, "user")
            if admin and not user.admin:
                await _deny(context, "only an administrator may do that")
            yield user

    async def _queued(self, job_id: str, user: Identity, context: Context) -> list[Job]:
        """The job, or the sweep's jobs that wait."""
        queue, is_sweep = self._queue, sweeps.is_sweep(job_id)
        info = queue.sweeps.find(job_id).info if is_sweep else queue.jobs.find(job_id).info
        if not user.may_read(info.owner):
            await _deny(
                context, f"{'sweep' if is_sweep else 'job'} {job_id} belongs to {info.owner}"
            )
        if not is_sweep and info.state != job_pb2.JOB_STATE_QUEUED:
            state = word(job_pb2.JobState, info.state)
            raise Refused(f"job {job_id} is not queued; its state is {state}")
        ids = sorted(queue.sweeps.open.get(job_id, ()), key=int) if is_sweep else [job_id]
        return [queue.jobs[key] for key in ids if not queue.jobs[key].parts]


async def _deny(context: Context, why: str) -> None:
    await context.abort(grpc.StatusCode.PERMISSION_DENIED, why)
