"""Limits, holds, preemption, shared GPUs and accounts, with real daemons."""

import getpass
import re
from pathlib import Path

import pytest

from dashboard import Visitor, serving
from harness import wait_for
from lab import Lab, is_alive
from muster import Client
from muster.errors import Denied, Rejected
from muster_proto.contract_json import to_json

EXAMPLES = Path(__file__).parents[2] / "examples"
ONE_GPU = "model: Test\nmemory_gib: 24\nlinks: [[X]]\n"


def test_limits_and_holds_are_the_administrators_to_set(lab):
    ann, bob, boss = (
        Client(lab.make_token("user", *who)) for who in (["ann"], ["bob"], ["boss", "--admin"])
    )
    as_boss = {"env": {"MUSTER_TOKEN": lab.make_token("user", "boss", "--admin")}}
    assert (
        lab("limits", "--max-priority", 2, "--max-time", "2h", "--max-gpus", 4, **as_boss).code == 0
    )
    shown = lab("limits", "ann", "--max-gpus", "off", "--idle-timeout", "1h", "--json", **as_boss)
    assert shown.json["users"] == [
        {
            "name": "ann",
            "max_gpus": None,
            "max_priority": 2,
            "max_time_s": 7200,
            "idle_timeout_s": 3600,
        }
    ]
    script = lab.muster.script("", prelude="")
    refused = lab("submit", "--priority", 3, script)
    assert refused.code == 3 and "over your limit of 2" in refused.err
    with pytest.raises(Rejected, match="over your limit of 2 h"):
        ann.submit(script, time="off")
    assert "your limit of 2 h applies" in lab("submit", script).err
    job = ann.submit(script)
    assert ann.status(job).job.time_limit_s == 7200
    for call in (
        lambda: ann.set_limits(max_gpus=9),
        lambda: bob.hold(job),
        lambda: ann.prioritise(job, 1),
    ):
        with pytest.raises(Denied):
            call()
    ann.hold(job)
    ann.release(job)
    assert lab("hold", job, **as_boss).code == lab("priority", job, -4, **as_boss).code == 0
    with pytest.raises(Denied, match="boss holds it"):
        ann.release(job)
    wait_for(lambda: ann.status(job).job.activity == "held by boss")
    boss.release(job)
    info = ann.status(job).job
    assert (info.priority, info.held_by) == (-4, "")
    sweep = ann.submit(script, "{n}", sweep=["n=1..3"])
    assert ann.hold(sweep) == 3
    ann.release(sweep)
    assert not any(one.held_by for one in ann.jobs())


def test_a_token_from_login_expires(muster):
    lab = Lab(muster)
    lab.options += ("--login-expires", "1h")
    try:
        lab.start_coordinator()
        port = re.search(r"listening on \S+:(\d+)", lab.coordinator.err)[1]
        assert lab("login", "--port", port).code == 0
        newest = lab("token", "list", "--json", "--state-dir", lab.state).json["tokens"][-1]
        assert newest["expires_at"] - newest["created_at"] == pytest.approx(3600)
    finally:
        lab.close()


def test_jobs_share_a_gpu_until_one_outgrows_its_share_and_the_accounts_show_it(lab, muster):
    lab.start_worker("a", muster.write("one.yaml", ONE_GPU))
    first, second = lab.hold("--gpu-share", "10G"), lab.hold("--gpu-share", "10G")
    (_, gpu), (neighbour, same) = lab.started(first), lab.started(second)
    assert gpu == same == "0"
    lab.client.cancel(first)
    lab.client.wait(first)
    # The GPU stays claimed, although the job that first claimed it has gone.
    outsider = muster("run", "--simulate", "one.yaml", "--gpus", 1, "--dry-run", "hold.py")
    assert outsider.code == 3 and "gpu-busy" in outsider.err
    grow = "import time; held = b'x' * (600 << 20); time.sleep(600)"
    greedy = lab.submit("--gpu-share", "16M", "--exec", "python", "-c", grow)
    report = to_json(lab.client.wait(greedy))
    assert (report["job"]["cause"], report["attempts"][0]["rehearsals"]) == ("limit-exceeded", [])
    assert is_alive(neighbour)
    lab.release()
    ran_s = [lab.client.wait(job).job.ran_s for job in (first, second, greedy)]
    (user,) = lab("usage", "--json", "--since", "1h").json["users"]
    expected = (10.5 * sum(ran_s[:2]) + 528 / 1024 * ran_s[2]) / 24
    assert (user["name"], user["gpu_seconds"]) == (getpass.getuser(), pytest.approx(expected, 1e-3))
    assert lab("usage", "--by", "node", "--csv").out.splitlines()[1].startswith("a,0.0")
    with serving(muster) as url:
        (visitor := Visitor(url)).enter()
        page = visitor.ask("/usage?since=7d").text
    assert page.count(' GPU hours">') == 8 and 'class="fill pause"' in page


@pytest.mark.parametrize(
    ("script", "ranks"), [("preemptible.py", 2), ("preemptible_lightning.py", 1)]
)
def test_an_example_resumes_after_preemption(lab, muster, script, ranks):
    lab.start_worker("a", muster.write("one.yaml", ONE_GPU))
    options = "--gpus", 1, "--nproc-per-node", ranks, "--no-preflight"
    job = lab.submit("--preemptible", *options, EXAMPLES / script, "--steps", 60, "--cpu")

    def output():
        return b"".join(chunk.data for chunk in lab.client.logs(job)).decode()

    wait_for(lambda: "starting at step 0" in output())
    urgent = lab.client.submit("true", exec=True, gpus=1, priority=1, no_preflight=True)
    result = lab.wait(job)
    assert (result.code, lab.info(urgent)["state"]) == (0, "succeeded"), output()
    assert result.report["attempts"][0]["preempted_by"] == urgent
    first, resumed = map(int, re.findall(r"starting at step (\d+)", output()))
    assert first == 0 < resumed < 60 and "finished at step 60" in output()
    assert "preempted after" in lab("report", job).out
