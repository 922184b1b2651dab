"""A snapshot unpacked, and a real interpreter that reads from it."""

import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from muster_worker import sentinel
from muster_worker.attempt import unpacking
from muster_worker.programs import unpack

TRAIN = """
    import inspect, multiprocessing, os, pathlib, pickle, sys, tempfile
    import helper, pkg.moved, space.part
    def child(queue):
        queue.put(helper.VALUE + " child")
    if __name__ == "__main__":
        here = pathlib.Path(__file__).parent
        with tempfile.TemporaryDirectory() as other:  # removing a namesake changes nothing
            open(other + "/a.yaml", "w").close()
        context = multiprocessing.get_context("spawn")
        context.Process(target=child, args=(queue := context.Queue(),)).start()
        print("old", queue.get(), pkg.moved.VALUE, space.part.VALUE, inspect.getsource(helper))
        print(open("a.yaml").read(), (here / "gone.json").read_text(), os.path.exists("gone.json"))
        print(open("model.pt").read(), open("a.yaml").name, end=" ")
        print(pickle.loads(pickle.dumps(open)) is open)
        print(__file__, sys.argv, sys.path[0], helper.__file__, child.__code__.co_filename)
        print(open("state.json").read())
        pathlib.Path("state.tmp").write_text("written")
        os.replace("state.tmp", "state.json")
"""


def order_of(tmp_path, files, links=()):
    pack, listed = b"", []
    for path, content in files.items():
        block = [(len(pack), len(content.encode()))]
        listed.append({"path": str(path), "link": "", "executable": False, "blocks": block})
        pack += content.encode()
    listed += [{"path": p, "link": str(to), "executable": False, "blocks": []} for p, to in links]
    (tmp_path / "pack").write_bytes(pack)
    (tmp_path / "copy").mkdir(exist_ok=True)
    return {"pack": tmp_path / "pack", "copy": tmp_path / "copy", "workdir": "/w", "files": listed}


def test_code_and_configuration_are_the_snapshots_and_every_path_is_the_projects(tmp_path):
    root = tmp_path / "project"
    modules = dict.fromkeys(["helper.py", "src/pkg/moved.py", "space/part.py"], "VALUE = 'old'")
    others = dict.fromkeys(["a.yaml", "gone.json", "model.pt", "state.json"], "old")
    files = modules | others | {"train.py": textwrap.dedent(TRAIN), "src/pkg/__init__.py": ""}
    unpack.unpack(order_of(tmp_path, {root / name: text for name, text in files.items()}))
    root.mkdir()
    for name in ("helper.py", "a.yaml", "model.pt", "state.json"):
        (root / name).write_text("new")
    env = {
        "PYTHONPATH": f"{Path(sentinel.__file__).parent}:{root}/src",
        "MUSTER_SNAPSHOT": f"{time.time() - 5}:{tmp_path}/copy",
        "MUSTER_HOME": str(tmp_path / "home"),
    }
    for state in ("old", "written"):  # the second attempt finds what the first wrote
        command = [sys.executable, "-u", "train.py", "", "x"]
        assert subprocess.check_output(command, cwd=root, env=env, text=True).splitlines() == [
            "old old child old old VALUE = 'old'",
            "",
            "old old True",
            "new a.yaml True",
            f"{root}/train.py ['train.py', '', 'x'] {root} {root}/helper.py {root}/train.py",
            state,
        ]
    assert not list(tmp_path.rglob("__pycache__"))


def test_a_shell_script_that_has_changed_keeps_its_name(tmp_path):
    unpack.unpack(order_of(tmp_path, {tmp_path / "run.sh": '#!/bin/sh\necho old "$0" "$1"'}))
    (tmp_path / "run.sh").write_text("echo new")
    for command in (["bash", "./run.sh", "a b"], ["./run.sh", "a b"]):
        frozen = unpack.frozen_command(command, str(tmp_path), str(tmp_path / "copy"))
        assert subprocess.check_output(frozen, cwd=tmp_path) == b"old ./run.sh a b\n"


def test_unpacking_stays_in_its_folder(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    for path in ("/../outside/x", "-sibling/x"):
        with pytest.raises(OSError, match="leads out"):
            unpack.unpack(order_of(tmp_path, {path: "x"}))
    order = order_of(tmp_path, {"/a/x": "x", "/b": "x"}, [("/a", outside), ("/b", outside / "b")])
    order["files"].reverse()
    unpack.unpack(order)
    assert (tmp_path / "copy/a/x").exists()
    unpack.unpack(order_of(tmp_path, {}, [("/c", outside)]))
    with pytest.raises(OSError, match="leads out"):
        unpack.unpack(order_of(tmp_path, {"/c/x": "x"}))
    assert not list(outside.iterdir())


def test_clearing_keeps_what_the_job_wrote_and_follows_no_link(tmp_path):
    paths, copy = ["/w/a.py", "/w/deep/b.py", "/w/log.txt", "/w/data/c.py"], tmp_path / "copy"
    unpack.unpack(order_of(tmp_path, dict.fromkeys(paths, "x"), [("/w/link", tmp_path)]))
    listed = {"copy": str(copy), "paths": [*paths, "/w/link"]}
    (tmp_path / unpacking.UNPACKED).write_text(json.dumps(listed))
    (copy / "w/log.txt").write_text("more")
    (copy / "w/saved.py").touch()
    os.utime(copy / "w/saved.py", (unpack.UNPACKED_AT,) * 2)
    (copy / "w/data").rename(tmp_path / "elsewhere")
    (copy / "w/data").symlink_to(tmp_path / "elsewhere")
    unpacking.clear(tmp_path)
    assert sorted(os.listdir(copy / "w")) == ["data", "log.txt", "saved.py"]
    assert (tmp_path / "elsewhere/c.py").exists()
