"""Reading NCCL's log. The lines follow the format strings in its source; no GPU wrote them."""

import pytest

from muster_analysis.findings import recognising
from muster_worker.preflight.rehearsing import complaints_in, transports_in


def info(words, rank=0):
    return f"node:{100 + rank}:{200 + rank} [{rank}] NCCL INFO {words}\n"


def warning(place, words, rank=0, stamp=""):
    return f"\n{stamp}node:{100 + rank}:{200 + rank} [{rank}] {place} NCCL WARN {words}\n"


@pytest.mark.parametrize(
    ("way", "transport"),
    [
        ("via P2P/CUMEM/read", "P2P/CUMEM"),
        ("via P2P/IPC", "P2P/IPC"),
        ("via P2P/direct pointer/read", "P2P/direct"),
        ("via P2P/indirect/2[2]", "P2P/indirect"),
        ("via SHM/direct", "SHM"),
        ("via SHM/direct/direct", "SHM"),
        ("via direct shared memory", "SHM"),  # as torch 1.10's NCCL puts it
        ("[receive] via NET/Socket/0", "NET/Socket"),
        ("[send] via NET/IB/10/Shared", "NET/IB"),
        ("[send] via NET/IB/0/GDRDMA", "NET/IB/GDRDMA"),
        ("[send] via NET/IB/2(3)/GDRDMA(PCI)/Shared", "NET/IB/GDRDMA"),
        ("[send] via NET/IBext_v8/0/GDRDMA", "NET/IBext_v8/GDRDMA"),
        ("[send] via NET/AWS Libfabric/1/GDRDMA", "NET/AWS Libfabric/GDRDMA"),
    ],
)
def test_each_transport_is_named(way, transport):
    assert transports_in(info(f"Channel 00/0 : 0[0] -> 1[1] {way}")) == [transport]


def test_what_is_only_on_offer_is_no_transport():
    offers = (
        "Channel 00/02 : 0 1",
        "Using network IB",
        "NVLS multicast support is available on dev 0",
    )
    assert transports_in("".join(map(info, offers))) == []


def test_the_transports_of_all_ranks_are_listed_once():
    log = (
        info("Channel 00 : 0[1a000] -> 1[1b000] via P2P/IPC")
        + info("Channel 01 : 0[1a000] -> 1[1b000] via P2P/IPC")
        + "[2025-01-02 03:04:05] "
        + info("Channel 00 : 1[1] -> 2[2] via SHM/direct", 1)
        + info("NVLS comm 0x55d0 headRank 0 nHeads 8 buffSize 1048576")
    )
    assert transports_in(log) == ["NVLS", "P2P/IPC", "SHM"]


@pytest.mark.parametrize(
    ("place", "words", "code"),
    [
        ("transport/nvls.cc:158", "Cuda failure 1 'invalid argument'", "nvls-failed"),
        (
            "transport/nvls.cc:158 (ncclNvlsSetup)",
            "Cuda failure 1 'invalid argument'",
            "nvls-failed",
        ),
        ("misc/shmutils.cc:72", "Error: failed to extend /dev/shm/nccl-a to 9", "shm-too-small"),
        ("misc/nvmlwrap.cc:127", "nvmlDeviceGetHandleByIndex(3) failed: Unknown Error", "gpu-lost"),
    ],
)
def test_a_warning_that_every_rank_repeats_is_kept_once_and_recognised(place, words, code):
    log = "NCCL version 2.21.5+cuda12.4\n" + info("NET/Plugin: No plugin found")
    for rank in range(8):
        log += warning(place, words, rank, f"[2025-01-02 03:04:0{rank}] ")
        log += info("init.cc:1263 -> 1", rank)
    assert complaints_in(log) == [f"{place} NCCL WARN {words}"]
    assert list(recognising.recognise(complaints_in(log)[0])) == [code]


def test_a_flood_of_consequences_pushes_out_neither_the_cause_nor_the_last_words():
    log = warning("transport/nvls.cc:158", "Cuda failure 1 'invalid argument'")
    for port in range(100):
        log += warning("misc/socket.cc:50", f"Connection closed by remote peer node<{port}>")
    complaints = complaints_in(log + "terminate called " + "x" * 10000)
    assert "nvls.cc" in complaints[0] and complaints[-1].startswith("terminate called")
    assert len(complaints) <= 12 and max(map(len, complaints)) <= 500
