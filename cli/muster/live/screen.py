"""`muster top` on a terminal: the keys, and redrawing."""

import contextlib
import os
import re
import select
import signal
import sys
import termios
import tty
from collections.abc import Iterator

import click

from muster.console.output import view
from muster.errors import MusterError
from muster.live.lab import Lab
from muster_analysis.report.terminal import top
from muster_analysis.report.terminal.cut_table import cut_line
from muster_proto.live_pb2 import LookResponse

REDRAW_S = 0.5

_KEY = re.compile(r"\x1b[\[O][0-9;]*.|.", re.DOTALL)
_MOVES = {
    **dict.fromkeys(("k", "\x1b[A", "\x1bOA"), -1),
    **dict.fromkeys(("j", "\x1b[B", "\x1bOB"), 1),
    "\x1b[5~": -10,
    "\x1b[6~": 10,
}
_OPEN, _BACK = ("\n", "\r", "\x1b[C", "\x1bOC"), ("\x1b", "\x7f", "\x1b[D", "\x1bOD")
# The other screen, with no cursor and no wrapping; and back.
_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"


class Screen:
    def __init__(self, lab: Lab, job_id: str) -> None:
        self._lab, self._look = lab, LookResponse()
        # What is shown: "lab", "gpus" or "job".
        self._page, self._selected, self._scrolled = "job" if job_id else "lab", job_id, 0

    def run(self) -> None:
        with _taking_over():
            while True:
                lines = "\x1b[K\n".join(self._frame(os.get_terminal_size().lines or 24))
                if os.environ.get("NO_COLOR"):  # but the selection must show
                    lines = re.sub(r"\x1b\[3\dm", "", lines)
                sys.stdout.write(f"\x1b[H{lines}\x1b[K")
                if select.select([0], [], [], REDRAW_S)[0]:
                    keys = _KEY.findall(os.read(0, 1024).decode(errors="replace"))
                    if not keys or "q" in keys:
                        return
                    for key in keys:
                        self._press(key)

    def _frame(self, rows: int) -> list[str]:
        here, lines, trouble = view(), list[str](), None
        if self._page == "job":
            try:
                lines = top.job_lines(self._lab.look_at(self._selected), here)
            except MusterError as error:
                trouble = error
        else:
            scene = self._lab.scene()
            self._look, trouble = scene.look, scene.trouble
            ids = [job.info.id for job in self._look.jobs]
            self._selected = self._selected if self._selected in ids else "".join(ids[:1])
            if self._page == "gpus":
                lines = top.gpu_lines(self._look, here)
            else:
                lines = top.overview(self._look, here, rows - 1, self._selected)
        self._scrolled = max(min(self._scrolled, len(lines) - rows + 1), 0)
        lines = lines[self._scrolled : self._scrolled + rows - 1]
        keys = (
            "↑↓ select · enter ranks · g all GPUs"
            if self._page == "lab"
            else "↑↓ scroll · esc back"
        )
        footer = (trouble.message, "bold red") if trouble else (f"{keys} · q quit", "dim")
        return [*lines, *[""] * (rows - 1 - len(lines)), cut_line(footer, here)]

    def _press(self, key: str) -> None:
        ids = [job.info.id for job in self._look.jobs]
        if self._page != "lab":
            self._scrolled += _MOVES.get(key, 0)
            if key in (*_BACK, "g"):
                self._page, self._scrolled = "lab", 0
        elif key == "g":
            self._page = "gpus"
        elif key in _OPEN and self._selected:
            self._page = "job"
        elif key in _MOVES and self._selected in ids:
            place = ids.index(self._selected) + _MOVES[key]
            self._selected = ids[min(max(place, 0), len(ids) - 1)]


@contextlib.contextmanager
def _taking_over() -> Iterator[None]:
    """The terminal is given back however this ends, and for as long as Ctrl-Z lasts."""
    before = termios.tcgetattr(0)

    def take() -> None:
        tty.setcbreak(0)
        sys.stdout.write(_ENTER)

    def give() -> None:
        with contextlib.suppress(termios.error, click.ClickException):  # it has hung up
            termios.tcsetattr(0, termios.TCSADRAIN, before)
            sys.stdout.write(_LEAVE)

    def suspend(*_: object) -> None:
        give()
        os.kill(os.getpid(), signal.SIGSTOP)
        take()

    signal.signal(signal.SIGTSTP, suspend)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    take()
    try:
        yield
    finally:
        give()
