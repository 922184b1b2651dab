"""Reports that come faster than the coordinator can hear them."""

import asyncio

import pytest

from muster_coordinator.server.newest_reports import hear_newest
from muster_proto.service_pb2 import SyncRequest


async def sent(*requests, error=None):
    for request in requests:
        yield SyncRequest(**request)
    if error:
        raise error


def test_a_report_that_waits_is_replaced_and_what_is_sent_once_is_kept():
    heard = []
    requests = sent(
        {"machine": {"cpus": 4}, "attempts": [{"sample": 1}]},
        {"machine": {"cpus": 8}, "readings": [{"index": 3}]},
        {"attempts": [{"sample": 3}]},
    )
    asyncio.run(hear_newest(requests, asyncio.Lock(), heard.append))
    assert heard == [
        SyncRequest(machine={"cpus": 8}, readings=[{"index": 3}], attempts=[{"sample": 3}])
    ]


def test_other_work_goes_between_any_two_reports_and_every_node_is_heard():
    order = []

    async def user():
        while True:
            order.append("user")
            await asyncio.sleep(0)

    async def main():
        turn, asking = asyncio.Lock(), asyncio.create_task(user())
        calls = (sent({"node": f"n{number}"}) for number in range(50))
        await asyncio.gather(*(hear_newest(c, turn, lambda r: order.append(r.node)) for c in calls))
        asking.cancel()

    asyncio.run(main())
    places = [order.index(f"n{number}") for number in range(50)]
    assert places == sorted(places) and {order[place - 1] for place in places} == {"user"}


def test_reports_that_are_handed_over_one_in_a_round_leave_no_backlog_behind():
    heard = []

    async def trickle():
        for sample in range(100):
            yield SyncRequest(attempts=[{"sample": sample}])
            await asyncio.sleep(0)

    asyncio.run(hear_newest(trickle(), asyncio.Lock(), heard.append))
    assert len(heard) < 25 and heard[-1].attempts[0].sample == 99


def test_a_failure_ends_its_own_call_and_gives_up_the_turn():
    def fail(_):
        raise ValueError("a decision failed")

    async def main():
        turn, heard = asyncio.Lock(), []
        with pytest.raises(ValueError, match="a decision failed"):
            await hear_newest(sent({}), turn, fail)
        with pytest.raises(OSError, match="cut off"):
            await hear_newest(sent({"node": "last"}, error=OSError("cut off")), turn, heard.append)
        return heard

    assert asyncio.run(main()) == [SyncRequest(node="last")]
