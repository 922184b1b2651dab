import asyncio

from muster_coordinator.multinode.api import NodeZero
from muster_coordinator.multinode.placement import SeveralNodes
from muster_coordinator.multinode.roster import Roster, Rules
from muster_coordinator.server.coordinator import Clock
from muster_coordinator.storage.logs import Logs
from muster_proto.service_pb2 import MeetRequest


def test_the_end_of_a_node_that_was_given_up_changes_nothing():
    async def story():
        now = Clock()
        run = SeveralNodes("r1", Roster(Rules(2, 2, {}, 600, 30, 60), now()), now())
        zero, request = NodeZero(run, Logs(), now), MeetRequest(node="b", node_rank=1)

        wedged = zero.admit(request)
        run.lose("b", "is wedged", now())
        zero.drop(wedged.secret, "has gone")

        wedged = zero.admit(request)
        run.lose("b", "is wedged", now())
        successor = zero.admit(request)
        zero.drop(wedged.secret, "has gone")
        assert (run.roster.members, zero.members) == ({"b": 1}, {successor.secret: "b"})

    asyncio.run(story())
