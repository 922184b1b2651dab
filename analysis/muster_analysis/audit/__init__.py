"""What the measures of an attempt's training say: its summary, and its findings.

`measured` joins the nodes' measures and `summary` makes the report's part of them. `replicas`,
`data`, `gradients` and `checkpoints` find what is wrong, `speed` what is slow, and `memory` and
`growth` what fills a GPU or the host.
"""

import math

from muster_analysis.audit import checkpoints, data, gradients, growth, memory, replicas, speed
from muster_analysis.audit.measured import Measured, join
from muster_analysis.audit.summary import training_of
from muster_analysis.findings import NOTE, finding
from muster_proto.audit_pb2 import Training
from muster_proto.finding_pb2 import Finding
from muster_proto.job_pb2 import Attempt
from muster_proto.measures_pb2 import NodeMeasures
from muster_proto.util import text

__all__ = ["Audit", "findings_of"]

# A review takes longer with more ranks, so those of a large job are further apart.
REVIEW_S_FOR_EACH_RANK = 0.1
# Each new summary is a write to the store.
SHORTEST_SUMMARY_GAP_S, LONGEST_SUMMARY_GAP_S = 2.0, 60.0


class Audit:
    """One attempt's latest measures. Nodes send them again, so they are not stored."""

    def __init__(self) -> None:
        self._nodes: dict[int, NodeMeasures] = {}
        self._fresh = False
        self._reviewed_at = self._summarised_at = -math.inf

    def hear(self, index: int, measures: NodeMeasures) -> None:
        if self._nodes.get(index) != measures:
            self._nodes[index], self._fresh = NodeMeasures(), True
            self._nodes[index].CopyFrom(measures)

    def review(self, attempt: Attempt, now: float) -> tuple[Training | None, list[Finding]]:
        """A summary if one is due, and all that can be found so far if anything is new."""
        ended = attempt.HasField("ended_at")
        gap_s = REVIEW_S_FOR_EACH_RANK * sum(node.ranks for node in attempt.nodes)
        if not ended and not (self._fresh and now - self._reviewed_at >= gap_s):
            return None, []
        self._fresh, self._reviewed_at = False, now
        job = join(attempt, self._nodes)
        try:
            training = training_of(job)
            findings = findings_of(job, training)
        except (ArithmeticError, ValueError) as error:
            # A rank can write anything, and its job must still come to an end.
            summary = f"the ranks' measures make no sense ({error}); the job is not affected"
            return None, [finding("audit-incomplete", NOTE, summary)]
        gap_s = (now - attempt.launched_at) / 4
        gap_s = min(max(gap_s, SHORTEST_SUMMARY_GAP_S), LONGEST_SUMMARY_GAP_S)
        if not training.steps or not (ended or now - self._summarised_at >= gap_s):
            return None, findings
        self._summarised_at = now
        return training, findings

    def explain(self, attempt: Attempt, failure: Finding) -> None:
        if failure.code == "cuda-oom":
            memory.add_batch(failure, join(attempt, self._nodes))


def findings_of(job: Measured, training: Training) -> list[Finding]:
    findings = [
        *gradients.findings(job),
        *replicas.misconfigured(job),
        *replicas.diverged(job),
        *data.duplicated(job),
        *data.order_repeats(job),
        *checkpoints.races(job),
        *speed.findings(job, training),
        *memory.findings(job),
        *growth.findings(job),
        *_incomplete(job),
    ]
    before = []
    for number, earlier in enumerate(job.earlier, 1):
        for found in findings_of(earlier, training_of(earlier)):
            found.evidence.append(f"in the job's training number {number}")
            before.append(found)
    return before + findings


def _incomplete(job: Measured) -> list[Finding]:
    failures = [(n, failure) for n, rank in job.ranks.items() for failure in rank.failures[:8]]
    if not failures:
        return []
    ranks = sorted({number for number, _ in failures})
    errors = {failure.part[:40]: failure.error[:300] for _, failure in failures}
    parts = list(errors)[:8]
    summary = (
        f"the audit of {' and '.join(parts)} failed on {text.numbered('rank', ranks)} and "
        f"switched itself off ({errors[parts[0]]}); the job is not affected"
    )
    evidence = [f"{part}: {errors[part]}" for part in parts]
    return [finding("audit-incomplete", NOTE, summary, ranks=ranks, evidence=evidence)]
