"""Telling a job's owner of its first warning and of its end.

The URLs never enter the job's record. Each is stored here with what it has been told, until it
has been told all. An event only prompts a look at the report, so after a restart one look at each
job finds whatever is still owed.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from muster_analysis.report import notices
from muster_analysis.report.notices import Notice
from muster_coordinator.notices.allow_list import AllowList
from muster_coordinator.notices.delivery import WHY, Courier
from muster_coordinator.notices.sender import Outcome
from muster_coordinator.scheduling.admission import NotFound, Refused
from muster_coordinator.storage.store import Store, StoreError
from muster_proto import job_pb2, specs
from muster_proto.event_pb2 import Event
from muster_proto.finding_pb2 import Finding
from muster_proto.job_pb2 import JobSpec, Report

# The end waits this long for the warning, so that they arrive in order if the service works.
ORDER_S = 3.0

log = logging.getLogger("muster")


@dataclass
class _Recipient:
    job_id: str
    url: str = field(repr=False)
    # The occasions whose notice was sent or given up.
    told: set[str]
    sending: dict[str, "asyncio.Task[None]"] = field(default_factory=dict)


class JobNotices:
    def __init__(
        self,
        store: Store,
        courier: Courier,
        allowed: AllowList | None,
        report_of: Callable[[str], Report],
        add_note: Callable[[str, Finding], None],
    ) -> None:
        """With no list all is allowed, as for a `muster run`, which sends as its own user."""
        self._store, self._courier, self._allowed = store, courier, allowed
        self._report_of, self._add_note = report_of, add_note
        self._recipients: dict[str, list[_Recipient]] = {}
        # Called when a URL has been deleted from the store.
        self.on_erased: Callable[[], None] = lambda: None

    def resume(self) -> None:
        for job_id, url, told in self._store.rows("SELECT job, url, told FROM recipients"):
            recipient = _Recipient(job_id, url, set(told.split()))
            self._recipients.setdefault(job_id, []).append(recipient)
        for job_id in list(self._recipients):
            self._look(job_id)

    def take_urls(self, spec: JobSpec) -> tuple[list[str], list[Finding]]:
        """Out of a new job's spec. Raises Refused, but of a default only makes a note."""
        try:
            given = specs.checked_notice_urls(spec.notify)
        except ValueError as error:
            raise Refused(f"--notify: {error}") from error
        spec.ClearField("notify")
        urls, notes = [], []
        for url in given:
            try:
                self._destinations(url)
                urls.append(url)
            except Refused as error:
                if not spec.notify_is_default:
                    raise Refused(f"--notify: {error}") from error
                notes.append(notices.not_sent("default", specs.notice_service(url), str(error)))
        return (urls, notes) if spec.purpose == job_pb2.PURPOSE_RUN else ([], [])

    def subscribe(self, job_id: str, urls: list[str], notes: list[Finding]) -> None:
        """A submission that is repeated changes nothing."""
        for note in notes:
            self._note(job_id, note)
        if urls and job_id not in self._recipients:
            self._recipients[job_id] = [_Recipient(job_id, url, set()) for url in urls]
            for recipient in self._recipients[job_id]:
                self._save(recipient)
            self._look(job_id)

    def hear(self, event: Event) -> None:
        if event.job_id in self._recipients:
            self._look(event.job_id)

    async def finish(self, within_s: float) -> list[Finding]:
        """For a coordinator that will not start again. Returns the notes of what was not sent."""
        job_ids = list(self._recipients)
        if tasks := self._tasks():
            await asyncio.wait(tasks, timeout=within_s)
        await self.close()
        for recipient in [r for each in self._recipients.values() for r in each]:
            for occasion in sorted(recipient.sending.keys() - recipient.told):
                self._give_up(recipient, occasion, Outcome.TIMED_OUT)
        found = (f for job_id in job_ids for f in self._report_of(job_id).findings)
        return [note for note in found if note.code == notices.NOT_SENT]

    async def close(self) -> None:
        """What is unsent stays in the store."""
        for task in (tasks := self._tasks()):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _tasks(self) -> list["asyncio.Task[None]"]:
        return [t for each in self._recipients.values() for r in each for t in r.sending.values()]

    def _destinations(self, url: str) -> set[tuple[str, int]] | None:
        return self._allowed.destinations(url) if self._allowed else None

    def _look(self, job_id: str) -> None:
        try:
            report = self._report_of(job_id)
        except NotFound:  # its history has been dropped
            for recipient in list(self._recipients[job_id]):
                self._erase(recipient)
            return
        except StoreError as error:
            log.error("job %s: its notices wait for the next start: %s", job_id, error)
            return
        due = notices.of_job(report)
        for recipient in self._recipients[job_id]:
            for occasion, notice in due.items():
                if occasion not in recipient.told and occasion not in recipient.sending:
                    sending = self._send(recipient, occasion, notice, report.job.owner)
                    recipient.sending[occasion] = asyncio.create_task(sending)

    async def _send(self, recipient: _Recipient, occasion: str, notice: Notice, owner: str) -> None:
        if occasion == notices.END and (warning := recipient.sending.get(notices.FIRST_WARNING)):
            await asyncio.wait([warning], timeout=ORDER_S)
        try:
            only = self._destinations(recipient.url)  # a restart may have changed the list
            outcome = await self._courier.deliver(notice, recipient.url, owner, only)
        except Refused:
            outcome = Outcome.FORBIDDEN
        if outcome != Outcome.SENT:
            self._give_up(recipient, occasion, outcome)
        recipient.told.add(occasion)
        if notices.END in recipient.told and recipient.told.issuperset(recipient.sending):
            self._erase(recipient)
        else:
            self._save(recipient)

    def _give_up(self, recipient: _Recipient, occasion: str, outcome: Outcome) -> None:
        service = specs.notice_service(recipient.url)
        self._note(recipient.job_id, notices.not_sent(occasion, service, WHY[outcome]))

    def _note(self, job_id: str, note: Finding) -> None:
        log.info("job %s: %s", job_id, note.summary)
        try:
            self._add_note(job_id, note)
        except (NotFound, StoreError) as error:
            log.error("job %s: that could not be noted in its report: %s", job_id, error)

    def _save(self, recipient: _Recipient) -> None:
        insert = "INSERT OR REPLACE INTO recipients VALUES (?, ?, ?)"
        self._write(insert, recipient.job_id, recipient.url, " ".join(recipient.told))

    def _erase(self, recipient: _Recipient) -> None:
        self._recipients[recipient.job_id].remove(recipient)
        if not self._recipients[recipient.job_id]:
            del self._recipients[recipient.job_id]
        delete = "DELETE FROM recipients WHERE job = ? AND url = ?"
        self._write(delete, recipient.job_id, recipient.url)
        self.on_erased()

    def _write(self, query: str, job_id: str, *values: str) -> None:
        try:
            self._store.rows(query, job_id, *values)
        except StoreError as error:
            log.error("job %s: a restart may lose or repeat its notices: %s", job_id, error)
