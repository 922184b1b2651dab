import itertools

import pytest

from machines import machine
from muster_analysis.findings.known_failures import CURES, KNOWN_FAILURES
from muster_analysis.planning import cures
from muster_proto import hardware_pb2 as hw

P2P, NVLS, SHM = {"NCCL_P2P_DISABLE": "1"}, {"NCCL_NVLS_ENABLE": "0"}, {"NCCL_SHM_DISABLE": "1"}
CUMEM, IB = {"NCCL_CUMEM_HOST_ENABLE": "0"}, {"NCCL_IB_DISABLE": "1"}
GPUDIRECT = {"NCCL_NET_GDR_LEVEL": "0"}
NVLS_ERROR = "transport/nvls.cc:90 NCCL WARN Cuda failure 1 'invalid argument'"
SHM_ERROR = "NCCL WARN Error: failed to extend /dev/shm/nccl-abc to 9637892 bytes"


def bridged():
    return machine(4, lambda a, b: "NV4" if a // 2 == b // 2 else "SYS")


def run_search(described, faults, users_env=None, **options):
    """Each fault is its message, or None for a hang, and the settings any one of which cures it."""
    gpus, known = [gpu.index for gpu in described.gpus], []
    while not (search := cures.search(described, gpus, {}, users_env or {}, known, **options)).over:
        result = hw.Rehearsal(gpus=gpus, env=search.env, outcome=hw.REHEARSAL_OUTCOME_PASSED)
        for message, *remedies in reversed(faults):
            if not any(remedy.items() <= search.env.items() for remedy in remedies):
                result.detail = message or ""
                result.outcome = (
                    hw.REHEARSAL_OUTCOME_ERROR if message else hw.REHEARSAL_OUTCOME_HUNG
                )
        known.append(result)
        assert len(known) < 20
    return search.env, known


def test_a_healthy_machine_gets_one_rehearsal_and_no_variable():
    env, trials = run_search(bridged(), [])
    assert (env, len(trials)) == ({}, 1)


def test_a_symptom_leads_straight_to_its_cure():
    env, trials = run_search(bridged(), [(NVLS_ERROR, NVLS)])
    assert (env, len(trials)) == (NVLS, 2)


def test_two_symptoms_combine_their_cures():
    env, _ = run_search(bridged(), [(NVLS_ERROR, NVLS), (SHM_ERROR, SHM)])
    assert env == NVLS | SHM


@pytest.mark.parametrize("message", [None, "unhandled system error"])
def test_any_one_or_two_silent_faults_get_exactly_their_cures(message):
    levers = [P2P, NVLS, SHM, CUMEM, IB, GPUDIRECT]
    for needed in [*itertools.combinations(levers, 1), *itertools.combinations(levers, 2)]:
        env, trials = run_search(bridged(), [(message, cure) for cure in needed])
        assert env == {name: value for cure in needed for name, value in cure.items()}
        # Each failure can cost a deadline.
        assert sum(not cures.passed(trial) for trial in trials) <= 5


def test_nvlink_is_kept_when_a_level_is_enough():
    level = {"NCCL_P2P_LEVEL": "NVL"}
    env, trials = run_search(bridged(), [(None, level)])
    assert (env, len(trials)) == (level, 2)
    assert run_search(bridged(), [(NVLS_ERROR, NVLS), (None, P2P, level)])[0] == NVLS | level


@pytest.mark.parametrize("default", [None, hw.PATH_PXB])
def test_no_trial_turns_on_p2p_that_nccl_would_leave_off(default):
    cells = {(0, 1): "NV4", (0, 2): "PHB"}
    described = machine(3, lambda a, b: cells.get((a, b), "SYS"))
    described.MergeFrom(hw.Machine(nccl_p2p_default=default))
    env, trials = run_search(described, [(None, P2P)])
    assert env == P2P
    assert {trial.env.get("NCCL_P2P_LEVEL") for trial in trials} <= {None, "NVL"}


@pytest.mark.parametrize("state", ["working", "supported"])
def test_broken_nvlink_between_nodes_is_turned_off(state):
    error = f"NCCL WARN MNNVL (cliqueSize 8) is available but not {state} on this system."
    cure = {"NCCL_MNNVL_ENABLE": "0"}
    env, trials = run_search(bridged(), [(error, cure)], spanning=True)
    assert (env, len(trials)) == (cure, 2)


@pytest.mark.parametrize(
    "message", [None, "NCCL WARN NET/OFI Unable to register memory (type = 1)"]
)
def test_broken_efa_is_cured_by_naming_sockets_since_its_plugin_ignores_ib_disable(message):
    described, sockets = bridged(), {"NCCL_NET": "Socket"}
    described.infiniband.add(name="rdmap16s27:1", active=True, link_layer="EFA")
    env, trials = run_search(described, [(message, sockets)], spanning=True)
    assert env == sockets
    assert not any(IB.keys() & trial.env.keys() for trial in trials)


def test_infiniband_is_not_taken_from_a_job_that_names_its_network():
    _, trials = run_search(bridged(), [(None, IB)], {"NCCL_NET": "IB"}, spanning=True)
    assert not any(IB.keys() & trial.env.keys() for trial in trials)


def test_what_cannot_matter_is_never_tried():
    described = machine(2)
    described.infiniband_read, described.links[0].advertised = True, False
    env, trials = run_search(described, [(None, {"nothing": "helps"})])
    assert env is None
    assert {name for trial in trials for name in trial.env} == {*SHM, *CUMEM}


def test_broken_hardware_ends_the_search_at_once():
    env, trials = run_search(bridged(), [("CUDA error: uncorrectable ECC error encountered", P2P)])
    assert (env, len(trials)) == (None, 1)


def test_the_users_variable_is_never_overridden():
    env, trials = run_search(bridged(), [(NVLS_ERROR, NVLS)], {"NCCL_NVLS_ENABLE": "1"})
    assert env is None
    assert not any("NCCL_NVLS_ENABLE" in trial.env for trial in trials)


def test_gpus_that_cuda_numbers_differently_are_named_by_uuid():
    wrong = hw.Rehearsal(gpus=[0, 1], outcome=hw.REHEARSAL_OUTCOME_WRONG_GPU)
    search = cures.search(machine(2), [0, 1], {}, {}, [wrong])
    assert search.env == {"CUDA_VISIBLE_DEVICES": "GPU-0,GPU-1"}


def test_every_cure_that_a_known_failure_names_has_a_value():
    assert {name for row in KNOWN_FAILURES.values() for name in row.cures} == set(CURES)
