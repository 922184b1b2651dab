import pytest

from muster import BadInput
from muster.spec.submission import submission_of
from muster.spec.sweep import parse_sweep
from muster_proto import sweeps
from muster_proto.job_pb2 import JobSpec


@pytest.mark.parametrize(
    ("given", "values"),
    [
        ("x=1e-3, 3e-4", ["1e-3", "3e-4"]),
        ("x=-1..1,8", ["-1", "0", "1", "8"]),
        ("x=08..10", ["08", "09", "10"]),
        ('x=[64,64],{"a":1,"b":2},../up,k=v', ["[64,64]", '{"a":1,"b":2}', "../up", "k=v"]),
        ({"x": [0.1, "a,b", "1..2"]}, ["0.1", "a,b", "1", "2"]),
        ({"x": range(2)}, ["0", "1"]),
    ],
)
def test_values(given, values):
    assert parse_sweep(given) == {"x": values}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (["lr"], "not a name and its values"),
        (["=1"], "not a name and its values"),
        (["x=1,,2"], "empty"),
        (["x=5..1"], "rising"),
        (["x=0.1..0.5"], "whole numbers"),
        (["x=1..3,2"], "value 2 twice"),
        (["x=1", "x=2"], "given twice"),
        (["x=1..999999999999", "y=1..999999999999"], "one user may have"),
    ],
)
def test_bad_values_are_named(given, words):
    with pytest.raises(ValueError, match=words):
        parse_sweep(given)


def test_only_placeholders_are_replaced_once_and_only_in_given_variables():
    words = [b"{lr}.py", b"--lr={lr}", b'{"a": {lr}}', b"${lr}", b"{other}", b"\xff{tag}"]
    spec = JobSpec(name="n", command=words, output=b"{lr}.log", environment=[b"A={lr}", b"B={lr}"])
    member = sweeps.Template(spec, ["A"]).member({"lr": "1", "tag": "{lr}\\1"})
    assert member.command == [words[0], b"--lr=1", b'{"a": 1}', *words[3:5], b"\xff{lr}\\1"]
    assert (member.environment, member.output) == ([b"A=1", b"B={lr}"], b"1.log")
    assert member.name == "n lr=1 tag={lr}\\1"


def test_a_spec_needs_no_quotes_and_a_parameter_must_be_used(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MUSTER_HOME", str(tmp_path / ".home"))
    (tmp_path / "train.py").touch()
    lines = (
        "script: train.py\nargs: [--lr, {lr}]\nenv:\n  S: {seed}\nsweep: {lr: [1e-3], seed: 1..2}"
    )
    (tmp_path / "job.yaml").write_text(lines)
    made = submission_of(["job.yaml"], {"sweep": ("lr=5",)})
    assert [(p.name, p.values) for p in made.grid.parameters] == [
        ("lr", ["5"]),
        ("seed", ["1", "2"]),
    ]
    assert made.spec.command[1:] == [b"--lr", b"{lr}"] and made.spec.code.snapshot
    with pytest.raises(BadInput, match="decay is used nowhere"):
        submission_of(["job.yaml"], {"sweep": ("decay=1,2",)})
    with pytest.raises(BadInput, match="needs --sweep"):
        submission_of(["train.py"], {"max_running": "2"})
