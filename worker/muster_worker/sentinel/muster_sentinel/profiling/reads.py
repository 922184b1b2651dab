"""Finding the lines that read a tensor's value, which on a GPU makes the host wait."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import Any

from ..audit import hooks, places

_NATIVE = {"item", "cpu", "tolist", "nonzero", "_cuda_synchronize"}
_PRINTING = {"__repr__", "__format__"}
_SENTINEL = os.path.dirname(os.path.dirname(__file__))
MAX_SITES = 32


class Reads:
    """Sees each call of the thread that starts it, which makes Python code several times slower."""

    def __init__(self, torch: Any) -> None:
        self._tensor = torch.Tensor
        self._steps: list[dict[tuple[str, int], tuple[str, bool]]] = [{}]
        # Any thread may clear it.
        self.is_wanted = True

    def start(self) -> None:
        if sys.getprofile() is None:
            hooks.skip_frame(Reads._called.__code__)
            sys.setprofile(self._called)

    def step_ended(self) -> None:
        self._steps.append({})

    def stop(self) -> None:
        self.is_wanted = False
        if sys.getprofile() == self._called:
            sys.setprofile(None)

    def _called(self, frame: FrameType, event: str, function: Any) -> None:
        if not self.is_wanted:
            sys.setprofile(None)
        elif event == "c_call":
            if getattr(function, "__name__", "") in _NATIVE:
                hooks.tell_profile("read", (frame, function))
        elif event == "call" and frame.f_code.co_name in _PRINTING:
            hooks.tell_profile("read", (frame, None))

    def note(self, frame: FrameType, function: Any) -> None:
        file = frame.f_code.co_filename
        if function is None:
            call = "print"
            tensor = frame.f_locals.get("self") if file.endswith("/torch/_tensor.py") else None
        else:
            call, tensor = function.__name__.split("_")[-1], getattr(function, "__self__", None)
        from_gpu = call == "synchronize" or (isinstance(tensor, self._tensor) and tensor.is_cuda)
        if not (from_gpu or isinstance(tensor, self._tensor)) or file.startswith(_SENTINEL):
            return
        # On the CPU, torch's own reads are of counters and seeds, which would never be on a GPU.
        if not from_gpu and function is not None and not places.is_users(file):
            return
        step, place = self._steps[-1], places.user_place_in(frame)
        if len(step) < MAX_SITES and (place not in step or from_gpu > step[place][1]):
            step[place] = call, from_gpu

    def describe(self) -> list[dict[str, Any]]:
        """Those that every whole step made."""
        first, *rest = self._steps[:-1] or [{}]
        return [
            {"at": places.describe(place), "call": call, "from_gpu": from_gpu}
            for place, (call, from_gpu) in first.items()
            if rest and all(place in step for step in rest)
        ]
