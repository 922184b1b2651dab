"""What counts as unused GPUs."""

import pytest

from muster_proto.hardware_pb2 import Gpu
from muster_worker.observe.idleness import Idleness

UNUSED = Gpu(utilisation_percent=0, used_bytes=9)


def idle_for(seconds, meter, start=0):
    for now in range(start, start + seconds + 1, 2):
        meter.note([UNUSED, UNUSED], now)
    return meter.idle_s(now)


@pytest.mark.parametrize(
    "reading",
    [
        [UNUSED, Gpu(utilisation_percent=1, used_bytes=9)],
        [UNUSED, Gpu(used_bytes=9)],
        [UNUSED, Gpu(utilisation_percent=0, used_bytes=9, lost="it fell off the bus")],
        [UNUSED, Gpu(utilisation_percent=0, used_bytes=10)],
        [UNUSED],
    ],
    ids=["used", "unknown", "lost", "memory moved", "missing"],
)
def test_any_use_or_doubt_starts_the_count_again(reading):
    meter = Idleness(2)
    assert idle_for(100, meter) == 100
    meter.note(reading, 102)
    assert meter.idle_s(102) == 0
    assert idle_for(20, meter, 104) == 20
    assert meter.total_s == 100, "short pauses are not accounted"


def test_time_without_readings_is_not_idleness():
    meter = Idleness(2)
    idle_for(100, meter)
    assert meter.idle_s(200) == 0
    assert (idle_for(80, meter, 200), meter.total_s) == (80, 180)
