import os
import re

import pytest

from muster_worker.shim import logfile
from muster_worker.shim.logfile import Chunk


def test_a_flood_keeps_the_start_and_the_end_and_says_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(logfile, "SEGMENT_BYTES", 1000)
    writer = logfile.Writer(str(tmp_path), 1)
    for number in range(5000):
        writer.write(Chunk(1, 0, b"line %d\n" % number))
    output = b"".join(chunk.data for chunk, _ in logfile.read(str(tmp_path)))
    assert output.startswith(b"line 0\n") and output.endswith(b"line 4999\n")
    assert output.count(b"dropped") == 1
    assert sum(file.stat().st_size for file in tmp_path.glob("output.*")) < 4200


@pytest.mark.parametrize("read_first", [0, 10, 100])
@pytest.mark.parametrize("total", [300, 330, 900])
def test_a_gap_has_its_exact_size_and_joins_no_half_lines(tmp_path, monkeypatch, read_first, total):
    monkeypatch.setattr(logfile, "SEGMENT_BYTES", 1000)
    writer, chunks, position = logfile.Writer(str(tmp_path), 1), [], logfile.Position()
    for number in range(total):
        writer.write(Chunk(1, 0, b"%03d\n%03d " % (number, number + 1)))
        if number + 1 in (read_first, total):
            for chunk, position in logfile.read(str(tmp_path), position):  # noqa: B007, B020
                chunks.append(chunk)
    output = b"".join(chunk.data for chunk in chunks if chunk.stream == 1)
    gaps = [chunk.lost_bytes for chunk in chunks if chunk.lost_bytes]
    assert len(output) - len(gaps) + sum(gaps) == 8 * total
    assert all(a == b for a, b in re.findall(rb"(\d+) (\d+)", output))


def test_the_log_goes_on_after_a_full_disk_and_says_what_it_lacks(tmp_path, monkeypatch):
    writer = logfile.Writer(str(tmp_path), 1)
    writer.write(Chunk(1, 0, b"half"))
    with monkeypatch.context() as full, open("/dev/full", "wb") as device:
        full.setattr(os, "pwrite", lambda fd, data, offset: os.write(device.fileno(), data))
        writer.write(Chunk(1, 0, b"12345"))
    writer.write(Chunk(1, 0, b"later\n"))
    output = b"".join(chunk.data for chunk, _ in logfile.read(str(tmp_path)))
    assert output == b"half\n[muster: 5 bytes were dropped here: No space left on device]\nlater\n"
    assert writer.lost_bytes == 5


def test_reading_resumes_across_attempts_and_skips_half_a_chunk(tmp_path):
    logfile.Writer(str(tmp_path), 1).write(Chunk(2, 1, b"first"))
    ((_, position),) = logfile.read(str(tmp_path))
    writer = logfile.Writer(str(tmp_path), 2)
    writer.write(Chunk(1, 0, b"second"))
    writer.write(Chunk(1, 0, b"third"))
    file = tmp_path / "output.2.0"
    file.write_bytes(file.read_bytes()[:-2])
    assert [chunk for chunk, _ in logfile.read(str(tmp_path), position)] == [Chunk(1, 0, b"second")]
