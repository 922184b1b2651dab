"""What counts as unused GPUs."""

import pytest

from muster_proto.hardware_pb2 import Gpu
from muster_proto.node_pb2 import Assignment, AttemptStatus
from muster_worker.attempt import launch_records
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
    meter = Idleness(2, AttemptStatus())
    assert idle_for(100, meter) == 100
    meter.note(reading, 102)
    assert meter.idle_s(102) == 0
    assert idle_for(20, meter, 104) == 20
    assert meter.total_s == 100, "short pauses are not accounted"


def test_time_without_readings_is_not_idleness():
    meter = Idleness(2, AttemptStatus())
    idle_for(100, meter)
    assert meter.idle_s(200) == 0
    assert (idle_for(80, meter, 200), meter.total_s) == (80, 180)


def test_the_next_worker_goes_on_from_the_totals(tmp_path):
    launch_records.write(tmp_path, Assignment(), status := AttemptStatus(), "shim")
    idle_for(100, meter := Idleness(2, status))
    meter.report(status, 100)
    launch_records.save_use(tmp_path, status)
    meter = Idleness(2, launch_records.read(tmp_path).status)
    for now in range(0, 101, 2):
        meter.note([UNUSED, Gpu(utilisation_percent=80)], now)
    meter.report(status, 100)
    assert (status.gpus_idle_s, status.gpus_idle_total_s, status.gpus_read_s) == (0, 100, 200)
    assert status.gpus_busy_s == pytest.approx(40)
    (tmp_path / launch_records.USE_FILE).write_text("")
    assert launch_records.read(tmp_path).shim == "shim", "a torn file loses no job"
