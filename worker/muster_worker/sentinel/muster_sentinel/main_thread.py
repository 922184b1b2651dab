"""What the main thread's stack says that it is doing."""

from __future__ import annotations

import dis
import functools
import os
from types import CodeType, FrameType
from typing import Any

from . import groups

MAX_FRAMES = 80

_HERE = os.path.dirname(__file__)
_STDLIB = os.path.dirname(os.__file__)

_COLLECTIVES = (
    "init_process_group", "new_group", "send", "recv", "barrier", "monitored_barrier",
    "all_gather", "_all_gather", "all_reduce", "all_to_all", "batch_isend_irecv", "broadcast",
    "gather", "irecv", "isend", "reduce", "_reduce_scatter", "scatter", "split_group",
)  # fmt: skip
_DDP_COLLECTIVES = {
    "_verify_param_shape_across_processes",
    "_sync_params_and_buffers",
    "_distributed_broadcast_coalesced",
}
# Native calls in which the host blocks on an earlier collective.
_BLOCKING = {
    "wait", "wait_tensor", "_rebuild_buckets", "synchronize", "_cuda_synchronize",
    "item", "cpu", "tolist", "numpy", "to", "float", "int", "bool",
}  # fmt: skip
_NETWORK_CALLS = {"recv", "recv_into", "recvfrom", "sendall", "sendfile", "connect", "accept"}
_CONNECTING = {"TCPStore", "ProcessGroupGloo", "ProcessGroupNCCL", "_new_process_group_helper"}
_NETWORK_FILES = (
    "/socket.py",
    "/ssl.py",
    "/http/client.py",
    "/asyncio/base_events.py",
    "/grpc/_channel.py",
)
_DEBUGGERS = (
    "/bdb.py",
    "/pdb.py",
    "/pydevd.py",
    "/debugpy/server/api.py",
    "/IPython/terminal/embed.py",
)
_PROMPTS = {"unix_getpass", "interact", "_distributed_breakpoint", "breakpoint"}
_PROMPT_FILES = ("/getpass.py", "/code.py", "/torch/distributed/__init__.py")
_LOADER = "/utils/data/dataloader.py"
_CHILD_FILES = (
    _LOADER,
    "/subprocess.py",
    "/concurrent/futures/_base.py",
    "/joblib/parallel.py",
)


def walk(frame: FrameType | None) -> list[FrameType]:
    """Outermost first, without the sentinel's own wrappers."""
    frames: list[FrameType] = []
    while frame is not None and len(frames) < 4 * MAX_FRAMES:
        if not frame.f_code.co_filename.startswith(_HERE):
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def is_installed(file: str) -> bool:
    return file.startswith((_STDLIB, "<frozen")) or "-packages/" in file


def clean(text: str) -> str:
    return text.encode(errors="replace").decode()


def frame_fields(frame: FrameType, line: int | None) -> dict[str, Any]:
    code = frame.f_code
    return {"file": clean(code.co_filename[-400:]), "line": line or 0, "function": code.co_name}


def describe(frames: list[FrameType]) -> list[dict[str, Any]]:
    # The user's own code is at the outer end, and the stuck call at the inner one.
    half = MAX_FRAMES // 2
    shown = frames if len(frames) <= MAX_FRAMES else frames[:half] + frames[-half:]
    return [frame_fields(frame, frame.f_lineno) for frame in shown]


def observe(frames: list[FrameType], still: bool, rank: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {"stack": describe(frames), "still": still}
    if not frames:
        return fields
    files = [frame.f_code.co_filename for frame in frames]
    owner, callee = native_call(frames[-1].f_code, frames[-1].f_lasti) if still else ("", "")
    fields.update(
        sleeping=callee == "sleep",
        interactive=_is_interactive(frames, owner, callee),
        in_network_call=(callee in _NETWORK_CALLS and "/torch/" not in files[-1])
        or _is_store_call(owner, callee)
        or any(file.endswith(_NETWORK_FILES) for file in files[-3:]),
        awaits_children=owner == "os"
        or any(file.endswith(_CHILD_FILES) or "/multiprocessing/" in file for file in files[-8:]),
        awaited_processes=_loader_workers(frames) if still else [],
    )
    call = _call(frames, owner, callee, rank) if rank.get("joining") else None
    if call:
        fields["call"] = call
    elif callee in _CONNECTING or frames[-1].f_code.co_name in _CONNECTING:
        fields["in_network_call"] = True  # to members that torch's own calls would have named
    return fields


def _is_store_call(owner: str, callee: str) -> bool:
    """Whoever sets the key may be no rank at all."""
    return owner.lower().endswith("store") and callee in ("get", "wait", "multi_get", "queue_pop")


def is_in_backward(frames: list[FrameType]) -> bool:
    code = frames[-1].f_code if frames else None
    return bool(code and "/torch/autograd/" in code.co_filename and "backward" in code.co_name)


def _is_interactive(frames: list[FrameType], owner: str, callee: str) -> bool:
    if callee in ("input", "breakpoint") or owner == "stdin":
        return True
    # A debugger that started the script has frames outside it too, and those mean nothing.
    outer = ("run", "main", "_exec", "<module>")
    return any(
        (code.co_filename.endswith(_DEBUGGERS) and code.co_name not in outer)
        or (code.co_name in _PROMPTS and code.co_filename.endswith(_PROMPT_FILES))
        for code in (frame.f_code for frame in frames)
    )


def _loader_workers(frames: list[FrameType]) -> list[int]:
    for frame in frames:
        if frame.f_code.co_name == "_next_data" and frame.f_code.co_filename.endswith(_LOADER):
            return [worker.pid for worker in getattr(frame.f_locals["self"], "_workers", ())]
    return []


def is_communicating(frames: list[FrameType], rank: dict[str, Any]) -> bool:
    return bool(frames and _call(frames, *native_call(frames[-1].f_code, frames[-1].f_lasti), rank))


def _call(
    frames: list[FrameType], owner: str, callee: str, rank: dict[str, Any]
) -> dict[str, Any] | None:
    inner = frames[-1].f_code
    if "/torch/distributed/" in inner.co_filename:
        for frame in frames:
            code = frame.f_code
            if code.co_filename.endswith("distributed_c10d.py") and code.co_name.startswith(
                _COLLECTIVES
            ):
                return _collective_call(frame, rank)
    if inner.co_name in _DDP_COLLECTIVES:
        return {"name": "broadcast", "communicates": True}
    if is_in_backward(frames):
        return {"name": "backward"}
    in_stdlib = inner.co_filename.startswith(_STDLIB) and "-packages/" not in inner.co_filename
    if callee not in _BLOCKING or owner == "os" or in_stdlib or _is_store_call(owner, callee):
        return None
    if callee == "wait" and "/torch/futures/" not in inner.co_filename and not rank.get("left"):
        # Gloo records nothing of the isend or irecv that it may be for, in whichever group.
        return {"name": callee, "communicates": True, **_doubts(groups.live())}
    return {"name": callee}


def _doubts(candidates: list[groups.Group]) -> dict[str, Any]:
    return {
        "outside": any(group.outside for group in candidates),
        "opaque": any(group.backends - groups.UNDERSTOOD for group in candidates),
    }


def _collective_call(frame: FrameType, rank: dict[str, Any]) -> dict[str, Any]:
    name, arguments = frame.f_code.co_name, dict(frame.f_locals)
    name = {"send_object_list": "send", "recv_object_list": "recv"}.get(name, name)
    if name == "batch_isend_irecv":
        arguments["group"] = arguments["p2p_op_list"][0].group
    group = arguments.get("group") or groups.c10d().GroupMember.WORLD
    timeout, doubts = arguments.get("timeout"), {}
    if name == "init_process_group":
        peers = list(range(rank.get("world_size", 0)))
    elif name == "new_group":
        peers = [r for r in arguments.get("ranks") or () if isinstance(r, int)]
    elif hasattr(group, "size"):
        described = groups.describe(group)
        peers, doubts = described.ranks, dict(_doubts([described]), group=described.key)
        timeout = timeout or groups.timeout_of(group)
    else:
        peers = []  # the rank is no member, and is on its way out of the call
    if name in ("send", "recv"):
        side = "dst" if name == "send" else "src"
        if isinstance(arguments.get(side), int):
            peers = [arguments[side]]
        elif isinstance(arguments.get(f"group_{side}"), int):
            peers = peers[arguments[f"group_{side}"] :][:1]
    seconds = timeout.total_seconds() if timeout and hasattr(timeout, "total_seconds") else 0
    return {"name": name, "communicates": True, "peers": peers, "timeout_s": seconds, **doubts}


@functools.lru_cache(maxsize=16)
def native_call(code: CodeType, offset: int) -> tuple[str, str]:
    """The last two names of what the instruction at `offset` calls, such as ("time", "sleep").

    Native functions have no frame, so only the caller's bytecode tells work.wait() from
    time.sleep(). Walking back over the arguments leads to the instruction that loaded the callee.
    """
    before = [i for i in dis.get_instructions(code) if i.offset <= offset]
    if not before or "CALL" not in before[-1].opname or before[-1].opname.endswith("_EX"):
        return "", ""
    call = before.pop()
    missing = (call.arg or 0) + call.opname.endswith("_KW")
    while before and before[-1].opname in ("PRECALL", "KW_NAMES", "EXTENDED_ARG"):
        before.pop()
    while before and missing > 0:
        instruction = before.pop()
        missing -= dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
    loads = [i for i in before[-5:] if i.opname not in ("PUSH_NULL", "EXTENDED_ARG")][-2:]
    names = [i.argval if isinstance(i.argval, str) else "" for i in loads]
    if len(names) < 2 or loads[1].opname not in ("LOAD_ATTR", "LOAD_METHOD"):
        return "", names[-1] if names else ""
    return names[0], names[1]
