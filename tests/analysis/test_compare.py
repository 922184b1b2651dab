"""`muster compare`: the decision, and what it prints."""

import math

import pytest

from made_reports import VIEW, report
from muster_analysis.findings import WARNING, finding
from muster_analysis.report.comparing import Difference, compare
from muster_analysis.report.terminal.comparison import comparison_lines
from muster_proto.job_pb2 import Report


def codes(a, b):
    return [found.code for found in compare(a, b).findings]


def printed(a, b):
    return " ".join(" ".join(comparison_lines(compare(a, b), VIEW)).split())


def training(made):
    return made.attempts[-1].training


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (report(1), report(2)),
        (report(2), report(1)),
        (report(2), report(3)),
        (report(2), report(2, batch=64)),
        (report(2), report(2, accumulation=4)),
        (report(1, learning_rate=1e-5), report(8, nodes=2, learning_rate=0.995e-5)),
        (report(1), report(2, steps=100, learning_rate=0.08)),
    ],
    ids=[
        "ranks",
        "either order",
        "by half",
        "batch",
        "accumulation",
        "schedule",
        "warm-up cut short",
    ],
)
def test_a_larger_global_batch_at_the_same_rate_is_found(a, b):
    assert codes(a, b) == ["batch-scaled"]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (report(2), report(2)),
        (report(1), report(2, batch=16)),
        (report(1, batch=64), report(3, batch=64 // 3)),
        (report(1, accumulation=4), report(2, accumulation=2)),
        (report(1, batch=None, accumulation=4), report(2, batch=None, accumulation=2)),
        (report(1), report(2, batch=None)),
        (report(1), report(2, learning_rate=0.2)),
        (report(1), report(2, steps=100, learning_rate=0.05)),
        (report(2, learning_rate=1e-5), report(3, learning_rate=1e-5 * 1.5**0.5)),
        (report(1, learning_rate=None), report(2, learning_rate=None)),
        (report(1), report(2, optimizer="Adam")),
    ],
    ids=[
        *("same", "divided batch", "rounded batch", "divided accumulation", "no loader"),
        *("one unknown batch", "linear rate", "divided rate", "root rate", "unknown rate"),
        "other optimizer",
    ],
)
def test_a_batch_that_is_kept_or_made_up_for_or_unknown_is_not(a, b):
    assert codes(a, b) == []


def test_the_finding_has_the_numbers_and_weighs_the_other_causes():
    two = report(2)
    (found,) = compare(two, report(1)).findings
    assert found.severity == WARNING
    assert "A's global batch is 64 against B's 32" in found.summary
    assert "1024 steps instead of 2048" in found.summary
    assert "0.2 for SGD or 0.141 for Adam" in found.remedy
    assert found.evidence[-1].startswith("not found in A: replicas-diverged")

    two.findings.append(finding("data-duplicated", WARNING))
    assert "A also has data-duplicated" in compare(two, report(1)).findings[0].evidence[-1]


def test_lost_scaling_is_traced_to_the_part_of_the_step_that_grew():
    one, four = report(1), report(4, step=(0.01, 0.09, 0.025))
    result = compare(one, four)
    assert (result.speed_up, result.scaling_efficiency) == pytest.approx((3.2, 0.8))
    assert result.gap.parts == pytest.approx({"data_s": 0, "compute_s": 0, "peers_s": 0.025})
    assert compare(four, one).scaling_efficiency == pytest.approx(0.8)
    assert "Where the time went: 25 ms more waiting for peers." in printed(one, four)


def test_a_divided_batch_is_expected_to_shorten_the_step():
    result = compare(report(1), report(2, batch=16, step=(0.03, 0.045, 0)))
    assert result.gap.expected_s == pytest.approx(0.05)
    assert result.gap.parts == pytest.approx({"data_s": 0.025, "compute_s": 0, "peers_s": 0})


def test_efficiency_counts_the_gpus_at_work():
    lone = report(1)
    lone.attempts[0].nodes[0].gpus[:] = range(4)
    assert compare(lone, report(4)).scaling_efficiency == pytest.approx(1)
    training(lone).parallelism = "DataParallel"
    assert compare(lone, report(4)).scaling_efficiency is None
    assert compare(report(1, gpus=False), report(4)).scaling_efficiency is None
    assert compare(report(1, gpus=False), report(4, gpus=False)).scaling_efficiency == 1


def test_without_a_count_of_samples_only_steps_are_compared():
    a, b = report(1, batch=None), report(2, batch=None, step=(0, 0.05, 0))
    result = compare(a, b)
    assert (result.speed_up, result.scaling_efficiency, result.loss) == (None, None, [])
    assert "The speed-up is unknown. B's step takes 0.50 times as long" in printed(a, b)


def test_losses_are_set_against_samples_over_the_range_that_both_saw():
    a, b = report(1), report(2)
    for made, every in ((a, 1), (b, 7)):
        points = training(made).loss.points
        for point in points:
            point.loss = 10 - point.samples / 1000
        kept = points[::every]
        del points[:]
        points.extend(kept)
    loss = compare(a, b).loss
    assert (loss[0].start, loss[-1].end) == (64, 200 * 32)
    for stretch in loss:
        middle = 10 - (stretch.start + stretch.end) / 2000
        assert (stretch.a, stretch.b) == pytest.approx((middle, middle))


def test_a_loss_that_stops_being_finite_is_shown_so():
    broken = report(1)
    training(broken).loss.points[-1].ClearField("loss")
    *before, last = compare(report(1), broken).loss
    assert last.b is None and all(math.isclose(s.a, s.b) for s in before)
    assert "not finite" in printed(report(1), broken)


def test_a_curve_of_unknown_scale_is_labelled_and_not_compared():
    scaled = report(2)
    training(scaled).loss.scaling_known, training(scaled).loss.scaling = False, "a custom scaler"
    result = compare(report(1), scaled)
    assert result.loss == [] and "B's is unknown (a custom scaler)" in result.caveats[0]
    assert not any("loss" in line for line in result.findings[0].evidence)


def test_a_restarted_job_is_its_latest_timed_attempt_and_its_loss_is_left_out():
    restarted = report(1)
    restarted.attempts.append(report(2).attempts[0])
    restarted.attempts[1].number = 2
    restarted.attempts.add(number=3).nodes.add(ranks=4)
    result = compare(report(1), restarted)
    assert result.speed_up == pytest.approx(2) and result.loss == []
    assert "B restarted" in result.caveats[-1]


def test_only_what_differed_is_listed():
    cured = report(2)
    cured.attempts[0].nodes[0].env["NCCL_P2P_DISABLE"] = "1"
    assert compare(report(2), cured).differences == [
        Difference("variables", "none", "NCCL_P2P_DISABLE=1")
    ]
    assert "The two plans are the same." in printed(cured, cured)


def test_a_job_that_never_ran_or_was_simulated_says_so():
    queued = Report()
    queued.job.simulated = True
    assert compare(report(1), queued).caveats == ["B has launched no rank."]
    assert "B had simulated GPUs" in printed(report(1), queued)
