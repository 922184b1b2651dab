"""Torch's own profiler, for a few steps. It must start and stop on the training thread."""

from __future__ import annotations

import _thread
import contextlib
import os
from typing import Any, Iterator

from ..graphs import GRAPHS
from ..main_thread import clean
from . import ScriptsProfiler, sampler

# Within an operator, only these say something more.
_WAITS = ("cudaStreamSynchronize", "cudaDeviceSynchronize", "cudaEventSynchronize")
MAX_NAMES = 2000
MAX_NAME = 200


def uses_graphs() -> bool:
    """With CUDA graphs, CUPTI cannot safely be torn down, and left up it slows every launch."""
    return bool(GRAPHS.captures or GRAPHS.capturing) or os.environ.get("TEARDOWN_CUPTI") == "0"


class Recorder:
    def __init__(self, torch: Any, kernels: bool) -> None:
        self._torch, self._kernels = torch, kernels
        device = {"use_device": "cuda"} if kernels else {}
        self._profiler = torch.autograd.profiler.profile(use_kineto=True, **device)
        self.is_on = False
        self.steps_us: list[int] = []

    def start(self) -> None:
        with self._calling_torch():
            self._profiler.__enter__()
        self.is_on, self.steps_us = True, [sampler.now_us()]

    def stop(self) -> None:
        if self.is_on:
            self.is_on = False
            # Or it would synchronise the GPU, and so wait for whatever a peer has yet to send.
            self._profiler.use_device = self._profiler.use_cuda = None
            with self._calling_torch():
                self._profiler.__exit__(None, None, None)

    @contextlib.contextmanager
    def _calling_torch(self) -> Iterator[None]:
        wanted = {"KINETO_LOG_LEVEL": "6"}  # or it writes to the job's standard error
        if self._kernels:
            wanted["TEARDOWN_CUPTI"] = "1"
        added = {name: value for name, value in wanted.items() if name not in os.environ}
        os.environ.update(added)
        ScriptsProfiler.exempt = _thread.get_ident()
        try:
            yield
        finally:
            ScriptsProfiler.exempt = 0
            for name in added:
                del os.environ[name]

    def describe(self, max_events: int) -> dict[str, Any]:
        """The fields of Operations in profile.proto. Any thread may ask, once it has stopped."""
        # The first step pays for the profiler's start, and on a GPU the last has not yet run.
        steps = self.steps_us[len(self.steps_us) > 2 :]
        steps = steps[:-1] if self._kernels and len(steps) > 2 else steps
        origin, end = steps[0] * 1000, steps[-1] * 1000
        events = [event for event in self._events() if origin <= event[0] < end]
        if len(events) > max_events:
            end = events[max_events][0]
            whole = [at for at in steps if at * 1000 <= end]
            if len(whole) < 2:
                raise OverflowError(f"one step has more than {max_events} of them")
            steps, events = whole, [event for event in events if event[0] < whole[-1] * 1000]
        names: dict[str, int] = {}
        for _, _, _, name in events:
            names.setdefault(name if len(names) < MAX_NAMES else "other", len(names))
        return {
            "steps_us": steps,
            "names": [clean(name[:MAX_NAME]) for name in names],
            "name": [names.get(event[3], len(names) - 1) for event in events],
            "lane": [event[2] for event in events],
            "start_ns": [event[0] - origin for event in events],
            "duration_ns": [min(-event[1], steps[-1] * 1000 - event[0]) for event in events],
        }

    def first_step(self) -> list[Any]:
        """Its events, as torch gives them. With only one step, `describe` has no later ones."""
        end = self.steps_us[1] * 1000 if len(self.steps_us) > 2 else 0
        return [one for one in self._profiler.kineto_results.events() if one.start_ns() < end]

    def _events(self) -> Iterator[tuple[int, int, int, str]]:
        """The start, minus the duration, the lane and the name, so that the outer sort first."""
        cpu, events = self._torch.autograd.DeviceType.CPU, []
        lanes: dict[bool, dict[int, int]] = {False: {}, True: {}}
        for event in self._profiler.kineto_results.events():
            on_gpu = event.device_type() != cpu
            # On a GPU's stream, an annotation only spans the kernels that were launched under it.
            if not (on_gpu and event.is_user_annotation()):
                known = lanes[on_gpu]
                lane = known.setdefault(event.device_resource_id(), len(known))
                lane = -1 - lane if on_gpu else lane
                events.append((event.start_ns(), -event.duration_ns(), lane, event.name()))
        busy_until: dict[int, int] = {}
        for start, less, lane, name in sorted(events):
            if start >= busy_until.get(lane, 0) or name in _WAITS:
                yield start, less, lane, name
                if name.startswith("aten::"):
                    busy_until[lane] = start - less
