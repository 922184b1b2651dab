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
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 4200


def test_reading_resumes_across_attempts_and_skips_half_a_chunk(tmp_path):
    logfile.Writer(str(tmp_path), 1).write(Chunk(2, 1, b"first"))
    ((_, position),) = logfile.read(str(tmp_path))
    writer = logfile.Writer(str(tmp_path), 2)
    writer.write(Chunk(1, 0, b"second"))
    writer.write(Chunk(1, 0, b"third"))
    file = tmp_path / "output.2.0"
    file.write_bytes(file.read_bytes()[:-2])
    assert [chunk for chunk, _ in logfile.read(str(tmp_path), position)] == [Chunk(1, 0, b"second")]
