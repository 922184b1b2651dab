"""The list of jobs."""

import contextlib
import time

from muster.dashboard.page import Content, Page
from muster.errors import BadInput, MusterError
from muster_proto import specs
from muster_proto.contract_json import word
from muster_proto.job_pb2 import JobInfo, JobState
from muster_proto.live_pb2 import SearchRequest
from muster_proto.util import text

PAGE_JOBS = 50
SEARCH_S = 2.0

_STATES = {word(JobState, state): [state] for state in JobState.values() if state}
_STATES["ended"] = list(specs.EXIT_CODES)


class JobsPage(Page):
    path, template, tab = "/jobs", "jobs.html", "Jobs"
    _found: tuple[list[JobInfo], MusterError | None]
    _search_due = 0.0

    def content(self) -> Content:
        wanted = {key: self.query.get(key, "").strip()[:200] for key in ("user", "state", "name")}
        if time.monotonic() >= self._search_due:
            found = self.lab.search(self._request(**wanted))
            # Through an outage, the list stays as it was.
            self._found = (self._found[0], found[1]) if found[1] and self._search_due else found
            self._search_due = time.monotonic() + SEARCH_S
        (jobs, trouble), scene = self._found, self.lab.scene(nodes=False)
        values = {
            "wanted": wanted,
            "states": _STATES,
            "jobs": jobs[:PAGE_JOBS],
            "older": repr(jobs[PAGE_JOBS - 1].submitted_at) if jobs[PAGE_JOBS:] else "",
            "is_first": "before" not in self.query,
            "live": {job.info.id: job for job in scene.look.jobs},
            "has_cluster": self.lab.cluster is not None,
        }
        return Content("Jobs", values, scene.trouble or trouble)

    def _request(self, user: str, state: str, name: str) -> SearchRequest:
        if state and state not in _STATES:
            raise BadInput(f"'{state}' is none of the states: {', '.join(_STATES)}")
        request = SearchRequest(
            owner=text.printable(user),
            states=_STATES.get(state),
            name=text.printable(name),
            limit=PAGE_JOBS + 1,
        )
        with contextlib.suppress(ValueError):
            request.before = float(self.query.get("before", ""))
        return request
