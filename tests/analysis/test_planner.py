import itertools
import random

import pytest

from machines import machine, spec
from muster_analysis.planning.plan import Plan, Shortage, make_plan, pairs_to_probe
from muster_proto import hardware_pb2 as hw
from muster_proto.job_pb2 import GpuRequest, JobSpec
from muster_proto.links import FAULTY, cell_of, ends

HUNG = hw.LINK_STATE_HUNG
# Written out afresh, so that the planner is not checked against its own tables.
LEVELS = ["LOC", "NVL", "PIX", "PXB", "PHB", "SYS"]
LEVEL_OF = {"NV1": 1, "NV4": 1, "PIX": 2, "PXB": 3, "PHB": 4, "NODE": 4, "SYS": 5}
SPEEDS = [2.0, 4.0, 8.0, 16.0, 64.0]


def random_machine(rng):
    result = machine(rng.randint(2, 7), lambda a, b: rng.choice(list(LEVEL_OF)))
    if default := rng.choice([hw.PATH_UNKNOWN, hw.PATH_PXB, hw.PATH_SYS]):
        result.nccl_p2p_default = default
    faultiness = rng.choice([0, 0.15, 0.5])
    for gpu in result.gpus:
        gpu.model = rng.choice("AAAB")
    for link in result.links:
        link.direct_gbps, link.host_gbps = rng.choice(SPEEDS), rng.choice([0.5, 1.0])
        if rng.random() < faultiness:
            link.state = rng.choice(FAULTY)
        elif rng.random() < 0.15:
            link.advertised, link.state = False, hw.LINK_STATE_NOT_ADVERTISED
    return result


def inside(described, gpus):
    return [link for link in described.links if set(ends(link)) <= set(gpus)]


def default_level(described, count):
    """NCCL's own. Where the machine does not say, it is that of NCCL 2.23 on an AMD processor."""
    on_amd = "SYS" if count <= 2 else "PXB"
    known = {hw.PATH_PXB: "PXB", hw.PATH_SYS: "SYS"}
    return LEVELS.index(known.get(described.nccl_p2p_default, on_amd))


def safe_p2p(described, gpus):
    """By brute force: the most pairs that NCCL's default or less keeps on, with no faulty one."""
    links = inside(described, gpus)
    choices = [
        {ends(k) for k in links if k.advertised and LEVEL_OF[cell_of(k)] <= level}
        for level in range(default_level(described, len(gpus)) + 1)
    ]
    faulty = {ends(link) for link in links if link.state in FAULTY}
    return max((on for on in choices if not on & faulty), key=len)


def merit(described, gpus):
    links, on = inside(described, gpus), safe_p2p(described, gpus)
    return (
        not any(link.state in FAULTY for link in links),
        len({described.gpus[index].model for index in gpus}) == 1,
        min(link.direct_gbps if ends(link) in on else link.host_gbps for link in links),
    )


@pytest.mark.parametrize("seed", range(4))
def test_plans_match_brute_force(seed):
    rng = random.Random(seed)
    for _ in range(150):
        described = random_machine(rng)
        count = rng.randint(2, len(described.gpus))
        plan = make_plan(spec(count), described)

        sets = itertools.combinations(range(len(described.gpus)), count)
        assert merit(described, plan.gpus) == max(merit(described, gpus) for gpus in sets)
        links = inside(described, plan.gpus)
        default = default_level(described, count)
        level = LEVELS.index(plan.env.get("NCCL_P2P_LEVEL", LEVELS[default]))
        level = 0 if plan.env.get("NCCL_P2P_DISABLE") else level
        assert level <= default
        on = {ends(k) for k in links if k.advertised and LEVEL_OF[cell_of(k)] <= level}
        assert on == safe_p2p(described, plan.gpus)
        assert bool(plan.env) == any(link.state in FAULTY for link in links)


def test_the_one_clean_set_among_sixteen_gpus_is_found():
    clean = [1, 2, 5, 7, 8, 11, 13, 14]
    pairs = itertools.combinations(range(16), 2)
    states = {p: HUNG for p in pairs if len(set(p) & set(clean)) == 1 or p in [(0, 3), (4, 6)]}
    assert make_plan(spec(8), machine(16, states=states)).gpus == clean


def test_more_than_sixteen_gpus_still_avoid_a_faulty_one():
    described = machine(32, states={(3, other): HUNG for other in range(4, 32)})
    plan = make_plan(spec(16), described)
    assert len(plan.gpus) == 16 and plan.env == {}


def test_a_single_gpu_job_leaves_an_nvlink_pair_whole():
    described = machine(3, lambda a, b: "NV4" if (a, b) == (0, 1) else "PHB")
    assert make_plan(spec(1), described).gpus == [2]


def test_noise_in_measured_speed_does_not_decide():
    described = machine(3)
    for link, speed in zip(described.links, [9.8, 10.0, 10.1], strict=True):
        link.direct_gbps = speed
    assert make_plan(spec(2), described).gpus == [0, 1]


def test_a_faulty_node_pair_rules_out_phb_too():
    cells = {(0, 1): "PXB", (0, 2): "PHB", (1, 2): "NODE"}
    described = machine(3, lambda a, b: cells[a, b], {(1, 2): HUNG})
    assert make_plan(spec(3), described).env == {"NCCL_P2P_LEVEL": "PXB"}


def test_unknown_pairs_exclude_nothing():
    plan = make_plan(spec(2), machine(2, states={(0, 1): hw.LINK_STATE_UNKNOWN}))
    assert (plan.gpus, plan.env) == ([0, 1], {})


@pytest.mark.parametrize(
    ("env", "warned"),
    [
        ({"NCCL_P2P_DISABLE": "1"}, False),
        ({"NCCL_P2P_LEVEL": "PXB"}, False),
        ({"NCCL_P2P_LEVEL": "SYS"}, True),
        ({"NCCL_P2P_LEVEL": "nvl"}, True),
        ({"NCCL_P2P_DISABLE": "true"}, True),
    ],
)
def test_the_users_variables_win_with_a_warning_if_unsafe(env, warned):
    plan = make_plan(spec(2, env=env), machine(2, states={(0, 1): HUNG}))
    assert plan.env == {}
    assert ("unsafe-setting" in [found.code for found in plan.findings]) == warned


@pytest.mark.parametrize(("ranks", "warned"), [(1, True), (2, False)])
def test_one_process_on_a_faulty_pair_is_warned(ranks, warned):
    plan = make_plan(spec(2, ranks_per_node=ranks), machine(2, states={(0, 1): HUNG}))
    assert ("unsafe-copies" in [found.code for found in plan.findings]) == warned


def test_only_a_range_shrinks():
    described = machine(4)
    described.gpus[1].uncorrected_errors = 2
    assert make_plan(spec(2, 4), described).gpus == [0, 2, 3]
    for fixed in (spec(4), JobSpec(gpus=GpuRequest(kind=GpuRequest.KIND_ALL))):
        shortage = make_plan(fixed, described)
        assert isinstance(shortage, Shortage)
        assert [(f.code, list(f.gpus)) for f in shortage.findings] == [("gpu-ecc", [1])]


def test_a_rejection_names_each_holder_and_both_options():
    described = machine(2)
    described.gpus[0].holders.add(pid=41, user="ann", command="python fit.py")
    (found,) = make_plan(spec(2), described).findings
    assert "python fit.py (pid 41, user ann)" in found.summary
    assert "--wait" in found.remedy and "--share-gpus" in found.remedy


def test_sharing_takes_free_gpus_first_and_never_probes_a_busy_one():
    described = machine(3, states=dict.fromkeys([(0, 1), (0, 2), (1, 2)], hw.LINK_STATE_UNKNOWN))
    described.gpus[0].holders.add(pid=41)
    assert make_plan(spec(2, share_gpus=True), described).gpus == [1, 2]
    assert isinstance(make_plan(spec(3, share_gpus=True), described), Plan)
    assert [ends(k) for k in pairs_to_probe(spec(3, share_gpus=True), described)] == [(1, 2)]
    assert pairs_to_probe(spec(1), described) == []


def test_a_broken_driver_is_an_error_and_no_gpu_is_a_cpu_job():
    unsaid = JobSpec(gpus=GpuRequest(kind=GpuRequest.KIND_DEFAULT, min=2, max=2), ranks_per_node=2)
    assert make_plan(unsaid, hw.Machine()).gpus == []
    broken = make_plan(unsaid, hw.Machine(driver_error="driver/library version mismatch"))
    assert [found.code for found in broken.findings] == ["driver-mismatch"]
