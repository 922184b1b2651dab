"""What the watch must not take for proof or for idleness, on modelled observations."""

import pytest

from muster_analysis.findings import NOTE, WARNING
from muster_analysis.watch import blind_spots
from muster_analysis.watch.hangs import Watch
from muster_proto import watch_pb2
from muster_proto.job_pb2 import JobSpec
from muster_proto.watch_pb2 import BlindSpot

PROOF, IDLE, BUSY = 0.5, 120, 1800


def rank(number, call="item", *, nccl=True, knows="ab", entered=6, **fields):
    """A rank that stands still. On NCCL it spins, and on Gloo it shows no activity."""
    seen = watch_pb2.RankObservation(rank=number, pid=100 + number, main_quiet_s=9999)
    seen.idle_s = 0 if nccl else 9999
    beat = seen.heartbeat
    beat.MergeFrom(watch_pb2.Heartbeat(nccl=nccl, still=True, joined=True, world_size=2, **fields))
    beat.recorder = fields.get("recorder", True)
    beat.stack.add(file="/project/train.py", line=10 + number)
    if call:
        beat.call.name, beat.call.communicates = call, call in ("barrier", "wait", "all_reduce")
    for name in knows:
        beat.groups.add(name=name, ranks=[0, 1], entered=entered, timeout_s=600)
    return seen


def within(seen, name, op="all_reduce", **fields):
    beat = seen.heartbeat
    beat.collectives.add(group=name, sequence=7, op=op, pending=True, nccl=beat.nccl, **fields)
    group(seen, name).entered += not fields.get("p2p")
    return seen


def group(seen, name):
    return next(own for own in seen.heartbeat.groups if own.name == name)


def idle(seen):
    seen.idle_s = 9999
    return seen


def watch(ranks, seconds=2000, each=lambda now: None):
    """The verdict's code, its ranks and its time, and then everything else that was said."""
    judge, said = Watch(JobSpec()), []
    for now in (0, 0.5, *range(1, seconds)):
        each(now)
        assessment = judge.observe(ranks, now)
        said += assessment.notes
        if found := assessment.verdict:
            return (found.code, list(found.ranks), now), [*said, found]
    return None, said


def crossed(call, **fields):
    return [within(rank(number, call, **fields), name) for number, name in enumerate("ab")]


@pytest.mark.parametrize(
    ("call", "fields", "at_s"),
    [
        ("barrier", {}, PROOF),
        ("_cuda_synchronize", {}, PROOF),
        ("item", {}, IDLE),
        ("backward", {}, BUSY),
        (None, {}, BUSY),
        ("barrier", {"other_threads": True}, BUSY),
        ("wait", {"nccl": False}, PROOF),
        ("wait", {"nccl": False, "exchanges": True}, IDLE),
    ],
)
def test_a_cycle_is_as_sure_as_its_members_are_blocked(call, fields, at_s):
    assert watch(crossed(call, **fields))[0] == ("collective-cycle", [0, 1], at_s)


@pytest.mark.parametrize("nccl", [False, True])
def test_a_thread_keeps_a_cycle_open_only_while_it_is_active(nccl):
    ranks = crossed("barrier", nccl=nccl, other_threads=True)
    assert watch(ranks)[0][2] == BUSY
    ranks[0].threads_idle_s = ranks[1].threads_idle_s = 9999
    assert watch(ranks)[0] == ("collective-cycle", [0, 1], IDLE)


def test_a_count_that_may_be_of_sends_does_not_show_that_a_rank_has_arrived():
    ranks = crossed("barrier", nccl=False)
    group(ranks[0], "b").entered = group(ranks[1], "a").entered = 7
    assert watch(ranks)[0] == ("collective-cycle", [0, 1], IDLE)


def test_ranks_that_have_all_arrived_are_a_stall_in_a_backward_pass_too():
    ranks = [within(rank(number, "backward"), "a") for number in (0, 1)]
    assert watch(ranks)[0] == ("collective-stalled", [], IDLE)


@pytest.mark.parametrize("call", ["backward", "item"])
def test_work_on_the_gpu_with_a_receive_posted_is_busy(call):
    posted = within(rank(0, call), "b", "recv", p2p=True, peers=[1])
    assert watch([posted, within(rank(1), "a")])[0][2] == BUSY


def test_with_no_recorder_only_an_idle_backward_pass_is_a_wait():
    ranks = [rank(number, "backward", recorder=False) for number in (0, 1)]
    ranks[0].heartbeat.call.communicates = True  # as an older sentinel says
    assert watch(ranks)[0] is None
    assert watch(list(map(idle, ranks)))[0] == ("collective-stalled", [], IDLE)


@pytest.mark.parametrize("sign", ["its sentinel says so", "a member lacks it", "no such rank"])
def test_a_wait_in_a_group_with_an_outsider_is_busy(sign):
    ranks = crossed("barrier", nccl=False)
    if sign == "its sentinel says so":
        group(ranks[0], "a").outside = True
    elif sign == "a member lacks it":
        del ranks[1].heartbeat.groups[0]
    else:
        group(ranks[0], "a").ranks.append(2)
    verdict, said = watch(ranks)
    assert verdict == ("rank-stuck", [0], BUSY)
    assert said[-1].summary.startswith("Rank 0 is waiting in a group that reaches outside the job")


@pytest.mark.parametrize("doubt", ["unnumbered", "unknown operation"])
def test_entries_that_are_not_understood_prove_no_mismatch(doubt):
    ranks = [within(rank(0), "a"), within(rank(1), "a", "broadcast")]
    assert watch(ranks)[0] == ("collective-mismatch", [0, 1], PROOF)
    if doubt == "unnumbered":
        group(ranks[1], "a").unnumbered = True
    else:
        ranks[1].heartbeat.collectives[0].op = "all_shuffle"
        assert "all_shuffle" in blind_spots.unwatched(ranks, ended=False)[0].summary
    assert watch(ranks)[0] == ("collective-stalled", [], IDLE)


def test_two_spellings_of_one_nccl_collective_are_no_mismatch():
    ops = ("all_gather", "_all_gather_base", "all_gather_into_tensor_coalesced")
    for op in ops[1:]:
        ranks = [within(rank(0), "a", ops[0], bytes=4), within(rank(1), "a", op, bytes=8)]
        assert watch(ranks)[0][2] == IDLE
    ranks = [within(rank(0), "a", ops[2]), within(rank(1), "a", "all_reduce_barrier")]
    assert watch(ranks)[0] == ("collective-mismatch", [0, 1], PROOF)


def test_a_collective_that_the_gpu_has_not_reached_is_no_wait():
    ranks = [within(rank(number), "a", queued=True) for number in (0, 1)]
    assert watch(ranks)[0] is None
    ranks[0].heartbeat.collectives[0].queued = False
    verdict, said = watch(ranks)
    assert verdict == ("rank-stuck", [1], BUSY) and "busy on its GPU" in said[-1].summary


@pytest.mark.parametrize(
    ("op", "code"), [("recv", "collective-cycle"), ("send", "collective-stalled")]
)
def test_nccl_receives_need_a_send(op, code):
    ops = enumerate(["recv", op])
    ranks = [within(rank(n, "barrier"), "a", own, p2p=True, peers=[1 - n]) for n, own in ops]
    for seen in ranks:  # the host has run on
        within(seen, "a", "send", p2p=True, peers=[1 - seen.rank])
    assert watch(ranks)[0][::2] == (code, IDLE)


@pytest.mark.parametrize(("entered", "verdict"), [(6, ("rank-exited", [1], PROOF)), (7, None)])
def test_a_rank_that_did_its_part_before_it_exited_is_no_deserter(entered, verdict):
    root = rank(1, None, entered=entered)
    root.state = watch_pb2.PROCESS_STATE_EXITED
    assert watch([within(rank(0), "a", "broadcast"), root], 100)[0] == verdict


def test_a_rank_that_spins_in_destroy_process_group_will_never_come():
    verdict, said = watch([within(rank(0), "a"), rank(1, None, left=True)])
    assert verdict == ("rank-exited", [1], IDLE) and "destroy_process_group" in said[-1].summary


def test_a_rank_in_an_unknown_backend_is_never_idle_and_never_waits():
    ranks = [rank(number, "all_reduce", nccl=False) for number in (0, 1)]
    for seen in ranks:
        seen.heartbeat.call.opaque = True
    verdict, said = watch(ranks)
    assert verdict is None and said[0].code == "no-progress"
    assert watch([within(rank(0, "barrier", nccl=False), "a"), ranks[1]])[0][2] == BUSY


@pytest.mark.parametrize(("exchanges", "at_s"), [(True, IDLE), (False, BUSY)])
def test_a_wait_that_no_group_explains_is_for_something_unseen(exchanges, at_s):
    ranks = [rank(0, "wait", nccl=False, exchanges=exchanges), rank(1, "barrier", nccl=False)]
    assert watch([ranks[0], within(ranks[1], "a")])[0][2] == at_s


def test_a_rank_that_takes_steps_does_not_wait_for_its_pending_receive():
    ranks = [within(rank(0), "a", "recv", p2p=True), idle(rank(1, None))]
    assert watch(ranks)[0] == ("rank-stuck", [1], IDLE)
    assert watch(ranks, each=lambda now: setattr(ranks[0].heartbeat, "steps", int(now))) == (
        None,
        [],
    )


@pytest.mark.parametrize(("replays", "verdict"), [(1, ("rank-stuck", [1], IDLE)), (2, None)])
def test_a_rank_waits_for_one_that_has_replayed_their_graph_less_often(replays, verdict):
    ranks = [rank(0), idle(rank(1, None))]
    group(ranks[0], "a").graph_replays, group(ranks[1], "a").graph_replays = 2, replays
    assert watch(ranks)[0] == verdict


def training(ranks, step_s, until_s, then=lambda now: None):
    def each(now):
        for seen in ranks:
            seen.heartbeat.steps = int(min(now, until_s) // step_s)
        then(now)

    return each


@pytest.mark.parametrize(("step_s", "quiet_s"), [(1, 120), (60, 590)])
def test_a_job_that_stops_with_no_wait_in_sight_gets_one_warning_with_stacks(step_s, quiet_s):
    ranks = [rank(0), rank(1, None)]
    assert watch(ranks, 240 + quiet_s - 1, training(ranks, step_s, 240)) == (None, [])
    verdict, [warning] = watch(ranks, 3000, training(ranks, step_s, 240))
    assert (verdict, warning.code, warning.severity) == (None, "no-progress", WARNING)
    assert "rank 0 is at train.py:10, and rank 1 is at train.py:11" in warning.summary
    assert [list(stack.ranks) for stack in warning.stacks] == [[0], [1]]


def test_loading_and_evaluating_are_not_taken_for_no_progress():
    ranks = [rank(0, None), rank(1, None)]
    assert watch(ranks) == (None, [])

    def evaluate(now):
        ranks[0].heartbeat.stack[0].line = int(now) % 50

    assert watch(ranks, 1800, training(ranks, 1, 10, evaluate)) == (None, [])
    assert watch(ranks, 1900, training(ranks, 1, 10, evaluate))[1][0].code == "no-progress"


@pytest.mark.parametrize(("torch", "severity"), [("2.7.1", NOTE), ("2.13.0+cpu", WARNING)])
def test_a_missing_recorder_is_a_warning_where_torch_should_have_one(torch, severity):
    spot = BlindSpot(kind=BlindSpot.KIND_NO_RECORDER, detail="gloo")
    ranks = [rank(number, torch=torch, blind_spots=[spot]) for number in (0, 1)]
    [found] = blind_spots.unwatched(ranks, ended=False)
    assert (found.code, found.severity, list(found.ranks)) == ("rank-unwatched", severity, [0, 1])
