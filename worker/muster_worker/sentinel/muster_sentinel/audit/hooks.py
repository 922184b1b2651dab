"""The wrappers around torch. They change no argument and no result.

torch.compile must behave as it would without them. Where Dynamo traces through a wrapper, it sees
a plain call of the original. Where it does not, it is told to leave the wrapper's frame alone, and
is switched off while the audit looks.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

from .collectives import OPERATIONS
from .rank import RAISED, Audit

# None in a process that is no rank.
audit: Audit | None = None

_missing: dict[str, Exception] = {}


def _tracing() -> bool:
    return False


def _set_eval_frame(callback: Any) -> Any:
    return None


def begin() -> Audit:
    global audit
    audit = Audit(_missing, _in_backward)
    return audit


def forget() -> None:
    global audit
    audit = None


def install(torch: Any) -> None:
    for part, hook in (
        ("torch.compile", _hide_from_dynamo),
        ("steps", _hook_optimizers),
        ("backward", _hook_backward),
        ("loaders", _hook_loaders),
        ("models", _hook_models),
        ("collectives", _hook_collectives),
    ):
        try:
            hook(torch)
        except Exception as error:
            _missing[part] = error
            if hook is _hide_from_dynamo:
                return  # any hook could now break a graph


def _observe(part: str, method: Callable[..., Any], *args: Any) -> Any:
    current = audit
    if current is None or part in current.failed:
        return None
    compiler = _set_eval_frame(None)
    try:
        return method(current, *args)
    except Exception as error:
        current.fail(part, error)
        return None
    finally:
        _set_eval_frame(compiler)


def _around(
    owner: Any,
    name: str,
    part: str,
    before: Callable[..., Any] | None = None,
    after: Callable[..., Any] | None = None,
) -> Any:
    """`before` gets the arguments, and `after` what `before` returned, unless that is None.

    With no `before`, `after` gets the positional arguments. It is also given the result, or RAISED.
    """
    original = getattr(owner, name)

    @functools.wraps(original)
    def audited(*args: Any, **kwargs: Any) -> Any:
        if _tracing():
            return original(*args, **kwargs)
        token = _observe(part, before, args, kwargs) if before else args
        if token is None or after is None:
            return original(*args, **kwargs)
        result = RAISED
        try:
            result = original(*args, **kwargs)
            return result
        finally:
            _observe(part, after, token, result)

    setattr(owner, name, audited)
    return audited


def _stepped(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not _tracing():
        _observe("steps", Audit.stepped, optimizer)


def _in_backward(*_: Any) -> None:
    """Callbacks run in the order queued, so this one comes before DDP's wait for its peers."""
    sys.modules["torch"].autograd.Variable._execution_engine.queue_callback(_computed)


def _computed() -> None:
    _observe("backward", Audit.gradients_computed)


def _hide_from_dynamo(torch: Any) -> None:
    global _tracing, _set_eval_frame
    frames = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    if frames is None:
        return
    wrapper = next(c for c in _around.__code__.co_consts if getattr(c, "co_name", "") == "audited")
    functions: Any = _observe, _stepped, _in_backward, _computed, _tracing
    for code in (wrapper, *(function.__code__ for function in functions)):
        if hasattr(frames, "set_code_exec_strategy"):
            action = frames._FrameAction
            frames.set_code_exec_strategy(
                code, frames._FrameExecStrategy(action.SKIP, action.DEFAULT)
            )
        else:
            frames.skip_code(code)
    _set_eval_frame = frames.set_eval_frame
    _tracing = (
        getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", None)
        or getattr(torch._utils, "is_compiling", None)
        or _tracing
    )


def _hook_optimizers(torch: Any) -> None:
    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(_stepped)


def _hook_backward(torch: Any) -> None:
    _around(torch.autograd, "backward", "backward", Audit.backward_begins, Audit.backward_ended)
    scaler = getattr(getattr(torch, "amp", None), "GradScaler", None) or torch.cuda.amp.GradScaler
    _around(scaler, "scale", "loss", after=Audit.scaled)


def _hook_loaders(torch: Any) -> None:
    module = sys.modules["torch.utils.data.dataloader"]
    loader, iterator = module.DataLoader, module._BaseDataLoaderIter
    _around(loader, "__init__", "loaders", after=Audit.loader_made)
    _around(loader, "__iter__", "loaders", Audit.iteration_begins, Audit.iteration_began)
    _around(iterator, "__init__", "loaders", after=Audit.pass_began)
    _around(iterator, "_reset", "loaders", after=Audit.pass_began)
    _around(iterator, "_next_index", "loaders", after=Audit.indices_drawn)
    _around(iterator, "__next__", "loaders", Audit.fetch_begins, Audit.fetch_ended)


def _hook_models(torch: Any) -> None:
    ddp = torch.nn.parallel.DistributedDataParallel
    _around(torch.nn.DataParallel, "__init__", "models", after=Audit.data_parallel_made)
    _around(ddp, "__init__", "models", after=Audit.ddp_made)
    # torch.compile treats a module by the file of its forward, so that is left as it is.
    forward = "_pre_forward" if hasattr(ddp, "_pre_forward") else "forward"
    _around(ddp, forward, "models", Audit.forward_begins)


def _hook_collectives(torch: Any) -> None:
    if not torch.distributed.is_available():
        return
    c10d = torch.distributed.distributed_c10d

    def wrap(owner: Any, name: str) -> Any:
        begins = functools.partial(Audit.collective_begins, operation=name)
        return _around(owner, name, "collectives", begins, Audit.collective_ended)

    for name in OPERATIONS:
        if hasattr(c10d, name):
            setattr(torch.distributed, name, wrap(c10d, name))
    wrap(torch.nn.parallel.DistributedDataParallel, "_distributed_broadcast_coalesced")
    work = getattr(torch._C._distributed_c10d, "Work", None)
    if work:
        _around(work, "wait", "collectives", Audit.wait_begins, Audit.collective_ended)
