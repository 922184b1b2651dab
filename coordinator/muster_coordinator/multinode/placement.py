"""One job, whose nodes come by themselves and are lost when their call ends."""

import math
import signal

from muster_analysis.findings import WARNING, finding
from muster_coordinator import lifecycle
from muster_coordinator.lifecycle import lost_nodes
from muster_coordinator.multinode.roster import Begin, Roster, Wait
from muster_coordinator.placement.one_node import OneNode
from muster_proto import job_pb2, specs
from muster_proto.job_pb2 import JobInfo, JobSpec
from muster_proto.service_pb2 import Ending, SyncRequest, SyncResponse
from muster_proto.state_pb2 import Job, NodeRules


class SeveralNodes(OneNode):
    def __init__(self, job_id: str, roster: Roster, now: float) -> None:
        super().__init__(job_id, now)
        self.roster = roster
        self._signals_heard: dict[str, list[int]] = {}
        self._passed_at: dict[int, float] = {}
        self._ending: Ending | None = None

    def admit(self, spec: JobSpec, owner: str) -> tuple[str, NodeRules]:
        fixed = spec.min_nodes == spec.max_nodes
        return self.job_id, NodeRules(
            needs_every_node=fixed, waits_on_node=True, own_environments=True
        )

    def admitted(self, name: str, now: float) -> None:
        """A successor to a node that has left starts with a clean sheet."""
        self._signals_heard.pop(name, None)
        if job := self.jobs.get(self.job_id):
            with self.jobs.changing(now, job):
                job.excluded.pop(name, None)

    def lose(self, name: str, why: str, now: float) -> None:
        self.roster.leave(name, now)
        self.nodes.disconnect(name)
        placed = self.jobs.placed.get(self.job_id)
        if placed is None or name not in placed.nodes:
            return
        job, index = placed.job, placed.nodes.index(name)
        with self.jobs.changing(now, job):
            if not lifecycle.is_launching(job):
                lifecycle.record(job, [finding("node-lost", WARNING, f"node {name} {why}")], index)
                lifecycle.requeue(job, now)
            elif not (job.parts[index].lost or job.parts[index].HasField("answer")):
                lifecycle.lose_node(job, index, why, placed.watch, now)

    def dismiss(self, ending: Ending) -> None:
        self._ending = ending
        self.changes.nodes.update(self.nodes)

    def hear(self, name: str, request: SyncRequest, now: float, address: str = "") -> None:
        if name not in self.roster.members:
            return
        heard = self._signals_heard.setdefault(name, [])
        for number in request.signals[len(heard) :]:
            self._signal(number, now, again=number in heard)
            heard.append(number)
        super().hear(name, request, now, address)

    def orders(self, name: str) -> SyncResponse:
        return SyncResponse(ending=self._ending) if self._ending else super().orders(name)

    def pass_time(self, now: float) -> None:
        """A silent member's kernel answers, or its lifeline would have ended."""
        super().pass_time(now)
        placed = self.jobs.placed.get(self.job_id)
        for name in self._silent(now):
            why = (
                placed
                and placed.job.parts
                and lost_nodes.reason_to_give_up(
                    silent_s=now - self.nodes[name].heard_at,
                    timeout_s=self.nodes.timeout_s,
                    beacon=lost_nodes.Beacon.WEDGED,
                    peers_progress=now - placed.watch.progress_at < self.nodes.timeout_s,
                    stopping=bool(placed.job.attempts[-1].outcome),
                    forced=False,
                    can_restart_elsewhere=False,
                    wedged_s=specs.wedged_timeout_s(placed.job.spec),
                )
            )
            if why:
                self.lose(name, why, now)

    def excuse(self, gap_s: float, now: float) -> None:
        super().excuse(gap_s, now)
        self.roster.excuse(gap_s)

    def explain(self, info: JobInfo, now: float) -> None:
        for name in self._silent(now)[:1]:
            info.activity = (
                f"node {name} is silent but its host answers; it is taken to be suspended"
            )
            info.activity_kind = job_pb2.ACTIVITY_KIND_NODE_SUSPENDED

    def _silent(self, now: float) -> list[str]:
        placed = self.jobs.placed.get(self.job_id)
        names = placed.nodes if placed else ()
        return [n for n in names if n in self.roster.members and self.nodes.is_silent(n, now)]

    def _place(self, job: Job, now: float) -> None:
        present = {name for name, node in self.nodes.items() if node.connected}
        if job.post_mortem:
            self._look_for_cause(job, present, now)
            return
        decision = self.roster.decide(present, job.excluded, now)
        if isinstance(decision, Wait):
            lifecycle.set_activity(job, decision.why)
        elif isinstance(decision, Begin):
            lifecycle.record(job, decision.findings)
            self._begin_on(job, decision.nodes, job.spec.gpus, now)
        else:
            state = job.attempts[-1].outcome if job.attempts else job_pb2.JOB_STATE_REJECTED
            lifecycle.record(job, decision.findings[:-1])
            lifecycle.refuse(job, state, decision.findings[-1], now)

    def _signal(self, number: int, now: float, *, again: bool) -> None:
        """A scheduler signals every node, and that is one request."""
        job = self.jobs.get(self.job_id)
        if job is None:
            return
        with self.jobs.changing(now, job):
            if number in specs.ENDING_SIGNALS:
                if not job.info.HasField("signal") or (again and number == signal.SIGINT):
                    lifecycle.cancel(job, number, now)
            elif number in specs.WARNING_SIGNALS and (
                now - self._passed_at.get(number, -math.inf) >= specs.SAME_SIGNAL_S
            ):
                self._passed_at[number] = now
                lifecycle.pass_signal(job, number)
