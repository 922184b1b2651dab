"""One job, which has the node of its `muster run` to itself."""

from muster_coordinator import lifecycle
from muster_coordinator.state.cluster import Cluster
from muster_coordinator.storage.store import Store
from muster_proto.job_pb2 import JobSpec
from muster_proto.state_pb2 import Job, NodeRules


class OneNode(Cluster):
    def __init__(self, job_id: str, now: float) -> None:
        super().__init__(Store(), now)
        self.job_id = job_id

    def admit(self, spec: JobSpec, owner: str) -> tuple[str, NodeRules]:
        return self.job_id, NodeRules(only_node=True, needs_every_node=True, waits_on_node=True)

    def place(self, now: float) -> None:
        job = self.jobs.get(self.job_id)
        if job and not job.parts and now >= job.not_before:
            with self.jobs.changing(now, job):
                self._place(job, now)

    def excuse(self, gap_s: float, now: float) -> None:
        """The job was suspended along with its coordinator."""
        super().excuse(gap_s, now)
        self.jobs.change_each(now, self.jobs.values(), lambda job: lifecycle.discount(job, gap_s))

    def _place(self, job: Job, now: float) -> None:
        if self.nodes:
            self._begin_on(job, list(self.nodes), job.spec.gpus, now)
