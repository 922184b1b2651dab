"""How an inherited CUDA_VISIBLE_DEVICES bounds a machine."""

import itertools

import pytest

from muster_proto import hardware_pb2 as hw
from muster_proto.links import ends
from muster_worker.hardware.visibility import restrict

UUIDS = [f"GPU-{start}-0000-0000-0000-000000000000" for start in ("aa00", "aa11", "bb22", "cc33")]


@pytest.fixture
def machine():
    return hw.Machine(
        gpus=[hw.Gpu(index=index, uuid=uuid) for index, uuid in enumerate(UUIDS)],
        links=[hw.Link(pair={"a": a, "b": b}) for a, b in itertools.combinations(range(4), 2)],
    )


@pytest.mark.parametrize(
    ("value", "visible", "error"),
    [
        (None, [0, 1, 2, 3], ""),
        ("3,1", [1, 3], ""),
        (" 0, 02,", [0, 2], ""),
        (f"{UUIDS[2]},{UUIDS[0]}", [0, 2], ""),
        ("GPU-aa1,GPU-C", [1, 3], ""),
        ("", [], ""),
        ("NoDevFiles", [], ""),
        ("0,2,-1,1", [0, 2], ""),
        ("1,4,2", [1], "'4', which names no GPU"),
        ("all", [], "'all', which names no GPU"),
        ("²", [], "names no GPU"),
        pytest.param("9" * 5000, [], "names no GPU", id="a huge number"),
        ("GPU-cc,GPU-aa,GPU-bb", [3], "several GPUs"),
        ("0,1,0", [], "GPU 0 twice"),
        (f"{UUIDS[2]},GPU-bb", [], "GPU 2 twice"),
        ("MIG-aa00", [], "MIG slice"),
        (f"MIG-{UUIDS[0]}/1/0", [], "MIG slice"),
    ],
)
def test_the_list_is_read_as_cuda_reads_it(machine, value, visible, error):
    result = restrict(machine, value)
    assert [gpu.index for gpu in result.gpus] == visible
    assert [ends(link) for link in result.links] == list(itertools.combinations(visible, 2))
    assert result.hidden_gpus == 4 - len(visible)
    assert error in result.visibility_error and bool(error) == bool(result.visibility_error)


def test_a_hidden_lost_gpu_is_remembered_because_nccl_queries_it(machine):
    machine.gpus[0].lost = machine.gpus[3].lost = "it has fallen off the bus"
    assert restrict(machine, "0,1").hidden_lost_gpus == [3]


def test_an_unmatched_uuid_may_be_that_of_a_lost_gpu(machine):
    machine.gpus[3].uuid, machine.gpus[3].lost = "unread-3", "it has fallen off the bus"
    assert "no GPU that answers" in restrict(machine, UUIDS[3]).visibility_error


def test_a_leftover_list_is_no_error_on_a_machine_without_gpus():
    assert restrict(hw.Machine(), "0,1") == hw.Machine()
