"""The audit's decisions, on measures that are made up here."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from made_measures import GIB, PLACE, block, codes, on_gpu, only, rank, review
from muster.console.progress import Progress
from muster_analysis.audit import Audit
from muster_analysis.findings import ERROR, finding
from muster_coordinator.lifecycle.records import record_audit
from muster_proto.job_pb2 import Attempt, Report
from muster_proto.measures_pb2 import NodeMeasures, RankMeasures
from muster_proto.state_pb2 import Job
from muster_proto.watch_pb2 import Heartbeat
from muster_worker.observe.heartbeats import Reporter, speakers


def test_the_summary_adds_up_the_ranks_and_leaves_out_what_is_unknown():
    ranks = [rank(0, [block(0.01, 0.07, 0.02)] * 11), rank(1, [block(0.01, 0.09)] * 11)]
    training, findings = review(ranks)
    step = training.step
    assert findings == []
    assert (step.data_s, step.compute_s, step.peers_s) == pytest.approx((0.01, 0.08, 0.01))
    assert (training.global_batch, training.samples_per_s) == pytest.approx((64, 640))
    assert not any(map(training.HasField, ("learning_rate", "steps_per_epoch", "loss")))


def test_a_global_batch_is_unknown_while_a_rank_is_unheard_or_the_model_is_split():
    unheard = [rank(0, joining={"world_size": 2})]
    split = [rank(number, replicas=[]) for number in (0, 1)]
    assert not any(review(ranks)[0].HasField("global_batch") for ranks in (unheard, split))


def test_gpu_utilisation_is_the_mean_while_the_ranks_trained():
    curve = [{"at_s": at_s, "value": value} for at_s, value in ((1, 0), (5, 40), (7, 60), (30, 0))]
    ranks = [on_gpu(0, world=1, began_s=4, ended_s=8)]
    [gpu] = review(NodeMeasures(ranks=ranks, gpus=[{"index": 0, "utilisation": curve}]))[0].gpus
    assert (gpu.node, gpu.utilisation_percent) == ("node0", 50)


def checks(apart=lambda step: 0, steps=40, sequence=0):
    return [
        {"step": step, "sequence": step + sequence, "sum": step + apart(step), "size": 100}
        for step in range(1, steps + 1)
    ]


def test_the_minority_is_blamed_for_diverging_with_the_first_step_seen():
    ranks = [rank(n, world=3, checks=checks(lambda s, n=n: s >= 9 and n == 2)) for n in range(3)]
    found = only(ranks, ended=False)
    assert (found.code, found.ranks) == ("replicas-diverged", [2])
    assert "after step 9" in found.summary and found.sites[0].line == 7


@pytest.mark.parametrize(
    "other",
    [
        checks(lambda step: step % 8),  # averaged by hand every eighth step
        checks(lambda step: 1e-6),  # another GPU's rounding
        checks(lambda step: 1, sequence=3),  # another moment, under join()
        checks(lambda step: step == 40),  # seen once so far
    ],
)
def test_replicas_that_may_still_agree_are_not_called_diverged(other):
    assert codes([rank(0, checks=checks()), rank(1, checks=other)]) == []


def test_a_local_rank_given_as_the_rank_is_found_before_any_step():
    def node(first, launched):
        calls = [{"rank": n, "world_size": 4, "at": PLACE} for n in (0, 1)]
        for n, call in enumerate(calls if launched else ()):
            call.update(launched_rank=first + n, local_rank=n)
        return [RankMeasures(rank=call["rank"], joining=call) for call in calls]

    found = only(node(0, True), node(2, True), ended=False)
    assert (found.code, found.ranks) == ("rank-misconfigured", [2, 3])
    assert "train.py:7" in found.summary and "its RANK is 2" in found.evidence[0]
    assert codes(node(0, False), node(2, False)) == ["rank-misconfigured"]
    assert codes(node(0, True)) == []


def test_two_ranks_on_one_gpu_are_a_mistake_only_if_another_gpu_is_idle():
    ranks = [on_gpu(0), on_gpu(1, {0: GIB}, gpus=[0])]
    found = only(ranks, gpus=[0, 1])
    assert (found.code, found.ranks, found.gpus) == ("rank-misconfigured", [0, 1], [0])
    assert codes(ranks, gpus=[0]) == []


def test_input_bound_says_how_many_workers_would_keep_up():
    found = only([rank(n, [block(0.3, 0.1)] * 11) for n in (0, 1)])
    assert found.code == "input-bound" and "300 ms of each 400 ms step (75%)" in found.summary
    assert "num_workers=4" in found.remedy


def test_workers_that_deliver_in_bursts_are_input_bound():
    bursts = [block(0.6 * (place % 3 == 0)) for place in range(11)]
    found = only([rank(n, bursts, workers=7) for n in (0, 1)])
    assert found.code == "input-bound" and "no more workers" in found.remedy


def test_workers_that_start_anew_in_each_epoch_are_told_to_persist():
    found = only([rank(n, [block(0.5, restart_s=0.5)] * 11, workers=2) for n in (0, 1)])
    assert "persistent_workers=True" in found.remedy


@pytest.mark.parametrize(
    "blocks",
    [
        [block(0.002, 0.001)] * 11,  # a toy model
        [block()] * 5 + [block(5.0)] + [block()] * 5,  # one hiccup of the storage
        [block(0.3)] * 4,  # too few steps
    ],
)
def test_a_small_or_passing_wait_for_data_is_not_input_bound(blocks):
    assert codes([rank(n, blocks) for n in (0, 1)]) == []


@pytest.mark.parametrize(
    ("fields", "remedy"),
    [
        ({"workers": 17}, "num_workers=7"),
        ({"workers": 8, "core_quota": 6}, "num_workers=2"),
        ({"threads": 32}, "OMP_NUM_THREADS=8"),
        ({"workers": 16}, None),
        ({"threads": 32, "on_gpu": True}, None),
    ],
)
def test_workers_and_threads_are_counted_against_the_cores(fields, remedy):
    findings = review([rank(n, **fields) for n in (0, 1)])[1]
    assert [(f.code, remedy in f.remedy) for f in findings] == [
        ("cpu-oversubscribed", True)
    ] * bool(remedy)


def test_a_throttled_gpu_is_blamed_for_its_straggler():
    ranks = [on_gpu(n, world=4, blocks=[block(0, 0.1, 0.02)] * 11) for n in range(3)]
    ranks.append(on_gpu(3, world=4, blocks=[block(0, 0.12)] * 11))
    found = only(NodeMeasures(ranks=ranks, throttled=[{"gpu": 3, "reasons": ["heat"]}]))
    assert (found.code, found.ranks, found.gpus) == ("straggler", [3], [3])
    assert "GPU 3 is throttled by heat" in found.summary


SLOW, WAITING = block(0, 0.2), block(0, 0.1, 0.1)


def test_a_straggler_that_begins_late_is_found():
    ranks = [rank(0, [block()] * 14 + [WAITING] * 10), rank(1, [block()] * 14 + [SLOW] * 10)]
    assert only(ranks, ended=False).ranks == [1]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([SLOW, WAITING] * 6, [WAITING, SLOW] * 6),  # they take turns
        ([block()] * 11, [SLOW] * 11),  # nobody waits for it
        ([WAITING] * 11, [SLOW | {"own_compute_s": 0.1}] * 11),  # another process has its core
    ],
)
def test_a_rank_that_is_not_itself_holding_up_the_others_is_no_straggler(first, second):
    assert codes([rank(0, first), rank(1, second)]) == []


@pytest.mark.parametrize(("starved_s", "found"), [(0.09, []), (0.01, ["straggler"])])
def test_a_rank_that_spins_for_its_starved_threads_is_no_straggler(starved_s, found):
    slow = [SLOW | {"starved_s": starved_s}] * 11
    assert codes([rank(0, [WAITING] * 11, threads=2), rank(1, slow, threads=2)]) == found


@pytest.mark.parametrize(("more_s", "found"), [(0.1, []), (0.4, ["straggler"])])
def test_where_all_wait_for_data_only_a_far_later_rank_is_a_straggler(more_s, found):
    ranks = [rank(0, [block(0.2, 0.01, more_s)] * 11), rank(1, [block(0.2 + more_s, 0.01)] * 11)]
    assert codes(ranks) == ["input-bound", *found]


def calling(name, calls, times, blocks=None, **fields):
    sources = [{"name": name, "calls_per_step": calls, "time_s": s, **PLACE} for s in times]
    return [rank(n, blocks, sources=[source | fields]) for n, source in enumerate(sources)]


def test_sync_batch_norm_is_named_from_five_percent_of_the_step():
    found = only(calling("SyncBatchNorm", 106, (0.0051, 0.02)))
    assert found.code == "extra-collectives" and "GroupNorm" in found.remedy
    assert "(5%), most of it in SyncBatchNorm at train.py:7" in found.summary
    assert codes(calling("SyncBatchNorm", 106, (0.0049, 0.02))) == []


def test_ddps_own_collectives_and_a_short_of_cores_machines_latency_are_not_extra():
    assert codes(calling("DDP", 20, (0.05, 0.05), inherent=True)) == []
    assert codes(calling("all_reduce", 2, (0.008, 0.008))) == ["extra-collectives"]
    assert codes(calling("all_reduce", 2, (0.008, 0.008), [block(starved_s=0.01)] * 11)) == []


@pytest.mark.parametrize(("gpus", "found"), [(4, ["data-parallel"]), (1, [])])
def test_data_parallel_is_harmless_on_one_gpu(gpus, found):
    assert codes([rank(0, replicas=[], data_parallel={"at": PLACE, "gpus": gpus})]) == found


def test_uneven_memory_names_the_full_gpu_unless_the_model_is_split_by_hand():
    sizes = {0: 9 * GIB, 1: 5 * GIB, 2: 5 * GIB}
    found = only([on_gpu(n, {n: size}, world=3) for n, size in sizes.items()])
    assert (found.code, found.gpus) == ("memory-imbalance", [0])
    assert "9 GiB on GPU 0, against 5 GiB" in found.summary
    assert codes([on_gpu(n, {n: size}, replicas=[]) for n, size in sizes.items()]) == []
    assert codes([on_gpu(0, {0: 21 * GIB}), on_gpu(1, {1: 19 * GIB})]) == []


def test_a_context_on_another_ranks_gpu_is_stray():
    found = only([on_gpu(0, world=3), *(on_gpu(n, {0: 0, n: GIB}, world=3) for n in (1, 2))])
    assert (found.code, found.ranks, found.gpus) == ("stray-context", [1, 2], [0])
    assert codes([on_gpu(0, {0: GIB, 2: GIB}, gpus=[0, 2]), on_gpu(1)]) == []


def test_running_out_of_memory_on_a_usual_batch_points_to_a_leak():
    feed = {"latest_shape": "int64[8, 512]", "loaded": {"usual": "int64[8, 512]"}}
    audit, oom = Audit(), finding("cuda-oom", ERROR, ranks=[1])
    audit.hear(0, NodeMeasures(ranks=[rank(0), rank(1, feed=feed)]))
    audit.explain(Attempt(nodes=[{}]), oom)
    assert "the usual shape, int64[8, 512]" in oom.summary and ".item()" in oom.remedy


def test_a_finding_takes_in_ranks_whose_measures_come_later_and_is_told_once(capsys):
    job, audit, progress = Job(attempts=[{"nodes": [{"ranks": 2}]}]), Audit(), Progress()
    blamed = []
    for now, counts in enumerate([(10, 9), (11, 10)], 1):
        ranks = [rank(n, [block(data=0.1)] * count) for n, count in enumerate(counts)]
        audit.hear(0, NodeMeasures(ranks=ranks))
        record_audit(job, audit, now)
        progress.update(Report(findings=job.findings))
        blamed += [(found.code, found.attempt, list(found.ranks)) for found in job.findings]
    assert blamed == [("input-bound", 1, [0]), ("input-bound", 1, [0, 1])]
    assert capsys.readouterr().err.count("warning[input-bound]") == 1


def test_a_running_jobs_summary_is_stored_seldom_and_its_last_one_always():
    attempt, audit, stored = Attempt(nodes=[{"ranks": 1}], launched_at=0), Audit(), []
    for now in range(1, 3600):
        audit.hear(0, NodeMeasures(ranks=[rank(0, world=1, steps=now)]))
        stored += [now] if audit.review(attempt, now)[0] else []
    assert stored[0] == 1 and stored[-1] - stored[-2] == 60
    attempt.ended_at = 3600
    assert audit.review(attempt, 3600)[0].steps == 3599


NUMBERS = st.sampled_from([0, -1, 1e-300, 0.1, 1e308, math.inf, math.nan])


@settings(deadline=None, max_examples=200)
@given(st.lists(NUMBERS, min_size=7, max_size=7), st.sampled_from([0, -1, 2**31 - 1]))
def test_no_number_that_a_rank_writes_makes_a_review_raise(numbers, count):
    data, compute, peers, samples, batches, time_s, rate = numbers
    feed = {"loader": {"workers": count}, "loaded_per_step": samples, "batches_per_step": batches}
    fields = {
        "feed": feed | {"epoch_batches": count},
        "sources": [{"name": "x", "time_s": time_s, "calls_per_step": rate}],
        "loss": {"points": [{"step": count, "loss": rate}]},
        "core_quota": count,
    }
    training, findings = review(
        [rank(n, [block(data, compute, peers)] * 11, **fields) for n in (0, 1)]
    )
    assert training.steps == 60 if training else [f.code for f in findings] == ["audit-incomplete"]


def test_a_local_rank_that_cannot_join_is_watched_under_the_rank_that_it_was_launched_as():
    def numbers(launched, **fields):
        beats = [Heartbeat(rank=n, world_size=4, joining=True, **fields) for n in (0, 1)]
        reporters = [Reporter(100 + beat.rank, 0, 0, beat) for beat in beats]
        return sorted(speakers(reporters, dict(zip(launched, (100, 101), strict=True))))

    assert numbers([2, 3]) == [2, 3]
    assert numbers([0, 1]) == numbers([2, 3], joined=True) == [0, 1]
