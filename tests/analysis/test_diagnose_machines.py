"""The output of NVIDIA's tools: the machine that it shows, and the plan that follows."""

import re
import textwrap
from pathlib import Path

import pytest

from muster_analysis.diagnose import diagnosis
from muster_analysis.findings import ERROR, NOTE, WARNING
from muster_proto import hardware_pb2 as hw
from muster_proto.links import cell_of, ends

FIXTURES = Path(__file__).parents[1] / "fixtures/diagnose"
TOPOLOGY, PEER_ACCESS, BANDWIDTH, SIMPLE, DMESG = (
    (FIXTURES / f"{name}.txt").read_text()
    for name in ("topology", "peer-access", "bandwidth", "simple-p2p", "dmesg")
)
# Pairs 0-1, 0-2, ... 4-5.
WIRING = "NV4 PXB NODE SYS SYS PXB NODE SYS SYS NODE SYS SYS SYS SYS NV12"
SLOW = [("p2p-slow", [(0, 3), (1, 3), (2, 3)])]
DISABLED = "Unidirectional P2P=Disabled Bandwidth Matrix (GB/s)\n"
ENABLED = "Unidirectional P2P=Enabled Bandwidth Matrix (GB/s)\n"

PASTES = {
    "whole": lambda text: text,
    "spaces": lambda text: text.expandtabs(),
    "collapsed": lambda text: re.sub(r"[ \t]+", " ", text),
    "no-break-spaces": lambda text: text.expandtabs().replace(" ", "\u00a0"),
    "mail": lambda text: textwrap.indent(text, "> > "),
    "wrapped": lambda text: "\n".join(textwrap.fill(row, 30) for row in text.splitlines()),
    "one-line": lambda text: " ".join(text.split()),
    "double-spaced": lambda text: text.replace("\n", "\r\n\r\n"),
    "escape-lost": lambda text: text.replace("\x1b", ""),
    "escape-spelt": lambda text: text.replace("\x1b", "^["),
    "table": lambda text: text.replace("\t", " | "),
    "in-prose": lambda text: f"GPU0 and GPU1 work.\n```\n{text}```\n2 days of this. GPU3 hangs.",
    "in-a-log": lambda text: textwrap.indent(text, "2025-04-12 10:00:00 node1: "),
}


def diagnose(*texts, gpus=None):
    files = [diagnosis.read(f"{n}.txt", [text.encode()]) for n, text in enumerate(texts)]
    return diagnosis.diagnose(files, gpus)


def machine(*texts):
    (described,) = diagnose(*texts).machines
    return described.machine


def wiring(text):
    return " ".join(cell_of(link) for link in machine(text).links)


def faults(*texts):
    loud = [found for found in diagnose(*texts).findings if found.severity != NOTE]
    return [(found.code, [(pair.a, pair.b) for pair in found.pairs]) for found in loud]


def plan(*texts, gpus):
    (chosen,) = diagnose(*texts, gpus=gpus).machines[0].plans
    return list(chosen.gpus), dict(chosen.env)


def matrix(there, back=None):
    return f"D\\D 0 1\n0 500.00 {there:.2f}\n1 {there if back is None else back:.2f} 500.00\n"


def without(text, *starts):
    return "".join(row for row in text.splitlines(True) if not row.startswith(starts))


@pytest.mark.parametrize("paste", PASTES)
def test_a_paste_reads_as_the_original(paste):
    change = PASTES[paste]
    assert wiring(change(TOPOLOGY)) == WIRING
    assert machine(change(PEER_ACCESS)) == machine(PEER_ACCESS)
    assert machine(change(BANDWIDTH)) == machine(BANDWIDTH)
    assert faults(change(SIMPLE)) == [("p2p-corrupt", [(0, 1)])]


@pytest.mark.parametrize(
    "text",
    [
        TOPOLOGY.replace("\t", ""),
        TOPOLOGY.replace("SYS", "SOC").replace("NIC", "mlx5_"),
        re.sub(r"\d+-\d+,\d+-\d+\t\d", "", TOPOLOGY),
        without(TOPOLOGY, "GPU2"),
        without(TOPOLOGY, "\t"),
        without(TOPOLOGY, "GPU5", "NIC"),
        TOPOLOGY.replace("GPU1\tNV4\t", "GPU1\t"),
    ],
    ids=["glued", "old", "no-affinity", "no-row", "no-heading", "cut", "lost-cell"],
)
def test_a_damaged_topology_is_still_read_in_full(text):
    assert wiring(text) == WIRING
    assert faults(text) == []


def test_an_affinity_glued_to_the_last_cell_is_not_more_nvlinks():
    assert wiring("GPU0GPU1CPU Affinity\nGPU0 X NV20-23\n") == "NV2"
    assert wiring("GPU0GPU1CPU Affinity\nGPU0 X NV120-23\n") == "NV12"


def test_pairs_in_missing_rows_are_unknown_and_said_to_be():
    text = without(TOPOLOGY, "GPU4", "GPU5")
    assert wiring(text) == WIRING.replace("NV12", "?")
    assert "1 pair among GPUs 4, 5" in diagnose(text).findings[0].summary


def test_one_gpu_and_sixteen():
    assert len(machine("\tGPU0\tCPU Affinity\nGPU0\t X \t0-7\n").gpus) == 1
    rows = [f"GPU{a}" + "".join("X" if a == b else "NV6" for b in range(16)) for a in range(16)]
    assert (
        wiring("\n".join(["".join(f"GPU{a}" for a in range(16)), *rows])).split() == ["NV6"] * 120
    )


def test_a_topology_plans_the_fastest_pair_and_claims_no_test():
    assert plan(TOPOLOGY, gpus=2) == ([4, 5], {})
    assert "That P2P works" in diagnose(TOPOLOGY).machines[0].unproven[0]


@pytest.mark.parametrize("cell", ["CNS", "GNS", "TNS", "NS"])
def test_a_pair_without_p2p_is_healthy(cell):
    text = PEER_ACCESS.replace("CNS", cell)
    refused = [ends(k) for k in machine(text).links if k.state == hw.LINK_STATE_NOT_ADVERTISED]
    assert refused == [(a, b) for a in range(4) for b in (4, 5)]
    assert faults(text) == []


def test_an_unknown_status_or_a_lack_of_nvlink_does_not_mean_no_p2p():
    for text in (PEER_ACCESS.replace("CNS", "U"), "$ nvidia-smi topo -p2p n\n" + PEER_ACCESS):
        assert {link.state for link in machine(text).links} == {hw.LINK_STATE_UNKNOWN}


@pytest.mark.parametrize(
    ("host", "direct", "slow"),
    [(0.4, 0.2, False), (10, 4.5, False), (10, 3, False), (10, 2.9, True), (200, 40, True)],
)
def test_speed_is_judged_against_the_same_pair_without_p2p(host, direct, slow):
    found = faults(DISABLED + matrix(host) + ENABLED + matrix(host, back=direct))
    assert found == ([("p2p-slow", [(0, 1)])] if slow else [])


def test_a_pair_that_offers_no_p2p_is_never_slow():
    refusal = "P2P Connectivity Matrix\nD\\D 0 1\n0 1 0\n1 0 1\n"
    assert faults(refusal + DISABLED + matrix(10) + ENABLED + matrix(1)) == []


def test_reads_and_latency_can_convict_a_pair_with_fast_writes():
    fast = DISABLED + matrix(10) + ENABLED + matrix(20)
    reads = ENABLED.replace("Matrix", "(P2P Reads) Matrix") + matrix(1)
    latency = (
        "P2P=Disabled Latency Matrix (us)\n" + matrix(15) + "P2P=Enabled Latency Matrix (us)\n"
    )
    assert (
        faults(fast + reads) == faults(fast + latency + matrix(49000)) == [("p2p-slow", [(0, 1)])]
    )
    assert faults(fast + latency + matrix(60)) == []


def test_no_cut_of_a_healthy_output_shows_a_slow_pair():
    healthy = BANDWIDTH.replace("  0.90", " 21.90").replace("  1.35", " 31.35")
    for end in range(healthy.index(DISABLED), len(healthy), 11):
        assert "p2p-slow" not in dict(faults(healthy[:end])), healthy[end - 60 : end]


def test_a_stall_with_one_pair_names_it():
    assert faults(DISABLED + matrix(10) + ENABLED + "^C\n") == [("p2p-hang", [(0, 1)])]


def test_a_stall_with_many_pairs_names_none_and_plans_without_p2p():
    stalled = BANDWIDTH[: BANDWIDTH.index("(P2P Writes) Matrix (GB/s)") + 26]
    assert faults(stalled) == [("p2p-hang", [])]
    assert plan(stalled, gpus=6)[1] == {"NCCL_P2P_DISABLE": "1"}


def test_a_stall_after_pairs_that_moved_nothing_is_theirs():
    stalled = BANDWIDTH.replace("0.90", "0.00").partition("Latency Matrix (us)")
    assert faults(stalled[0] + stalled[1]) == [("p2p-hang", SLOW[0][1])]


def test_a_stall_before_any_direct_copy_does_not_blame_p2p():
    (found,) = diagnose(BANDWIDTH.partition(DISABLED)[0] + DISABLED).findings
    assert (found.code, found.severity) == ("output-incomplete", WARNING)


def test_a_cuda_failure_under_a_heading_is_no_stall():
    failure = "Cuda failure p2pBandwidthLatencyTest.cu:190: 'peer mapping resources exhausted'"
    assert faults(DISABLED + matrix(10) + ENABLED + failure) == [("p2p-unsupported", [])]


def test_gpus_get_nvidia_smis_numbers_where_cuda_ordered_them_otherwise():
    reordered = BANDWIDTH.replace("pciBusID: 5e", "pciBusID: 2")
    assert faults(reordered) == [("p2p-slow", [(0, 1), (0, 2), (0, 3)])]


def test_simple_p2p_passed_waived_stalled_and_cut():
    before = SIMPLE.partition("Verification")[0]
    assert machine(before + "Test passed\n").links[0].state == hw.LINK_STATE_GOOD
    waived = SIMPLE.partition("Enabling")[0].replace("Yes", "No")
    assert machine(waived).links[0].state == hw.LINK_STATE_NOT_ADVERTISED
    assert faults(SIMPLE.partition("cudaMemcpyPeer")[0]) == [("p2p-hang", [(0, 1)])]
    assert faults(before) == []
    assert faults(SIMPLE[len(before) :]) == [("p2p-corrupt", [])]


def test_speed_does_not_excuse_wrong_bytes():
    fast = DISABLED + matrix(10) + ENABLED + matrix(54)
    assert faults(SIMPLE, fast) == faults(fast, SIMPLE) == [("p2p-corrupt", [(0, 1)])]
    assert plan(fast, SIMPLE, gpus=2) == ([0, 1], {"NCCL_P2P_DISABLE": "1"})


def test_a_topology_lets_the_plan_keep_the_p2p_that_is_safe():
    assert plan(BANDWIDTH, gpus=6)[1] == {"NCCL_P2P_DISABLE": "1"}
    assert plan(BANDWIDTH, TOPOLOGY, gpus=6)[1] == {"NCCL_P2P_LEVEL": "PXB"}
    assert plan(BANDWIDTH, TOPOLOGY, gpus=3) == ([0, 1, 2], {})


def test_plans_from_saved_output_claim_no_checked_bytes():
    for chosen in diagnose(BANDWIDTH).machines[0].plans:
        assert not re.search(r"bytes checked|\?", chosen.reason)


def test_one_file_can_hold_every_kind_and_a_lost_gpu_is_left_out():
    everything = TOPOLOGY + PEER_ACCESS + BANDWIDTH + DMESG
    assert faults(everything) == [*SLOW, ("gpu-lost", [])]
    assert list(diagnose(everything).findings[1].gpus) == [2]
    assert plan(everything, gpus=5)[0] == [0, 1, 3, 4, 5]


def test_files_that_cannot_be_of_one_machine_stay_apart():
    rewired = TOPOLOGY.replace("NV4", "PIX")
    machines = diagnose(SIMPLE, TOPOLOGY, rewired).machines
    assert [described.files for described in machines] == [["1.txt"], ["2.txt"], ["0.txt"]]


def test_more_gpus_than_the_machine_has_is_an_error():
    (found,) = diagnose(TOPOLOGY, gpus=7).findings
    assert (found.code, found.severity) == ("too-few-gpus", ERROR)
