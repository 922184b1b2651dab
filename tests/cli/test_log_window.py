"""What the dashboard shows of an output, and how it gets to the end of a long one."""

import io

import tqdm
from hypothesis import given, settings
from hypothesis import strategies as st

from muster.dashboard.log_window import MAX_LINE_BYTES, MAX_LINES, LogWindow
from muster.dashboard.rendering import changes
from muster_coordinator.storage.logs import Logs
from muster_proto.service_pb2 import LogChunk, LogPosition, PushLogsRequest
from muster_worker.shim import logfile
from muster_worker.shim.logfile import Chunk


def shown(*chunks, wanted=""):
    window = LogWindow(wanted)
    for chunk in chunks:
        window.add(chunk if isinstance(chunk, Chunk) else Chunk(1, 0, chunk))
    return [line.text for line in window.lines]


def test_ranks_do_not_cut_into_each_others_lines():
    chunks = Chunk(1, 0, b"a"), Chunk(1, 1, b"x\r\n\ny"), Chunk(1, 0, b"b\n\x1b[31mc\x1b[0m\n")
    assert shown(*chunks) == ["x", "", "ab", "c", "y"]


def test_each_of_two_nested_bars_is_one_line_wherever_the_output_is_cut():
    output = io.StringIO()
    for _ in tqdm.trange(5, desc="epochs", file=output, mininterval=0):
        for _ in tqdm.trange(4, desc="batches", file=output, mininterval=0, leave=False):
            pass
    data = output.getvalue().encode() + b"done\n"
    for size in (1, 7, 100, len(data)):
        lines = shown(*(data[start : start + size] for start in range(0, len(data), size)))
        assert [line.partition(":")[0] for line in lines] == ["epochs", "batches", "done"], size
        assert "5/5" in lines[0]


def test_a_bar_with_a_line_for_each_step_collapses_until_something_else_is_printed():
    bar = b"".join(b" %d%%|#| %d/100\n" % (n, n) for n in range(100))
    assert shown(bar, b"saved\n", bar) == [" 99%|#| 99/100", "saved", " 99%|#| 99/100"]


def test_a_search_ignores_case_and_colour_and_takes_no_pattern():
    data = "first\nan \x1b[1mÉ\x1b[0mrror (x\nnone\nérror (x at last".encode()
    for cut in range(len(data)):
        found = shown(data[:cut], data[cut:], wanted="ÉRROR (x")
        assert found == ["an Érror (x", "érror (x at last"], cut


def test_it_holds_only_the_last_lines_and_the_start_of_a_long_one():
    lines = shown(b"".join(b"%d\n" % n for n in range(10 * MAX_LINES)), *[b"x" * 10_000] * 50)
    assert len(lines) == MAX_LINES and lines[-2] == str(10 * MAX_LINES - 1)
    assert lines[-1] == "x" * MAX_LINE_BYTES + "…"


def test_a_runs_tail_is_found_across_segments(tmp_path, monkeypatch):
    monkeypatch.setattr(logfile, "SEGMENT_BYTES", 1000)
    writer, folder, start = logfile.Writer(str(tmp_path), 1), str(tmp_path), logfile.Position()
    writer.write(Chunk(1, 0, b"first\n"))
    assert logfile.tail(folder, start, 300) == start
    for number in range(1000):
        writer.write(Chunk(1, 0, b"%10d\n" % number))  # 20 bytes with its header
        if number >= 100:
            read = list(logfile.read(folder, logfile.tail(folder, start, 300)))
            assert [int(chunk.data) for chunk, _ in read] == list(range(number - 14, number + 1))
    assert logfile.tail(folder, read[3][1], 300) == read[3][1]


def test_a_clusters_tail_holds_no_gap():
    logs = Logs()
    assert logs.tail("1", 100) == 0
    chunks = [LogChunk(data=b"%35d\n" % number) for number in range(50)]  # 100 with its row
    logs.append("a", PushLogsRequest(job_id="1", end=LogPosition(offset=1), chunks=chunks))
    assert logs.read("1", logs.tail("1", 250))[0] == chunks[-3:]


@settings(max_examples=100, derandomize=True)
@given(*[st.lists(st.sampled_from("abcde"))] * 2)
def test_a_pages_changes_make_the_new_lines_from_the_old(old, new):
    runs = [[one] if isinstance(one, str) else old[slice(*one)] for one in changes(old, new)]
    assert [line for run in runs for line in run] == new
    assert not any(one in old for one in changes(old, new))
