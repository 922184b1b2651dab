"""Notices from real runs and a real coordinator, to servers of the tests' own."""

import contextlib
import signal
import socket
from pathlib import Path

import psutil
import pytest

from harness import wait_for
from inbox import HANG, SECRET
from lab import HOLDER, Lab, kill
from muster_coordinator.storage.store import Store
from muster_worker.hardware.simulated import Simulated
from muster_worker.preflight.cache import Cache

FAULT = {"kind": "p2p-slow", "pairs": [[0, 1]], "ratio": 0.1}
QUICK = "--gpus", 0, "--no-preflight", "--exec"


def holding_the_secret(*folders):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return [path for path in files if SECRET.encode() in path.read_bytes()]


def crash_coordinator(lab):
    """With its senders, as a power cut would. One that lived on might deliver its notice."""
    lab.coordinator.process.send_signal(signal.SIGSTOP)
    for child in psutil.Process(lab.coordinator.process.pid).children():
        child.kill()
    kill(lab.coordinator)


def in_process_list(muster):
    for pid in muster.processes():
        with contextlib.suppress(OSError):
            shown = b"".join(Path(f"/proc/{pid}/{f}").read_bytes() for f in ("cmdline", "environ"))
            if SECRET.encode() in shown:
                return True
    return False


def test_a_run_tells_of_its_first_warning_at_once_and_of_its_end(muster, inbox):
    script = muster.script(HOLDER.replace("os.environ['MUSTER_JOB_ID']", "0"), prelude="")
    options = "--simulate", muster.machine(2, [FAULT]), "--gpus", 2, "--notify", inbox.url
    run = muster.start_run(*options, "--exec", "python", script)
    warning = inbox.wait(1)
    muster.wait_for_file("up.0.0")
    assert not in_process_list(muster)
    muster.write("going", "3").rename(muster.folder / "go")
    result = run.result()
    assert [notice["type"] for notice in inbox.taken] == ["warning", "failure"]
    assert result.finding("p2p-slow")["summary"] in warning["message"]
    end, cause = inbox.taken[1], result.findings[0]
    assert "job r1 (train, simulated) failed" in end["title"]
    assert cause["summary"] in end["message"] and cause["remedy"] in end["message"]
    assert not holding_the_secret(muster.folder)


@pytest.mark.parametrize("answer", [500, HANG])
def test_a_default_that_fails_is_noted_and_the_run_succeeds(muster, inbox, answer):
    inbox.usual = answer
    configuration = muster.write("home/config.yaml", f"notify: {inbox.url}")
    result = muster.run(*QUICK, "true")
    note = result.finding("notice-failed")
    assert (result.code, result.alarms) == (0, []) and inbox.calls
    assert result.err.count(note["summary"][:30]) == 1
    assert note in muster("report", "last", "--json").findings
    assert holding_the_secret(muster.folder) == [configuration]


def test_a_run_on_two_nodes_sends_one_notice_and_a_dry_run_none(muster, inbox):
    muster.write("home/config.yaml", f"notify: {inbox.url}")
    assert muster("run", "--dry-run", *QUICK, "true").code == 0
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port, *QUICK, "true"
    nodes = [muster.start("run", "--node-rank", rank, *options) for rank in (0, 1)]
    assert [node.result().code for node in nodes] == [0, 0]
    assert [notice["type"] for notice in inbox.taken] == ["success"]


@pytest.fixture
def stopped_lab(muster):
    cluster = Lab(muster, node_timeout_s=3)
    yield cluster
    cluster.close()


def test_a_cluster_sends_nothing_until_allowed_and_loses_nothing_in_a_crash(stopped_lab, inbox):
    lab, muster, plain = stopped_lab, stopped_lab.muster, stopped_lab.options
    lab.start_coordinator()
    lab.start_worker("a")
    refused = lab("submit", "--notify", inbox.url, *QUICK, "true")
    assert (refused.code, "--notify-allow" in refused.err) == (2, True)
    configuration = muster.write("home/config.yaml", f"notify: {inbox.url}")
    by_default = lab.wait(lab.submit(*QUICK, "true"))
    assert (by_default.code, by_default.finding("notice-failed")["severity"]) == (0, "note")
    configuration.unlink()
    kill(lab.coordinator)
    assert not inbox.calls

    lab.options = *plain, "--notify-allow", inbox.service
    lab.start_coordinator()
    inbox.usual = 503
    spec = muster.write("job.yaml", f"script: 'false'\nexec: true\nnotify: {inbox.url}")
    failing = lab.submit("--no-preflight", spec)
    spec.unlink()
    script = muster.script(HOLDER, prelude="")
    options = {"exec": True, "no_preflight": True, "workdir": muster.folder, "env": muster.env}
    held = lab.client.submit("python", script, notify=inbox.url, **options)
    assert lab.wait(failing).code == 1
    lab.started(held)
    wait_for(lambda: inbox.calls >= 2, "a second try")
    assert lab("ps", "--json").code == 0 and not in_process_list(muster)
    assert {path.parent for path in holding_the_secret(muster.folder)} == {lab.state}
    crash_coordinator(lab)

    inbox.usual = 200
    lab.start_coordinator()
    assert f"job {failing} (false) failed" in inbox.wait(1)["title"]
    lab.release()
    assert f"job {held} (train) succeeded" in inbox.wait(2)["title"]
    wait_for(lambda: not holding_the_secret(muster.folder), "the URL to be erased")
    assert len(inbox.taken) == 2

    # What a later start no longer allows is not sent, and the ended job gets the note.
    inbox.usual = 503
    late = lab.submit("--notify", inbox.url, *QUICK, "true")
    assert lab.wait(late).code == 0
    crash_coordinator(lab)
    lab.options = plain
    lab.start_coordinator()
    assert "does not allow" in lab.wait(late).finding("notice-failed")["summary"]
    wait_for(lambda: not holding_the_secret(muster.folder), "the URL to be erased")


def test_administrators_hear_once_of_a_quarantine_and_of_a_node_lost_in_an_outage(
    stopped_lab, inbox
):
    lab, muster = stopped_lab, stopped_lab.muster
    lab.options += "--notify", inbox.url
    lab.start_coordinator()
    assert not in_process_list(muster)
    lab.start_worker("a", file := muster.machine(1))
    (machine,) = (node.machine for node in lab.client.nodes())
    cache = Cache(muster.folder / "node-a/cache", Simulated(file).identity, machine)
    with cache.edit() as memory:
        memory.quarantine[machine.gpus[0].uuid] = "it logged Xid 79"
    assert "GPU 0 of a is quarantined: it logged Xid 79" in inbox.wait(1)["message"]
    assert "node a: quarantined GPU 0" in lab.coordinator.err
    with contextlib.closing(Store(lab.state / "muster.db")) as store:
        wait_for(lambda: store.setting("troubles told"), "it to be stored as told")
    kill(lab.coordinator)
    kill(lab.workers["a"])
    lab.start_coordinator()
    assert inbox.wait(2)["title"] == "Muster: 1 lost node"
    assert not holding_the_secret(muster.folder)
