"""Choosing the job's interpreter, and learning which torch it has without importing it."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from muster.errors import BadInput

OLDEST_TORCH = (1, 10)  # the first with torchrun
OLDEST_PYTHON = (3, 8)
ANSWER_S = 120
# A start-up hook can depend on anything, so no answer is trusted for longer.
REMEMBER_S = 10.0
# A file's times may be this coarse, so a second change within it would not show.
FILE_CLOCK_S = 2.0

# Any Python can run this, so that even one that is too old can say so.
_DESCRIBE = """
import json, os, sys
facts = {"python": list(sys.version_info[:2]), "executable": sys.executable}
facts["unreadable"] = [path for path in sys.argv[1:] if not os.access(path, os.R_OK)]
if sys.version_info >= (3, 8):
    import glob, importlib.util, site
    sys.path[:] = [entry for entry in sys.path if entry]
    spec = importlib.util.find_spec("torch")
    if spec and spec.origin:
        folder, names = os.path.dirname(spec.origin), {}
        try:
            exec(open(os.path.join(folder, "version.py")).read(), names)
        except OSError:
            import torch
            names = {"__version__": torch.__version__, "cuda": torch.version.cuda}
        nccl = sorted(n for n in os.listdir(folder + "/..") if n.startswith("nvidia_nccl"))
        facts["torch"] = str(names["__version__"])
        facts["build"] = [folder, names.get("git_version"), nccl, names.get("cuda")]
        hooks = [p for entry in sys.path for p in glob.glob(glob.escape(entry) + "/*.pth")]
        home = [sys.executable, sys.prefix + "/pyvenv.cfg", site.getusersitepackages() or ""]
        facts["sources"] = home + sys.path + hooks + [folder + "/version.py", folder + "/.."]
print("\\n" + json.dumps(facts))
"""


@dataclass(frozen=True)
class Interpreter:
    path: str
    # Differs whenever torch or its NCCL does.
    torch_build: str


@dataclass(frozen=True)
class _Answer:
    """It holds until one of the files and folders changes that it was read from."""

    question: object
    interpreter: Interpreter
    asked_at: float
    stamps: dict[str, "_Stamp | None"]

    def holds(self) -> bool:
        fresh = 0 <= time.time() - self.asked_at < REMEMBER_S
        return fresh and all(_stamp(path) == stamp for path, stamp in self.stamps.items())


class _Stamp(NamedTuple):
    inode: int
    changed_at: float


# The latest of each interpreter, for a program that submits in a loop.
_answers: dict[str, _Answer] = {}


class _NoTorch(BadInput):
    pass


def choose(
    requested: str | None, env: Mapping[str, str], note: Callable[[str], None]
) -> Interpreter:
    if requested:
        folder = os.path.join(requested, "bin", "python")
        path = shutil.which(folder if os.path.isdir(requested) else requested, path=env.get("PATH"))
        if path is None:
            raise BadInput(f"--python: there is no interpreter at {requested}")
        return describe(os.path.abspath(path), env)
    prefix = env.get("VIRTUAL_ENV") or env.get("CONDA_PREFIX")
    if prefix and os.access(active := os.path.join(prefix, "bin", "python"), os.X_OK):
        try:
            return describe(active, env)
        except _NoTorch:
            own = describe(sys.executable, env)
            note(
                f"the active environment {prefix} has no usable torch, so the job runs with "
                f"Muster's own Python, {own.path}; --python names another"
            )
            return own
    return describe(sys.executable, env)


def describe(path: str, env: Mapping[str, str]) -> Interpreter:
    question, asked_at = (os.path.realpath("/proc/self/cwd"), dict(env)), time.time()
    if (known := _answers.get(path)) and known.question == question and known.holds():
        return known.interpreter
    facts = _ask([path, "-c", _DESCRIBE], path, env)
    found = Interpreter(path, json.dumps([facts["torch"], *facts["build"]]))
    stamps = {source: _stamp(source) for source in facts["sources"]}
    settled = all(s.changed_at < asked_at - FILE_CLOCK_S for s in stamps.values() if s)
    # A wrapper, as pyenv's are, may choose another interpreter next time.
    if settled and facts["executable"] == path:
        _answers[path] = _Answer(question, found, asked_at, stamps)
    return found


def _stamp(path: str) -> _Stamp | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return _Stamp(found.st_ino, found.st_ctime)


def describe_in(
    container: Sequence[str],
    python: str,
    env: Mapping[str, str],
    *,
    identity: Sequence[object],
    script: str,
) -> Interpreter:
    """`container` is the command that enters it, and ends with the image."""
    command = [*container, python, "-c", _DESCRIBE, *filter(None, [script])]
    facts = _ask(command, f"{python} in {container[-1]}", env)
    if facts["unreadable"]:
        raise BadInput(f"there is no script {script}, here or in {container[-1]}")
    build = json.dumps([facts["torch"], *facts["build"], *identity])
    return Interpreter(facts["executable"], build)


def _ask(command: Sequence[str], path: str, env: Mapping[str, str]) -> dict[str, Any]:
    try:
        answer = subprocess.run(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=ANSWER_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = error.strerror if isinstance(error, OSError) else "it does not answer"
        raise BadInput(f"cannot run the interpreter {path}: {reason}") from error
    try:
        facts: dict[str, Any] = json.loads(
            next(n for n in answer.stdout.splitlines() if n.startswith(b'{"python"'))
        )
    except (StopIteration, ValueError):
        plain = re.sub(r"\x1b\[\d*m", "", answer.stderr.decode(errors="replace"))
        said = plain.strip().rpartition("\n")[2]
        raise BadInput(f"{path} is not a working Python" + (f": {said}" if said else "")) from None
    if tuple(facts["python"]) < OLDEST_PYTHON:
        raise _NoTorch(
            f"{path} is Python {_dotted(facts['python'])}, older than {_dotted(OLDEST_PYTHON)}"
        )
    if "torch" not in facts:
        raise _NoTorch(f"{path} has no torch; install it there, or name another with --python")
    if tuple(map(int, re.findall(r"\d+", facts["torch"])[:2])) < OLDEST_TORCH:
        raise BadInput(
            f"{path} has torch {facts['torch']}, which is too old: "
            f"torchrun came with {_dotted(OLDEST_TORCH)}"
        )
    return facts


def _dotted(version: Sequence[int]) -> str:
    return ".".join(map(str, version))
