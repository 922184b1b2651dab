"""The wrappers around torch. They change no argument and no result.

torch.compile must behave as it would without them. Where Dynamo traces through a wrapper, it sees
a plain call of the original. Where it does not, it is told to leave the wrapper's frame alone, and
is switched off while the audit looks.
"""

from __future__ import annotations

import functools
import sys
from math import isfinite
from time import perf_counter
from typing import Any, Callable

from .. import hide_from_warnings
from .collectives import OPERATIONS
from .rank import RAISED, Audit
from .sampling import Tally
from .saves import Saver

# None in a process that is no rank.
audit: Audit | None = None
# While a profile is taken, it is told of each optimizer step and each backward pass.
profile: Any = None

_tally = Tally()
# The optimizer of a step that ran in compiled code, and has not been counted yet.
_compiled: Any = None
_missing: dict[str, Exception] = {}


def _tracing() -> bool:
    return False


def _set_eval_frame(callback: Any) -> Any:
    return None


def begin() -> Audit:
    global audit
    _tally.reset()
    audit = Audit(_tally, _missing, _in_backward)
    return audit


def steps() -> int:
    return _tally.steps + (audit.earlier_steps if audit else 0)


def forget() -> None:
    global audit, profile
    audit = profile = None
    _tally.reset()


def install(torch: Any) -> None:
    for part, hook in (
        ("torch.compile", _hide_from_dynamo),
        ("steps", _hook_optimizers),
        ("backward", _hook_backward),
        ("loaders", _hook_loaders),
        ("models", _hook_models),
        ("collectives", _hook_collectives),
        ("gradients", _hook_zero_grad),
        ("saving", _hook_save),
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


@hide_from_warnings
def _watched(
    original: Callable[..., Any],
    part: str,
    before: Callable[..., Any] | None,
    after: Callable[..., Any] | None,
    args: Any,
    kwargs: Any,
) -> Any:
    """`before` gets the arguments, and `after` what `before` returned, unless that is None.

    With no `before`, `after` gets the positional arguments. It is also given the result, or RAISED.
    """
    token = _observe(part, before, args, kwargs) if before else args
    if token is None or after is None:
        return original(*args, **kwargs)
    result = RAISED
    try:
        result = original(*args, **kwargs)
        return result
    finally:
        _observe(part, after, token, result)


def _replace(owner: Any, name: str, wrapper: Any) -> None:
    skip_frame(hide_from_warnings(wrapper).__code__)
    setattr(owner, name, functools.wraps(getattr(owner, name))(wrapper))


def _around(
    owner: Any,
    name: str,
    part: str,
    before: Callable[..., Any] | None = None,
    after: Callable[..., Any] | None = None,
    rests: bool = True,
) -> None:
    original = getattr(owner, name)

    def audited(*args: Any, **kwargs: Any) -> Any:
        if _tracing() or (rests and _tally.resting):
            return original(*args, **kwargs)
        return _watched(original, part, before, after, args, kwargs)

    _replace(owner, name, audited)


def _stepped(optimizer: Any, args: Any, kwargs: Any) -> None:
    global _compiled
    if _tracing():
        _compiled = optimizer  # Dynamo repeats this after each run of its graph, with no break
        return
    tally, now = _tally, perf_counter()
    restful = tally.steps < tally.last_restful and now < tally.due
    if restful and tally.backwards and id(optimizer) == tally.optimizer:
        tally.steps += 1
        tally.backwards = 0
        tally.stepped_at, tally.due, tally.earlier_data_s = (
            now,
            now + tally.patience_s,
            tally.data_s,
        )
    else:
        _observe("steps", Audit.stepped, optimizer)
    if profile is not None:
        tell_profile("stepped", optimizer)


def tell_profile(event: str, subject: Any) -> None:
    _observe("profiles", _tell_profile, event, subject)


def _tell_profile(_: Audit, event: str, subject: Any) -> None:
    if told := profile:
        getattr(told, event)(subject)


def catch_up() -> None:
    global _compiled
    optimizer, _compiled = _compiled, None
    if optimizer is not None:
        _stepped(optimizer, (), {})


def _in_backward(*_: Any) -> None:
    """Callbacks run in the order queued, so this one comes before DDP's wait for its peers."""
    sys.modules["torch"].autograd.Variable._execution_engine.queue_callback(_computed)


def _computed() -> None:
    _observe("backward", Audit.gradients_computed)


def _eval_frame() -> Any:
    """Dynamo's native part, which is there without the seconds that importing the rest takes."""
    return getattr(getattr(sys.modules["torch"]._C, "_dynamo", None), "eval_frame", None)


def skip_frame(code: Any) -> None:
    """Keep Dynamo from compiling it."""
    frames = _eval_frame()
    if hasattr(frames, "set_code_exec_strategy"):
        action = frames._FrameAction
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(action.SKIP, action.DEFAULT))
    elif frames:
        frames.skip_code(code)


def _hide_from_dynamo(torch: Any) -> None:
    global _tracing, _set_eval_frame
    frames = _eval_frame()
    if frames is None:
        return
    functions: Any = _observe, _watched, _stepped, catch_up, _in_backward, _computed, _tracing
    for function in (*functions, tell_profile):
        skip_frame(function.__code__)
    _set_eval_frame = frames.set_eval_frame
    _tracing = (
        getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", None)
        or getattr(torch._utils, "is_compiling", None)
        or _tracing
    )


def _hook_optimizers(torch: Any) -> None:
    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(_stepped)
    _around(torch.optim.Optimizer, "__init__", "steps", after=Audit.optimizer_made, rests=False)


def _hook_zero_grad(torch: Any) -> None:
    def wrap(owner: Any) -> None:
        original = owner.zero_grad

        def audited(*args: Any, **kwargs: Any) -> Any:
            if _tracing() or _tally.resting or not _tally.backwards or _compiled is not None:
                return original(*args, **kwargs)
            return _watched(original, "gradients", Audit.clearing, Audit.cleared, args, kwargs)

        _replace(owner, "zero_grad", audited)

    wrap(torch.optim.Optimizer)
    wrap(torch.nn.Module)


def _around_saver(owner: Any, name: str, saver: Saver) -> None:
    begins = functools.partial(Audit.save_begins, saver=saver)
    if hasattr(owner, name):
        _around(owner, name, "saving", begins, Audit.save_ended, rests=False)


def _hook_save(torch: Any) -> None:
    _around_saver(torch.serialization, "save", Saver("torch.save", 1, "f"))
    torch.save = torch.serialization.save
    # Below numpy's public functions, which other array libraries know by their identity.
    _around_saver(sys.modules.get("numpy.lib.format"), "write_array", Saver("numpy.save", 0, "fp"))
    npyio = sys.modules.get("numpy.lib._npyio_impl") or sys.modules.get("numpy.lib.npyio")
    _around_saver(npyio, "_savez", Saver("numpy.savez", 0, "file", ".npz"))


def hook_safetensors(module: Any) -> None:
    if "torch.compile" not in _missing:
        _around_saver(module, "save_file", Saver("safetensors", 1, "filename"))


def _hook_backward(torch: Any) -> None:
    original, tensor = torch.autograd.backward, torch.Tensor
    begins, ended = Audit.backward_begins, Audit.backward_ended

    def audited(*args: Any, **kwargs: Any) -> Any:
        if _tracing():
            return original(*args, **kwargs)
        if _compiled is not None:
            catch_up()
        if profile is not None:
            tell_profile("backward_begins", args[:1])
        if not _tally.resting:
            return _watched(original, "backward", begins, ended, args, kwargs)
        _tally.backwards += 1
        try:
            loss = args[0]
            fine = type(loss) is tensor and loss.is_cpu and isfinite(loss.item())
        except Exception:  # it is no single number
            fine = False
        if fine and not _tally.wary:
            _tally.inputs = None
        else:
            _observe("bad losses", Audit.check_loss, args)
        return original(*args, **kwargs)

    _replace(torch.autograd, "backward", audited)
    # TorchScript knows the function by its identity, and would try to compile the wrapper.
    torch.jit._builtins._register_builtin(audited, "aten::backward")
    scaler = getattr(getattr(torch, "amp", None), "GradScaler", None) or torch.cuda.amp.GradScaler
    _around(scaler, "scale", "loss", after=Audit.scaled)
    update = scaler.update

    def audited_update(*args: Any, **kwargs: Any) -> Any:
        if not _tracing():
            if _compiled is not None:
                catch_up()
            _observe("GradScaler", Audit.scale_updating, args[0])
        return update(*args, **kwargs)

    _replace(scaler, "update", audited_update)


def _hook_loaders(torch: Any) -> None:
    module = sys.modules["torch.utils.data.dataloader"]
    loader, iterator = module.DataLoader, module._BaseDataLoaderIter
    original, begins, ended = iterator.__next__, Audit.fetch_begins, Audit.fetch_ended

    def audited(self: Any) -> Any:
        if _tracing():
            return original(self)
        if _compiled is not None:
            catch_up()
        _tally.loaded = _tally.given = None
        resting, began = _tally.resting, perf_counter()
        try:
            if not resting:
                return _watched(original, "loaders", begins, ended, (self,), {})
            _tally.loaded = batch = original(self)
            return batch
        except StopIteration:
            if resting:
                _observe("loaders", Audit.ran_out, self)
            raise
        finally:
            _tally.data_s += perf_counter() - began

    _replace(iterator, "__next__", audited)
    _around(loader, "__init__", "loaders", after=Audit.loader_made, rests=False)
    _around(loader, "__iter__", "loaders", Audit.iteration_begins, Audit.iteration_began)
    _around(iterator, "__init__", "loaders", after=Audit.pass_began, rests=False)
    _around(iterator, "_reset", "loaders", after=Audit.pass_began, rests=False)
    _around(iterator, "_next_index", "loaders", after=Audit.indices_drawn)


def _hook_models(torch: Any) -> None:
    ddp, tensor = torch.nn.parallel.DistributedDataParallel, torch.Tensor
    # torch.compile treats a module by the file of its forward, so that is left as it is.
    forward = "_pre_forward" if hasattr(ddp, "_pre_forward") else "forward"
    original, is_training = getattr(ddp, forward), torch.is_grad_enabled

    def audited(*args: Any, **kwargs: Any) -> Any:
        if _tracing():
            return original(*args, **kwargs)
        if _compiled is not None:
            catch_up()
        plain = _tally.resting and not kwargs and len(args) == 2 and type(args[1]) is tensor
        if plain and not getattr(args[1], "is_nested", False):
            _tally.given = ((args[1].dtype, args[1].shape),)
            _tally.inputs = args[1] if is_training() else None
        else:
            _observe("models", Audit.forward_begins, args, kwargs)
        return original(*args, **kwargs)

    _replace(ddp, forward, audited)
    _around(ddp, "__init__", "models", after=Audit.ddp_made, rests=False)
    _around(torch.nn.DataParallel, "__init__", "models", None, Audit.data_parallel_made, False)


def _hook_collectives(torch: Any) -> None:
    if not torch.distributed.is_available():
        return
    c10d = torch.distributed.distributed_c10d

    def wrap(owner: Any, name: str) -> None:
        begins = functools.partial(Audit.collective_begins, operation=name)
        _around(owner, name, "collectives", begins, Audit.collective_ended)

    for name in OPERATIONS:
        if hasattr(c10d, name):
            wrap(c10d, name)
            setattr(torch.distributed, name, getattr(c10d, name))
    wrap(torch.nn.parallel.DistributedDataParallel, "_distributed_broadcast_coalesced")
    work = getattr(torch._C._distributed_c10d, "Work", None)
    if work:
        _around(work, "wait", "collectives", Audit.wait_begins, Audit.collective_ended)
