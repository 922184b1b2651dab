"""Checks, as the job's owner, that this node has what the job needs."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shutil
import sys
from typing import Any, Mapping

from .channel import Channel, take_order


def settings_files(env: Mapping[str, str]) -> list[tuple[str, float]]:
    """NCCL's configuration files, with the times of their last changes."""
    found = []
    for path in (env.get("NCCL_CONF_FILE") or f"{env.get('HOME')}/.nccl.conf", "/etc/nccl.conf"):
        with contextlib.suppress(OSError):
            found.append((path, os.stat(path).st_mtime))
    return found


def _problem(order: dict[str, Any]) -> str:
    if order["script"] and not os.access(order["script"], os.R_OK):
        return f"cannot read {os.path.abspath(order['script'])}"
    if order["program"] and not shutil.which(order["program"]):
        return f"cannot find the program {order['program']}"
    if order["writes"]:
        path = os.path.abspath(order["writes"])
        if (
            os.path.exists(path) and not os.path.isfile(path) and path != os.devnull
        ) or not os.access(path if os.path.exists(path) else os.path.dirname(path), os.W_OK):
            return f"cannot write {path}"
    return ""


def main(channel: Channel) -> int:
    problem, files = _problem(take_order(channel)), settings_files(os.environ)
    torch = importlib.util.find_spec("torch")
    if torch and torch.origin:
        files.append((torch.origin, os.stat(torch.origin).st_mtime))
    else:
        problem = problem or f"finds no torch in {sys.executable}"
    channel.send({"event": "result", "problem": problem, "files": files})
    return 0
