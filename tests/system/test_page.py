"""The HTML report, as a real browser lays it out. Each test leaves a screenshot in its folder."""

import re
from pathlib import Path

import pytest

from machines import machine
from made_reports import report, step_time
from muster.runs.report_file import read_report, write_report
from muster_analysis.findings import ERROR, WARNING, finding
from muster_proto import hardware_pb2 as hw
from muster_proto import job_pb2
from muster_proto.finding_pb2 import Frame, Site, Stack
from system.browser import Browser

pytestmark = pytest.mark.system

REPOSITORY = Path(__file__).parents[2]
HOSTILE = "</title></style>\"'><img src=x onerror=alert(1)><script>alert(1)</script>{{7*7}}`<u>`"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("chromium"))
    yield browser
    browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, and checks what must hold of every page."""

    def show(made, **options):
        path = tmp_path / "report.html"
        write_report(made, path)
        browser.open(path, **options)
        browser.screenshot(tmp_path / "report.png", height=3000)
        assert browser.requests == [path.as_uri()] and browser.complaints == []
        assert browser.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert set(browser.each(".card", "e.scrollWidth - e.clientWidth")) == {0}
        return browser

    return show


def with_straggler(ranks, nodes):
    made = report(ranks, nodes=nodes, step=(0.01, 0.05, 0.04))
    made.attempts[0].training.ranks[-1].step.CopyFrom(step_time(0.05, 0.05, 0))
    made.findings.append(finding("straggler", WARNING, ranks=[ranks - 1], attempt=1))
    return made


def test_a_simulated_run_writes_a_page_with_its_own_measurements(muster, browser):
    path, script = muster.folder / "run.html", REPOSITORY / "examples/train.py"
    options = "--gpus", 2, "--simulate", muster.machine(3), "--report", path
    assert muster("run", *options, script, "--cpu").code == 0
    browser.open(path)
    browser.screenshot(path.with_suffix(".png"))
    assert browser.requests == [path.as_uri()] and browser.complaints == []
    assert "simulated" in browser.each("header")[0]
    figures = dict(zip(browser.each("dt"), browser.each("dd"), strict=True))
    assert (figures["Global batch"], figures["Steps"]) == ("64", "192")
    assert len(browser.each("#steps .track .compute")) == len(browser.each("td.chosen")) == 2
    (loss,) = browser.each("svg[aria-label=Loss] .curve", "e.getAttribute('d')")
    heights = [int(y) for y in re.findall(r" (\d+)", loss)]
    assert heights[0] < heights[-1]  # which grow downwards


def test_a_hang_leads_with_its_cause_and_shows_pairs_and_stacks(show):
    page = show(read_report(REPOSITORY / "tests/fixtures/report-schema-1.json"))
    (head,) = page.each("body > :first-child")
    assert "“<b>demo</b>” hung" in head and "entered all_reduce" in head and "simulated" in head
    assert page.boxes(".lead")[0]["bottom"] < 300
    assert page.each("td.link-hung", "e.title.split(':')[0]") == [
        f"GPUs {a} and {b}" for a, b in ((1, 2), (1, 3), (1, 2), (2, 3), (1, 3), (2, 3))
    ]
    assert [title.split(" waiting")[0] for title in page.each(".stack h3")] == [
        "Rank 1",
        "Ranks 0, 2, 3",
    ]
    assert "unknown" in page.each("#steps")[0]


def test_the_heat_map_marks_the_chosen_gpus_and_shades_by_speed(show):
    made = report(2)
    node = made.attempts[0].nodes[0]
    node.gpus[:] = [0, 2]
    node.machine.CopyFrom(machine(3, states={(1, 2): hw.LINK_STATE_UNKNOWN}))
    node.machine.links[0].direct_gbps, node.machine.links[1].direct_gbps = 5, 50
    page = show(made)
    assert page.each("tbody th.chosen") == ["GPU 0", "GPU 2"]
    assert page.each("td.chosen", "e.firstChild.data") == ["50.0", "50.0"]
    assert page.each("td.link-unknown", "e.firstChild.data") == ["?", "?"]
    opacity = "parseFloat(getComputedStyle(e).backgroundColor.split(',')[3])"
    slow, fast, *_ = page.each("td.link-good", opacity)
    assert slow < fast


def test_attempts_lie_on_one_axis_of_time(show):
    made = report(2)
    made.attempts.append(made.attempts[0])
    first, second = made.attempts
    first.ended_at, first.outcome = first.began_at + 30, job_pb2.JOB_STATE_HUNG
    second.number, second.began_at, second.launched_at = 2, first.ended_at, first.ended_at + 15
    page = show(made)
    axis = page.boxes("#attempts .track")[0]
    ends = [60 * (box["right"] - axis["left"]) / axis["width"] for box in page.boxes(".lanes i")]
    assert ends == pytest.approx([10, 30, 45, 60], abs=0.2)
    assert page.each(".lanes i", "e.title") == ["preflight", "hung", "preflight", "succeeded"]


def test_a_link_that_broke_under_the_job_shows_with_the_plan_that_would_work(show):
    made = report(2)
    made.job.state = made.attempts[0].outcome = job_pb2.JOB_STATE_HUNG
    broken = machine(3, states={(0, 1): hw.LINK_STATE_HUNG})
    made.plan.nodes.add(name="gpu00", gpus=[0, 2], ranks=2, machine=broken)
    page = show(made)
    assert page.each("td.chosen", "e.firstChild.data") == ["hung", "hung"]
    assert re.search(r"Run the job again.*GPUs 0, 2", page.each(".story")[-1], re.DOTALL)


def test_bars_are_as_long_as_the_times(show):
    page = show(with_straggler(2, 1))
    whole = page.boxes("#steps .track")[0]["width"]
    shares = [box["width"] / whole for box in page.boxes("#steps .track i")]
    assert shares == pytest.approx([0.1, 0.5, 0.4, 0.5, 0.5], abs=0.005)
    assert len(set(page.each("#steps .track i", "getComputedStyle(e).backgroundColor"))) == 3


@pytest.mark.parametrize(("ranks", "nodes"), [(1, 1), (8, 1), (32, 4), (32, 1), (512, 64)])
@pytest.mark.parametrize(("width", "media"), [(1280, "screen"), (340, "screen"), (700, "print")])
def test_every_rank_has_a_bar_and_the_page_fits(show, ranks, nodes, width, media):
    page = show(with_straggler(ranks, nodes), width=width, media=media)
    every = "#steps .dense .track" if ranks > 16 else "#steps .track"
    assert len(page.each(every)) == ranks
    assert page.each("#steps > .bars .blamed")[0].startswith(f"Rank {ranks - 1}")
    assert all(box["width"] > 60 for box in page.boxes("#steps > .bars .track"))
    assert len(page.boxes(".chart svg")) == 4
    inside = (
        "(b => b.x >= 0 && b.y >= 0 && b.x + b.width <= 1e3 && b.y + b.height <= 1e3)(e.getBBox())"
    )
    assert set(page.each("path.curve", inside)) == {True}
    if media == "print":
        assert 0 < len(re.findall(rb"/Type /Page\b", page.pdf())) <= 3 + ranks // 128
    else:
        assert page.evaluate("document.documentElement.scrollHeight") < 5200


def test_paper_is_light_and_shows_folded_frames(show):
    made = report(1)
    frames = [Frame(file="/site-packages/torch/a.py", line=line) for line in range(9)]
    made.findings.append(finding("rank-stuck", ERROR, stacks=[Stack(ranks=[0], frames=frames)]))
    colour = "getComputedStyle(e).backgroundColor"
    page = show(made, scheme="dark")
    assert page.each(".frames li", "e.checkVisibility()").count(True) == 1
    assert page.each("header", colour) != ["rgb(255, 255, 255)"]
    page = show(made, scheme="dark", media="print")
    assert page.each(".frames li", "e.checkVisibility()") == [True] * 9
    assert page.each("header", colour) == ["rgb(255, 255, 255)"]


def test_what_was_not_measured_is_unknown(show):
    made = report(2, batch=None, learning_rate=None)
    training = made.attempts[0].training
    for step in (training.step, training.ranks[0].step):
        step.ClearField("compute_s")
    training.ranks[1].ClearField("step")
    training.loss.scaling_known = False
    training.loss.points[150].ClearField("loss")
    del training.gpus[:]
    page = show(made)
    unknown = page.each("dd.unknown", "e.previousSibling.innerText")
    assert {"Samples/s", "Global batch", "Learning rate"} <= set(unknown)
    (steps,), (curves,) = page.each("#steps"), page.each("#curves")
    assert "compute: unknown" in steps and "could not be split" in steps
    assert page.each("#steps .bars > :last-child") == ["unknown"]
    assert "scale is unknown" in curves and "not finite at step 151" in curves
    assert "GPU memory: unknown" in curves and "samples seen" not in curves


def fill_text(message, value):
    for field in message.DESCRIPTOR.fields:
        held = getattr(message, field.name)
        if field.type == field.TYPE_STRING:
            setattr(message, field.name, value) if isinstance(held, str) else held.append(value)
        elif field.name == "env":
            held[value] = value
        elif field.message_type:
            for inner in [held] if hasattr(held, "DESCRIPTOR") else held:
                fill_text(inner, value)


@pytest.mark.parametrize("ranks", [2, 20])
def test_every_text_of_a_report_stays_text(show, ranks):
    def filled(value):
        made = report(ranks, nodes=2 if ranks > 2 else 1)
        made.findings.add(severity=ERROR, stacks=[Stack(ranks=[0], frames=[Frame()])])
        made.findings.add(severity=WARNING, sites=[Site()])
        made.attempts[0].rehearsals.add()
        made.attempts[0].training.collectives.add()
        fill_text(made, value)
        return made

    shape = "[e.tagName, ...e.getAttributeNames()].join()"
    harmless = show(filled("a harmless text, with `code`"), width=400).each("*", shape)
    page = show(filled(HOSTILE + "\x1b[31m" + "x" * 200), width=400)
    assert page.each("*", shape) == harmless
    assert HOSTILE + "xxx" in page.each("h1")[0] and HOSTILE in page.evaluate("document.title")
