"""Reading reports as people save, paste and damage them."""

import gzip
import json
from pathlib import Path

import pytest

from made_reports import VIEW, report
from muster.errors import BadInput
from muster.runs.report_file import read_report
from muster_analysis.report.comparing import compare
from muster_analysis.report.html import page
from muster_analysis.report.terminal.comparison import comparison_json, comparison_lines
from muster_analysis.report.terminal.job import headline, report_lines
from muster_proto.contract_json import to_json

SAVED = Path(__file__).parents[1] / "fixtures/report-schema-1.json"
# With its arrows as they are, so that the encoding matters.
TEXT = json.dumps(json.loads(SAVED.read_text()), indent=2, ensure_ascii=False)


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "report.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_report(path)

    return read


def edited(path, value, content=TEXT):
    holder = data = json.loads(content)
    *inner, last = [int(key) if key.isdigit() else key for key in path.split(".")]
    for key in inner:
        holder = holder[key]
    holder[last] = value
    return json.dumps(data)


WAYS_TO_SAVE = {
    "bom": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n"),
    "powershell": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": TEXT.encode("utf-16-be"),
    "sorted": json.dumps(json.loads(TEXT), sort_keys=True),
    "whole numbers with a point": json.dumps(json.loads(TEXT, parse_int=float)),
    "pasted": f"```json\n{TEXT}\n```\n",
    "a later release's key": edited("job.colour", {"of": "the future"}),
}


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_a_report_reads_the_same_however_it_was_saved(read, way):
    assert read(WAYS_TO_SAVE[way]) == read_report(SAVED)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_report_that_is_cut_anywhere_is_called_cut_short(read, encoding):
    whole = TEXT.encode(encoding)
    inside_a_character = whole.index("↔".encode(encoding)[-2:]) + 1
    for length in (*range(6, 40), inside_a_character, *range(41, len(whole), 397), len(whole) - 1):
        with pytest.raises(BadInput, match="cut short"):
            read(whole[:length])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (" \n", "is empty"),
        ("epoch 1: loss 0.3\n", "not a JSON report: it begins with 'epoch 1"),
        (b"\x89PNG\r\n\x1a\n\0\0", "not a JSON report"),
        ("[" * 5000, "not a JSON report"),
        ("<!DOCTYPE html><title>", "web page"),
        (gzip.compress(b"{}", mtime=0), "unpack it"),
        ('{"name": "x"}', "not the report"),
        ('{"schema": 1, "findings": []}', "output of doctor"),
        ('{"schema": 2, "run": {}}', "schema 2, from a newer Muster"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_another_kind_of_file_is_named(read, content, words):
    with pytest.raises(BadInput, match=words):
        read(content)


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ("job", None, "job.id is missing"),
        ("job.state", "Hung", "job.state should be a lower-case word"),
        ("job.submitted_at", 1.8e12, "Unix time in seconds"),
        ("attempts.0.nodes", [], r"attempts\[0\] has no node"),
        ("attempts.0.nodes.0.gpus", "0,1", "gpus should be a list"),
        ("attempts.0.nodes.0.machine.links.0.direct_gbps", float("nan"), "a finite number"),
        ("findings.0.pairs", [[1]], "two GPU numbers"),
    ],
)
def test_a_damaged_value_is_named(read, path, value, words):
    with pytest.raises(BadInput, match=f"damaged report: .*{words}"):
        read(edited(path, value))


@pytest.mark.parametrize("key", ["submitted_at", "ended_at"])
def test_a_report_without_its_times_claims_no_duration(read, key):
    data = json.loads(TEXT)
    assert " after " in headline(read(TEXT), VIEW)
    del data["job"][key]
    assert " after " not in headline(read(json.dumps(data)), VIEW)


def numbers_in(data, path=""):
    """The path of each number, in the first item of each list."""
    if isinstance(data, dict | list):
        for key, value in data.items() if isinstance(data, dict) else enumerate(data[:1]):
            yield from numbers_in(value, f"{path}.{key}".lstrip("."))
    elif type(data) in (int, float):
        yield path


@pytest.mark.parametrize("value", [None, 0, -1, 1e-320, 2**31 - 1, 1e308, -1e308])
def test_any_number_is_either_refused_or_shown_and_compared(read, value):
    sound = report(2, steps=3)
    content = json.dumps(to_json(sound))
    shown = 0
    for path in numbers_in(json.loads(content)):
        try:
            odd = read(edited(path, value, content))
        except BadInput:
            continue
        assert "</html>" in page(odd, VIEW) and list(report_lines(odd, VIEW, full=True))
        for comparison in (compare(sound, odd), compare(odd, sound)):
            assert list(comparison_lines(comparison, VIEW))
            json.dumps(comparison_json(comparison), allow_nan=False)
        shown += 1
    assert shown > 10
