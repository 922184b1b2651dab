"""The audit's use of CUDA, against a stand-in whose GPU lags behind the host as a real one does."""

import itertools
from types import SimpleNamespace

import pytest

from muster_worker.sentinel.muster_sentinel.audit import devices, sampling
from muster_worker.sentinel.muster_sentinel.audit.collectives import Sources
from muster_worker.sentinel.muster_sentinel.audit.overflow import BadLosses
from muster_worker.sentinel.muster_sentinel.audit.timing import Timing
from muster_worker.sentinel.muster_sentinel.audit.usage import MAX_POINTS, Curve, highest


class Cuda:
    """One stream. It has no way to synchronise, and refuses what CUDA refuses."""

    def __init__(self):
        self.host_s = self.queue_ends_s = 0.0
        self.capturing = False

    def launch(self, seconds):
        self.queue_ends_s = max(self.queue_ends_s, self.host_s) + seconds

    def is_current_stream_capturing(self):
        return self.capturing

    def current_stream(self, device):
        return "stream"

    def Event(self, enable_timing=False):
        return Event(self)


class Event:
    def __init__(self, cuda):
        self.cuda = cuda

    def record(self, stream):
        assert stream == "stream" and not self.cuda.capturing
        self.at_s = max(self.cuda.queue_ends_s, self.cuda.host_s)

    def query(self):
        assert not self.cuda.capturing
        return self.at_s <= self.cuda.host_s

    def elapsed_time(self, other):
        assert self.query() and other.query()
        return 1000 * (other.at_s - self.at_s)


def mean_step(load_s, gpu_s, captured=()):
    cuda = Cuda()
    timing, step = Timing(devices.GpuClock(cuda, 0), Sources(), []), None
    for number in range(6, 46):
        step = timing.advance(step, number)
        cuda.capturing = number in captured
        began = step.mark()
        cuda.host_s += load_s
        step.fetches.append((False, began, step.mark()))
        cuda.launch(gpu_s)
        timing.collect()
        cuda.capturing = False
    cuda.host_s = cuda.queue_ends_s
    timing.collect()
    return timing.describe()["mean"]


def test_a_wait_for_data_counts_only_as_far_as_the_gpu_waits_too():
    hidden, exposed = mean_step(load_s=0.06, gpu_s=0.1), mean_step(load_s=0.1, gpu_s=0.04)
    assert (hidden["total_s"], hidden["data_s"]) == pytest.approx((0.1, 0), abs=0.002)
    assert (exposed["total_s"], exposed["data_s"]) == pytest.approx((0.1, 0.06), abs=0.002)


def test_no_event_is_touched_while_a_graph_is_captured():
    assert mean_step(0.06, 0.1, captured=(6, 20))["total_s"] == pytest.approx(0.1)


def test_a_value_is_read_only_once_its_copy_has_finished():
    cuda, delivered = Cuda(), []

    class Tensor:
        is_cuda, device = True, 0

        def detach(self):
            return self

        def to(self, device, non_blocking):
            assert (device, non_blocking) == ("cpu", True)
            return SimpleNamespace(tolist=lambda: 0.25)

    values = devices.Values(
        SimpleNamespace(cuda=cuda, Tensor=Tensor, nn=SimpleNamespace(Parameter=Tensor))
    )
    cuda.launch(1.0)
    values.read(Tensor(), delivered.append)
    values.collect()
    assert delivered == []
    cuda.host_s, cuda.capturing = 1.0, True
    values.collect()
    assert delivered == []
    cuda.capturing = False
    values.collect()
    assert delivered == [0.25]


def test_gpus_get_nvidia_smis_numbers(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, 2,GPU-8f3a")
    assert list(map(devices.gpu_number, range(4))) == [5, 2, None, None]


@pytest.mark.parametrize("period", [2, 10, 32, 50, 100])
def test_work_that_comes_every_few_steps_is_sampled_in_proportion(period):
    sampled = list(filter(sampling.is_sampled, range(2000, 400_000)))
    assert len(sampled) == pytest.approx(398_000 * sampling.RAREST, rel=0.01)
    assert sum(step % period == 0 for step in sampled) == pytest.approx(
        len(sampled) / period, rel=0.1
    )


def test_a_curve_stays_small_and_keeps_its_peak():
    curve = Curve(highest)
    for second in range(100_000):
        curve.add(second, 9 if second == 12_345 else 1)
    points = curve.describe()
    assert MAX_POINTS // 2 <= len(points) <= MAX_POINTS and points[-1]["at_s"] == 99_999
    assert [point["value"] for point in points].count(9) == 1
    assert all(a["at_s"] < b["at_s"] for a, b in itertools.pairwise(points))


def test_the_first_bad_loss_on_a_gpu_is_found_with_its_step_once_the_gpu_gets_there():
    cuda, tally, alarms = Cuda(), sampling.Tally(), []

    class Tensor:
        """It has no `item`, which would wait for the GPU."""

        is_cuda, device, layout, is_quantized = True, 0, "strided", False

        def __init__(self, value):
            self.is_complex, self.numel, self.detach = lambda: False, lambda: 1, lambda: self
            self.to = lambda device, non_blocking: SimpleNamespace(tolist=lambda: value)

    nn = SimpleNamespace(Parameter=Tensor)
    torch = SimpleNamespace(cuda=cuda, Tensor=Tensor, nn=nn, strided="strided")
    values = devices.Values(torch)
    losses = BadLosses(torch, values, tally, lambda: alarms.append(cuda.host_s))
    for tally.steps in range(30):
        cuda.launch(1.0)
        losses.backward_begins(Tensor(float("nan") if tally.steps >= 16 else 1.0))
    assert losses.describe() is None
    cuda.host_s = 30
    values.collect()
    spell = losses.describe()
    assert (spell["step"], spell["in_a_row"], spell["inputs_finite"], alarms) == (
        17,
        14,
        None,
        [30],
    )
