"""How the reports and `compare` show the wall clock, a bad loss and a sweep."""

import re

import pytest

from machines import machine
from made_reports import VIEW, report
from muster_analysis.report.comparing import compare
from muster_analysis.report.html import page
from muster_analysis.report.terminal.comparison import comparison_json, comparison_lines
from muster_analysis.report.terminal.job import report_lines
from muster_analysis.report.terminal.machine import matrix_lines


def words(lines):
    return " ".join(re.sub(r"\x1b\[[\d;]*m", "", " ".join(lines)).split())


def shown(made):
    return words(report_lines(made, VIEW, full=True))


def saving():
    """Its steps take 20 s, and its saves nine times that."""
    made = report(2, samples_per_s=64)
    clock = made.attempts[0].training.wall_clock
    clock.add(kind="saving", seconds=180, count=10, file="/home/ada/train.py", line=41)
    return made


def test_pauses_are_shown_with_their_lines():
    assert "64 samples/s; 90% of the time in pauses, chiefly saving" in shown(saving())
    assert "saving at train.py:41 3 min 87% 10" in shown(saving())
    assert "saving at train.py:41" in page(saving(), VIEW)
    assert "pauses" not in shown(report(2))


def test_a_comparison_counts_the_pauses_and_names_them():
    comparison = compare(report(2), saving())
    printed = words(comparison_lines(comparison, VIEW))
    assert comparison.speed_up == pytest.approx(0.1)
    assert "B spends 90% of the time in pauses, chiefly saving at train.py:41." in printed
    assert "without pauses 640 640" in printed and "saving none seen 3 min" in printed
    assert comparison_json(comparison)["b"]["wall_clock"][-1]["line"] == 41


def test_a_report_from_before_the_wall_clock_is_compared_without_pauses():
    old = report(2, steady_samples_per_s=None)
    del old.attempts[0].training.wall_clock[:]
    for comparison in (compare(old, saving()), compare(saving(), old)):
        assert comparison.speed_up == pytest.approx(1)
        assert "pauses were not measured" in comparison.caveats[0]


def test_the_first_bad_step_is_given_and_not_the_last_that_was_sampled():
    made = report(1)
    curve = made.attempts[0].training.loss
    del curve.points[100:199]
    curve.points[-1].ClearField("loss")
    curve.not_finite_from = 131
    assert "at step 100, not finite from step 131" in shown(made)
    assert "not finite at step 131" in page(made, VIEW)


def test_a_sweep_says_which_training_its_figures_are_of():
    made = report(1)
    made.attempts[0].training.earlier.add(steps=80, step_s=0.05, learning_rate=0.3)
    assert "the last of 2 trainings" in shown(made) and "1 80 50 ms 0.3" in shown(made)
    assert "in the last of 2 trainings" in page(made, VIEW)
    assert compare(report(1), made).caveats == [
        "B's figures are those of the last of its 2 trainings."
    ]


def test_a_job_with_no_figures_says_why():
    made = report(1)
    made.attempts[0].ClearField("training")
    assert "no figures, since no step of a torch.optim optimizer was seen" in shown(made)


def test_the_names_above_a_matrix_of_short_cells_stay_apart():
    untested = machine(3)
    for link in untested.links:
        link.ClearField("path"), link.ClearField("state")
    assert words([next(matrix_lines(untested))]) == "GPU 0 GPU 1 GPU 2"
