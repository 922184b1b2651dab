"""Reading --metric from a job's output."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from muster_analysis.live.metrics import MAX_POINTS, Metrics
from muster_proto.service_pb2 import LogChunk


def heard(*batches, name="val_acc", rank=0):
    metrics = Metrics([name])
    for step, data in enumerate(batches):
        metrics.hear([LogChunk(stream=1, rank=rank, data=data.encode())], step, step)
    metrics.finish(len(batches), len(batches))
    return metrics.curves[0]


def values(metric):
    return [point.value if point.HasField("value") else None for point in metric.points]


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("val_acc=0.93\n", 0.93),
        ("epoch 3, val_acc: 0.93, lr: 0.1\n", 0.93),
        ("val_acc = 93.1%\r\n", 93.1),
        ("{'loss': 0.5, 'val_acc': 0.93}\n", 0.93),
        ('{"val_acc": "9.3e-01"}\n', 0.93),
        ("{'val_acc': tensor(0.9300, device='cuda:0')}\n", 0.93),
        ("{'val_acc': np.float64(0.93)}\n", 0.93),
        ("\rEpoch 1: 50%|█████ | 5/10 [00:01<00:01, 4.9it/s, v_num=0, val_acc=0.930]", 0.93),
        ("\x1b[32mval_acc\x1b[0m=\x1b[1m-.5\x1b[0m\n", -0.5),
        ("step 10: val_acc 0.93 so far\n", 0.93),
        ("It ends with val_acc=1.\n", 1),
        ("val_acc=0.93", 0.93),
        ("val_acc: NaN\n", None),
    ],
)
def test_each_way_of_printing_is_read_wherever_the_output_is_cut(line, value):
    for cut in range(len(line)):
        assert values(heard(line[:cut], line[cut:])) == [value], cut


@pytest.mark.parametrize(
    "line",
    [
        "best_val_acc=0.9\n",
        "val_acc5=0.9 val_acc_top5: 0.9\n",
        "ema/val_acc=0.9 --val_acc=0.9\n",
        "val_acc: info follows\n",
        "val_acc 3 times in a row\n",
        "val_acc:\n0.9\n",
    ],
)
def test_other_names_and_words_are_left_alone(line):
    assert heard(line).count == 0


def test_a_name_is_text_and_no_pattern():
    assert values(heard("acc@1(x)=2 acc@1x=3\n", name="acc@1(x)")) == [2]


def test_a_bar_that_is_redrawn_counts_once_and_a_repeated_line_each_time():
    bar = "".join(f"\r{n}/9 [val_acc={0.5 if n < 5 else 0.7}]" for n in range(9))
    assert values(heard(bar)) == [0.5, 0.7]
    assert values(heard("val_acc=1\n" * 3)) == [1, 1, 1]


def test_only_the_lowest_rank_that_prints_is_followed():
    metrics = Metrics(["acc"])
    for now, rank in ((0, 2), (0.3, 1), (9, 2), (9.1, 1)):
        metrics.hear([LogChunk(stream=1, rank=rank, data=b"acc=%d\n" % rank)], 0, now)
    assert values(metrics.curves[0]) == [1, 1]


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(1, 5000), st.integers(0, 5000))
def test_a_curve_stays_bounded_keeps_its_ends_and_goes_on_from_a_stored_one(count, restart_at):
    metrics = Metrics(["x"])
    for number in range(count):
        if number == restart_at:
            metrics = Metrics(["x"], metrics.curves)
        metrics.hear([LogChunk(data=b"x=%r\n" % math.sin(number))], number, number)
    (metric,), every = metrics.curves, [math.sin(number) for number in range(count)]
    assert min(count, MAX_POINTS // 2) <= len(metric.points) <= MAX_POINTS
    assert (metric.points[0].step, metric.points[-1].step) == (0, count - 1)
    assert all(point.value == every[point.step] for point in metric.points)
    assert (metric.lowest, metric.highest, metric.last) == (min(every), max(every), every[-1])


def test_a_rare_line_is_found_in_a_flood():
    noise = "val_loss=1 and so on\n" * 30_000
    assert values(heard(noise + "val_acc=0.5\n" + noise)) == [0.5]
