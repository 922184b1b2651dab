"""The profiles that are being taken. Only a result is stored, so a restart ends one that is not."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from muster_analysis import profiling
from muster_analysis.profiling import timing
from muster_coordinator.lifecycle import profiles
from muster_coordinator.scheduling.admission import NotFound, Refused
from muster_coordinator.state.cluster import Cluster
from muster_coordinator.state.job_table import Placed
from muster_proto import job_pb2
from muster_proto.profile_pb2 import Profile, ProfileOrder, RankRecording
from muster_proto.service_pb2 import PushProfileRequest
from muster_proto.state_pb2 import Job
from muster_proto.watch_pb2 import RankObservation

# For a node to say that it has begun, and for all of them to have finished.
BEGIN_S, LONGEST_S = 10.0, 400.0
# Of all of a job's ranks together.
MAX_BYTES = 256 << 20
MAX_EVENTS, MAX_EVENTS_OF_RANK = 2_000_000, 60_000
MAX_RANKS = 4096


@dataclass
class Taking:
    job: Job
    attempt_id: str
    order: ProfileOrder
    began_at: float
    # The nodes that have not said that they have begun, and those that have not finished.
    silent: set[str]
    unfinished: set[str]
    # The calls that wait for it, and whether --profile does.
    askers: int = 0
    for_job: bool = False
    # --profile began it before the first step, so any that it holds are of the warm-up.
    is_early: bool = False
    recordings: dict[int, RankRecording] = field(default_factory=dict)
    omissions: list[str] = field(default_factory=list)
    room: int = MAX_BYTES
    concluding: "asyncio.Task[None] | None" = None
    # One of these two, once it is over.
    profile: Profile | None = None
    refusal: str = ""


class Profiles:
    def __init__(
        self, cluster: Cluster, now: Callable[[], float], wake: Callable[[str], None]
    ) -> None:
        self._cluster, self._now, self._wake = cluster, now, wake
        self._takings: dict[str, Taking] = {}
        # When --profile last tried, by the job's id.
        self._tries: dict[str, timing.Try] = {}

    @contextlib.contextmanager
    def asking(self, job: Job, steps: int) -> Iterator[Taking]:
        """Those who ask for the same at once share one. It ends when the last has left."""
        name = f"job {job.info.id}"
        if not 0 <= steps <= timing.MAX_STEPS:
            raise Refused(f"a profile has between 1 and {timing.MAX_STEPS} steps")
        if not _is_running(job):
            raise Refused(f"{name} has no running ranks")
        if job.spec.shell:
            raise Refused(f"{name} is a shell; profile a `muster run` from within it")
        if why := timing.why_hung(self._ranks(self._cluster.jobs.placed[job.info.id])):
            raise Refused(_hung(job, why))
        taking = self._takings.get(job.info.id)
        if taking and taking.is_early:
            self._end(taking, "someone has asked for one")
        taking = self._takings.get(job.info.id) or self._begin(job, steps)
        if taking.order.steps != steps:
            raise Refused(f"{name} is being profiled already; try again when that is over")
        taking.askers += 1
        try:
            yield taking
        finally:
            taking.askers -= 1
            if not (taking.askers or taking.for_job):
                self._end(taking, "nobody waits for it")

    async def hear(self, node: str, request: PushProfileRequest) -> None:
        taking = self._takings.get(request.job_id)
        if not (taking and taking.order.id == request.profile_id and node in taking.unfinished):
            raise NotFound("nobody waits for that profile from this node")
        taking.silent.discard(node)
        if request.HasField("recording") and len(taking.recordings) < MAX_RANKS:
            recording = request.recording
            taking.room -= recording.ByteSize()
            if taking.room < 0:
                recording = RankRecording(rank=recording.rank, declined="no room for the recording")
            taking.recordings.setdefault(recording.rank, recording)
        if request.last:
            taking.unfinished.discard(node)
            self._conclude_if_whole(taking)
        if taking.concluding:  # so that a job which has just ended has it in its last report
            await asyncio.wait([taking.concluding])

    def tick(self, now: float) -> None:
        for taking in [one for one in self._takings.values() if not one.concluding]:
            if not taking.job.parts or taking.job.attempts[-1].id != taking.attempt_id:
                self._end(taking, f"job {taking.job.info.id} stopped before its ranks answered")
            elif now - taking.began_at > BEGIN_S:
                late = taking.unfinished if now - taking.began_at > LONGEST_S else taking.silent
                for node in sorted(late & taking.unfinished):
                    taking.unfinished.discard(node)
                    why = "its worker did not answer, and may be of an earlier release"
                    taking.omissions.append(f"the ranks on {node}: {why}")
                self._conclude_if_whole(taking)
        placed = self._cluster.jobs.placed
        self._tries = {job_id: last for job_id, last in self._tries.items() if job_id in placed}
        for one in [one for one in placed.values() if one.job.spec.profile]:
            self._begin_if_due(one, now)

    def _begin_if_due(self, placed: Placed, now: float) -> None:
        job, job_id = placed.job, placed.job.info.id
        ranks, launched_at = self._ranks(placed), job.attempts[-1].launched_at
        taking = self._takings.get(job_id)
        if taking and taking.is_early and timing.steps_of(ranks):
            self._end(taking, "the job has begun to warm up")
        if job_id in self._takings or not _is_running(job):
            return
        if timing.is_due(ranks, launched_at, self._tries.get(job_id), job.profile, now):
            self._tries[job_id] = timing.Try(now, timing.steps_of(ranks))
            taking = self._begin(job, 0)
            taking.for_job, taking.is_early = True, not timing.steps_of(ranks)

    def _ranks(self, placed: Placed) -> list[RankObservation]:
        attempt_id = placed.job.attempts[-1].id
        statuses = (self._cluster.nodes[name].statuses.get(attempt_id) for name in placed.nodes)
        return [rank for status in statuses if status for rank in status.ranks]

    def _begin(self, job: Job, steps: int) -> Taking:
        attempt, now = job.attempts[-1], self._now()
        ranks = max(sum(node.ranks for node in attempt.nodes), 1)
        order = ProfileOrder(id=secrets.token_hex(8), steps=steps)
        order.max_events = min(MAX_EVENTS // ranks, MAX_EVENTS_OF_RANK)
        with self._cluster.jobs.changing(now, job):
            profiles.give_order(job, order)
        nodes = {
            node.name
            for node, part in zip(attempt.nodes, job.parts, strict=True)
            if not (part.lost or part.HasField("answer"))
        }
        taking = self._takings[job.info.id] = Taking(job, attempt.id, order, now, nodes, set(nodes))
        return taking

    def _conclude_if_whole(self, taking: Taking) -> None:
        if not (taking.unfinished or taking.concluding):
            taking.concluding = asyncio.create_task(self._conclude(taking))

    async def _conclude(self, taking: Taking) -> None:
        job, refusal = taking.job, "the coordinator could not work out the profile or keep it"
        try:
            recordings, exact = list(taking.recordings.values()), taking.order.steps > 0
            profile = await asyncio.to_thread(
                profiling.summarise, recordings, taking.omissions, taking.began_at, exact=exact
            )
            profile.for_job = taking.for_job
            if not (taking.is_early and profile.steps):
                with self._cluster.jobs.changing(self._now(), job):
                    profiles.keep(job, profile)
            taking.profile, refusal = profile, ""
        except profiling.StoodStill as error:
            refusal = _hung(job, str(error))
        except profiling.NothingRecorded as error:
            refusal = f"job {job.info.id} cannot be profiled now: {error}"
        finally:
            self._end(taking, refusal)

    def _end(self, taking: Taking, refusal: str) -> None:
        job = taking.job
        if self._takings.get(job.info.id) is taking:
            del self._takings[job.info.id]
            taking.refusal = refusal
            self._wake(f"job {job.info.id}")
            with self._cluster.jobs.changing(self._now(), job):
                profiles.withdraw_order(job)


def _is_running(job: Job) -> bool:
    return job.info.state == job_pb2.JOB_STATE_RUNNING and not job.attempts[-1].outcome


def _hung(job: Job, why: str) -> str:
    job_id = job.info.id
    return f"job {job_id} seems to hang: {why}; `muster stacks {job_id}` shows where it stands"
