"""A program that submits in a loop must see every change to its code and its interpreter."""

import os
import subprocess
import sys
import venv

import pytest

from muster.errors import BadInput
from muster.spec import git, interpreter


def test_each_look_at_a_checkout_is_fresh(tmp_path):
    def run(*arguments):
        who = "-c", "user.name=a", "-c", "user.email=a@example.org"
        return subprocess.check_output(["git", "-C", tmp_path, *who, *arguments], text=True).strip()

    assert git.checkout(str(tmp_path)) is None
    run("init", "-q")
    (tmp_path / "#train.py").write_text("1")
    run("add", ".")
    assert git.checkout(str(tmp_path)) is None
    for name, dirties in (("#train.py", True), ("new.py", True), ("weights.pt", False)):
        run("commit", "-qm", name)
        assert git.checkout(str(tmp_path)) == (run("rev-parse", "HEAD"), False)
        (tmp_path / name).write_text("2")
        assert git.checkout(str(tmp_path)) == (run("rev-parse", "HEAD"), dirties)
        run("add", ".")


class Environment:
    """A virtual one, with as much of torch as is read, and a count of its interpreter's starts."""

    def __init__(self, folder):
        venv.create(folder / "env", symlinks=True)
        self.folder, self.python = folder, str(folder / "env/bin/python")
        self.site = next(folder.glob("env/lib/*/site-packages"))
        count = f"import os; os.write(os.open({str(folder / 'starts')!r}, {APPEND}), b'.')"
        (self.site / "count.pth").write_text(count)
        (self.site / "more.pth").write_text("# nothing yet")
        install(self.site, "2.1")
        install(folder / "other", "2.2")

    def torch(self, **env):
        return interpreter.describe(self.python, env).torch_build

    @property
    def starts(self):
        return (self.folder / "starts").stat().st_size


APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND


def install(folder, version):
    (folder / "torch").mkdir(parents=True, exist_ok=True)
    (folder / "torch/__init__.py").touch()
    (folder / "torch/version.py").write_text(f"__version__ = {version!r}")


@pytest.fixture
def known(tmp_path, monkeypatch):
    """One that has been asked twice, and has answered once."""
    monkeypatch.setattr(interpreter, "FILE_CLOCK_S", 0)
    monkeypatch.setattr(interpreter, "REMEMBER_S", 1000)
    found = Environment(tmp_path)
    first, starts = found.torch(), found.starts
    assert (found.torch(), found.starts) == (first, starts)
    assert '"2.1"' in first
    return found


def test_a_new_torch_a_new_nccl_and_a_new_path_are_seen_at_once(known):
    install(known.site, "2.3")
    assert '"2.3"' in known.torch()
    (known.site / "nvidia_nccl_cu12-2.21.5.dist-info").mkdir()
    assert "2.21.5" in known.torch()
    assert '"2.2"' in known.torch(PYTHONPATH=str(known.folder / "other"))
    assert '"2.3"' in known.torch()
    first = f"import sys; sys.path.insert(0, {str(known.folder / 'other')!r})"
    (known.site / "more.pth").write_text(first)
    assert '"2.2"' in known.torch()


def test_an_interpreter_that_has_gone_is_missed_at_once(known):
    os.unlink(known.python)
    with pytest.raises(BadInput, match="cannot run the interpreter"):
        known.torch()


@pytest.mark.parametrize("doubt", [("REMEMBER_S", 0), ("FILE_CLOCK_S", 1000)])
def test_an_old_answer_or_one_from_new_files_is_not_trusted(known, doubt, monkeypatch):
    monkeypatch.setattr(interpreter, *doubt)
    known.torch(A="1")
    starts = known.starts
    known.torch(A="1")
    assert known.starts > starts


def test_a_wrapper_is_asked_each_time(known):
    wrapper, choice = known.folder / "python", known.folder / "choice"
    wrapper.write_text(f'#!/bin/sh\nread python < {choice}; exec "$python" "$@"')
    wrapper.chmod(0o755)
    for python, is_first in ((known.python, True), (sys.executable, False)):
        choice.write_text(f"{python}\n")
        assert ('"2.1"' in interpreter.describe(str(wrapper), {}).torch_build) == is_first
