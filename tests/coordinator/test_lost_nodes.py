"""When a silent node is given up."""

import pytest

from muster_coordinator.lifecycle import lost_nodes
from muster_coordinator.lifecycle.lost_nodes import Beacon


@pytest.mark.parametrize(
    ("changes", "gives_up"),
    [
        ({"silent_s": 1799}, False),
        ({}, True),
        ({"beacon": Beacon.ALIVE}, False),
        ({"peers_progress": True}, False),
        ({"silent_s": 31, "stopping": True}, True),
    ],
)
def test_a_wedged_node_is_given_up_at_the_busy_timeout(changes, gives_up):
    facts = dict.fromkeys(["peers_progress", "stopping", "forced"], False)
    facts |= {"silent_s": 1800, "timeout_s": 30, "beacon": Beacon.WEDGED, "wedged_s": 1800}
    assert (
        bool(lost_nodes.reason_to_give_up(can_restart_elsewhere=True, **facts | changes))
        == gives_up
    )
