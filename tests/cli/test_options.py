import math

import pytest
from torch.distributed.run import get_args_parser

from muster.commands.run import run
from muster.errors import BadInput
from muster.spec.flags import options_from
from muster.spec.options import JobOptions, parse_duration


def parse(*arguments):
    flags = run.make_context("run", list(arguments)).params
    return options_from(
        JobOptions, {k: v for k, v in flags.items() if k in JobOptions.model_fields}
    ), flags["command"]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("90s", 90), ("0.5", 0.5), ("2h", 7200), ("1h30m", 5400), ("1:30", 90),
     ("1:30:00", 5400), ("1-12:00:00", 129600), ("1-12", 129600), ("off", math.inf)],
)  # fmt: skip
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "-5", "soon", "1:99", "nan", "5x"])
def test_what_is_no_duration_is_refused(text):
    with pytest.raises(ValueError, match="not a duration"):
        parse_duration(text)


def test_every_spelling_of_every_torchrun_option_is_accepted():
    values = {"signals_to_handle": "SIGUSR1", "node_rank": "0"}
    for action in get_args_parser()._actions:
        for spelling in set(action.option_strings) - {"-h", "--help"}:
            value = values.get(action.dest) or next(iter(action.choices or "1"))
            options, command = parse(spelling, *([] if action.nargs == 0 else [value]), "train.py")
            assert action.dest in options.model_fields_set and command == ("train.py",)


def test_everything_after_the_script_is_the_scripts():
    options, command = parse("--nproc=2", "train.py", "--gpus", "8", "--help", "--", "-m")
    assert (options.nproc_per_node, options.gpus) == ("2", None)
    assert command == ("train.py", "--gpus", "8", "--help", "--", "-m")


def test_pet_variables_set_options_and_flags_beat_them(monkeypatch):
    monkeypatch.setenv("PET_NPROC_PER_NODE", "3")
    monkeypatch.setenv("PET_MAX_RESTARTS", "5")
    options, _ = parse("--max_restarts=0", "train.py")
    assert (options.nproc_per_node, options.max_restarts) == ("3", 0)
    monkeypatch.setenv("PET_TEE", "9")
    with pytest.raises(BadInput, match="PET_TEE"):
        parse("train.py")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--gpus", "0,1"], "CUDA_VISIBLE_DEVICES=0,1"),
        (["--gpus", "4:2"], "must rise"),
        (["--gpus", "two"], "not a count"),
        (["--nproc-per-node", "0"], "1 or more"),
        (["--hang-timeout", "0"], "'off'"),
        (["--max-restarts", "-1"], "--max-restarts"),
        (["--env", "DEBUG"], "NAME=value"),
        (["--on-hang", "stop"], "'kill' or 'warn'"),
        (["-m", "--no-python"], "together"),
    ],
)
def test_a_bad_value_is_named_with_its_fix(arguments, words):
    with pytest.raises(BadInput) as error:
        parse(*arguments, "train.py")
    assert words in error.value.message


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--stop-on", "nan"], "'nan' is none of the audit's findings: .*loss-not-finite"),
        (["--stop-on", "batch-scaled"], "is none of the audit's findings"),
        (["--stop-on", "memory-grows", "--no-audit"], "cannot be used together"),
    ],
)
def test_stop_on_refuses_what_could_never_stop_a_job(arguments, words):
    with pytest.raises(BadInput, match=words):
        parse(*arguments, "train.py")
