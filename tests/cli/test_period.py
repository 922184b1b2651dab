"""The start of the time that accounts cover."""

import time
from datetime import datetime

import pytest

from muster.errors import BadInput
from muster.spec.period import parse_since


@pytest.mark.parametrize("value", ["2026-03-01", "2026-03", "20260301", " 2026-03-01T00:00 "])
def test_a_date_is_never_taken_for_a_duration(value):
    assert parse_since(value) == datetime(2026, 3, 1).timestamp()


@pytest.mark.parametrize(("value", "seconds"), [("7d", 604800), ("3600", 3600), ("1-12", 129600)])
def test_a_duration_counts_back_from_now(value, seconds):
    assert parse_since(value) == pytest.approx(time.time() - seconds, abs=60)


@pytest.mark.parametrize("value", ["2026-13", "20260231", "yesterday", "off", "-1d", ""])
def test_anything_else_is_refused_as_it_was_written(value):
    with pytest.raises(BadInput, match=f"'{value}' is not a time"):
        parse_since(value)
