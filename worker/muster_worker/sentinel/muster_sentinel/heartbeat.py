"""The thread that writes a rank's heartbeats. The fields are those of Heartbeat in watch.proto."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import faulthandler
import importlib
import math
import os
import sys
import threading
import time
import traceback
from types import FrameType
from typing import Any

from . import DUMP_SIGNAL, WANT_STACKS, main_thread, record, start_thread, threads
from .graphs import GRAPHS
from .profiling import Witness
from .recorder import Recorder

TICK_S = 0.25
# Reading entries holds the GIL for a few milliseconds, so ordinary long steps are spared it.
TICKS_BEFORE_DUMP = 3
# A few stalls each minute get their second look and their dump at once, to name a hang sooner.
SECOND_LOOK_S = 0.05
EARLY_DUMPS_PER_MINUTE = 3
# While collectives go on, only one tick in so many reads the recorders.
LIGHT_TICKS = 16
# A tick can fail once because the script makes or destroys a group in the middle of it.
FAILURES_BEFORE_BLIND = 3
MAX_BLIND_SPOTS = 8


class Sentinel:
    def __init__(self, folder: str, rank: int) -> None:
        self._pid = os.getpid()
        self._want_stacks = os.path.join(folder, WANT_STACKS)
        stem = self._stem = os.path.join(folder, str(self._pid))
        self._fd = os.open(stem + record.SUFFIX, os.O_WRONLY | os.O_CREAT, 0o600)
        dumps = os.open(stem + record.DUMP_SUFFIX, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        faulthandler.register(DUMP_SIGNAL, dumps)
        if not faulthandler.is_enabled():
            faulthandler.enable(dumps)

        self._lasting: dict[str, Any] = {"rank": rank, "progress": 0}
        self._latest: dict[str, Any] = {}
        self._beat = 0
        self._recorder = Recorder()
        self._position: object = None
        self._ticks = self._frozen_ticks = self._failures = 0
        self._looks_again = False
        self._dumped_early_at = [-60.0] * EARLY_DUMPS_PER_MINUTE
        self._main_ident = threading.main_thread().ident or 0
        self._handled: tuple[int, dict[str, Any]] = 0, {}
        self._over = False
        self._measures: Any = None
        self._ticking = threading.Lock()
        self._write()
        atexit.register(self._at_exit)
        start_thread(self._run)

    def begin_audit(self) -> None:
        """Once torch is imported, so that nothing else pays for the audit's modules."""
        writer = importlib.import_module(".audit.writer", __package__)
        self._measures = writer.Writer(self._stem + record.MEASURES_SUFFIX, self._lasting)

    def joining(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = dict(
            zip(("backend", "init_method", "timeout", "world_size", "rank"), args), **kwargs
        )
        for field, variable in (("rank", "RANK"), ("world_size", "WORLD_SIZE")):
            value = given.get(field, -1)
            if not isinstance(value, int) or value < 0:
                value = int(os.environ.get(variable, self._lasting.get(field, 0)))
            self._lasting[field] = value
        for field in ("handling", "groups"):
            self._lasting.pop(field, None)
        self._recorder = Recorder()
        self._change(joining=True, joined=False, left=False)
        if self._measures:
            self._measures.joining()

    def joined(self, rank: int, world_size: int) -> None:
        self._change(joined=True, rank=rank, world_size=world_size)
        # A short job ends before the first tick, and would seem to have had no recorder.
        self._note_groups()
        self._lasting.pop("groups", None)
        self._write()

    def leaving(self, caller: FrameType) -> None:
        place = main_thread.describe(main_thread.walk(caller))
        self._note_groups()
        self._change(left=True, left_at=place, **self._handling(sys.exc_info()[1]))
        if self._measures:
            self._measures.flush()

    def finish(self, error: BaseException | None) -> None:
        """The script's own code has ended."""
        if error is not None and "failure" not in self._lasting:
            self._lasting["failure"] = _describe_failure(error)
        first = "finished_at" not in self._lasting
        self._lasting.setdefault("finished_at", time.time())
        if first and self._is_in_group():
            self._note_groups()
            self._latest = {}
        self._write()
        if self._measures and first:
            self._measures.flush()

    def _is_in_group(self) -> bool:
        return bool(self._lasting.get("joined") and not self._lasting.get("left"))

    def _note_groups(self) -> None:
        try:
            self._learn(Recorder.last_words())
        except Exception as error:
            self._go_blind(error)

    def _learn(self, fields: dict[str, Any]) -> None:
        """What could not be seen stays on record, though its group has gone."""
        known = self._lasting.get("blind_spots", [])
        news = [spot for spot in fields.get("blind_spots", ()) if spot not in known]
        self._lasting.update(fields, blind_spots=(known + news)[:MAX_BLIND_SPOTS])

    def _go_blind(self, error: Exception) -> None:
        detail = main_thread.clean(f"{type(error).__name__}: {error}"[:200])
        self._learn({"blind_spots": [{"kind": "KIND_UNREADABLE_TORCH", "detail": detail}]})

    def _change(self, **fields: Any) -> None:
        self._lasting.update(fields, progress=self._lasting["progress"] + 1)
        self._latest = {}
        self._write()

    def _write(self) -> None:
        self._beat += 1
        torch = sys.modules.get("torch")
        self._lasting["torch"] = torch and str(vars(torch).get("__version__", "importing"))
        record.write(self._fd, self._beat, {**self._lasting, **self._latest})

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        # A thread that is inside torch when the interpreter shuts down aborts the process.
        self._over = True
        self._ticking.acquire(timeout=5)
        with contextlib.suppress(Exception):
            self.finish(_uncaught())

    def _run(self) -> None:
        self._lasting["sentinel_thread"] = _thread.get_native_id()
        while not self._over:
            time.sleep(SECOND_LOOK_S if self._looks_again else TICK_S)
            # Caches are cold by now, so even contextlib's helpers would show in the cost.
            with self._ticking:
                try:
                    if not self._over:
                        self._wake()
                except Exception:
                    pass
                Witness.busy_until_ns = time.monotonic_ns()

    def _wake(self) -> None:
        if sample := Witness.sample:
            sample()
        Witness.busy_until_ns = math.inf
        try:
            self._tick()
            self._failures = 0
        except Exception as error:
            self._fail(error)
        if self._measures:
            self._measures.tick()

    def _fail(self, error: Exception) -> None:
        """The stack is all that is left, and the rank may be waiting in it for all one knows."""
        self._failures += 1
        if self._failures >= FAILURES_BEFORE_BLIND:
            self._go_blind(error)
        stack = main_thread.describe(main_thread.walk(sys._current_frames().get(self._main_ident)))
        self._latest = {"stack": stack, "call": {"opaque": True}}
        self._write()

    def _look_at_threads(self) -> dict[str, Any]:
        innermost = sys._current_frames()
        # With this frame in it there is a cycle, which keeps the script's tensors and groups alive.
        del innermost[_thread.get_ident()]
        frames, ident = main_thread.walk(innermost.get(self._main_ident)), self._main_ident
        awaited = []
        if threads.is_waiting_for_one(frames):
            stacks = threads.others(innermost)
            awaited = threads.awaited(frames, stacks)
            # A script that trains in a thread stands where that thread does.
            for thread in awaited if self._lasting.get("joining") else ():
                if main_thread.is_communicating(stacks[thread], self._lasting):
                    frames, ident, awaited = stacks[thread], thread.ident or 0, []
                    break
        in_backward = main_thread.is_in_backward(frames)
        if in_backward:
            frames += threads.in_autograd(innermost)
        position = [(frame.f_code, frame.f_lasti) for frame in frames]
        still, self._position = position == self._position, position
        fields = main_thread.observe(frames, still, self._lasting)
        fields["awaits_autograd"] = in_backward
        fields["awaited_threads"] = [thread.native_id for thread in awaited]
        if still and "call" in fields:
            stacks = {
                t: stack for t, stack in threads.others(innermost).items() if t.ident != ident
            }
            working = threads.at_work(stacks)
            fields.update(other_threads=bool(working), working_threads=working)
            # Before Python 3.12 each is a triple, and before 3.10 there is no such function.
            error = vars(sys).get("_current_exceptions", dict)().get(ident)
            fields.update(self._handling(error[1] if isinstance(error, tuple) else error))
        return fields

    def _handling(self, error: BaseException | None) -> dict[str, Any]:
        if not isinstance(error, Exception):
            return {}
        if self._handled[0] != id(error):
            self._handled = id(error), _describe_failure(error)
        return {"handling": self._handled[1]}

    def _tick(self) -> None:
        in_group, recorder = self._is_in_group(), self._recorder
        if not self._lasting.get("joining") and _is_initialized():
            raise LookupError("the rank has joined a process group by an unknown way")
        second_look, self._looks_again = self._looks_again, False
        lightly, self._ticks = self._ticks % LIGHT_TICKS > 0, self._ticks + 1
        stacks_wanted = os.access(self._want_stacks, os.F_OK)
        moved = in_group and recorder.poll(lightly and not stacks_wanted)
        if moved:
            self._lasting["progress"] += 1
            self._frozen_ticks, self._position = 0, None
            if not (self._latest or stacks_wanted or self._ticks % 2):
                return  # the last beat still holds, and writing is half of a tick's cost
        self._lasting["steps"] = GRAPHS.replays + (self._measures.steps if self._measures else 0)
        self._lasting["pace"] = self._measures and self._measures.pace()
        if moved and not stacks_wanted:
            if not lightly:
                self._learn(recorder.abilities())
            self._latest = {}
            self._write()
            return
        self._frozen_ticks += not second_look
        if in_group and self._frozen_ticks <= 1:
            self._learn(recorder.abilities())

        fields = self._look_at_threads()
        if GRAPHS.capturing:
            fields["still"] = False  # nothing that it enters now is run
        elif in_group:
            if recorder.needs_dump(fields.get("call", {})):
                self._dump_when_due(recorder, fields, second_look)
            fields.update(recorder.observe())
        self._latest = fields
        error = None if fields.get("interactive") else _uncaught()
        if error is not None:
            self.finish(error)
        self._write()

    def _dump_when_due(self, recorder: Recorder, fields: dict[str, Any], second_look: bool) -> None:
        now = time.monotonic()
        if second_look and fields["still"]:
            self._dumped_early_at = [*self._dumped_early_at[1:], now]
        elif self._frozen_ticks < TICKS_BEFORE_DUMP:
            # Until the entries are in, a wait would be taken for one that the recorder misses.
            fields["still"] = False
            first_look = self._frozen_ticks == 1 and not second_look
            self._looks_again = first_look and now - self._dumped_early_at[0] >= 60
            return
        self._latest = dict(fields, **recorder.observe(), dumping=recorder.nccl)
        self._latest["still"] &= bool(self._latest["collectives"])
        self._write()
        recorder.dump(fields.get("call", {}))
        self._learn(recorder.abilities())


def _is_initialized() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and vars(distributed).get("is_initialized", bool)())


def _uncaught() -> BaseException | None:
    """The exception that ended the script. Test runners and prompts set these variables too."""
    trace = getattr(sys, "last_traceback", None)
    if trace is None or trace.tb_frame.f_globals.get("__name__") not in ("__main__", "runpy"):
        return None
    return getattr(sys, "last_value", None) if trace.tb_frame.f_back is None else None


def _describe_failure(error: BaseException) -> dict[str, Any]:
    lines = traceback.format_exception(type(error), error, error.__traceback__)
    places = list(traceback.walk_tb(error.__traceback__))[-main_thread.MAX_FRAMES :]
    only = traceback.format_exception_only(type(error), error)
    # A syntax error begins with the place and ends with the message.
    message = only[-1] if isinstance(error, SyntaxError) else "".join(only)
    frames = [main_thread.frame_fields(frame, line) for frame, line in places]
    if isinstance(error, SyntaxError) and error.filename:
        frames.append({"file": main_thread.clean(error.filename), "line": error.lineno or 0})
    return {
        "message": main_thread.clean(message.strip()[:4000]),
        "traceback": main_thread.clean("".join(lines).rstrip()[-12000:]),
        "frames": frames,
    }
