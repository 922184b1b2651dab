"""From made recordings to lines, findings, the screen, the page and the trace."""

import random
from datetime import datetime

import click
import pytest

from muster_analysis import profiling
from muster_analysis.profiling import timing
from muster_analysis.profiling.trace import trace_of
from muster_analysis.report import html
from muster_analysis.report.terminal.profile import profile_lines
from muster_analysis.report.view import View
from muster_proto.contract_json import from_json, to_json
from muster_proto.finding_pb2 import SEVERITY_WARNING, Frame
from muster_proto.job_pb2 import Report
from muster_proto.profile_pb2 import Operations, Profile, RankRecording, SampledStack, Timeline
from muster_proto.watch_pb2 import Heartbeat, RankObservation

VIEW = View(0, 80, "/home/user", datetime.fromtimestamp)
TORCH = "/env/site-packages/torch"
LOADER, PEERS, IDLE = SampledStack.WAIT_LOADER, SampledStack.WAIT_PEERS, SampledStack.WAIT_IDLE
NEXT = Frame(file=f"{TORCH}/utils/data/dataloader.py", line=7, function="__next__")
BACKWARD = Frame(file=f"{TORCH}/autograd/graph.py", line=8, function="backward")


def at(line, file="train.py"):
    return Frame(file=f"/home/user/{file}", line=line, function="main")


def timeline(parts, began_us=0):
    """Each part is milliseconds, what is waited for, and frames."""
    made = Timeline(began_us=began_us)
    for ms, wait, *frames in parts:
        made.frames.extend(frame for frame in frames if frame not in made.frames)
        stack = SampledStack(frames=map(list(made.frames).index, frames), wait=wait)
        made.stacks.extend([stack] * (stack not in made.stacks))
        made.seen.append(list(made.stacks).index(stack))
        made.lasted_us.append(int(ms * 1000))
    return made


def recording(steps, rank=0, began_us=0, **fields):
    ends = [began_us]
    for step in steps:
        ends.append(ends[-1] + sum(int(part[0] * 1000) for part in step))
    training = timeline([part for step in steps for part in step], began_us)
    return RankRecording(
        rank=rank, training=training, steps_us=ends, sampled_until_us=ends[-1], **fields
    )


def summary(*recordings, **options):
    return profiling.summarise(recordings, [], 0, **options)


def shares(profile):
    return [(line.rank, line.line, round(line.share, 2)) for line in profile.lines]


def found(profile):
    return {finding.code: finding for finding in profile.findings}


def test_a_librarys_time_counts_for_the_innermost_line_of_the_users():
    step = [(6, 0, at(1), at(20, "model.py"), BACKWARD), (3, 0, at(1)), (1, 0, at(2), BACKWARD)]
    profile = summary(recording([step] * 10))
    assert shares(profile) == [(0, 20, 0.6), (0, 1, 0.3), (0, 2, 0.1)]
    assert (profile.lines[0].caller, profile.lines[0].callee) == (at(1), "backward")
    assert not profile.findings and not profile.differences


def test_the_wait_for_a_batch_goes_to_all_the_work_of_the_workers_that_were_busy():
    step = [(20, 0, at(2)), (20, LOADER, at(1), NEXT)]
    # The wait always meets the collation, which is the smaller part.
    busy = timeline([(32, 0, at(50)), (8, 0, at(60))] * 10)
    other = timeline([(20, 0, at(70)), (20, IDLE)] * 10)
    profile = summary(recording([step] * 10, loaders=[busy, other]))
    # Without line 50 there would be no wait, and without line 60 each would be 8 ms shorter.
    assert sorted(shares(profile)) == [(0, 2, 0.5), (0, 50, 0.5), (0, 60, 0.2)]
    assert {line.line for line in profile.lines if line.in_loader} == {50, 60}
    assert sum(box.share for box in profile.flame if not box.depth) == pytest.approx(1)
    waiting = found(profile)["input-bound"]
    assert (waiting.sites[0].line, waiting.gain_share) == (50, pytest.approx(0.5))


def test_workers_that_are_busy_at_once_share_a_lines_cost():
    step = [(10, 0, at(2)), (30, LOADER, at(1), NEXT)]
    workers = [timeline([(96, 0, at(50)), (64, 0, at(60))] * 5) for _ in range(4)]
    profile = summary(recording([step] * 20, loaders=workers))
    assert shares(profile) == [(0, 50, 0.6), (0, 60, 0.4), (0, 2, 0.25)]


def test_a_rare_slow_sample_has_the_wait_and_not_the_work_that_keeps_up():
    steps = [*[[(40, 0, at(2))]] * 9, [(40, 0, at(2)), (100, LOADER, at(1), NEXT)]]
    worker = timeline([*[(25, 0, at(60)), (15, IDLE)] * 9, (140, 0, at(50))])
    profile = summary(recording(steps, loaders=[worker]), exact=True)
    assert shares(profile) == [(0, 2, 0.8), (0, 50, 0.2)]


def test_work_that_keeps_up_with_short_rests_has_no_part_in_an_earlier_wait():
    steps = [[(500, LOADER, at(1), NEXT)], *[[(9, 0, at(2))]] * 250]
    worker = timeline([(500, 0, at(50)), *[(4, 0, at(60)), (5, IDLE)] * 250])
    profile = summary(recording(steps, loaders=[worker]), exact=True)
    assert shares(profile) == [(0, 2, 0.82), (0, 50, 0.18)]


def test_workers_that_keep_up_cost_nothing_and_a_wait_for_idle_ones_stays_on_the_loop():
    hidden = recording([[(10, 0, at(2))]] * 10, loaders=[timeline([(100, 0, at(50))])])
    assert shares(summary(hidden)) == [(0, 2, 1.0)]
    step = [(3, 0, at(2)), (7, LOADER, at(1), NEXT)]
    starting = recording([step] * 10, loaders=[timeline([(100, IDLE)])])
    assert shares(summary(starting)) == [(0, 1, 0.7), (0, 2, 0.3)]


def test_a_slow_ranks_line_comes_first_though_the_others_wait_longer_in_backward():
    waiting = [(5, 0, at(2)), (45, PEERS, at(3), BACKWARD)]
    slow = [(41, 0, at(88, "augment.py")), (5, 0, at(2)), (4, PEERS, at(3), BACKWARD)]
    ranks = [recording([waiting] * 10, rank) for rank in range(3)]
    # Its node's clock is an hour ahead.
    ranks.append(recording([slow] * 10, 3, 3_600_000_000, clock_offset_us=-3_600_000_000))
    profile = summary(*ranks)
    assert shares(profile)[0] == (3, 88, 0.82)
    assert {share for _, line, share in shares(profile) if line == 3} == {0.08}
    assert found(profile)["straggler"].ranks == [3]
    assert "rank 3 spends 41 ms more in augment.py:88" in screen(profile)
    steps = [event for event in trace_of(ranks)["traceEvents"] if event["name"] == "step"]
    assert len(steps) == 40 and len({event["ts"] for event in steps}) == 10


def test_a_collective_in_which_all_ranks_stand_is_its_lines_own_cost():
    step = [(2, 0, at(2)), (8, PEERS, at(9))]
    profile = summary(*(recording([step] * 10, rank) for rank in range(2)))
    assert shares(profile)[0] == (0, 9, 0.8) and not profile.findings


def test_a_rank_that_is_busy_in_the_same_collective_is_not_slower():
    c10d = Frame(file=f"{TORCH}/distributed/distributed_c10d.py", function="all_reduce")
    asleep, awake = (4, PEERS, at(9), c10d), (4, 0, at(9), c10d)
    first, second = [(2, 0, at(2)), asleep, awake], [(2, 0, at(2)), awake, asleep]
    profile = summary(recording([first] * 10), recording([second] * 10, 1))
    assert shares(profile)[:2] == [(0, 9, 0.8), (1, 9, 0.8)]


def test_ranks_that_take_turns_at_being_slow_have_no_straggler():
    slow, waiting = [(30, 0, at(5)), (10, PEERS, at(3))], [(40, PEERS, at(3))]
    profile = summary(recording([slow, waiting] * 5), recording([waiting, slow] * 5, 1))
    assert shares(profile)[0][1] == 5 and not profile.findings


def test_periodic_work_is_measured_over_whole_periods_unless_steps_were_asked_for():
    usual, saving = [(10, 0, at(2))], [(10, 0, at(2)), (100, 0, at(7))]
    steps = [saving, *[usual] * 9, saving, usual]
    assert sorted(shares(summary(recording(steps)))) == [(0, 2, 0.5), (0, 7, 0.5)]
    assert summary(recording(steps), exact=True).steps == 12


def with_backward(select_ms, *more, slowed=1, **fields):
    """A step of 100 ms. Line 5 takes 1 ms and makes the selects, and line 6 takes 9 ms."""
    recorded = Operations(steps_us=range(0, 1000_000, 250_000))
    recorded.names.extend(f"autograd::engine::evaluate_function: {n}" for n in ("Select", "Mm"))
    for step, each_ms in enumerate(select_ms):
        for name, start_ms, ms in (0, 0, each_ms), (1, 190, 20):
            recorded.name.append(name)
            recorded.lane.append(0)
            recorded.start_ns.append((250 * step + start_ms) * 10**6)
            recorded.duration_ns.append(slowed * ms * 10**6)
    origins = [
        {"at": at(5), "node": "Select", "duration_ns": 900},
        {"node": "Select", "duration_ns": 100},
        {"at": at(6), "node": "Mm", "duration_ns": 500},
    ]
    step = [(1, 0, at(5)), (9, 0, at(6)), *(more or [(90, 0, at(7), BACKWARD)])]
    return summary(recording([step] * 10, operations=recorded, backward_origins=origins, **fields))


@pytest.mark.parametrize("slowed", [1, 2])
def test_a_cheap_line_that_makes_the_backward_pass_slow_has_that_time(slowed):
    profile = with_backward([70, 70, 70], slowed=slowed)
    # Line 6's backward pass is the usual twice its forward, and stays with backward().
    assert shares(profile) == [(0, 5, 0.64), (0, 7, 0.27), (0, 6, 0.09)]
    assert (profile.lines[0].caller, profile.lines[0].callee) == (at(7), "Select")
    assert "train.py:5" in screen(profile)[1] and "(in backward)" in screen(profile)[1]


def test_backward_keeps_its_time_after_one_pause_under_hooks_and_on_a_gpu_that_may_be_busy():
    hooked = (60, 0, at(7), BACKWARD, at(30, "hooks.py")), (30, 0, at(7), BACKWARD)
    for profile in (
        with_backward([1, 180, 1]),
        with_backward([70, 70, 70], *hooked),
        with_backward([70, 70, 70], gpu_generation=8),
    ):
        assert (0, 5, 0.01) in shares(profile)
        assert not any(line.in_backward for line in profile.lines)


def on_gpu(*events, step_ms=10, **fields):
    """Two recorded steps, each with these events: lane, name, start and length in milliseconds."""
    recorded = Operations(steps_us=[0, 20_000, 40_000])
    for origin in (0, 20):
        for lane, name, start, length in events:
            recorded.names.extend([name] * (name not in recorded.names))
            recorded.name.append(list(recorded.names).index(name))
            recorded.lane.append(lane)
            recorded.start_ns.append(int((origin + start) * 1e6))
            recorded.duration_ns.append(int(length * 1e6))
    fields = {"gpu_generation": 8} | fields
    return summary(recording([[(step_ms, 0, at(2))]] * 10, operations=recorded, **fields))


def test_a_gpus_step_divides_into_compute_bare_communication_copies_and_gaps():
    profile = on_gpu(
        (-1, "void at::native::softmax<float>(float*)", 0, 4),
        (-2, "ncclDevKernel_AllReduce_Sum_f32_RING_LL", 3, 3),
        (-3, "Memcpy HtoD (Pinned -> Device)", 7, 1),
        (-1, "Stream Sync", 0, 9),
    )
    gpu = profile.ranks[0].gpu
    parts = gpu.compute_s, gpu.communication_s, gpu.copies_s, gpu.idle_s
    assert parts == pytest.approx((0.004, 0.002, 0.001, 0.003))
    assert profile.operators[0].name == "at::native::softmax" and not profile.findings


def test_an_operators_time_leaves_out_those_within_it():
    profile = on_gpu((0, "Optimizer.step", 0, 10), (0, "aten::add_", 1, 8), (1, "aten::mm", 2, 4))
    assert [(one.name, round(one.share, 2)) for one in profile.operators] == [
        ("aten::add_", 0.4),
        ("aten::mm", 0.2),
        ("Optimizer.step", 0.1),
    ]


BUSY = (-1, "ampere_fp16_s16816gemm_fp16_128x128", 0, 6)
READ = {"at": at(9), "call": "item", "from_gpu": True}
FLOAT = (0, "aten::item", 1, 5), (0, "cudaStreamSynchronize", 1, 5)


@pytest.mark.parametrize(
    ("events", "fields", "code", "gain"),
    [
        ([BUSY], {}, None, 0),
        ([BUSY], {"reads": [READ]}, "host-sync", 0.4),
        ([BUSY], {"reads": [READ | {"from_gpu": False}]}, None, 0),
        ([BUSY, *FLOAT], {}, "host-sync", 0.4),
        ([BUSY, (-1, "Memcpy HtoD (Pageable -> Device)", 6, 2)], {}, "unpinned-copies", 0.2),
        ([(-1, "add", n / 25, 0.005) for n in range(400)], {}, "launch-bound", 0.8),
        ([(-1, "add", n, 0.005) for n in range(4)], {}, None, 0),
        ([(-1, "ampere_sgemm_128x64_tn", 0, 7)], {}, "float32-products", 0.7),
        ([(-1, "maxwell_sgemm_128x64_tn", 0, 7)], {"gpu_generation": 6}, None, 0),
        ([(-1, "sm90_xmma_gemm_f32f32_tf32f32_f32_tn_n", 0, 7)], {}, None, 0),
        ([], {"collections_us": [0], "collection_lasted_us": [30_000]}, "gc-pauses", 0.3),
        ([], {"collections_us": [10**6], "collection_lasted_us": [30_000]}, None, 0),
        ([], {"recompilations": 1, "most_compilations": 2}, None, 0),
    ],
)
def test_each_finding_has_its_gain_and_healthy_steps_have_none(events, fields, code, gain):
    findings = on_gpu(*events, **fields).findings
    assert [one.code for one in findings] == [code] * bool(code)
    for one in findings:
        assert (one.severity, one.gain_share) == (SEVERITY_WARNING, pytest.approx(gain))
        assert one.remedy and "At most" in one.summary


def test_recompiling_and_anomaly_detection_gain_the_time_in_their_frames():
    compiling = Frame(file=f"{TORCH}/_dynamo/convert_frame.py")
    step = [(6, 0, at(4), compiling), (3, 0, at(5), BACKWARD), (1, 0, at(6))]
    fields = {"recompilations": 4, "most_compilations": 6, "detects_anomalies": True}
    first, second = summary(recording([step] * 4, **fields)).findings
    assert (first.code, first.sites[0].line, round(first.gain_share, 2)) == ("recompiling", 4, 0.6)
    assert (second.code, round(second.gain_share, 2)) == ("anomaly-detection", 0.3)


def test_ranks_that_decline_are_named_and_a_job_that_stands_still_is_no_profile():
    declined = RankRecording(rank=1, declined="a CUDA graph is being captured")
    profile = summary(recording([[(10, 0, at(2))]]), declined)
    assert profile.omissions == ["rank 1: a CUDA graph is being captured"]
    with pytest.raises(profiling.NothingRecorded, match="being captured"):
        summary(declined)

    def stepless(wait, **fields):
        training = timeline([(3000, wait, at(2))])
        return RankRecording(training=training, sampled_until_us=3_000_000, **fields)

    with pytest.raises(profiling.StoodStill):
        summary(stepless(0, stood_still=True), stepless(PEERS, rank=1))
    assert summary(stepless(0), stepless(PEERS, rank=1)).seconds == 3


def screen(profile):
    return [click.unstyle(line) for line in profile_lines(profile, VIEW)]


def test_64_ranks_fit_one_screen():
    def rank(number):
        step = [(1 + n, 0, at(n, "some/deep/folder/of/the/project/model.py")) for n in range(9)]
        step.append((30, 0, at(88, "augment.py")) if number == 3 else (30, PEERS, at(3), BACKWARD))
        made = recording([step] * 10, number, memory={"parameters": 2**30, "peak": 2**33})
        made.training.sources.extend(["x = " + "y" * 200] * len(made.training.frames))
        return made

    lines = screen(summary(*map(rank, range(64))))
    assert len(lines) <= 24 and max(map(len, lines)) <= 80
    assert "augment.py:88" in lines[1] and "(rank 3)" in lines[1]


def test_whatever_a_rank_sends_gives_a_bounded_and_harmless_profile():
    chance, node = random.Random(0), "autograd::engine::evaluate_function: \x1b[2J<b>"

    def numbers(most=2**31 - 1):
        pool = [0, 1, 2, -1, 1000, 5000, most, -most]
        return chance.choices(pool, k=chance.randrange(8))

    def wild():
        names = ["\x1b[2J<b>\n" * 500, "", "<string>", NEXT.file, f"{TORCH}/autograd/backward"]
        return Timeline(
            frames=[Frame(file=n, function=n, line=-5) for n in chance.sample(names, 3)],
            sources=names,
            stacks=[{"frames": numbers(), "wait": chance.randrange(5)} for _ in range(3)],
            seen=numbers(),
            lasted_us=numbers(),
        )

    made = 0
    for _ in range(150):
        raws = [
            RankRecording(
                rank=rank,
                training=wild(),
                loaders=[wild()],
                steps_us=numbers(2**63 - 1),
                sampled_until_us=chance.choice([-1, 10**6, 2**63 - 1]),
                operations={"steps_us": numbers(), "names": ["\x1b[2J<b>", "ampere_sgemm", node]}
                | {key: numbers() for key in ("name", "lane", "start_ns", "duration_ns")},
                backward_origins=[
                    {"at": {"file": "\x1b[2J<b>"}, "node": "\x1b[2J<b>", "duration_ns": length}
                    for length in numbers(2**63 - 1)
                ],
                reads=[{"call": "\x1b[2J<b>"}],
                collections_us=numbers(),
                collection_lasted_us=numbers(),
                memory={"peak": -1, "parameters": 2**63 - 1},
                gpu_generation=chance.choice([0, 9]),
                most_compilations=chance.choice([0, 9]),
                omissions=["\x1b[2J<b>" * 5000],
            )
            for rank in range(2)
        ]
        trace_of(raws)
        try:
            profile = summary(*raws)
        except (profiling.NothingRecorded, profiling.StoodStill):
            continue
        made += 1
        assert profile.ByteSize() < 100_000 and all(0 <= one.share <= 1 for one in profile.lines)
        from_json(to_json(profile), Profile())
        assert not any("\x1b[2J" in line for line in profile_lines(profile, VIEW, full=True))
        if made % 10 == 0:
            assert "[2J<b>" not in html.page(Report(profile=profile), VIEW)
    assert made > 20


def ranks(steps=0, **fields):
    return [RankObservation(heartbeat=Heartbeat(steps=steps, torch="2.13"), **fields)]


def test_a_job_that_asks_is_profiled_once_warm_and_one_with_no_steps_in_the_meantime():
    none, early = Profile(), timing.Try(at=10, steps=0)
    stepless, whole = (Profile(for_job=True, ranks=[{}], steps=steps) for steps in (0, 9))
    assert not timing.is_due(ranks(0), 0, None, none, now=2)
    assert not timing.is_due(ranks(2), 0, None, none, now=100)
    assert timing.is_due(ranks(0), 0, None, none, now=10)
    assert not timing.is_due(ranks(0), 0, early, stepless, now=100)
    assert timing.is_due(ranks(5), 0, early, stepless, now=11)
    assert not timing.is_due(ranks(50), 0, None, whole, now=100)
    declined = timing.Try(at=10, steps=5)
    assert [timing.is_due(ranks(50), 0, declined, none, now) for now in (11, 50)] == [False, True]


def test_a_job_is_taken_to_hang_only_if_no_rank_is_at_work():
    assert timing.why_hung(ranks(idle_s=20))
    assert not timing.why_hung([*ranks(idle_s=20), *ranks(rank=1)])
