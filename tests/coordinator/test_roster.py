import pytest

from muster_coordinator.multinode.roster import Begin, GiveUp, Roster, Rules, TurnedAway, Wait

TERMS = {"Muster": "1.0", "torch": "2.4.1"}


def roster_of(low, high, *ranks, hosts=()):
    roster = Roster(Rules(low, high, TERMS, 600, 30, 60, hosts), 0)
    for rank in ranks:
        roster.admit(f"n{rank}", rank, TERMS, 0)
    return roster


def decide(roster, now, excluded=()):
    return roster.decide(roster.members, excluded, now)


def test_nodes_are_ordered_by_rank_and_those_of_one_host_get_names_of_their_own():
    roster = roster_of(3, 3)
    assert [roster.admit("a", rank, TERMS, 0) for rank in (0, 2, 1)] == ["a", "a#2", "a#1"]
    assert decide(roster, 1) == Begin(["a", "a#1", "a#2"], [])


def test_a_node_that_never_comes_is_named_at_the_deadline():
    roster = roster_of(3, 3, 0, 2, hosts=("n0", "n1", "n2"))
    assert decide(roster, 599) == Wait("waiting for node n1 to join (up to 10 min)")
    assert decide(roster, 600).findings[0].summary == "Node n1 did not join within 10 min."


def test_a_range_waits_a_while_for_more_and_restarts_with_a_late_one():
    roster = roster_of(1, 3, 0, 1)
    assert isinstance(decide(roster, 5), Wait) and isinstance(decide(roster, 34), Wait)
    begin = decide(roster, 35)
    assert (begin.nodes, [found.code for found in begin.findings]) == (
        ["n0", "n1"],
        ["node-missing"],
    )
    roster.admit("n2", 2, TERMS, 100)
    roster.leave("n1", 200)
    assert decide(roster, 200) == Begin(["n0", "n2"], [])


def test_a_node_that_was_turned_away_may_come_again_but_not_for_long():
    for returns in (True, False):
        roster = roster_of(2, 2, 0)
        with pytest.raises(
            TurnedAway, match=r"n1 .* has torch 2.7.1, where node 0 has torch 2.4.1"
        ):
            roster.admit("n1", 1, TERMS | {"torch": "2.7.1"}, 100)
        assert isinstance(decide(roster, 109), Wait)
        if returns:
            roster.admit("n1", 1, TERMS, 109)
        assert isinstance(decide(roster, 110), Begin if returns else GiveUp)


def test_a_lost_node_can_be_replaced_and_an_unfit_one_is_not_waited_for():
    roster = roster_of(2, 2, 0, 1)
    decide(roster, 1)
    assert isinstance(decide(roster, 2, excluded={"n1"}), GiveUp)
    roster.leave("n1", 1000)
    assert isinstance(decide(roster, 1059), Wait) and isinstance(decide(roster, 1060), GiveUp)
    roster.admit("spare", 1, TERMS, 1059)
    assert decide(roster, 1060) == Begin(["n0", "spare"], [])


def test_two_nodes_with_one_rank_are_both_named():
    with pytest.raises(TurnedAway, match="node other has the node rank 0, which n0 has already"):
        roster_of(2, 2, 0).admit("other", 0, TERMS, 1)
