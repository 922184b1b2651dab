import math

import pytest

from muster.errors import BadInput
from muster.spec.shell import shell_request
from muster_proto.specs import environment_of


@pytest.mark.parametrize(
    ("job", "given", "words"),
    [
        ("nvidia-smi", {}, "muster shell -- nvidia-smi"),
        ("r3", {}, "only beside a cluster's job"),
        ("3", {"gpus": "1"}, "takes no --gpus"),
        ("3", {"node": ["a,b"]}, "one node"),
        ("", {"max_restarts": 1}, "no option --max-restarts"),
        ("", {"time": "soon"}, "--time"),
        ("missing.yaml", {}, "missing.yaml"),
    ],
)
def test_bad_input_is_refused_with_the_reason(job, given, words):
    with pytest.raises(BadInput, match=words):
        shell_request(job, [], given)


def test_a_shell_has_a_time_limit_unless_it_is_turned_off():
    assert shell_request("", [], {}).spec.time_limit_s == 7200
    for off in ("off", math.inf):
        assert not shell_request("", [], {"time": off}).spec.HasField("time_limit_s")


def test_a_spec_gives_its_gpus_and_surroundings_and_options_beat_it(tmp_path, monkeypatch):
    monkeypatch.setenv("MUSTER_SHELL_GPUS", "GPU-of-the-shell-that-this-is-typed-in")
    (path := tmp_path / "job.yaml").write_text(
        f"script: train.py\nname: long\nnnodes: 2\nnproc_per_node: 4\ngpu_memory: 24G\ntime: 3d\n"
        f"max_restarts: 5\nworkdir: {tmp_path}\nenv: {{A: file, B: file}}\npriority: 1\n"
    )
    spec = shell_request(str(path), ["ls"], {"env": ("B=flag",), "priority": "2"}).spec
    assert (spec.gpus.max, spec.gpu_memory_bytes, spec.priority) == (4, 24 << 30, 2)
    assert (spec.name, spec.time_limit_s, spec.max_nodes, spec.max_restarts) == (
        "shell",
        7200,
        1,
        0,
    )
    env = environment_of(spec)
    assert (env["A"], env["B"], spec.workdir) == ("file", "flag", bytes(tmp_path))
    assert "MUSTER_SHELL_GPUS" not in env
