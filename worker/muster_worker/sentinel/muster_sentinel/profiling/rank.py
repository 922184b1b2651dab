"""Recording a rank.

First its stack is sampled, and nothing else disturbs it: the thread's time is taken from these
steps. Two more steps are inspected for their memory and their reads of tensors, and then a few run
under torch's profiler, the first with its lines traced. Those tools are worked from the audit's
hooks, on the training thread.
"""

from __future__ import annotations

import atexit
import contextlib
import enum
import json
import os
import sys
import threading
import time
from typing import Any, Iterator

from .. import NO_AUDIT
from ..audit import hooks
from ..audit.optimizers import parameters_of
from ..graphs import GRAPHS
from ..main_thread import clean
from . import (
    BEGUN_SUFFIX,
    LOOK_S,
    RECORDING_SUFFIX,
    Order,
    ScriptsProfiler,
    Witness,
    operators,
    sampler,
    window,
)
from .interrupting import interrupt_main_thread, is_outside_torch
from .memory import Memory
from .origins import Origins
from .pauses import Pauses, compilations
from .reads import Reads
from .waits import TrainingThread

INSPECTED_STEPS = 2
# Under torch's profiler: about this long, within these numbers of steps.
RECORDED_US, FEWEST_RECORDED, MOST_RECORDED = 200_000, 2, 6
EXIT_S = 3.0
ANOMALOUS_SAMPLES = 3

_COMPILER = ("/_dynamo/convert_frame.py", "/_functorch/", "/_inductor/")
_OWN_PROFILER = "the script's own profiler is active"
_CAPTURE = "a CUDA graph is being captured"


class Phase(enum.Enum):
    SAMPLING = enum.auto()
    INSPECTING = enum.auto()
    RECORDING = enum.auto()
    OVER = enum.auto()


_current: Session | None = None


def record(order: Order) -> None:
    global _current
    stem, torch = f"{order.stem}.{os.getpid()}", sys.modules.get("torch")
    open(stem + BEGUN_SUFFIX, "xb").close()
    if reason := _reason_to_decline(torch):
        _save(stem, {"declined": reason})
        return
    session = _current = Session(torch, order)
    try:
        _save(stem, session.run())
    except Exception as error:
        _save(stem, {"declined": f"the profile failed: {_words(error)}"})
    finally:
        session.saved.set()
        session.close()
        _current = None


def _reason_to_decline(torch: Any) -> str:
    if not hasattr(torch, "compiled_with_cxx11_abi") or torch.__spec__._initializing:
        return "torch is not imported yet"
    return _OWN_PROFILER if ScriptsProfiler.is_active else _CAPTURE if GRAPHS.capturing else ""


def _save(stem: str, fields: dict[str, Any]) -> None:
    with open(stem + ".part", "x") as file:
        file.write(json.dumps(fields, separators=(",", ":")))
    os.rename(stem + ".part", stem + RECORDING_SUFFIX)


def _words(error: Exception) -> str:
    return clean(f"{type(error).__name__}: {error}"[:200])


class Session:
    def __init__(self, torch: Any, order: Order) -> None:
        self.saved = threading.Event()
        self._torch, self._order, self._phase = torch, order, Phase.SAMPLING
        self._training, self._timeline = TrainingThread(), sampler.Timeline()
        self._pauses, self._memory, self._reads = Pauses(), Memory(torch), Reads(torch)
        self._recorder: operators.Recorder | None = None
        self._origins: Origins | None = None
        self._fields: dict[str, Any] = {}
        self._omissions: dict[str, str] = {}
        self._steps_us: list[int] = []
        self._anomalous = 0
        self._step, self._stepped_us, self._steps_left = hooks.steps(), sampler.now_us(), 0
        self._period = window.period_of(hooks.audit.latest_pauses() if hooks.audit else ())
        # Held by the training thread while it works the tools.
        self._working = threading.RLock()

    # On the sampler's thread.

    def run(self) -> dict[str, Any]:
        """The fields of RankRecording in profile.proto."""
        hooks.profile = self
        ScriptsProfiler.make_way = lambda: self._make_way(_OWN_PROFILER)
        GRAPHS.before_capture = lambda: self._make_way(_CAPTURE)
        cpu = time.pthread_getcpuclockid(self._training.thread.ident or 0)
        cpu_before = time.clock_gettime_ns(cpu)
        order, goes_on = self._order, self._goes_on
        sampler.Sampler(self._timeline, lambda: self._training.thread, self._look).run(
            lambda: goes_on() and order.is_rung_for(), lambda: goes_on() and order.is_latest()
        )
        with self._working:
            self._end_sampling()
            self._phase, self._reads.is_wanted = Phase.OVER, False
        if NO_AUDIT in os.environ:
            self._omit("steps, loader workers, operators and memory", "--no-audit has no hooks")
        if self._period and len(self._steps_us) <= self._period.steps:
            steps, seconds = self._period.steps, self._period.pause_us / 1e6
            why = f"--steps {steps} gives it its true share"
            self._omit(f"a pause of {seconds:.1f} s every {steps} steps", why)
        recorder = self._recorder
        if recorder and not recorder.is_on and len(recorder.steps_us) > 1:
            with self._trying("operators"):
                self._fields["operations"] = recorder.describe(self._order.max_events)
                if self._origins:
                    self._fields["backward_origins"] = self._origins.describe(recorder.first_step())
        elif len(self._steps_us) > 1:
            self._omit("operators", "the job took no more steps")
        return dict(
            self._fields,
            training=self._timeline.take(),
            steps_us=self._steps_us,
            stood_still=time.clock_gettime_ns(cpu) == cpu_before,
            detects_anomalies=self._anomalous >= ANOMALOUS_SAMPLES,
            memory=self._memory.describe(),
            reads=self._reads.describe(),
            omissions=[f"{what}: {why}" for what, why in self._omissions.items()],
        )

    def _look(self, caught: Any) -> Any:
        frames, wait = self._training.look(caught)
        # It may be on for only part of each step. torch.compile turns it on for itself.
        if self._anomalous < ANOMALOUS_SAMPLES and self._torch.is_anomaly_enabled():
            files = [frame.f_code.co_filename for frame in frames]
            self._anomalous += not any(part in file for file in files for part in _COMPILER)
        return frames, wait

    def _goes_on(self) -> bool:
        patience = window.patience_us(self._step > 0, self._order.steps)
        if self._phase != Phase.SAMPLING:
            patience = window.STEPLESS_US + 10 * self._usual_step_us()
        elif self._period and self._period.lasts_us <= window.LONGEST_PERIOD_US:
            patience = max(patience, 2 * self._period.pause_us)
        silent = sampler.now_us() - self._stepped_us > patience
        return self._phase != Phase.OVER and not silent

    def close(self) -> None:
        """Torch's profiler must not go on collecting, even if there is never another step."""
        self._phase, self._reads.is_wanted = Phase.OVER, False
        self._pauses.close()
        self._stop_tracing()
        while self._recorder and self._recorder.is_on and self._training.thread.is_alive():
            time.sleep(4 * LOOK_S)
            if self._training.thread is threading.main_thread():
                interrupt_main_thread()
        self._let_go()

    def _let_go(self) -> None:
        hooks.profile = Witness.sample = ScriptsProfiler.make_way = GRAPHS.before_capture = None

    # On the training thread.

    def stepped(self, optimizer: Any) -> None:
        now, step = sampler.now_us(), hooks.steps()
        with self._working:
            if self._phase == Phase.INSPECTING:
                with self._trying("memory"):
                    self._memory.stepped(optimizer)
            if step != self._step and not GRAPHS.capturing:
                self._step, self._stepped_us = step, now
                self._advance(optimizer, now)

    def _advance(self, optimizer: Any, now: int) -> None:
        self._steps_left -= 1
        self._stop_tracing()
        if self._phase == Phase.SAMPLING:
            if not self._steps_us:
                self._meet(optimizer)
            self._steps_us.append(now)
            if window.has_enough(self._steps_us, self._order.steps, self._period):
                self._end_sampling()
                self._phase, self._steps_left = Phase.INSPECTING, INSPECTED_STEPS
                self._reads.start()
        elif self._phase == Phase.INSPECTING:
            self._reads.step_ended()
            if not self._steps_left:
                self._reads.stop()
                self._start_recorder()
        elif self._phase == Phase.RECORDING and self._recorder:
            if self._recorder.is_on:
                self._recorder.steps_us.append(now)
            if not self._steps_left or (
                len(self._recorder.steps_us) > 1 and not self._recorder.is_on
            ):
                self.stop()
            elif not self._recorder.is_on:  # a fork stopped it within its first step
                self._start_recorder(self._steps_left)
        else:
            self.stop()

    def _meet(self, optimizer: Any) -> None:
        self._training.thread = threading.current_thread()
        gpu = next((one.device for one in parameters_of(optimizer) if one.is_cuda), None)
        if gpu is not None:
            self._training.on_gpu = True
            with self._trying("the kind of GPU"):
                self._fields["gpu_generation"] = self._torch.cuda.get_device_capability(gpu)[0]

    def _start_recorder(self, steps: int = 0) -> None:
        self._phase = Phase.RECORDING
        kernels = self._training.on_gpu and not operators.uses_graphs()
        if self._training.on_gpu and not kernels:
            self._omit("kernels", "with CUDA graphs, tracing them would slow the job for good")
        fitting = RECORDED_US // self._usual_step_us()
        self._steps_left = steps or min(max(fitting, FEWEST_RECORDED + kernels), MOST_RECORDED)
        if ScriptsProfiler.is_active or self._torch.autograd._profiler_enabled():
            self._omit("operators", _OWN_PROFILER)
        elif "operators" not in self._omissions:
            with self._trying("operators"):
                self._recorder = operators.Recorder(self._torch, kernels)
                self._recorder.start()
                self._stepped_us = sampler.now_us()  # CUPTI takes seconds to start
        if "operators" in self._omissions:
            self._phase = Phase.OVER
        # A compiled graph is one node, of no line. Older Pythons keep a traced function's tensors.
        elif not compilations() and sys.version_info >= (3, 11):
            with self._trying("the backward pass's lines"):
                self._origins = Origins(self._torch)
                self._origins.start()

    def _stop_tracing(self) -> None:
        if self._origins:
            self._origins.stop()

    def backward_begins(self, args: tuple[Any, ...]) -> None:
        if self._phase == Phase.INSPECTING and args and self._steps_left == 1:
            with self._trying("activations"):
                self._memory.backward_begins(args[0])

    def read(self, call: tuple[Any, Any]) -> None:
        with self._trying("reads of tensors"):
            self._reads.note(*call)

    def interrupted(self, frame: Any) -> None:
        if self._phase == Phase.OVER and is_outside_torch(frame):
            self.stop()

    def stop(self) -> None:
        with self._working:
            self.stop_recorder()
            self._reads.stop()
            self._stop_tracing()
            self._phase = Phase.OVER

    def stop_recorder(self) -> None:
        if self._recorder and threading.current_thread() is self._training.thread:
            with self._working, self._trying("operators"):
                self._recorder.stop()

    def _make_way(self, reason: str) -> None:
        self._omit("operators", reason)
        if self._phase != Phase.SAMPLING:
            self.stop()
        elif reason == _OWN_PROFILER:  # it would distort the lines
            self._end_sampling()
            self._phase = Phase.OVER

    def forget(self) -> None:
        """In a forked child."""
        self._pauses.close()
        self._reads.stop()
        self._stop_tracing()
        self._let_go()

    # On either.

    def _end_sampling(self) -> None:
        if "sampled_until_us" not in self._fields:
            self._fields["sampled_until_us"] = sampler.now_us()
            self._pauses.close()
            with self._trying("pauses"):
                self._fields.update(self._pauses.describe())

    def _usual_step_us(self) -> int:
        steps = self._steps_us
        return max((steps[-1] - steps[0]) // (len(steps) - 1), 1) if len(steps) > 1 else 1

    def _omit(self, what: str, why: str) -> None:
        self._omissions.setdefault(what, why)

    @contextlib.contextmanager
    def _trying(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._omit(what, _words(error))


def _before_fork() -> None:
    """A loader worker would inherit torch's profiler, and collect events for ever."""
    if _current:
        _current.stop_recorder()


def _after_fork() -> None:
    global _current
    if _current:
        _current.forget()
    _current = None


def _at_exit() -> None:
    """A job that ends while it is profiled still answers."""
    if session := _current:
        session.stop()
        session.saved.wait(EXIT_S)


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
atexit.register(_at_exit)
