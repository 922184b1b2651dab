"""The dashboard in a real browser. Each test leaves screenshots in its folder."""

import os
import re
import signal
import subprocess
import sys

import pytest

import nvml
from dashboard import Visitor, serving
from harness import JOBS, wait_for
from lab import kill
from muster_proto.rpc.tokens import Token
from system.browser import Browser
from system.systemd_bed import REPOSITORY

pytestmark = pytest.mark.system

WATCHED = JOBS / "watched.py"
MARKUP = "\"'><img src=x onerror=alert(1)><script>alert(1)</script>{{7*7}}"
LOOKS = (1280, "light"), (1280, "dark"), (390, "light")


class Tab(Browser):
    def __init__(self, folder):
        (folder / "chromium").mkdir()
        super().__init__(folder / "chromium")
        self._folder = folder

    def enter(self, url):
        self.site = url.rpartition("/")[0]
        self.open(url)

    def go(self, path, **look):
        self.open(self.site + path, **look)

    def text(self, selector="main"):
        return "\n".join(self.each(selector))

    def shows(self, words, selector="main"):
        wait_for(lambda: words in self.text(selector), f"'{words}' in {selector}")

    def keep(self, name):
        self.screenshot(self._folder / f"{name}.png", height=2400)

    def examine(self, name, path):
        """What must hold of every page, in each look."""
        for width, scheme in LOOKS:
            self.go(path, width=width, scheme=scheme)
            if self.each("body.live"):
                self.shows("live", "#pulse")
            self.keep(f"{name}-{width}-{scheme}")
            assert self.complaints == [] and all(r.startswith(self.site) for r in self.requests)
            assert self.evaluate("document.documentElement.scrollWidth <= innerWidth")
            assert self.each("main img, main script") == []
            fields = self.each(
                "main :is(input, select):not([type=hidden])", "e.labels.length || e.ariaLabel"
            )
            assert all(fields)


@pytest.fixture
def tab(tmp_path):
    tab = Tab(tmp_path)
    yield tab
    tab.close()


def test_a_person_follows_their_own_runs_with_no_service(muster, tab):
    options = "--gpus", 2, "--simulate", muster.machine(3), "--no-preflight", "--metric", "val_acc"
    with serving(muster) as url:
        tab.enter(url)
        assert "muster run" in tab.text() and "token" not in tab.evaluate("location.href")
        tab.examine("empty", "/")
        run = muster.start_run(*options, "--name", MARKUP, "--time", "1h", WATCHED)
        tab.shows("val_acc", "#running")
        assert MARKUP in tab.text("#running") and len(tab.each(".tile.taken")) == 2

        tab.follow("#running a.job")
        wait_for(lambda: len(tab.each("#curves .curve")) >= 2, "the loss and the metric")
        before = tab.text("#headline dd"), tab.each("#curves .curve", "e.getAttribute('d')")[0]
        tab.focus("#cancel")
        wait_for(lambda: tab.text("#headline dd") != before[0], "a new step")
        wait_for(lambda: tab.each("#curves .curve", "e.getAttribute('d')")[0] != before[1])
        assert tab.evaluate("document.activeElement.id") == "cancel"
        wait_for(lambda: tab.each("#steps .track i"), "the split of a step")
        assert max(box["width"] for box in tab.boxes("#steps .track i")) > 50

        tab.go("/jobs/r1/logs")
        count = len(tab.each("#log li"))
        wait_for(lambda: len(tab.each("#log li")) > count, "more output")
        assert tab.each("#log li")[-1].endswith("<b>&</b>")
        tab.press("/")
        tab.type("STEP 20:")
        tab.shows("1 matching line")
        assert tab.each("mark") == ["step 20:"] and "q=STEP" in tab.evaluate("location.href")
        tab.go("/jobs/r1/logs?rank=1")
        assert "Rank 1 has printed nothing" in tab.text()

        tab.go("/jobs/r1/waits")
        muster.write("stall", "")
        tab.shows("waiting for rank 1 in all_reduce", "#stall")
        waiting, awaited = tab.each(".party")
        line = int(re.search(r"watched.py:(\d+)", waiting)[1])
        assert "# waits" in WATCHED.read_text().splitlines()[line - 1] and "Rank 1" in awaited
        tab.follow("#take-stacks button")
        assert "watched.py" in tab.text(".stacks")
        tab.keep("stacks")
        for page in ("", "/logs", "/waits", "/cancel"):
            tab.examine(f"job{page.replace('/', '-')}", f"/jobs/r1{page}")
        tab.examine("lab", "/")

        tab.go("/jobs/r1")
        tab.follow("#cancel")
        assert run.process.poll() is None
        tab.follow("button.danger")
        assert run.result().state == "cancelled"
        tab.shows("cancelled", "#head")

        assert (
            muster.run(*options, "--hang-timeout", 4, "--name", "second", WATCHED).state == "hung"
        )
        tab.examine("hung", "/jobs/r2/waits")
        assert "Who waited for whom" in tab.text() and "Rank 1" in tab.text(".party.error")
        tab.examine("jobs", "/jobs")
        assert re.search(r"cancelled\s+[\d,]+\s+\d", tab.text("#job-r1"))
        for job in ("r1", "r2"):
            tab.focus(f"input[value={job}]")
            tab.press(" ")
        tab.follow("#compare")
        assert len(tab.each("#curves figure:first-child .curve")) == 2
        tab.examine("compare", tab.evaluate("location.pathname + location.search"))
        tab.go("/jobs")
    tab.shows("The dashboard does not answer", "#trouble:not([hidden])")


def test_a_lab_signs_in_drains_and_outlasts_its_coordinator(lab, muster, tab):
    lab.start_worker("a", muster.machine(3, [{"kind": "p2p-corrupt", "pairs": [[1, 2]]}]))
    wait_for(lambda: lab.node("a")["findings"], "the idle node's probes")
    lab.started(lab.hold("--gpus", 3, "--time", "1h", "--name", "first"))
    lab.hold("--gpus", 1, "--name", "second")
    address = Token.decode(lab.token, "user").addresses[0]
    with serving(muster, "--coordinator", address) as url:
        tab.enter(url + "jobs?state=queued")
        tab.keep("sign-in")
        tab.focus("input[name=token]")
        tab.type(lab.make_token("user", "boss", "--admin"))
        tab.follow("button.primary")
        assert tab.each("tbody .job") == ["second 2"]
        tab.examine("node", "/nodes/a")
        assert tab.each(".link-corrupt")
        tab.examine("lab", "/")
        assert "1↔2" in tab.text(".health") and re.search(r"in \d\d min", tab.text("#queue"))
        tab.follow("button[value=drain]")
        tab.shows("Drained by boss")
        tab.follow("button[value=resume]")
        assert lab.node("a")["state"] == "busy"
        tab.examine("queued", "/jobs/2")

        for page in ("/", "/jobs/1"):
            tab.go(page)
            kill(lab.coordinator)
            tab.shows("coordinator", "#trouble:not([hidden])")
            assert "first" in tab.text()
            tab.keep(f"outage{page.replace('/', '-')}")
            lab.start_coordinator()
            tab.shows("live", "#pulse")
            assert tab.each("#trouble[hidden]")
        wait_for(lambda: lab.node("a")["state"] == "busy", "the worker's return")
        assert lab("token", "revoke", "user:boss", "--state-dir", lab.state).code == 0
        tab.shows("Your Muster token")


def test_tiles_show_this_machines_readings(muster, tab, tmp_path_factory):
    gpus = nvml.Driver(
        muster.folder / "driver", nvml.build(tmp_path_factory.getbasetemp(), nvml.NEW), 4
    )
    for index in range(4):
        gpus.set(index, use=0, used=0, heat=31)
    with serving(muster, env=gpus.env) as url:
        tab.enter(url)
        assert len(tab.each(".tile.free")) == 4
        gpus.set(1, use=50, used=18 * nvml.GIB, heat=88, compute=[os.getpid(), 18 * nvml.GIB])
        tab.shows(f"(pid {os.getpid()})", ".tile.foreign")
        tab.shows("88 °C", ".hot")
        use, memory = tab.boxes(".foreign .meter b")
        assert memory["width"] == pytest.approx(1.5 * use["width"], abs=1) and use["width"] > 20
        tab.examine("readings", "/")


def test_the_demo_lab_has_a_job_that_hangs_and_leaves_nothing_behind(muster):
    command = sys.executable, REPOSITORY / "examples/demo_lab.py", "--listen", "127.0.0.1:0"
    with subprocess.Popen(command, env=muster.env, stdout=subprocess.PIPE, text=True) as demo:
        try:
            visitor = Visitor(demo.stdout.readline().strip())
            visitor.enter()
            wait_for(lambda: "waiting for rank 1" in visitor.ask("/jobs/3/waits").text, "the hang")
        finally:
            demo.send_signal(signal.SIGINT)
    assert demo.returncode == 0
