"""A job's output: followed, by rank, and searched."""

from collections.abc import Iterator

from muster.dashboard.log_window import LogWindow
from muster.dashboard.page import Content, Download, Page
from muster.errors import BadInput
from muster.live.lab import Lab
from muster.runs import lookup
from muster_analysis.live import words
from muster_worker.shim.logfile import Chunk

# A page opens as fast however much came before this.
TAIL_BYTES = 256 << 10
# A rank with fewer lines than this in the tail is looked for from the start.
FEW_LINES = 50


class LogsPage(Page):
    path, template = "/jobs/{name}/logs", "logs.html"
    _job: lookup.Job | None = None

    def content(self) -> Content:
        info = self.lab.look_at(self.name).info
        wanted, rank = self.query.get("q", "")[:200], self.query.get("rank", "").strip()
        if rank and not (rank.isdecimal() and len(rank) < 9):
            raise BadInput(f"'{rank[:40]}' is not a rank's number")
        only = int(rank) if rank else None
        if self._job is None:
            self._open(wanted, only)
        else:
            self._read(self._job, only, 0 if wanted or rank else TAIL_BYTES)
        values = {"job": info, "window": self._window, "wanted": wanted, "rank": rank}
        return Content(f"Logs of {words.title_of(info)}", values)

    def _open(self, wanted: str, rank: int | None) -> None:
        for tail_bytes in (0,) if wanted else (TAIL_BYTES, 0):
            job, self._window = self.lab.job(self.name), LogWindow(wanted)
            self._read(job, rank, tail_bytes)
            if rank is None or not self._window.is_cut or len(self._window.lines) >= FEW_LINES:
                break
        self._job = job

    def _read(self, job: lookup.Job, rank: int | None, tail_bytes: int) -> None:
        if tail_bytes and job.skip_to_tail(tail_bytes):
            self._window.skipped()
        for chunk in job.logs(False, rank):
            self._window.add(chunk)


class WholeLog(Download):
    path, media_type = "/jobs/{name}/output.txt", "text/plain"

    def open(self, lab: Lab, name: str) -> tuple[str, Iterator[bytes]]:
        job_id = lab.look_at(name).info.id
        return f"muster-{job_id}.txt", _batches(lab.job(job_id).logs(False, None))


def _batches(chunks: Iterator[Chunk]) -> Iterator[bytes]:
    """Each is fetched by a thread and sent by another, which is slow for a line at a time."""
    batch = bytearray()
    for chunk in chunks:
        batch += chunk.data
        if len(batch) >= TAIL_BYTES:
            yield bytes(batch)
            batch.clear()
    yield bytes(batch)
