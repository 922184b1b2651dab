"""Judging probes, and remembering them."""

import itertools
import time

import pytest

from machines import machine
from muster_proto import hardware_pb2 as hw
from muster_worker.preflight import cache, probing


@pytest.mark.parametrize(
    ("result", "state"),
    [
        ({"advertised": True, "direct_gbps": [0.21, 0.41], "host_gbps": [0.39, 0.41]}, "GOOD"),
        ({"advertised": True, "direct_gbps": [20, 2], "host_gbps": [10, 10]}, "SLOW"),
        ({"advertised": False}, "NOT_ADVERTISED"),
        ({"wrong": "3 words", "phase": "direct"}, "CORRUPT"),
        ({"wrong": "3 words", "phase": "host"}, "UNKNOWN"),
        ({"error": "no kernel image is available", "phase": "context"}, "UNKNOWN"),
        ({"event": "overdue", "phase": "direct", "after_s": 5}, "HUNG"),
        ({"event": "overdue", "phase": "context", "after_s": 180}, "UNKNOWN"),
    ],
)
def test_only_trouble_in_a_direct_copy_blames_the_pair(result, state):
    link = probing.judge_pair({"event": "result"} | result)
    assert hw.LinkState.Name(link.state) == f"LINK_STATE_{state}"


def test_no_process_maps_a_ninth_peer():
    checks = list(itertools.combinations(range(12), 2))
    while checks:
        batch = probing.next_batch(checks)
        assert batch and max(sum(gpu in pair for pair in batch) for gpu in range(12)) <= 8
        del checks[: len(batch)]


def recalled(folder, driver="550"):
    fresh = machine(3, states=dict.fromkeys(itertools.combinations(range(3), 2), 0))
    fresh.driver = driver
    memory = cache.Cache(folder, "test", fresh)
    memory.recall(fresh)
    return memory, [link.state for link in fresh.links]


def remember(folder, age_s):
    with recalled(folder)[0].edit() as memory:
        for key, state in (
            ("GPU-0 GPU-1", hw.LINK_STATE_GOOD),
            ("GPU-0 GPU-2", hw.LINK_STATE_HUNG),
        ):
            memory.links[key].state, memory.links[key].probed_at = state, time.time() - age_s


def test_good_results_expire_and_hung_ones_last_until_a_new_driver(tmp_path):
    remember(tmp_path, 60)
    assert recalled(tmp_path)[1] == [hw.LINK_STATE_GOOD, hw.LINK_STATE_HUNG, 0]
    remember(tmp_path, 2 * cache.FRESH_S)
    assert recalled(tmp_path)[1] == [0, hw.LINK_STATE_HUNG, 0]
    assert recalled(tmp_path, driver="560")[1] == [0, 0, 0]


def test_healing_forgets_what_was_good_and_retest_forgets_all(tmp_path):
    remember(tmp_path, 60)
    recalled(tmp_path)[0].forget(faults_too=False)
    assert recalled(tmp_path)[1] == [0, hw.LINK_STATE_HUNG, 0]
    recalled(tmp_path)[0].forget(faults_too=True)
    assert recalled(tmp_path)[1] == [0, 0, 0]


def test_a_probe_that_twice_never_returned_counts_as_hung(tmp_path):
    for expected in (0, hw.LINK_STATE_HUNG):
        with recalled(tmp_path)[0].edit() as memory:
            memory.unfinished["GPU-1 GPU-2"] += 1
        assert recalled(tmp_path)[1][2] == expected


@pytest.mark.parametrize("damage", [b"", b"\xff\x00", b'{"links": 3}', b"[]", b'{"links": {"a": {'])
def test_a_damaged_cache_is_discarded_and_rebuilt(tmp_path, damage):
    remember(tmp_path, 60)
    (file,) = tmp_path.iterdir()
    file.write_bytes(damage)
    assert recalled(tmp_path)[1] == [0, 0, 0]
    remember(tmp_path, 60)
    assert recalled(tmp_path)[1][0] == hw.LINK_STATE_GOOD


def test_rehearsals_are_keyed_by_torch_and_by_nccl_settings():
    def key(build="2.13", **env):
        return cache.software_key(machine(2), env, build)

    assert key() == key(TERM="xterm")
    assert len({key(), key("2.12"), key(NCCL_ALGO="Tree"), key(GLOO_SOCKET_IFNAME="lo")}) == 4
    assert len({key(), key(FI_PROVIDER="efa"), key(OFI_NCCL_PROTOCOL="RDMA")}) == 3
