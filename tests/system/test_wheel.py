"""The wheel, away from the checkout, with the lowest grpcio and protobuf that it declares."""

import email
import re
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from dashboard import Visitor, serving
from harness import Started

pytestmark = pytest.mark.system

ROOT = Path(__file__).parents[2]


def test_the_wheel_runs_the_main_job_with_the_lowest_grpcio_and_protobuf(muster):
    def run(*command):
        subprocess.run(command, check=True, cwd=muster.folder)

    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT)
    (wheel,) = muster.folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as files:
        name = next(name for name in files.namelist() if name.endswith("/METADATA"))
        declared = email.message_from_bytes(files.read(name)).get_all("Requires-Dist")
    # torch is left out for its size. The job brings its own, as it may for a user.
    needed = [line for line in declared if "extra" not in line and not line.startswith("torch")]
    lowest = [re.sub(r"^(grpcio.*|protobuf)>=", r"\1==", line) for line in needed]
    assert sum("==" in line for line in lowest) == 4
    run(sys.executable, "-m", "venv", "--without-pip", "own")
    pip = [sys.executable, "-m", "pip", "--python", "own/bin/python", "install", "--quiet"]
    run(*pip, *lowest)
    run(*pip, "--no-deps", wheel)

    def started(*arguments, report=None):
        command = [muster.folder / "own/bin/muster", *arguments]
        return Started(muster, command, {"PYTHONPATH": ""}, report)

    def installed(*arguments, report=None):
        return started(*arguments, report=report).result()

    machine = muster.machine(3, [{"kind": "p2p-corrupt", "pairs": [[0, 1], [0, 2]]}])
    script = muster.write("hang.py", (ROOT / "examples/hang.py").read_text())
    options = [
        "--python",
        sys.executable,
        "--simulate",
        machine,
        "--gpus",
        "2",
        "--report",
        "r.json",
    ]
    result = installed("run", *options, script, report=muster.folder / "r.json")
    assert (result.code, result.node["gpus"]) == (4, [1, 2]), result.err
    assert result.alarms == ["collective-mismatch", "p2p-corrupt"]
    with serving(SimpleNamespace(start=lambda *words, env: started(*words))) as url:
        visitor = Visitor(url)
        assert visitor.enter().status == visitor.ask("/static/live.js").status == 200
        assert "collective-mismatch" in visitor.ask("/jobs/r1").text
    assert installed("report", "last", "-o", "r.html").code == 0
    assert "collective-mismatch" in (muster.folder / "r.html").read_text()
