"""An Apptainer image with a Python and a torch of its own, built from this machine's files."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

# `make test-system` installs it there.
APPTAINER_BIN = Path(sys.prefix, "apptainer/bin")
PREFIX = "/opt/image"
PYTHON = f"{PREFIX}/bin/python3"

_PACKAGES = "torch", "torchgen", "typing_extensions", "sympy", "mpmath", "networkx", "filelock"
_UNNEEDED = shutil.ignore_patterns("site-packages", "test", "include", "*.a", "*.opt-?.pyc")
_DEFINITION = f"""
Bootstrap: localimage
From: {{root}}

%environment
    export PATH={PREFIX}/bin:$PATH
    export PYTHONPATH={PREFIX}/extra
    export FROM_IMAGE=image CHOSEN=image
"""


def build(folder):
    """The SIF file. `folder / "root"` is the same as a sandbox, less its variables."""
    root = folder / "root"
    prefix = root / PREFIX[1:]
    library = prefix / "lib" / f"python{sysconfig.get_python_version()}"
    _copy(Path(sys.executable).resolve(), root / PYTHON[1:])
    _copy(Path(sysconfig.get_path("stdlib")), library)
    for name in _PACKAGES:
        origin = Path(importlib.util.find_spec(name).origin)
        source = origin.parent if origin.name == "__init__.py" else origin
        # Debian's Python looks only in dist-packages, and every Python in its own library.
        _copy(source, library / source.name)
    (prefix / "extra").mkdir()
    (prefix / "extra/only_in_image.py").write_text("")
    programs = [Path(shutil.which(name)) for name in ("sh", "cat", "id", "sleep")]
    for program in programs:
        _copy(program, root / "bin" / program.name)
    native = [sys.executable, *programs, *library.glob("lib-dynload/*.so")]
    native += library.glob("torch/lib/libtorch_cpu.so")
    listed = subprocess.run(["ldd", *native], capture_output=True, text=True).stdout
    for path in map(Path, set(re.findall(r"(/\S+) \(0x", listed))):
        if root not in path.parents:  # the loader has a fixed place, and it searches /usr/lib
            _copy(path, root / (str(path)[1:] if "ld-" in path.name else f"usr/lib/{path.name}"))
    for name in ("etc", "tmp", "var/tmp", "proc", "sys", "dev", "home", "root"):
        (root / name).mkdir(parents=True)
    for name in ("passwd", "group", "hosts", "resolv.conf", "localtime"):
        (root / "etc" / name).touch()
    (folder / "image.def").write_text(_DEFINITION.format(root=root))
    uncompressed = "--mksquashfs-args", "-noI -noD -noF -noX -no-duplicates"
    subprocess.run(
        ["apptainer", "--quiet", "build", *uncompressed, "image.sif", "image.def"],
        cwd=folder,
        env={"PATH": f"{APPTAINER_BIN}:{os.environ['PATH']}", "HOME": str(folder)},
        check=True,
    )
    return folder / "image.sif"


def _copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, ignore=_UNNEEDED)
    else:
        shutil.copy(source, target)
