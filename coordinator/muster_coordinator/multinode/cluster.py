"""The state of one job whose nodes come by themselves, and are lost when their call ends."""

import math
import signal

from muster_analysis.findings import WARNING, finding
from muster_coordinator import lifecycle
from muster_coordinator.lifecycle import lost_nodes
from muster_coordinator.lifecycle.lost_nodes import Beacon
from muster_coordinator.multinode.roster import Begin, Roster, Wait
from muster_coordinator.state.cluster import Cluster
from muster_coordinator.storage.store import Store
from muster_proto import job_pb2, specs
from muster_proto.service_pb2 import Ending, SyncRequest, SyncResponse
from muster_proto.state_pb2 import Job


class TeamCluster(Cluster):
    def __init__(self, job_id: str, roster: Roster, now: float) -> None:
        super().__init__(Store(), now, solo_id=job_id)
        self.job_id, self.roster = job_id, roster
        self._signals_heard: dict[str, list[int]] = {}
        self._passed_at: dict[int, float] = {}
        self._ending: Ending | None = None

    def admitted(self, name: str) -> None:
        """A successor to a node that has left starts with a clean sheet."""
        self._signals_heard.pop(name, None)
        if job := self.jobs.get(self.job_id):
            with self.changing(job):
                job.excluded.pop(name, None)

    def lose(self, name: str, why: str, now: float) -> None:
        self.roster.leave(name, now)
        self.disconnect(name)
        node = self.nodes.get(name)
        for job in list(node.jobs.values()) if node else ():
            index = self.nodes[name].index_in(job)
            with self.changing(job):
                if not lifecycle.is_launching(job):
                    lifecycle.record(
                        job, [finding("node-lost", WARNING, f"node {name} {why}")], index
                    )
                    lifecycle.requeue(job, now)
                elif not (job.parts[index].lost or job.parts[index].HasField("answer")):
                    lifecycle.lose_node(job, index, why, self._watches[self.job_id], now)

    def dismiss(self, ending: Ending) -> None:
        self._ending = ending
        self.changed_nodes.update(self.nodes)

    def hear(self, name: str, request: SyncRequest, now: float, address: str = "") -> None:
        if name not in self.roster.members:
            return
        heard = self._signals_heard.setdefault(name, [])
        for number in request.signals[len(heard) :]:
            self._signal(number, now, again=number in heard)
            heard.append(number)
        super().hear(name, request, now, address)

    def orders(self, name: str) -> SyncResponse:
        if self._ending:
            return SyncResponse(ending=self._ending)
        response = super().orders(name)
        for assignment in response.assignments:
            assignment.ClearField("spec")  # each node has its own, and this one holds secrets
        return response

    def pass_time(self, now: float) -> None:
        """A silent member's kernel answers, or its lifeline would have ended."""
        super().pass_time(now)
        for name in set(self.roster.members) & set(self.nodes):
            for job in list(self.nodes[name].jobs.values()):
                why = lost_nodes.reason_to_give_up(
                    silent_s=now - self.nodes[name].heard_at,
                    timeout_s=self._timeout_s,
                    beacon=Beacon.WEDGED,
                    peers_progress=now - self._watches[self.job_id].progress_at < self._timeout_s,
                    stopping=bool(job.attempts[-1].outcome),
                    forced=False,
                    can_restart_elsewhere=False,
                    wedged_s=specs.wedged_timeout_s(job.spec),
                )
                if why:
                    self.lose(name, why, now)

    def excuse(self, gap_s: float) -> None:
        super().excuse(gap_s)
        self.roster.excuse(gap_s)

    def reason(self, job_id: str, now: float) -> str:
        job = self.jobs.get(job_id)
        for name in self.roster.members if job and job.parts else ():
            if name in self.nodes and self._is_silent(name, now):
                return f"node {name} is silent but its host answers; it is taken to be suspended"
        return super().reason(job_id, now)

    def schedule(self, now: float) -> None:
        self.needs_scheduling = False
        job = self.jobs.get(self.job_id)
        if job is None or job.parts or now < job.not_before:
            return
        present = {name for name, node in self.nodes.items() if node.connected}
        with self.changing(job):
            if job.post_mortem:
                self._look_again(job, present, now)
                return
            decision = self.roster.decide(present, job.excluded, now)
            if isinstance(decision, Wait):
                job.info.activity = decision.why
            elif isinstance(decision, Begin):
                lifecycle.record(job, decision.findings)
                self._begin(job, decision.nodes, now)
            else:
                state = job.attempts[-1].outcome if job.attempts else job_pb2.JOB_STATE_REJECTED
                lifecycle.record(job, decision.findings[:-1])
                lifecycle.refuse(job, state, decision.findings[-1], now)

    def _look_again(self, job: Job, present: set[str], now: float) -> None:
        names = [node.name for node in job.attempts[-1].nodes]
        if present.issuperset(names):
            self._begin(job, names, now)
        else:
            lifecycle.end(job, job.attempts[-1].outcome, now)

    def _begin(self, job: Job, names: list[str], now: float) -> None:
        lifecycle.begin_attempt(job, [self.nodes[n].record for n in names], job.spec.gpus, now)

    def _signal(self, number: int, now: float, *, again: bool) -> None:
        """A scheduler signals every node, and that is one request."""
        job = self.jobs.get(self.job_id)
        if job is None:
            return
        with self.changing(job):
            if number in specs.ENDING_SIGNALS:
                if not job.info.HasField("signal") or (again and number == signal.SIGINT):
                    lifecycle.cancel(job, number, now)
            elif number in specs.WARNING_SIGNALS and (
                now - self._passed_at.get(number, -math.inf) >= specs.SAME_SIGNAL_S
            ):
                self._passed_at[number] = now
                lifecycle.pass_signal(job, number)
