"""The judgements of silent failures and of the wall clock, on measures that are made up here."""

import pytest

from made_measures import GIB, PLACE, block, codes, on_gpu, only, rank, review
from muster_analysis.audit import Audit
from muster_analysis.findings import ERROR, WARNING
from muster_coordinator.lifecycle.records import is_stopped_by_finding, record_audit
from muster_proto import job_pb2
from muster_proto.measures_pb2 import NodeMeasures
from muster_proto.state_pb2 import Job

MIB = 1 << 20


def bad(step, count=20, **fields):
    spell = {"step": step, "last_step": step + count - 1, "count": count, "in_a_row": count}
    return spell | {"value": "nan", "backward": 1, "goes_on": True, "at": PLACE} | fields


def test_a_bad_loss_waits_for_the_rank_that_may_have_had_an_earlier_one():
    follower = rank(0, bad_losses=bad(31))
    assert codes([follower, rank(1, steps=12)], ended=False) == []
    found = only([follower, rank(1, bad_losses=bad(30, batch_finite=False))], ended=False)
    assert found.ranks == [1] and "the loader's latest batch already held" in found.summary
    impatient = rank(0, bad_losses=bad(31, age_s=61))
    assert only([impatient, rank(1, steps=12)], ended=False).ranks == [0]


def test_a_rank_that_got_over_a_bad_loss_is_not_blamed_for_anothers():
    ranks = [rank(0, bad_losses=bad(29, 1, goes_on=False)), rank(1, bad_losses=bad(30))]
    assert only(ranks).ranks == [1]


@pytest.mark.parametrize(
    ("spell", "ended", "found"),
    [
        (bad(30, 9), False, False),
        (bad(30, 10), False, True),
        (bad(58, 3), True, True),
        (bad(59, 2), True, False),
        (bad(1, 30, in_a_row=1), True, False),
        (bad(1, 100, in_a_row=1), False, True),
    ],
)
def test_bad_losses_must_last(spell, ended, found):
    ranks = [rank(0, world=1, bad_losses=spell)]
    assert codes(ranks, ended=ended) == ["loss-not-finite"] * found


@pytest.mark.parametrize(
    ("count", "in_a_row", "scale", "found"),
    [(15, 15, 2, False), (500, 2, 4096, False), (24, 22, 2**-6, False), (32, 31, 2**-15, True)],
)
def test_skips_count_once_no_scale_can_help(count, in_a_row, scale, found):
    skips = {"count": count, "in_a_row": in_a_row, "scale": scale, "goes_on": True}
    assert codes([rank(0, world=1, skips=skips)], ended=False) == ["steps-skipped"] * found


@pytest.mark.parametrize(("steps", "found"), [(4, []), (30, ["gradients-discarded"])])
def test_gradients_that_are_dropped_only_now_and_then_are_no_mistake(steps, found):
    discards = {"backwards": 4, "lost": 3, "steps": steps, "of_steps": 32}
    assert codes([rank(0, world=1, discards=discards)]) == found


def growing(size_at, steps=4000, step_s=0.1, **fields):
    points = [
        {"step": step, "at_s": step * step_s, "gpu_bytes": int(size_at(step))}
        for step in range(steps // 50, steps + 1, steps // 50)
    ]
    ranks = [on_gpu(0, world=1, steps=steps, growth=points, **fields)]
    return NodeMeasures(ranks=ranks, gpus=[{"index": 0, "total_bytes": 24 * GIB}])


def test_growth_on_a_gpu_is_told_with_its_rate_and_its_end():
    found = only(growing(lambda step: 4 * GIB + 2 * MIB * step), ended=False)
    assert (found.code, found.gpus) == ("memory-grows", [0])
    assert "GPU grows by 2 MiB with each step, and would run out near step 10,240" in found.summary


@pytest.mark.parametrize(
    "node",
    [
        growing(lambda step: 2 * MIB * min(step, 3000)),
        growing(lambda step: 8 * GIB * (1 - 0.9996**step)),
        growing(lambda step: GIB * (step > 2500)),
        growing(lambda step: 2 * MIB * (step % 1000)),
        growing(lambda step: 20_000 * step, step_s=1),
        growing(lambda step: MIB * step, steps=200),
        growing(lambda s: MIB * s, feed={"batches_per_step": 1, "epoch_batches": 6000}),
    ],
    ids=["full", "slowing", "one jump", "freed", "weeks away", "young", "ends with its epoch"],
)
def test_growth_that_is_not_on_its_way_to_the_limit_is_no_leak(node):
    assert codes(node, ended=False) == []


def test_one_path_on_two_nodes_may_be_two_files():
    save = {"path": "/tmp/last.pt", "sequence": 5, "began_at": 1, "ended_at": 2, "at": PLACE}
    first, second = (rank(number, saves=[save]) for number in (0, 1))
    assert codes([first, second]) == ["checkpoint-race"]
    assert codes([first], [second]) == []


def test_a_wait_for_data_that_begins_late_is_dated_although_few_steps_were_timed():
    def stretch(first, steps, data, timed):
        spans = {name: value * timed for name, value in block(data, 0.003).items()}
        sums = {"total_s": (data + 0.003) * steps, "data_s": data * steps}
        return sums | {"first_step": first, "steps": steps, "timed_steps": timed, "timed": spans}

    def ranks(*stretches):
        return [rank(0, [block(0, 0.003)] * 24, world=1, steps=3000, stretches=stretches)]

    found = only(ranks(stretch(1, 2600, 0, 200), stretch(2601, 400, 0.05, 6)))
    assert found.code == "input-bound" and "(94%), from about step 2,601" in found.summary
    assert codes(ranks(stretch(1, 2960, 0, 200), stretch(2961, 40, 0.05, 3))) == []


def times(*pauses, training_s=30):
    listed = [{"kind": kind, "seconds": s, "count": 3, "at": PLACE} for kind, s in pauses]
    return {"startup": {"seconds": 4}, "steps": 60, "training_s": training_s, "pauses": listed}


def test_the_wall_clock_is_that_of_the_rank_that_the_others_wait_for():
    training, _ = review(
        [rank(0, times=times(("peers", 24))), rank(1, times=times(("saving", 24)))]
    )
    parts = [(part.kind, part.seconds) for part in training.wall_clock]
    assert parts == [("start-up", 4), ("steps", 6), ("saving", 24), ("ending", 0)]
    assert (training.samples_per_s, training.steady_samples_per_s) == pytest.approx((128, 640))


def test_a_host_that_waits_for_its_gpus_queue_has_not_paused():
    training, _ = review([on_gpu(0, world=1, times=times(("other", 5), training_s=6))])
    assert {part.kind: part.seconds for part in training.wall_clock if part.seconds} == {
        "start-up": 4,
        "steps": 6,
    }


@pytest.mark.parametrize(
    ("stop_on", "outcome", "severity"),
    [
        ("loss-not-finite", None, ERROR),
        ("loss-not-finite", job_pb2.JOB_STATE_SUCCEEDED, ERROR),
        ("loss-not-finite", job_pb2.JOB_STATE_HUNG, WARNING),
        ("memory-grows", None, WARNING),
    ],
)
def test_stop_on_makes_its_finding_the_cause_unless_there_is_one(stop_on, outcome, severity):
    attempt = {"nodes": [{"ranks": 1}], "outcome": outcome}
    job, audit = Job(spec={"stop_on": [stop_on]}, attempts=[attempt]), Audit()
    audit.hear(0, NodeMeasures(ranks=[rank(0, world=1, bad_losses=bad(30))]))
    record_audit(job, audit, 1)
    assert [found.severity for found in job.findings] == [severity]
    assert is_stopped_by_finding(job) == (severity == ERROR)
