"""Snapshots, sweeps and reruns, with a real coordinator and a real worker."""

import csv
import shutil

import pytest

from dashboard import Visitor, serving
from harness import wait_for
from lab import Lab
from muster import Client, Denied

TRAIN = """
    import os, pathlib, sys
    import model
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    with open(pathlib.Path(__file__).with_name("out.log"), "a") as out:
        print("old", model.NAME, open("a.yaml").read(), attempt, sys.argv[1:], file=out)
    assert attempt == "1" or sys.argv[1:]  # the culprit
"""
# It leaves torch out, so it starts quickly.
SCORE = """
    import os, sys
    print("score =", int(sys.argv[1]) * int(os.environ["K"]), *sys.argv[2:], flush=True)
    assert sys.argv[1] != "2" or os.path.exists("mended")
"""
QUICK = "--no-preflight", "--exec", "python"


def project(muster, folder="p"):
    muster.script(TRAIN, f"{folder}/train.py", prelude="")
    muster.write(f"{folder}/model.py", "NAME = 'old'\n")
    muster.write(f"{folder}/a.yaml", "old")
    return muster.folder / folder


def test_a_snapshot_outlasts_edits_on_every_attempt_and_in_a_rerun(lab, muster):
    root, options = project(muster), ("--workdir", "p", "--no-preflight")
    frozen = lab.submit(*options, "--snapshot", "--max-restarts", 1, "train.py")
    plain = lab.submit(*options, "--after", frozen, "--exec", "python", "train.py", "plain")
    (root / "train.py").write_text((root / "train.py").read_text().replace('"old"', '"new"'))
    (root / "model.py").write_text("NAME = 'new'\n")
    (root / "a.yaml").write_text("new")
    lab.start_worker("cpu")
    result = lab.wait(frozen)
    assert (result.code, result.alarms) == (0, ["rank-crashed"])
    site = result.finding("rank-crashed")["sites"][0]
    assert (site["file"], site["line"]) == (str(root / "train.py"), 7)
    assert lab.wait(plain).alarms == ["code-changed"]
    current = lab("rerun", "--current-code", frozen, "--", "current").out.strip()
    assert lab.wait(current).code == 0
    (root / "train.py").unlink()
    again = lab("rerun", frozen, "--name", "again", "--follow", "--", "--more")
    assert again.code == 0 and "(again) succeeded" in again.err
    assert (root / "out.log").read_text().splitlines() == [
        *("old old old 0 []", "old old old 1 []", "new new new 0 ['plain']"),
        *("new new new 0 ['current']", "old old old 0 ['--more']"),
    ]
    assert "+NAME = 'new'" in lab("compare", frozen, current).out
    code = lab("compare", frozen, current, "--json").json["code"]
    assert [change["path"] for change in code] == ["model.py", "train.py", "a.yaml"]
    with pytest.raises(Denied):
        Client(lab.make_token("user", "bob")).snapshot(frozen)
    wait_for(lambda: not list(muster.folder.glob("node-cpu/jobs/*")), "the copies to go")


def test_on_a_node_that_lacks_the_folder_it_runs_in_the_copy_and_its_outputs_stay(lab, muster):
    root = project(muster)
    job = lab.submit("--workdir", root, "--snapshot", *QUICK, root / "train.py", "x")
    shutil.rmtree(root)
    lab.start_worker("cpu")
    result = lab.wait(job)
    (copy,) = muster.folder.glob(f"node-cpu/jobs/*{root}")
    assert result.code == 0 and str(copy) in result.finding("runs-in-copy")["summary"]
    wait_for(lambda: [path.name for path in copy.iterdir()] == ["out.log"], "the code to go")
    assert (copy / "out.log").read_text() == "old old old 0 ['x']\n"


def test_a_sweep_is_followed_ranked_and_run_again_as_one(lab, muster):
    muster.script(SCORE, "p/score.py", prelude="")
    options = "--workdir", "p", "--sweep", "n=1..3", "--sweep", "k=7", "--env", "K={k}"
    sweep = lab.submit(*options, "--max-running", 2, *QUICK, "score.py", "{n}")
    after = lab.submit("--workdir", "p", "--after", "last", *QUICK, "score.py", 1)
    (row,) = [line for line in lab("ps").out.splitlines() if "3 jobs: 3 queued" in line]
    assert row.startswith(f"{sweep} ") and len(lab("ps").out.splitlines()) == 3
    wait_for(lambda: lab.info(sweep)["activity"] == "waiting for a node to join", "its reason")
    other = Client(lab.make_token("user", "bob"))
    assert not any(
        job.parameters or job.name for job in other.jobs() + other.jobs(fold_sweeps=True)
    )
    for call in (other.status, other.cancel, other.release, other.rerun):
        with pytest.raises(Denied):
            call(sweep)
    lab.start_worker("cpu")
    result = lab.wait(sweep)
    states = [(job["parameters"]["n"], job["state"]) for job in result.json["sweep"]["jobs"]]
    assert (result.code, states) == (1, [("1", "succeeded"), ("2", "failed"), ("3", "succeeded")])
    assert lab.wait(after).alarms == ["dependency-failed"]

    ranked = lab("compare", sweep, "--metric", "score", "--highest", "--csv", "-o", "page.html")
    rows = [
        (row["rank"], row["n"], row["score"]) for row in csv.DictReader(ranked.out.splitlines())
    ]
    assert rows == [("1", "3", "21"), ("2", "1", "7"), ("", "2", "14")]
    assert (muster.folder / "page.html").read_text().count('class="curve ') == 3
    assert lab("compare", sweep, "--metric", "scroe").code == lab("logs", sweep).code == 2

    muster.write("p/mended", "")
    elsewhere = lab("rerun", "--failed", sweep, env={"MUSTER_HOME": str(muster.folder / "other")})
    assert elsewhere.code == 2 and "--env K=" in elsewhere.err
    again = lab("rerun", "--failed", "--metric", "score", sweep).out.strip()
    assert [(job["name"], job["metrics"]) for job in lab.wait(again).json["sweep"]["jobs"]] == [
        ("score n=2 k=7", {"score": 14})
    ]
    with serving(muster) as url:
        (visitor := Visitor(url)).enter()
        assert f'href="/sweeps/{again}"' in visitor.ask("/jobs").text
        page = visitor.ask(f"/sweeps/{again}").text
        assert "lowest final score" in page and "<td>14</td>" in page and 'class="curve ' in page
    one = lab("rerun", "--follow", 3, "--", "{n}")
    assert (one.code, one.out.splitlines()[1:]) == (0, ["score = 21 {n}"])


@pytest.fixture
def telling_lab(muster, inbox):
    cluster = Lab(muster)
    cluster.options = *cluster.options, "--notify-allow", inbox.service
    cluster.start_coordinator()
    yield cluster
    cluster.close()


def test_a_sweep_whose_first_jobs_all_crash_is_held_until_released(telling_lab, muster, inbox):
    lab = telling_lab
    lab.start_worker("cpu")
    muster.script("import sys\n{}[sys.argv[1]]", "p/bad.py", prelude="")
    options = {"workdir": muster.folder / "p", "no_preflight": True, "exec": True, "max_running": 2}
    sweep = lab.client.submit(
        "python", "bad.py", "{n}", sweep={"n": range(40)}, notify=inbox.url, **options
    )
    waited = lab.wait(sweep)
    assert waited.code == 1 and "KeyError" in waited.err and "muster release" in waited.err
    queued = waited.json["job"]["counts"]["queued"]
    assert queued > 30 and "held" in lab("ps").out
    assert lab("release", sweep).code == 0
    wait_for(lambda: lab.info(sweep)["counts"]["queued"] < queued, "more to start")
    assert lab("cancel", sweep).code == 0
    assert lab.info(sweep)["counts"].keys() == {"failed", "cancelled"}
    assert "sweep-held" in inbox.wait(1)["title"] and "40 jobs" in inbox.wait(2)["title"]
    assert len(inbox.taken) == 2


def test_a_run_records_its_origins_and_runs_again_in_its_folder(muster):
    muster.script(SCORE, "score.py", prelude="")
    first = muster.run("--env", "K=2", "--env", "L=1", *QUICK, "score.py", 3).report
    known = first["provenance"]
    assert (known["command"], known["folder"]) == (["python", "score.py", "3"], str(muster.folder))
    assert known["torch"][0].isdigit() and known["cuda"]
    elsewhere = "sh", "-c", 'cd / && exec "$@"', "sh"
    again = muster("rerun", "--env", "K=5", "last", "--", "-x", prefix=elsewhere)
    assert (again.code, again.out) == (0, "score = 15 -x\n")
    assert muster("rerun", "--failed", "r1").code == 2
    ranked = muster("compare", "r1", "r2", "--metric", "score", "--highest", "--json").json
    assert [job["id"] for job in ranked["sweep"]["jobs"]] == ["r2", "r1"]
