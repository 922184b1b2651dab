"""The watch's decisions, on modelled Gloo and NCCL ranks."""

import math
import random

import pytest

from muster_analysis.findings import NOTE, WARNING
from muster_analysis.watch.hangs import Watch
from muster_proto import watch_pb2
from muster_proto.job_pb2 import JobSpec
from schedules import Model

backends = pytest.mark.parametrize("nccl", [False, True], ids=["gloo", "nccl"])
OPS = ["all_reduce", "barrier", "broadcast", "all_gather"]
WORLD, WAIT = {"0": [0, 1]}, ("wait",)


def sync(op="all_reduce", group="0"):
    return "sync", group, op


def healthy_schedule(rng):
    """Ranks follow one global order of collectives, each at its own pace."""
    size = rng.randint(2, 5)
    groups = {"0": list(range(size))}
    for name in "123":
        groups[name] = sorted(rng.sample(range(size), rng.randint(2, size)))
    programs = [[] for _ in range(size)]
    for _ in range(rng.randint(2, 7)):
        # Asynchronous collectives of different groups may begin in any order.
        batch = [
            (name, rng.choice(OPS)) for name in rng.sample(list(groups), rng.choice([1, 1, 3]))
        ]
        for rank, program in enumerate(programs):
            own = [entry for entry in batch if rank in groups[entry[0]]]
            for name, op in rng.sample(own, len(own)):
                if rng.random() < 0.3:
                    program.append(rng.choice([("compute", rng.choice([1, 8])), ("sleep", 2)]))
                program.append(("sync" if len(batch) == 1 else "async", name, op))
            program += [WAIT] * len(own)
    return groups, programs


@backends
@pytest.mark.parametrize("seed", range(3))
def test_no_healthy_schedule_is_convicted(seed, nccl):
    rng = random.Random(seed)
    for _ in range(25):
        model = Model(*healthy_schedule(rng), nccl)
        # On NCCL nothing tells a host that computes in one native call from one that spins.
        verdict, notes, _ = model.run(hang_timeout_s=20 if nccl else 7)
        assert verdict is None, verdict.summary
        assert all(rank.exited for rank in model.ranks)
        assert all(note.severity == NOTE for note in notes)


@backends
@pytest.mark.parametrize("seed", range(3))
def test_every_broken_schedule_is_convicted_and_blames_the_breaker(seed, nccl):
    rng = random.Random(seed)
    for _ in range(25):
        groups, programs = healthy_schedule(rng)
        breaker = rng.randrange(len(programs))
        fault, code = rng.choice(
            [
                (sync("all_to_all"), "collective-mismatch"),
                (("exit",), "rank-exited"),
                (("sleep", math.inf), "rank-stuck"),
            ]
        )
        for rank, program in enumerate(programs):
            program += [fault if rank == breaker else sync("barrier"), WAIT]
        verdict, _, _ = Model(groups, programs, nccl).run(hang_timeout_s=20)
        tie = code == "collective-mismatch" and len(programs) == 2
        assert verdict.code == code
        assert breaker in verdict.ranks
        # A late rank has not shown its side yet, and the proof does not wait for it.
        assert list(verdict.ranks) == [breaker] or tie or len(verdict.ranks) == 2


@backends
def test_a_mismatch_among_64_ranks_reads_as_easily_as_among_two(nccl):
    programs = [[sync("barrier" if rank == 17 else "all_reduce"), WAIT] for rank in range(64)]
    verdict, _, seconds = Model({"0": list(range(64))}, programs, nccl).run()
    assert (verdict.code, list(verdict.ranks)) == ("collective-mismatch", [17])
    assert verdict.summary.startswith("Ranks 0-16, 18-63 entered all_reduce at train.py")
    assert [len(stack.ranks) for stack in verdict.stacks] == [1, 63]
    assert len(verdict.sites) == 64 and seconds <= 1


@backends
def test_a_cycle_blames_its_members_and_not_who_waits_behind_them(nccl):
    groups = {"0": [0, 1, 2, 3], "a": [0, 1], "b": [1, 2], "c": [0, 2]}
    programs = [[sync(group=name), WAIT] for name in "abc0"]
    verdict, _, seconds = Model(groups, programs, nccl).run()
    assert (verdict.code, list(verdict.ranks)) == ("collective-cycle", [0, 1, 2])
    # A host that waits for its GPU may be waiting for its own kernels.
    assert 120 <= seconds <= 121 if nccl else seconds < 2


@backends
def test_a_seeming_cycle_through_a_rank_that_waits_for_a_busy_one_is_no_proof(nccl):
    groups = {"a": [0, 1], "b": [0, 2], "c": [0, 1]}
    pending_a, blocked_b = ("async", "a", "barrier"), sync(group="b")
    programs = [
        [*([blocked_b, pending_a, WAIT] if nccl else [pending_a, blocked_b]), sync(group="c")],
        [sync(group="c"), WAIT, sync("barrier", "a")],
        [("compute", 60), sync(group="b")],
    ]
    assert Model(groups, programs, nccl).run(hang_timeout_s=5)[0] is None


@backends
def test_an_idle_rank_is_named_after_ten_seconds_and_killed_at_the_timeout(nccl):
    programs = [[sync(), WAIT], [("sleep", math.inf)]]
    verdict, notes, seconds = Model(WORLD, programs, nccl).run()
    assert [(note.code, list(note.ranks)) for note in notes] == [("rank-slow", [1])]
    assert (verdict.code, list(verdict.ranks)) == ("rank-stuck", [1])
    assert 120 <= seconds <= 121


@pytest.mark.parametrize(("options", "limit_s"), [({}, 1800), ({"busy_timeout_s": 30}, 30)])
def test_a_busy_rank_is_noted_once_and_killed_at_the_busy_timeout(options, limit_s):
    verdict, notes, seconds = Model(WORLD, [[sync()], [("compute", math.inf)]]).run(**options)
    assert [note.code for note in notes] == ["rank-slow"]
    assert verdict.code == "rank-stuck" and limit_s <= seconds <= limit_s + 1


def test_warn_names_a_proven_hang_once_and_never_kills():
    verdict, notes, _ = Model(WORLD, [[sync()], [sync("barrier")]]).run(200, only_warn=True)
    assert verdict is None
    assert [(note.code, note.severity) for note in notes] == [("collective-mismatch", WARNING)]


def test_a_job_in_which_nobody_waits_is_only_warned_about():
    verdict, notes, _ = Model(WORLD, [[("sleep", 700)]] * 2).run(hang_timeout_s=5)
    assert verdict is None and [note.code for note in notes] == ["job-idle"]


def nccl_rank(number, *entries, timeout_s=600, **fields):
    """A rank that spins in .item(), past its pending collectives."""
    rank = watch_pb2.RankObservation(rank=number, pid=100 + number, main_quiet_s=60, **fields)
    beat = rank.heartbeat
    beat.nccl = beat.still = beat.joined = beat.recorder = True
    beat.call.name = "item"
    for group, size in entries:
        beat.groups.add(name=group, ranks=[0, 1], entered=7, timeout_s=timeout_s)
        beat.collectives.add(
            group=group, sequence=7, op="all_reduce", bytes=size, shape=f"float[{size // 4}]",
            pending=True, nccl=True,
        )  # fmt: skip
    return rank


def first_verdict(ranks, seconds, step_s=0.5, **options):
    watch = Watch(JobSpec(**options))
    for tick in range(int(seconds / step_s)):
        if verdict := watch.observe(ranks, tick * step_s).verdict:
            return verdict, tick * step_s
    return None, None


def test_spinning_nccl_ranks_that_have_all_arrived_are_a_stall():
    verdict, seconds = first_verdict([nccl_rank(n, ("0", 8)) for n in (0, 1)], 200)
    assert (verdict.code, list(verdict.ranks), seconds) == ("collective-stalled", [], 120)


def test_different_sizes_are_a_mismatch_that_shows_both_shapes():
    verdict, _ = first_verdict([nccl_rank(0, ("0", 8)), nccl_rank(1, ("0", 16))], 3)
    assert verdict.code == "collective-mismatch"
    assert "float[2]" in verdict.summary and "float[4]" in verdict.summary


@pytest.mark.parametrize(("silent_s", "seconds"), [(0, 0.25), (0.3, 0.5)])
def test_a_mismatch_is_proven_sooner_if_both_ranks_have_said_so_twice(silent_s, seconds):
    ranks = [nccl_rank(0, ("0", 8)), nccl_rank(1, ("0", 16), silent_s=silent_s)]
    assert first_verdict(ranks, 3, step_s=0.25)[1] == seconds


def test_nccl_collectives_queued_in_opposite_orders_are_a_cycle():
    ranks = [nccl_rank(0, ("a", 8), ("b", 8)), nccl_rank(1, ("b", 8), ("a", 8))]
    verdict, seconds = first_verdict(ranks, 200)
    assert (verdict.code, list(verdict.ranks), seconds) == ("collective-cycle", [0, 1], 120)


@pytest.mark.parametrize(("main_quiet_s", "code"), [(60, "collective-stalled"), (0, None)])
def test_when_a_dump_blocks_proc_says_whether_the_ranks_live(main_quiet_s, code):
    ranks = [nccl_rank(number, silent_s=30) for number in (0, 1)]
    for rank in ranks:
        rank.heartbeat.dumping, rank.main_quiet_s = True, main_quiet_s
    verdict, _ = first_verdict(ranks, 200)
    assert (verdict and verdict.code) == code


def test_the_groups_own_timeout_lengthens_the_busy_timeout():
    ranks = [nccl_rank(0, ("0", 8), timeout_s=2400), watch_pb2.RankObservation(rank=1)]
    assert first_verdict(ranks, 3000, step_s=1)[1] == 2400


@pytest.mark.parametrize("reason", ["debugger", "prompt", "suspended", "stale"])
def test_a_paused_or_unknown_job_is_never_killed(reason):
    ranks = [nccl_rank(0, ("0", 8)), nccl_rank(1, idle_s=999)]
    assert first_verdict(ranks, 20, hang_timeout_s=5)[0].code == "rank-stuck"
    if reason == "debugger":
        ranks[1].state = watch_pb2.PROCESS_STATE_TRACED
    elif reason == "prompt":
        ranks[1].heartbeat.interactive = True
    elif reason == "suspended":
        ranks[0].state = ranks[1].state = watch_pb2.PROCESS_STATE_STOPPED
    else:
        ranks[0].silent_s = 30
    assert first_verdict(ranks, 200, hang_timeout_s=5, busy_timeout_s=5)[0] is None


def test_a_gap_in_time_does_not_count_as_waiting():
    watch, ranks = Watch(JobSpec()), [nccl_rank(0, ("0", 8)), nccl_rank(1, idle_s=9999)]
    assert not any(watch.observe(ranks, now).verdict for now in (0, 0.5, 9000, 9000.5, 3, 3.5))
