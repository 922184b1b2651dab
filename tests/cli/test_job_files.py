import json
import sys
import venv
from pathlib import Path

import jsonschema
import pytest
import yaml

from muster.errors import BadInput
from muster.spec.submission import spec_for_queue

ROOT = Path(__file__).parents[2]
GOOD = """\
script: train.py
gpus: 2
time: 1:30:00
hang_timeout: off
env:
  NCCL_P2P_DISABLE: 1
  A: no
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").touch()

    def read(content, **flags):
        Path("job.yaml").write_bytes(content.encode())
        return spec_for_queue(["job.yaml"], flags)

    return read


@pytest.mark.parametrize("content", [GOOD, "\ufeff" + GOOD.replace("\n", "\r\n")])
def test_a_spec_means_what_its_author_meant(read, content):
    spec = read(content)
    assert (spec.gpus.max, spec.time_limit_s, spec.hang_timeout_s) == (2, 5400, float("inf"))
    assert {b"NCCL_P2P_DISABLE=1", b"A=no"} <= set(spec.environment)


def test_options_beat_the_spec_and_variables_merge(read):
    spec = read(GOOD + "args: --lr 0.1 'two words'\ngpu_memory: 24G", gpus="4", env=("A=yes",))
    assert (spec.gpus.max, spec.gpu_memory_bytes) == (4, 24 << 30)
    assert list(spec.command) == [b"train.py", b"--lr", b"0.1", b"two words"]
    assert {b"NCCL_P2P_DISABLE=1", b"A=yes"} <= set(spec.environment)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "max-restarts: 2",
            "job.yaml:8: max-restarts: unknown key here; did you mean 'max_restarts'?",
        ),
        ("max_restarts: many", "job.yaml:8: max_restarts: 'many' should be a valid integer"),
        ("gpus: 4", "job.yaml:8: the key 'gpus' appears twice"),
        ("busy_timeout: soon", "job.yaml:8: busy_timeout: 'soon' is not a duration"),
        ("workdir: absent", "there is no folder absent"),
        ("# " + "x" * (1 << 20), "larger than 1 MiB"),
        ("args: [" + "a, " * 160_000 + "]", "more than 50000 keys and values"),
        ("args: " + "[" * 500_000, "nested too deeply"),
        (f"args: [&a {'x' * 50_000}{', *a' * 100}]", "expands to more than 4 MiB"),
        (f"busy_timeout: {'9' * 400}-1", "is not a duration"),
        ("args: " + "x" * 200_000, "job.yaml:8: args: one argument is longer than 128 KiB"),
    ],
    ids=range(11),
)
def test_a_mistake_gets_its_line_and_a_suggestion(read, line, message):
    with pytest.raises(BadInput) as error:
        read(GOOD + line)
    assert message in error.value.message


def test_an_active_environment_without_torch_gets_a_note(read, tmp_path, monkeypatch):
    venv.create(tmp_path / "bare", symlinks=True)
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "bare"))
    notes = []
    assert spec_for_queue(["train.py"], {}, notes.append).python == sys.executable
    spec_for_queue(["train.py"], {"python": sys.executable}, notes.append)
    (note,) = notes
    assert str(tmp_path / "bare") in note and sys.executable in note


def test_the_published_schema_accepts_the_example_and_refuses_a_typo():
    schema = json.loads((ROOT / "docs/job.schema.json").read_text())
    example = yaml.safe_load((ROOT / "examples/job.yaml").read_text())
    jsonschema.validate(example, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(example | {"gups": 2}, schema)
