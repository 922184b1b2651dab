import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture
def common(monkeypatch):
    # Loading it removes this variable, and monkeypatch puts back what was there.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return SimpleNamespace(**runpy.run_path(Path(__file__).parents[1] / "benchmarks/common.py"))


def test_a_missed_target_is_marked_and_fails_the_run(common, capsys):
    rows = [
        common.Row("quick", common.at_most(2), common.spread([1, 2, 9])),
        common.Row("often", common.at_least(600, "jobs"), common.single(600, "jobs")),
        common.Row("free", None, common.single(5)),
        common.Row("absent", common.at_most(1), common.Figure(None, "s", "needs root")),
        common.Row("slow", common.at_most(2), common.spread([1, 2.001, 9])),
        common.Row("seldom", common.at_least(600, "jobs"), common.single(599, "jobs")),
    ]
    assert common.print_table(rows) == 1
    marks = [line.split("|")[-2].strip() for line in capsys.readouterr().out.splitlines()[2:]]
    assert marks == ["met", "met", "", "not measured", "MISSED", "MISSED"]
    assert common.print_table(rows[:4]) == 0


def test_a_figure_in_another_unit_than_its_target_is_refused(common):
    with pytest.raises(ValueError, match="at most 100 ms is not in 's'"):
        common.Row("a submission", common.at_most(100, "ms"), common.single(4))
