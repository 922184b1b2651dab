"""What one running attempt's ranks last said, as a step, a speed, a loss and an activity each."""

import collections
import math
from typing import NamedTuple

from muster_analysis.live import activity
from muster_analysis.live.metrics import Metrics, latest
from muster_proto import watch_pb2
from muster_proto.audit_pb2 import LossPoint
from muster_proto.job_pb2 import Attempt, LastFigures
from muster_proto.live_pb2 import LiveRank, Progress
from muster_proto.metric_pb2 import Metric
from muster_proto.node_pb2 import AttemptStatus
from muster_proto.service_pb2 import PushLogsRequest
from muster_proto.state_pb2 import Job
from muster_proto.watch_pb2 import Pace, RankObservation

# Workers report each second.
STALE_S = 5.0
# They bridge the time between two summaries of the audit, which is under two minutes.
RECENT_LOSSES = 128
# Each is a write to the store. A few may come at once, and then one in each period.
METRIC_SAVES, METRIC_SAVE_S = 4, 15.0


class _Heard(NamedTuple):
    status: AttemptStatus
    at: float


class Tracker:
    """Only the metrics are stored, since nodes soon say the rest again."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._nodes: dict[str, _Heard] = {}
        # By rank: its count of collectives and steps, and when that last changed.
        self._moved: dict[int, tuple[int, float]] = {}
        # By node: its rank with the most steps, and the paces that hold its newest loss.
        self._leaders: dict[str, RankObservation] = {}
        self._loss_paces: dict[str, list[Pace]] = {}
        self._losses: collections.deque[tuple[int, float | None]]
        self._losses = collections.deque(maxlen=RECENT_LOSSES)
        self.metrics = Metrics(job.spec.metrics, job.attempts[-1].metrics)
        # By node: the end of the output that has been searched.
        self._searched: dict[str, tuple[int, int]] = {}
        self._unsaved, self._saves_spent_until = False, -math.inf

    def hear(self, node: str, status: AttemptStatus, now: float) -> None:
        self._nodes[node] = _Heard(status, now)
        most, newest, paces = 0, 1, list[Pace]()
        for rank in status.ranks:
            beat = rank.heartbeat
            count, pace = beat.progress + beat.steps, beat.pace
            if self._moved.get(rank.rank, (None,))[0] != count:
                self._moved[rank.rank] = count, now
            if pace.step > most:
                most, self._leaders[node] = pace.step, rank
            if pace.loss_step > newest:
                newest, paces = pace.loss_step, []
            if pace.loss_step == newest:
                paces.append(pace)
        self._loss_paces[node] = paces
        self._note_loss()

    def hear_output(self, node: str, push: PushLogsRequest, now: float) -> None:
        end = push.end.segment, push.end.offset
        if self.metrics and end > self._searched.get(node, (0, 0)):
            self._searched[node] = end
            self._unsaved |= self.metrics.hear(push.chunks, self.step, now)

    def metrics_to_save(self, now: float, *, ended: bool) -> list[Metric]:
        """None unless they are due."""
        if ended:
            self.metrics.finish(self.step, now)
        elif not self._unsaved or self._saves_spent_until > now:
            return []
        earliest = now - METRIC_SAVES * METRIC_SAVE_S
        self._saves_spent_until = max(self._saves_spent_until, earliest) + METRIC_SAVE_S
        self._unsaved = False
        return self.metrics.curves

    @property
    def step(self) -> int:
        return max((rank.heartbeat.pace.step for rank in self._leaders.values()), default=0)

    def progress(self, now: float) -> Progress:
        if not self._nodes:
            return stored_progress(self._job.attempts[-1])
        age_s = now - max(heard.at for heard in self._nodes.values())
        progress = Progress(metrics=latest(self.metrics.curves))
        if self._leaders:
            node = max(self._leaders, key=lambda name: self._leaders[name].heartbeat.pace.step)
            leader = self._leaders[node]
            pace, age_s = leader.heartbeat.pace, _age_s(leader, self._nodes[node], now)
            progress.step = pace.step
            if pace.paused_s > 0:
                progress.steps_per_s, progress.paused_s = 0, pace.paused_s
            elif 0 < pace.steps_per_s < math.inf:
                progress.steps_per_s = pace.steps_per_s
        if self._losses and (loss := self._losses[-1][1]) is not None:
            progress.loss = loss
        elif self._losses:
            progress.loss_not_finite = True
        progress.age_s, progress.stale = age_s, age_s >= STALE_S
        return progress

    def recent_losses(self) -> list[LossPoint]:
        stored = self._job.attempts[-1].training.loss.points
        after = stored[-1].step if stored else 0
        return [LossPoint(step=step, loss=loss) for step, loss in self._losses if step > after]

    def ranks(self, now: float) -> list[LiveRank]:
        seen = {r.rank: r for heard in self._nodes.values() for r in heard.status.ranks}
        ranks = activity.of_ranks(seen)
        for share in self._job.attempts[-1].nodes:
            if (heard := self._nodes.get(share.name)) is None:
                continue
            own = sorted(rank.rank for rank in heard.status.ranks if rank.rank in ranks)
            used = {g.index: g.used_bytes for g in heard.status.gpus if g.HasField("used_bytes")}
            for place, number in enumerate(own):
                rank = ranks[number]
                rank.node, rank.still_s = share.name, heard.at - self._moved[number][1]
                rank.stale = _age_s(seen[number], heard, now) >= STALE_S
                if len(own) == len(share.gpus):
                    rank.gpu = share.gpus[place]
                    if rank.gpu in used:
                        rank.gpu_memory_bytes = used[rank.gpu]
        return list(ranks.values())

    def _note_loss(self) -> None:
        paces = [pace for some in self._loss_paces.values() for pace in some]
        step = max((pace.loss_step for pace in paces), default=0)
        if not step:
            return
        values = [p.loss if p.HasField("loss") else math.nan for p in paces if p.loss_step == step]
        loss = sum(values) / len(values)
        # A lower step means that the script has begun another training.
        while self._losses and self._losses[-1][0] >= step:
            self._losses.pop()
        self._losses.append((step, loss if math.isfinite(loss) else None))


def last_figures(attempt: Attempt) -> LastFigures:
    """As of the audit's last summary."""
    training = attempt.training
    losses = [point.loss for point in training.loss.points[-1:] if point.HasField("loss")]
    return LastFigures(
        step=training.steps or None,
        loss=losses[0] if losses else None,
        metrics=latest(attempt.metrics),
    )


def progress_of(last: LastFigures) -> Progress:
    return Progress(**{field.name: value for field, value in last.ListFields()})


def stored_progress(attempt: Attempt) -> Progress:
    """For ranks that cannot be asked, as after a restart of the coordinator."""
    progress = progress_of(last_figures(attempt))
    progress.stale = progress != Progress()
    points = attempt.training.loss.points
    progress.loss_not_finite = bool(points) and not points[-1].HasField("loss")
    return progress


def _age_s(rank: RankObservation, heard: _Heard, now: float) -> float:
    """A rank that is stopped, or holds the GIL, cannot speak. One that has exited need not."""
    return now - heard.at + (0 if rank.state == watch_pb2.PROCESS_STATE_EXITED else rank.silent_s)
