"""NCCL's configuration files, read as NCCL reads them, by the account that runs the job."""

from __future__ import annotations

import contextlib
import os
import pwd
import re
from typing import Mapping

SYSTEM_FILE = "/etc/nccl.conf"
MAX_BYTES = 1 << 20
# NCCL's own and its libfabric plugin's. Gloo and torch never look into these files.
PREFIXES = ("NCCL_", "OFI_NCCL_", "FI_")

_WHEEL = re.compile(r"nvidia_nccl\w*-(\d+)\.(\d+)")
_NEWEST = (2, 30)


def read(env: Mapping[str, str], workdir: str, torch_build: str = "") -> dict[str, str]:
    """What the files add to `env`. The first value of a name wins, even an empty one."""
    added: dict[str, str] = {}
    for path in (_own_file(env, torch_build), SYSTEM_FILE):
        for line in _lines(os.path.join(workdir, path)):
            # NCCL knows no quotes, no `export`, and no spaces around the sign.
            name, sign, value = line.partition("=")
            if sign and name.startswith(PREFIXES) and name not in env:
                added.setdefault(name, value.rstrip("\r")[:1023])
    return added


def _own_file(env: Mapping[str, str], torch_build: str) -> str:
    wheel = _WHEEL.search(torch_build)
    version = (int(wheel[1]), int(wheel[2])) if wheel else _NEWEST
    if env.get("NCCL_CONF_FILE") and version >= (2, 23):
        return env["NCCL_CONF_FILE"]
    if version >= (2, 30):
        return f"{env['HOME']}/.nccl.conf" if "HOME" in env else ""
    with contextlib.suppress(KeyError):
        return f"{pwd.getpwuid(os.getuid()).pw_dir}/.nccl.conf"
    return ""


def _lines(path: str) -> list[str]:
    if os.path.isfile(path):  # a pipe would block
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.read(MAX_BYTES).decode(errors="replace").split("\n")
    return []
