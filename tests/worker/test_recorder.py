"""The sentinel's reading of recorder entries in the shape that NCCL's has, and of bytecode."""

import json
import sys
import types

import pytest

from muster_worker.sentinel.muster_sentinel import entries, graphs, main_thread, record, recorder
from muster_worker.sentinel.muster_sentinel.groups import Group

GROUP = Group("0", "0", [4, 2], False, frozenset(["nccl"]), 0)


def entry(sequence, name="all_reduce", state="scheduled", pg_id=0, p2p=0, **fields):
    """`p2p` is its number among sends and receives."""
    closing = name == "coalesced"
    return {
        "process_group": ["0", "default_pg"],
        "pg_id": pg_id,
        "collective_seq_id": sequence,
        "p2p_seq_id": p2p,
        "op_id": sequence + p2p,
        "profiling_name": f"nccl:{name}",
        "state": state,
        "retired": state == "completed",
        "is_p2p": name.startswith(("send", "recv")),
        "input_sizes": [] if closing else [[4, 8]],
        "input_dtypes": [] if closing else ["BFloat16"],
        "timeout_ms": 600000,
    } | fields


def numbered(found):
    return [{"record_id": n, "time_created_ns": 10 * n} | one for n, one in enumerate(found)]


def summary(*found, group=GROUP, watchdog=(9, 0), **facts):
    nccl = entries.Nccl(dict.fromkeys((0, 1), watchdog), **facts)
    return entries.summarise(numbered(found), [group], nccl)


def pending(*found, **facts):
    described = summary(*found, **facts).collectives
    return [(one["sequence"], one["op"]) for one in described if one.get("pending")]


SEND, RECV = entry(1, "send 0->1", p2p=1), entry(1, "recv 0<-1", p2p=1)


def test_a_pending_entry_is_described():
    [described], groups, _ = summary(entry(3))
    assert described | {"bytes": 64, "shape": "bfloat16[4, 8]", "queued": False} == described
    assert groups == {"0/nccl": {"entered": 3, "timeout_s": 600, "unnumbered": False}}


def test_the_size_of_an_unknown_type_is_not_guessed():
    assert "bytes" not in summary(entry(3, input_dtypes=["Float3"])).collectives[0]


def test_the_parts_of_a_finished_batch_are_not_pending():
    closing = entry(1, "coalesced", "completed", p2p=1)
    assert pending(SEND, RECV, closing, entry(2, p2p=1)) == [(2, "all_reduce")]


def test_a_batch_of_sends_is_one_exchange_with_the_jobs_ranks_for_peers():
    [batch] = summary(SEND, RECV, entry(1, "coalesced", p2p=1)).collectives
    assert (batch["p2p"], batch["pending"], batch["peers"]) == (True, True, [2])


def test_a_finished_send_says_nothing_of_an_earlier_collective():
    assert pending(entry(1), entry(1, "send 0->1", "completed", p2p=1)) == [(1, "all_reduce")]


def test_a_finished_collective_says_nothing_of_an_earlier_send():
    assert pending(SEND, entry(2, state="completed", p2p=1)) == [(1, "send")]


@pytest.mark.parametrize(
    ("found", "unnumbered"),
    [
        ([SEND, entry(2, p2p=1)], False),
        ([entry(1, "all_gather_into_tensor_coalesced")], False),
        ([entry(1, "send 0->1"), entry(1, "coalesced"), entry(2)], True),
        ([entry(300, op_id=301)], True),
    ],
    ids=["single sends", "one call", "a batch that took a number", "a batch long ago"],
)
def test_batches_cast_doubt_on_a_groups_numbers(found, unnumbered):
    assert summary(*found).groups["0/nccl"]["unnumbered"] == unnumbered


def test_what_a_graph_captured_is_never_pending():
    found = SEND, RECV, entry(2, "allreduce_coalesced", p2p=1), entry(3, p2p=1)
    assert pending(*found, captures=[(0, 25)]) == [(3, "all_reduce")]
    assert pending(*found[:3], watchdog=(1, 1)) == []  # nor if its capture went unseen


def test_a_collective_with_the_number_of_the_last_receive_is_pending():
    found = entry(4, "recv 0<-1", "completed", p2p=5), entry(5, p2p=5)
    assert pending(*found, watchdog=(5, 5)) == [(5, "all_reduce")]


def test_start_events_tell_what_the_gpu_has_not_reached():
    described = summary(entry(1, state="started"), entry(2), timed=True).collectives
    assert [one["queued"] for one in described] == [False, True]


def test_a_call_that_is_still_connecting_is_pending():
    connecting = entry(2, state="completed", retired=False)
    assert pending(connecting, watchdog=(1, 1), in_call=True) == [(2, "all_reduce")]
    assert pending(connecting) == []


def test_with_blocking_wait_only_the_call_in_progress_is_pending():
    found = entry(1), entry(2), entry(3, "broadcast")
    assert pending(*found, blocking_wait=True, in_call=True) == [(3, "broadcast")]
    assert pending(*found, blocking_wait=True) == []


def test_entries_of_a_group_that_was_made_again_are_left_out():
    assert pending(entry(40), entry(1, "broadcast", pg_id=1)) == [(1, "broadcast")]
    assert summary(entry(40), group=GROUP._replace(since_ns=5))[:2] == ([], {})


def test_a_long_queue_is_cut_but_still_says_how_far_the_rank_got():
    described, groups, _ = summary(*map(entry, range(1, 200)))
    assert [one["sequence"] for one in described] == [1, 2, 3, 4]
    assert groups["0/nccl"]["entered"] == 199


class Torch:
    """As much of torch's NCCL backend and its graphs as the sentinel touches."""

    def __init__(self, monkeypatch, backend="ProcessGroupNCCL"):
        self.count, self.done, self.dumps, self.entries = 1, 0, 0, [entry(1)]
        served = type(backend, (), {})()
        methods = {
            "_device_types": ["cuda"],
            "_get_backend": lambda *_: served,
            "_get_sequence_number_for_group": lambda _: self.count,
        }
        world = type("ProcessGroup", (), methods)()
        c10d = types.SimpleNamespace(
            _pg_names={world: "0"},
            _pg_group_ranks={world: {0: 0, 1: 1}},
            GroupMember=types.SimpleNamespace(WORLD=world),
        )
        native = types.SimpleNamespace(_dump_nccl_trace_json=self.dump)
        monkeypatch.setitem(sys.modules, "torch.distributed.distributed_c10d", c10d)
        monkeypatch.setitem(sys.modules, "torch._C._distributed_c10d", native)
        monkeypatch.setattr(recorder, "GRAPHS", graphs.Graphs())
        calls = dict.fromkeys(["capture_begin", "capture_end", "replay"], lambda _: None)
        self.graph = type("CUDAGraph", (), calls)()
        recorder.GRAPHS.hook(type(self.graph))

    def dump(self, whole, _):
        self.dumps += whole
        status = {"last_enqueued_collective": "1", "last_completed_collective": str(self.done)}
        trace = {"version": "2.10", "pg_status": {"0": status}, "entries": numbered(self.entries)}
        return json.dumps(trace)

    def look(self):
        reader = recorder.Recorder()
        reader.poll()
        reader.dump({"name": "item"})
        return reader.observe() | reader.abilities()


def test_no_cuda_event_is_queried_during_a_capture_or_after_one_without_need(monkeypatch):
    torch = Torch(monkeypatch)
    torch.graph.capture_begin()
    assert (torch.look()["collectives"], torch.dumps) == ([], 0)
    torch.graph.capture_end()
    assert (len(torch.look()["collectives"]), torch.dumps) == (1, 1)
    torch.done = 1
    assert (torch.look()["collectives"], torch.dumps) == ([], 1)


def test_light_polls_see_what_begins_and_then_what_ends(monkeypatch):
    torch, reader = Torch(monkeypatch), recorder.Recorder()
    assert reader.poll()
    torch.count += 1
    assert [reader.poll(lightly=True) for _ in range(3)] == [True, False, False]
    assert reader.needs_dump({})
    torch.done = 1
    assert [reader.poll(lightly=True) for _ in range(2)] == [True, False]


@pytest.mark.parametrize("collectives", [0, 1])
def test_replays_count_in_the_groups_that_the_graph_holds(monkeypatch, collectives):
    torch = Torch(monkeypatch)
    torch.graph.capture_begin()
    torch.count += collectives
    torch.graph.capture_end()
    for _ in range(3):
        torch.graph.replay()
    [group] = torch.look()["groups"]
    assert (group.get("graph_replays", 0), group["unnumbered"]) == (3 * collectives, collectives)


def test_another_backend_behind_the_name_nccl_is_a_blind_spot(monkeypatch):
    spot = {"kind": "KIND_UNKNOWN_BACKEND", "detail": "ProcessGroupNCCL2"}
    assert Torch(monkeypatch, "ProcessGroupNCCL2").look()["blind_spots"] == [spot]


def test_entries_of_another_shape_are_a_blind_spot_and_no_evidence(monkeypatch):
    torch = Torch(monkeypatch)
    del torch.entries[0]["retired"]
    seen = torch.look()
    spot = {"kind": "KIND_UNREADABLE_RECORDER", "detail": "KeyError: 'retired'"}
    assert (seen["blind_spots"], seen["recorder"], seen["collectives"]) == ([spot], False, [])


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
