"""`muster logs`: its tail, and gaps in a cluster's log."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster.runs.lookup import ClusterJob
from muster.runs.tail import last_lines
from muster_proto.service_pb2 import LogChunk, LogsResponse
from muster_worker.shim.logfile import Chunk


def tail(count, *pieces):
    chunks = [piece if isinstance(piece, Chunk) else Chunk(1, 0, piece) for piece in pieces]
    return b"".join(chunk.data for chunk in last_lines(chunks, count))


@pytest.mark.parametrize(
    ("pieces", "last"),
    [
        ([b"a\n\r1%", b"\r2%", b"\r3", b"%"], b"3%"),
        ([b"a\n1%\r", b"2%\r"], b"2%\r"),
        ([b"\r1%\r2%\r100%\n"], b"100%\n"),
        ([b"a\r\nb\r", b"\n"], b"b\r\n"),
    ],
)
def test_the_tail_of_a_progress_bar_is_its_last_state(pieces, last):
    assert tail(1, *pieces) == last


def test_the_half_lines_of_two_ranks_stay_apart():
    pieces = b"lo", Chunk(1, 1, b"\r1%"), b"ss 3\n", Chunk(2, 0, b"\r7%"), Chunk(1, 1, b"\r2%")
    assert tail(9, *pieces) == b"loss 3\n7%\n2%"


@given(st.lists(st.text("ab\n", max_size=9).map(str.encode)), st.integers(0, 4))
def test_the_tail_does_not_depend_on_how_the_output_was_cut(pieces, count):
    lines = b"".join(pieces).splitlines(keepends=True)
    assert tail(count, *pieces) == b"".join(lines[-count:] if count else [])


def test_a_gap_joins_no_two_half_lines():
    chunks = [
        LogChunk(stream=1, data=b"step 1 lo"),
        LogChunk(stream=2, rank=-1, data=b"\n[70 bytes]\n", lost_bytes=70),
        LogChunk(stream=1, data=b"ss 9\n"),
    ]
    pages = [LogsResponse(chunks=[chunk]) for chunk in chunks]
    job = ClusterJob(SimpleNamespace(log_pages=lambda *_, **__: pages), "1")
    shown = list(job.logs(True, None))
    assert b"".join(chunk.data for chunk in shown if chunk.stream == 1) == b"step 1 lo\nss 9\n"
    assert b"".join(chunk.data for chunk in shown if chunk.stream == 2) == b"[70 bytes]\n"
