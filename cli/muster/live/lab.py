"""Everything that one person can see just now."""

import functools
import getpass
from dataclasses import dataclass
from typing import TYPE_CHECKING

from muster.errors import BadInput, MusterError
from muster.live.own_runs import ANSWER_S, OwnRuns, saved_report
from muster.live.polled import Polled
from muster.live.this_machine import ThisMachine
from muster.runs import history, lookup
from muster_analysis.live import merging
from muster_proto import sweeps
from muster_proto.job_pb2 import JobInfo, Report
from muster_proto.live_pb2 import LiveJob, LookResponse, SearchRequest

if TYPE_CHECKING:
    from muster.client import Client

CLUSTER_ANSWER_S = 5.0


@dataclass(frozen=True)
class Scene:
    look: LookResponse
    # The cluster does not answer, and what `look` has of it is from before.
    trouble: MusterError | None


class Lab:
    """Any number of threads may use it."""

    def __init__(self, cluster: "Client | None", *, own: bool = True) -> None:
        """With `own`, this account's runs and this machine's GPUs are part of it."""
        self.cluster, self.own = cluster, own
        self._runs, self._machine = OwnRuns(), ThisMachine()
        self._polled: dict[tuple[bool, bool], Polled[LookResponse]] = {}

    def scene(self, *, nodes: bool = True, ranks: bool = False) -> Scene:
        polled = self._ask_cluster(nodes, ranks)
        if self.own and nodes:
            self._machine.ask()
        runs = list(self._runs.looks(ranks=ranks)) if self.own else []
        age_s, error = polled.answer() if polled else (0, None)
        shared = polled.value if polled and polled.value else LookResponse()
        look = merging.aged(shared, age_s) if error else shared
        if self.own:
            here = self._machine.node() if nodes else None
            look = merging.merged(look, runs, here, getpass.getuser())
        return Scene(look, error)

    def job(self, job_id: str) -> lookup.Job:
        """Raises BadInput."""
        if self.cluster and (job_id.isdecimal() or sweeps.is_sweep(job_id)):
            return lookup.ClusterJob(self.cluster, job_id)
        if not self.own:
            raise BadInput(f"there is no job {job_id[:40]}")
        return lookup.LocalJob(history.find(job_id[:40]))

    def report(self, job_id: str) -> Report:
        job = self.job(job_id)
        is_run = isinstance(job, lookup.LocalJob)
        return saved_report(history.find(job.id))[0] if is_run else job.report()

    def look_at(self, job_id: str) -> LiveJob:
        """With its ranks and its curves."""
        job = self.job(job_id)
        if not isinstance(job, lookup.LocalJob):
            return job.client().look(job.id, timeout_s=CLUSTER_ANSWER_S).jobs[0]
        try:
            with job.client() as client:
                return client.look(job.id, timeout_s=ANSWER_S).jobs[0]
        except MusterError:  # it has ended, is suspended, or is on another host
            return merging.of_report(*saved_report(history.find(job.id)))

    def search(self, request: SearchRequest) -> tuple[list[JobInfo], MusterError | None]:
        """One page, newest first, and why the cluster's jobs are missing from it if they are."""
        own = self._runs.infos() if self.own else ()
        found, trouble = [info for info in own if merging.matches(info, request)], None
        try:
            found += self.cluster.search(request) if self.cluster else []
        except MusterError as error:
            trouble = error
        return sorted(found, key=lambda info: -info.submitted_at)[: request.limit], trouble

    def _ask_cluster(self, nodes: bool, ranks: bool) -> Polled[LookResponse] | None:
        if self.cluster is None:
            return None
        look = functools.partial(
            self.cluster.look, nodes=nodes, ranks=ranks, timeout_s=CLUSTER_ANSWER_S
        )
        return self._polled.setdefault((nodes, ranks), Polled(look)).ask()
