"""Who has come to a job, who was turned away, and whether to begin, wait or give up."""

from collections.abc import Container, Mapping
from dataclasses import dataclass

from muster_analysis.findings import ERROR, WARNING, finding
from muster_proto.finding_pb2 import Finding
from muster_proto.util import text

# A node that was turned away, or has left, gets this long to come again.
SECOND_TRY_S = 10.0
MAX_REFUSALS = 100
# A wait that is shorter than this is not worth a word.
QUIET_S = 3.0


@dataclass(frozen=True)
class Rules:
    min_nodes: int
    max_nodes: int
    terms: Mapping[str, str]
    join_s: float
    # From having enough nodes to beginning without the rest.
    last_call_s: float
    # For a lost node's replacement.
    rejoin_s: float
    # By node rank, where they are known.
    hosts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Begin:
    nodes: list[str]
    findings: list[Finding]


@dataclass(frozen=True)
class Wait:
    why: str


@dataclass(frozen=True)
class GiveUp:
    findings: list[Finding]


@dataclass(frozen=True)
class _Refusal:
    node: str
    summary: str
    remedy: str
    at: float


class TurnedAway(Exception):
    pass


class Roster:
    def __init__(self, rules: Rules, now: float) -> None:
        self.rules = rules
        # Each member's node rank, if it asked for one, in the order of their coming.
        self.members: dict[str, int | None] = {}
        self._refusals: dict[int | str, _Refusal] = {}
        self._since, self._wait_s = now, rules.join_s
        self._enough_at: float | None = None
        self._begun = False

    def admit(self, name: str, rank: int | None, terms: Mapping[str, str], now: float) -> str:
        """Returns the node's name within the job. Raises TurnedAway."""
        if differences := _differences(self.rules.terms, terms):
            raise self.refuse(name, rank, f"has {differences}", now)
        if rank is not None and not 0 <= rank < self.rules.max_nodes:
            raise self.refuse(name, None, f"has the node rank {rank}, which is out of range", now)
        if rank is not None and rank in self.members.values():
            holder = next(other for other, taken in self.members.items() if taken == rank)
            remedy = "Give each node its own --node-rank."
            why = f"has the node rank {rank}, which {holder} has already"
            raise self.refuse(name, None, why, now, remedy)
        if len(self.members) >= self.rules.max_nodes:
            raise TurnedAway(f"the job has all of its {self.rules.max_nodes} nodes already")
        for key in (rank, name):
            self._refusals.pop(name if key is None else key, None)
        numbers = range(1 if rank is None else rank, self.rules.max_nodes * 2 + 1)
        # Several may run on one host.
        name = next(n for n in (name, *(f"{name}#{i}" for i in numbers)) if n not in self.members)
        self.members[name] = rank
        return name

    def refuse(
        self, name: str, rank: int | None, why: str, now: float, remedy: str = ""
    ) -> TurnedAway:
        """Note why a node that may be one of the job's takes no part."""
        summary = f"node {name}{'' if rank is None else f' (node rank {rank})'} {why}"
        if len(self._refusals) < MAX_REFUSALS and (
            rank is None or rank not in self.members.values()
        ):
            self._refusals[name if rank is None else rank] = _Refusal(name, summary, remedy, now)
        return TurnedAway(summary)

    def has_heard_of(self, rank: int) -> bool:
        return self._begun or rank in self._refusals or rank in self.members.values()

    def leave(self, name: str, now: float) -> None:
        rank = self.members.pop(name)
        if self._begun:
            self._since, self._wait_s = now, self.rules.rejoin_s
        else:
            self.refuse(name, rank, "left before the job began", now, "Read that node's output.")

    def excuse(self, gap_s: float) -> None:
        self._since += gap_s

    def decide(
        self, present: Container[str], excluded: Container[str], now: float
    ) -> Begin | Wait | GiveUp:
        """`present` members can take orders, and `excluded` ones have failed preflight."""
        rules, deadline = self.rules, self._since + self._wait_s
        here = [name for name in self._in_order() if name in present]
        usable = [name for name in here if name not in excluded]
        if len(usable) >= rules.min_nodes:
            self._enough_at = self._enough_at or now
            deadline = min(deadline, self._enough_at + rules.last_call_s)
            complete = len(here) + len(self._refusals) >= rules.max_nodes
            if self._begun or complete or now >= deadline:
                absences = [] if self._begun else self._absences(len(here), now, fatal=False)
                self._begun = True
                self._refusals.clear()
                return Begin(usable, absences)
        else:
            self._enough_at = None
            possible = rules.max_nodes - (len(here) - len(usable))
            if possible < rules.min_nodes:
                return GiveUp([self._too_few(len(usable))])
            if not self._begun and possible - len(self._refusals) < rules.min_nodes:
                deadline = min(deadline, min(r.at for r in self._refusals.values()) + SECOND_TRY_S)
            if now >= deadline:
                late = [self._too_few(len(usable))] if self._begun else []
                return GiveUp(late or self._absences(len(here), now, fatal=True))
        if now - self._since < QUIET_S:
            return Wait("")
        limit = text.duration(deadline - self._since)
        return Wait(f"waiting for {self._missing(len(here))} to join (up to {limit})")

    def _in_order(self) -> list[str]:
        last = self.rules.max_nodes
        return sorted(self.members, key=lambda n: last if (r := self.members[n]) is None else r)

    def _too_few(self, usable: int) -> Finding:
        summary = (
            f"the job needs {text.counted(self.rules.min_nodes, 'node')}, and has {usable} left "
            "that can run it"
        )
        remedy = "Mend or replace the nodes named above, or allow fewer with --nnodes MIN:MAX."
        return finding("node-missing", ERROR, summary, remedy=remedy)

    def _absences(self, here: int, now: float, *, fatal: bool) -> list[Finding]:
        severity = ERROR if fatal else WARNING
        findings = [
            finding(
                "node-refused", severity, r.summary, remedy=r.remedy, node=r.node, subject=str(key)
            )
            for key, r in self._refusals.items()
        ]
        if here + len(findings) < self.rules.max_nodes:
            missing = self._missing(here + len(findings), but=self._refusals)
            summary = f"{missing} did not join within {text.duration(now - self._since)}"
            joined = [f"These did: {', '.join(self._in_order())}."]
            findings.append(
                finding("node-missing", severity, summary, evidence=joined, subject=missing)
            )
        return findings

    def _missing(self, here: int, but: Container[int | str] = ()) -> str:
        ranks, hosts = self.members.values(), self.rules.hosts
        absent = [r for r in range(self.rules.max_nodes) if r not in ranks and r not in but]
        if None in ranks or not absent:
            return f"{self.rules.max_nodes - here} of the {self.rules.max_nodes} nodes"
        if hosts:
            names = ", ".join(hosts[rank] for rank in absent[:20])
            return f"node{'s' if absent[1:] else ''} {names}{', ...' if absent[20:] else ''}"
        return text.numbered("node", absent)


def _differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    names = [name for name in sorted({*ours, *theirs}) if ours.get(name) != theirs.get(name)]
    if "Muster" in names:
        names = ["Muster"]  # another version may spell the rest differently

    def words(terms: Mapping[str, str]) -> str:
        each = (f"{n} {terms[n]}".strip() if n in terms else f"no {n}" for n in names[:5])
        return text.printable(", ".join(each))[:300]

    return f"{words(theirs)}, where node 0 has {words(ours)}" if names else ""
