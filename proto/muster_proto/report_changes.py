"""Sending only what has changed in a report, which holds every node's inventory and every curve."""

from collections.abc import Iterable, Iterator
from typing import Any

from muster_proto.job_pb2 import Attempt, Report, ReportChange
from muster_proto.service_pb2 import FollowResponse

_LISTS = {"attempts": "attempt_count", "findings": "finding_count", "events": "event_count"}


def between(old: Report, new: Report) -> ReportChange:
    change = ReportChange(
        job=new.job if new.job != old.job else None,
        plan=new.plan if new.plan != old.plan else None,
        has_plan=new.HasField("plan"),
        provenance=new.provenance if new.provenance != old.provenance else None,
        profile=new.profile if new.profile != old.profile else None,
    )
    for name, count in _LISTS.items():
        before, after = getattr(old, name), getattr(new, name)
        setattr(change, count, len(after))
        for place, entry in enumerate(after):
            if place >= len(before) or entry != before[place]:
                getattr(change, name)[place].CopyFrom(entry)
    for place in [place for place in change.attempts if place < len(old.attempts)]:
        if _with_training(old.attempts[place], new.attempts[place]) == new.attempts[place]:
            change.trainings[place].CopyFrom(change.attempts.pop(place).training)
    return change


def applied(old: Report, response: FollowResponse) -> Report:
    """An older coordinator sends the whole report each time."""
    if response.HasField("report"):
        return response.report
    change = response.change
    lists: dict[str, Any] = {
        name: list(_entries(getattr(old, name), getattr(change, name), getattr(change, count)))
        for name, count in _LISTS.items()
    }
    plan = change.plan if change.HasField("plan") else old.plan
    known = change if change.HasField("provenance") else old
    profiled = change if change.HasField("profile") else old
    new = Report(
        schema=old.schema,
        job=change.job if change.HasField("job") else old.job,
        plan=plan if change.has_plan else None,
        provenance=known.provenance if known.HasField("provenance") else None,
        profile=profiled.profile if profiled.HasField("profile") else None,
        **lists,
    )
    for place, training in change.trainings.items():
        new.attempts[place].training.CopyFrom(training)
    return new


def reports(responses: Iterable[FollowResponse]) -> Iterator[Report]:
    report = Report()
    for response in responses:
        yield (report := applied(report, response))


def _entries(old: Any, changed: Any, count: int) -> Iterator[Any]:
    return (changed[place] if place in changed else old[place] for place in range(count))


def _with_training(attempt: Attempt, donor: Attempt) -> Attempt:
    copy = Attempt()
    copy.CopyFrom(attempt)
    copy.training.CopyFrom(donor.training)
    return copy
