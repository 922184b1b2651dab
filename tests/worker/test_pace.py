"""A rank's recent speed."""

import pytest

from muster_worker.sentinel.muster_sentinel.audit.pace import Pace


def test_the_rate_is_that_of_the_last_seconds_and_a_pause_is_told():
    pace = Pace()
    for second in range(1, 61):
        steps = 100 * min(second, 30) + 10 * max(second - 30, 0)
        fields = pace.describe(steps, second, second / 4, second + 0.1)
    assert fields == {"step": 3300, "steps_per_s": 10, "data_share": 0.25}
    assert pace.describe(3300, 60, 15, 70.5)["paused_s"] == 10


def test_a_long_step_is_no_pause_and_a_new_training_starts_afresh():
    pace = Pace()
    assert pace.describe(1, 100, 0, 101) == {"step": 1}
    pace.describe(2, 130, 0, 130)
    fields = pace.describe(2, 130, 0, 159)
    assert fields["steps_per_s"] == pytest.approx(1 / 30) and "paused_s" not in fields
    assert pace.describe(1, 200, 0, 200) == {"step": 1}
