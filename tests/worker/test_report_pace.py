"""When a worker reports, on an event loop whose clock skips to the next timer."""

import asyncio
import selectors

import pytest

from muster_proto.node_pb2 import AttemptStatus
from muster_proto.service_pb2 import ReportGaps
from muster_worker.service.pace import Pace

MOVING = AttemptStatus(ranks=[{"heartbeat": {"call": {"name": "all_reduce"}}}])
STILL = AttemptStatus(ranks=[{"heartbeat": {"still": True}}])
SILENT = AttemptStatus(ranks=[{"silent_s": 5}])
LARGE = ReportGaps(calm_s=2, stall_s=1)


class Skipping(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        self.now += timeout
        return []


@pytest.fixture(autouse=True)
def _on_the_second(monkeypatch):
    monkeypatch.setattr("random.random", lambda: 0)


def next_report_at(gaps, sent, happens):
    """After a report of `sent` at 0 s, and what `happens` at 0.25 s."""

    async def wait():
        pace = Pace()
        pace.gaps = gaps
        pace.sending([sent])
        loop.call_at(0.25, happens, pace)
        await pace.until_due()

    loop = asyncio.SelectorEventLoop(clock := Skipping())
    loop.time = lambda: clock.now
    loop.run_until_complete(wait())
    loop.close()
    return clock.now


@pytest.mark.parametrize(
    ("gaps", "sent", "sampled", "at"),
    [
        (ReportGaps(), MOVING, MOVING, 0.25),
        (ReportGaps(), STILL, STILL, 0.25),
        (LARGE, MOVING, MOVING, 2),
        (LARGE, MOVING, STILL, 1),
        (LARGE, MOVING, SILENT, 1),
        (LARGE, STILL, MOVING, 1),
    ],
)
def test_a_sample_waits_only_for_the_gap_that_the_coordinator_asks_for(gaps, sent, sampled, at):
    assert next_report_at(gaps, sent, lambda pace: pace.sample(sampled)) == at


def test_each_worker_of_a_large_cluster_has_a_beat_of_its_own(monkeypatch):
    monkeypatch.setattr("random.random", lambda: 0.75)
    assert next_report_at(LARGE, MOVING, lambda pace: pace.sample(MOVING)) == 1.5


def test_news_never_waits():
    assert next_report_at(LARGE, MOVING, Pace.news) == 0.25


def test_a_worker_with_nothing_to_say_still_reports():
    assert [next_report_at(gaps, MOVING, id) for gaps in (ReportGaps(), LARGE)] == [1, 2]
