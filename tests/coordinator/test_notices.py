"""What is due, where it may go, and what happens when it cannot be sent."""

import asyncio
import socket

import pytest

from inbox import SECRET, Inbox
from machines import machine
from muster_analysis.findings import ERROR, WARNING, finding
from muster_analysis.report import notices
from muster_coordinator import lifecycle
from muster_coordinator.notices.allow_list import AllowList
from muster_coordinator.notices.delivery import Courier
from muster_coordinator.notices.sender import Outcome
from muster_coordinator.scheduling.admission import Refused
from muster_proto import event_pb2, job_pb2
from muster_proto.job_pb2 import Report
from muster_proto.state_pb2 import Node, NodeRules

NOTICE = notices.Notice("title", "body", "info")
# Only read, and never called.
ALLOWED = AllowList(
    ["slack", "ntfys://ntfy.example", "JSON://hooks.example:8080/", "mailto://[::1]"]
)


def report(*findings, ended=None, attempts=1):
    """Finding N came at time N, and the job ended at time `ended`."""
    state = job_pb2.JOB_STATE_HUNG if ended else job_pb2.JOB_STATE_RUNNING
    kind = event_pb2.EVENT_KIND_JOB_FINDING
    return Report(
        job={"id": "7", "name": "a\nb", "state": state, "ended_at": ended, "cause": "rank-stuck"},
        attempts=[{"number": n + 1} for n in range(attempts)],
        findings=findings,
        events=[{"kind": kind, "at": n + 1, "codes": [f.code]} for n, f in enumerate(findings)],
    )


def test_a_warning_is_due_only_for_what_the_job_outlived():
    stuck = finding("rank-stuck", ERROR, attempt=1)
    nan, slow = (finding(code, WARNING, attempt=1) for code in ("loss-not-finite", "input-bound"))
    assert notices.of_job(report(stuck)) == {}
    assert list(notices.of_job(report(stuck, ended=5))) == ["end"]
    assert "rank-stuck" in notices.of_job(report(stuck, attempts=2))["warning"].title
    assert "loss-not-finite" in notices.of_job(report(nan, slow))["warning"].title
    assert list(notices.of_job(report(nan, ended=5))) == ["warning", "end"]
    ((occasion, together),) = notices.of_job(report(nan, ended=1)).items()
    assert (occasion, "Warnings: loss-not-finite." in together.body) == ("end", True)


def test_the_end_gives_verdict_cause_place_and_remedy_in_a_chat_messages_length():
    sites = [{"rank": 0, "file": "victim.py", "line": 1}, {"rank": 1, "file": "t.py", "line": 41}]
    stuck = finding("rank-stuck", ERROR, "x" * 9000, ranks=[1], sites=sites, attempt=1)
    title, body, kind = notices.of_job(report(stuck, ended=5))["end"]
    assert title.startswith(r"Muster: job 7 (a\nb) hung") and kind == "failure"
    assert "Cause (rank-stuck): Xxx" in body and "Rank 1: t.py:41" in body
    assert f"Remedy: {stuck.remedy}" in body and len(body) < 2000


def test_many_troubles_make_one_short_notice_and_drained_ones_none():
    nodes = [Node(name=f"n{number}", machine=machine(2)) for number in range(200)]
    nodes[0].drained = "by ann"
    nodes[1].machine.gpus[0].quarantine = nodes[1].machine.gpus[1].quarantine = "it hung"
    nodes[1].drained_gpus[0] = "by ann"
    title, body, _ = notices.of_nodes(notices.troubles(nodes, [node.name for node in nodes]))
    assert title == "Muster: 199 lost nodes and 1 quarantined GPU"
    assert "muster resume n1:1" in body and "n0" not in body and len(body) < 2000


@pytest.mark.parametrize(
    ("url", "destinations"),
    [
        ("slack://a/b/c/#runs?footer=no", {("hooks.slack.com", 443), ("slack.com", 443)}),
        ("https://hooks.slack.com/services/a/b/c", {("hooks.slack.com", 443), ("slack.com", 443)}),
        ("ntfys://ann:pw@NTFY.example/runs?priority=high", {("ntfy.example", 443)}),
        ("json://hooks.example:8080/x?+Authorization=Bearer%20x", {("hooks.example", 8080)}),
        ("mailto://[::1]?from=a@example.org&to=b@example.org", {("::1", 25)}),
    ],
)
def test_an_allowed_url_may_call_its_own_service_alone(url, destinations):
    assert ALLOWED.destinations(url) == destinations
    with pytest.raises(Refused, match="--notify-allow"):
        AllowList([]).destinations(url)


@pytest.mark.parametrize(
    "url",
    [
        "discord://{}/x",
        "syslog://{}",
        "dbus://{}",
        "ntfy://ntfy.example/{}",
        "ntfys://ntfy.example:8443/{}",
        "ntfys://ntfy.example.other.example/{}",
        "ntfys://ntfy.example@other.example/{}",
        "ntfys://ntfy.example#@other.example/{}",
        "ntfys://ntfy.example:{}/x",
        "json://hooks.example/{}",
        "https://hooks.example:8080/{}",
        "slack://a/b/c?template={}.json",
        "slack://a/b/c?footer=no;%74emplate={}.json",
        "ntfys://ntfy.example/x?attach={}",
        "json://hooks.example:8080/{}?redirect=yes",
        "json://hooks.example:8080/{}?port=81",
        "json://hooks.example:8080/{}?+Host=other.example",
        "mailto://[::1]?smtp=other.example&to={}",
        "mailto://[::1]?pgppub={}",
    ],
)
def test_other_services_hosts_ports_and_options_are_refused_unquoted(url):
    with pytest.raises(Refused) as refusal:
        ALLOWED.destinations(url.format(SECRET))
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize(
    "entry", ["json", "*", "syslog://h", "slack://h", "json://h/path", "json://u:p@h", "json://h:0"]
)
def test_an_entry_that_names_no_one_destination_is_refused(entry):
    with pytest.raises(ValueError, match="SERVICE://HOST"):
        AllowList([entry])


def test_no_job_holds_a_url_however_it_was_submitted():
    spec = job_pb2.JobSpec(notify=[f"json://hooks.example/{SECRET}"])
    job = lifecycle.create(job_pb2.JobInfo(), "uid", spec, NodeRules(), 1)
    assert SECRET.encode() not in job.SerializeToString()


def deliver(url, only=None, tries=1):
    return asyncio.run(Courier(tries).deliver(NOTICE, url, "ann", only))


def test_the_sender_calls_only_what_it_is_given_and_follows_no_redirect(inbox):
    only = [("127.0.0.1", inbox.server_port)]
    with Inbox() as other:
        assert deliver(other.url, only, tries=3) == Outcome.FORBIDDEN
        inbox.usual = other
        assert deliver(inbox.url, only) == Outcome.NOT_ACCEPTED
        # Even if an option that the list should have refused asks for it.
        assert deliver(f"{inbox.url}?redirect=yes", only) == Outcome.FORBIDDEN
        mail = f"mailto://127.0.0.1:{other.server_port}?from=a@example.org&to=a@example.org"
        assert deliver(mail, only) == Outcome.FORBIDDEN
        assert (inbox.calls, other.calls) == (2, 0)


def test_a_notice_is_tried_again_until_it_is_taken(inbox):
    inbox.answers = [500]
    assert deliver(inbox.url, tries=3) == Outcome.SENT
    assert (inbox.calls, [(n["title"], n["message"]) for n in inbox.taken]) == (2, [NOTICE[:2]])
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert deliver(f"json://127.0.0.1:{closed.getsockname()[1]}") == Outcome.UNREACHABLE
