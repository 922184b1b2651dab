"""`muster diagnose` from the outside: files, encodings, output and exit codes."""

import bz2
import gzip
import json
import lzma
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from muster.commands.diagnose import diagnose
from muster_analysis.diagnose import diagnosis, passages

FIXTURES = Path(__file__).parents[1] / "fixtures/diagnose"
CRASH = (FIXTURES / "crash.log").read_text()
SAMPLES = [path.read_bytes() for path in sorted(FIXTURES.iterdir())]


@pytest.fixture
def run(tmp_path):
    def run(content, *options):
        (tmp_path / "saved").write_bytes(content)
        return CliRunner().invoke(diagnose, [*options, str(tmp_path / "saved")])

    return run


@pytest.mark.parametrize(
    "content",
    [
        CRASH.encode("utf-8-sig"),
        CRASH.replace("\n", "\r\n").encode("utf-16"),
        CRASH.encode("utf-16-be"),
        CRASH.encode("utf-32"),
        CRASH.replace("\n", "\r").encode(),
        b"\xc3\x28\xff\0\0\0\n" + CRASH.encode(),
        gzip.compress(CRASH.encode("utf-16")),
        bz2.compress(CRASH.encode()),
        bz2.compress(CRASH.encode(), 1),
        lzma.compress(CRASH.encode()),
    ],
    ids=["bom", "windows", "no-bom", "utf-32", "cr", "invalid", "gzip", "bzip2", "bzip2 -1", "xz"],
)
def test_every_encoding_gives_the_same_finding(run, content):
    result = run(content, "--json")
    (found,) = json.loads(result.stdout)["findings"]
    assert (result.exit_code, found["code"], found["ranks"]) == (3, "rank-crashed", [2])


def test_a_torn_character_spoils_no_other(run):
    torn = "█".encode()[:2] + "\nCUDA out of memory in /home/josé\n".encode()
    assert "/home/josé" in run(torn).stdout


def test_the_nuls_that_a_crash_left_are_not_taken_for_utf_16(run):
    assert "cuda-oom" in run(b"\0" * 100 + b"CUDA out of memory\n" * 15).stdout


def test_standard_input_and_a_file_describe_one_machine():
    command = [sys.executable, "-m", "muster", "diagnose", "--json", "--gpus", "6", "-"]
    result = subprocess.run(
        [*command, FIXTURES / "topology.txt"],
        input=(FIXTURES / "bandwidth.txt").read_bytes(),
        capture_output=True,
    )
    data = json.loads(result.stdout)
    assert result.returncode == 3
    assert data["topology"] == {"gpus": 6, "nvlink_pairs": [[0, 1], [4, 5]]}
    assert [plan["env"] for plan in data["plans"]] == [{"NCCL_P2P_LEVEL": "PXB"}]
    assert data["files"][0] == {"name": "stdin", "kinds": ["p2pBandwidthLatencyTest"]}


def test_a_topology_prints_its_plans_and_their_limits(run):
    result = run((FIXTURES / "topology.txt").read_bytes())
    assert result.exit_code == 0
    assert "plan: 2 ranks on GPUs 4, 5" in result.stdout
    assert "plan: 6 ranks on GPUs 0-5" in result.stdout
    assert "not proven:\n  That P2P works." in result.stdout


@pytest.mark.parametrize("content", [b"", b"Eggs, flour, milk.\n", bytes(range(256))])
def test_unrecognised_text_says_so_and_is_not_called_healthy(run, content):
    result = run(content)
    assert result.exit_code == 0
    assert "note[unrecognised]" in result.stdout
    assert "No failure" not in result.stdout


def test_a_log_cannot_drive_the_terminal(tmp_path):
    (tmp_path / "log").write_bytes(b"CUDA out of memory \x1b]0;title\x07\x1b[2J\x1bc\x08\n")
    result = CliRunner().invoke(diagnose, [str(tmp_path / "log")], color=True)
    assert "cuda-oom" in result.stdout
    assert not any(code in result.stdout for code in ("\x1b]", "\x1b[2J", "\x1bc", "\x08"))


def test_a_cut_archive_is_read_as_far_as_it_goes(run):
    result = run(gzip.compress(CRASH.encode())[:-20], "--json")
    codes = [found["code"] for found in json.loads(result.stdout)["findings"]]
    assert codes == ["rank-crashed", "output-incomplete"]


@pytest.mark.parametrize(
    ("content", "words"), [(b"\x1f\x8bnot really gzip", "damaged"), (b"PK\x03\x04", "zip archive")]
)
def test_a_file_that_cannot_be_unpacked_is_bad_input(run, content, words):
    result = run(content)
    assert result.exit_code == 2
    assert words in result.output


def test_a_report_of_musters_own_is_sent_to_the_command_that_shows_it(run):
    result = run((FIXTURES.parent / "report-schema-1.json").read_bytes())
    assert result.exit_code == 2 and "`muster report`" in result.output


def test_a_missing_file_or_a_directory_is_bad_input(tmp_path):
    for path, words in ((tmp_path / "absent", "No such file"), (tmp_path, "is a directory")):
        result = CliRunner().invoke(diagnose, [str(path)])
        assert result.exit_code == 2
        assert words in result.output
        assert str(path) in result.output


def test_memory_does_not_grow_with_a_line_that_never_ends():
    page = b"x" * passages.PAGE
    tracemalloc.start()
    try:
        saved = diagnosis.read("log", [*[page] * 100, b"CUDA out of memory", *[page] * 100])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "cuda-oom" in saved.log.failures
    assert peak < 80 * passages.PAGE


@settings(deadline=None, max_examples=150)
@given(st.lists(st.tuples(st.sampled_from(SAMPLES), st.slices(2500), st.binary(max_size=4))))
def test_any_jumble_of_samples_gives_findings_with_remedies(scraps):
    chunks = [sample[cut.start : cut.stop] + glue for sample, cut, glue in scraps]
    result = diagnosis.diagnose([diagnosis.read("jumble", chunks)])
    assert all(found.summary and found.remedy for found in result.findings)
