"""Checks, as the job's owner, that this node has what the job needs."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import os
import shutil
import sys
from typing import TYPE_CHECKING, cast

from . import nccl_conf
from .channel import Channel, take_order

if TYPE_CHECKING:
    from .messages import AccessOrder, AccessResult

MAX_SCRIPT_BYTES = 16 << 20


def script_digest(path: str) -> str:
    """Empty if it cannot be read."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return hashlib.sha256(file.read(MAX_SCRIPT_BYTES)).hexdigest()
    return ""


def _problem(order: AccessOrder) -> str:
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
    answer(channel, cast("AccessOrder", take_order(channel)))
    return 0


def answer(channel: Channel, order: AccessOrder) -> None:
    problem, installed = _problem(order), ""
    torch = importlib.util.find_spec("torch")
    if torch and torch.origin:
        installed = f"{torch.origin} {os.stat(torch.origin).st_mtime}"
    else:
        problem = problem or f"finds no torch in {sys.executable}"
    conf = nccl_conf.read(os.environ, os.getcwd(), order["torch_build"])
    digest = script_digest(order["watched"])
    result: AccessResult = {
        "event": "result",
        "problem": problem,
        "torch": installed,
        "nccl_conf": conf,
        "digest": digest,
    }
    channel.send(result)
