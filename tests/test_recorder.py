"""The sentinel's reading of recorder entries in the shape that NCCL's has, and of bytecode."""

import sys
import types

import pytest

from muster_worker.sentinel.muster_sentinel import main_thread, record, recorder


def entry(sequence, name="all_reduce", state="scheduled", pg_id=0, p2p=False):
    return {
        "process_group": ["0", "default_pg"],
        "pg_id": pg_id,
        "collective_seq_id": sequence,
        "profiling_name": f"nccl:{name}",
        "state": state,
        "retired": state == "completed",
        "is_p2p": p2p,
        "input_sizes": [[4, 8]],
        "input_dtypes": ["BFloat16"],
        "timeout_ms": 600000,
    }


def pending(entries, blocking_wait=False):
    summary = recorder.summarise(entries, True, {"0": 9}, blocking_wait)
    return [(e["sequence"], e["op"]) for e in summary if e["pending"]]


def test_a_pending_entry_is_described():
    (described,) = recorder.summarise([entry(3)], True, {"0": 3}, False)
    assert described | {"bytes": 64, "shape": "bfloat16[4, 8]", "timeout_s": 600} == described


def test_the_children_of_a_finished_coalesced_collective_are_not_pending():
    sends = [entry(1, "send 0->1", p2p=True), entry(1, "recv 0<-1", p2p=True)]
    assert pending([*sends, entry(1, "coalesced", "completed", p2p=True), entry(2)]) == [
        (2, "all_reduce")
    ]


def test_a_finished_send_says_nothing_of_an_earlier_collective():
    assert pending([entry(1), entry(1, "send 0->1", "completed", p2p=True)]) == [(1, "all_reduce")]


def test_a_finished_collective_says_nothing_of_an_earlier_send():
    assert pending([entry(1, "send 0->1", p2p=True), entry(2, state="completed")]) == [(1, "send")]


def test_the_entry_that_closes_a_batch_of_sends_counts_as_p2p():
    entries = [entry(4, "send 0->1", p2p=True), entry(4, "coalesced")]
    assert [e["p2p"] for e in recorder.summarise(entries, True, {"0": 4}, False)] == [True, True]


def test_with_blocking_wait_only_the_newest_entry_can_be_pending():
    assert pending([entry(1), entry(2), entry(3, "broadcast")], True) == [(3, "broadcast")]


def test_entries_of_a_group_that_was_made_again_are_left_out():
    assert pending([entry(40), entry(1, "broadcast", pg_id=1)]) == [(1, "broadcast")]


def test_a_long_queue_is_cut_but_still_says_how_far_the_rank_got():
    summary = recorder.summarise([entry(n) for n in range(1, 200)], True, {"0": 199}, False)
    assert [(e["sequence"], e["entered"]) for e in summary] == [(n, 199) for n in range(1, 5)]


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("work.wait()", ("work", "wait")),
        ("time.sleep(abs(x.real) + 1)", ("time", "sleep")),
        ("print(str(1), x.item(), sep='')", ("x", "item")),
        ("work.wait(timeout=abs(1))", ("work", "wait")),
        ("sleep(1)", ("", "sleep")),
    ],
)
def test_the_native_callee_is_read_from_bytecode(source, names):
    seen = []

    def spy(*args, **kwargs):
        caller = sys._getframe(1)
        seen.append(main_thread.native_call(caller.f_code, caller.f_lasti))

    spies = types.SimpleNamespace(wait=spy, sleep=spy, item=spy, real=1)
    exec(source, {"work": spies, "time": spies, "x": spies, "sleep": spy})
    assert seen == [names]


def test_a_torn_or_linked_heartbeat_file_is_not_read(tmp_path):
    path = tmp_path / "7.beat"
    with open(path, "wb") as file:
        record.write(file.fileno(), 5, {"rank": 1})
    assert record.read(str(path)) == (5, b'{"rank":1}')
    (tmp_path / "8.beat").symlink_to(path)
    assert record.read(str(tmp_path / "8.beat")) is None
    path.write_bytes(path.read_bytes().replace(b":1}", b":2}"))
    assert record.read(str(path)) is None
