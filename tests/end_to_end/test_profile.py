"""`muster profile` on real jobs. How close its shares come is a benchmark, not a test."""

import json
import os
import signal
from pathlib import Path

from dashboard import Visitor, serving
from harness import wait_for

SLOW = """
from torch.utils.data import DataLoader

class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        if Path("slow-data").exists():
            time.sleep(0.4)  # <load>
        return torch.ones(4)

def augment():
    if RANK == 1 and Path("slow-rank").exists():
        time.sleep(0.4)  # augment

if __name__ == "__main__":
    join()
    model = ddp(torch.nn.Linear(4, 100), torch.nn.ReLU())
    optimizer = torch.optim.Adam(model.parameters())
    start = os.environ.get("START", "fork")
    for batch in DataLoader(Samples(), num_workers=1, multiprocessing_context=start):
        augment()
        optimizer.zero_grad()
        loss = model(batch).sum()
        loss.backward()
        optimizer.step()
        loss.item()  # read
        mark("step")
        time.sleep(0.01)
"""


def steps(muster, rank=0):
    path = muster.folder / f"step.{rank}"
    return path.stat().st_size // 2 if path.exists() else 0


def take_steps(muster, count):
    enough = steps(muster) + count
    wait_for(lambda: steps(muster) >= enough, "more steps")


def text_of(line):
    return Path(line["file"]).read_text().splitlines()[line["line"] - 1].strip()


def assert_nested(events):
    """Perfetto drops a slice that overlaps another on its track only in part."""
    open_until = {}
    for event in (event for event in events if event["ph"] == "X"):
        began = round(1000 * event["ts"])
        ended = began + round(1000 * event["dur"])
        outer = [end for end in open_until.get(event["tid"], ()) if end > began]
        assert all(ended <= end for end in outer), event
        open_until[event["tid"]] = [*outer, ended]


def test_a_run_is_profiled_after_its_warm_up_on_request_and_from_the_dashboard(muster):
    muster.write("slow-data", "")
    run = muster.start_job(SLOW, "--profile", env={"COLUMNS": "80"})
    wait_for(lambda: "profile: " in run.err, "the profile of --profile")
    screen = run.err[run.err.index("profile: ") :].splitlines()
    assert "train.py:11" in screen[1] and "<load>" in screen[1] and "loader)" in screen[1]
    assert max(map(len, screen)) <= 80

    kept = muster("status", "r1", "--json").json["profile"]
    assert text_of(kept["lines"][0]) == "time.sleep(0.4)  # <load>"
    [waiting] = [found for found in kept["findings"] if found["code"] == "input-bound"]
    assert set(muster.blamed_lines(waiting).values()) == {"time.sleep(0.4)  # <load>"}

    (muster.folder / "slow-data").rename(muster.folder / "slow-rank")
    take_steps(muster, 3)
    found = muster("profile", "--steps", 4, "--json", "-o", "trace.json")
    first, profile = found.json["lines"][0], found.json
    assert (first["rank"], text_of(first)) == (1, "time.sleep(0.4)  # augment")
    assert [rank["steps"] for rank in profile["ranks"]] == [4, 4] and not profile["omissions"]
    assert found.finding("straggler")["ranks"] == [1]
    read = found.finding("host-sync")  # only a note, since there is no GPU to wait for
    assert (read["severity"], muster.blamed_lines(read)[0]) == ("note", "loss.item()  # read")
    assert profile["operators"]
    parameters = 4 * (4 * 4 + 4 + 4 * 100 + 100)
    assert profile["ranks"][0]["memory"] == {
        "parameters": parameters,
        "gradients": parameters,
        "optimizer_state": 2 * parameters + 4 * 4,
        "activations": 4 * (4 + 4 + 100),
    }
    events = json.loads((muster.folder / "trace.json").read_text())["traceEvents"]
    for name in ("aten::linear", "step", "<module> train.py:28"):
        assert {event["pid"] for event in events if event["name"] == name} == {1, 2}, name
    assert_nested(events)

    (muster.folder / "slow-rank").unlink()
    with serving(muster) as url:
        owner = Visitor(url)
        owner.enter()
        assert owner.act("/jobs/r1/profile", "/jobs/r1").status == 303
        assert 'class="flame"' in owner.ask("/jobs/r1/profile").text
    assert muster("status", "r1", "--json").json["profile"]["taken_at"] > profile["taken_at"]

    muster("cancel", "r1")
    ended = run.result()
    assert ended.state == "cancelled" and "USDT" not in ended.err
    assert set(ended.alarms) <= {"input-bound", "straggler", "cpu-oversubscribed"}
    assert muster("report", "r1", "-o", "report.html").code == 0
    assert 'class="flame"' in (muster.folder / "report.html").read_text()
    assert "calls a step" in muster("report", "r1").out
    refused = muster("profile", "r1")
    assert refused.code == 2 and "has ended; `muster report r1`" in refused.err


def test_a_clusters_job_is_profiled_on_all_of_its_nodes(lab, muster, tmp_path):
    for name in "ab":
        lab.start_worker(name)
    muster.write("slow-data", "")
    job = lab.submit(
        "--gpus", 0, "--nnodes", 2, "--no-preflight", "--env", "START=spawn", muster.script(SLOW)
    )
    take_steps(muster, 2)
    found = lab.client.profile(job, steps=3, trace=tmp_path / "trace.json")
    assert [rank.rank for rank in found.ranks] == [0, 1]
    assert "<load>" in found.lines[0].source and found.lines[0].in_loader
    assert lab.client.status(job).profile == found
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["pid"] for event in events} == {1, 2}
    assert "&lt;load&gt;" in page_of(lab, job)


def page_of(lab, job):
    assert lab("report", job, "-o", "report.html").code == 0
    return (lab.muster.folder / "report.html").read_text()


SLOW_BACKWARD = """
import json

def pick(rows):
    for index in range(20):
        yield rows[index]  # pick

table = torch.nn.Parameter(torch.ones(4000, 500))
small = torch.nn.Parameter(torch.ones(500))
optimizer = torch.optim.SGD([small], lr=0.01)
while True:
    total = small * 2
    for row in pick(table):
        total = total + row
    total.sum().backward()
    optimizer.step()
    Path("next").write_text(json.dumps([sys.gettrace(), sys._getframe().f_trace], default=str))
    os.rename("next", "tracing")
    mark("step")
"""


def test_a_line_is_named_for_what_it_costs_in_the_backward_pass_and_is_not_traced_after(muster):
    run = muster.start_job(SLOW_BACKWARD, ranks=1)
    take_steps(muster, 2)
    first = muster("profile", "--steps", 3, "--json").json["lines"][0]
    assert (first["source"], first["in_backward"]) == ("yield rows[index]  # pick", True)
    assert first["callee"] == "SelectBackward0"
    take_steps(muster, 2)
    assert (muster.folder / "tracing").read_text() == "[null, null]"
    muster("cancel", "r1")
    assert not run.result().alarms


# It does what the file "task" says, and tells what a profile could have left behind.
HARMLESS = """
import gc, itertools, json, random

def train(steps):
    torch.manual_seed(0)
    random.seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    for count in steps:
        step()
    return [p.tolist() for p in model.parameters()], random.random()

def step():
    optimizer.zero_grad()
    compiled(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    time.sleep(0.01)
    mark("step")
    tell_state()

def tell_state():
    state = {
        "switch_s": sys.getswitchinterval(),
        "callbacks": len(gc.callbacks),
        "tracing": bool(sys.getprofile() or sys.gettrace()),
        "recording": torch.autograd._profiler_enabled(),
        "compilations": len(graphs),
        "variables": sorted(os.environ),
    }
    Path("next").write_text(json.dumps(state))
    os.rename("next", "state")
    return state

def during(task):
    mark(task)
    return itertools.takewhile(lambda _: Path("task").read_text() == task, itertools.count())

graphs = []
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
exact = torch.compile(lambda batch: model[0](batch), backend="aot_eager", dynamic=False)
torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10**6

for _ in during("stepless"):
    time.sleep(0.05)  # infer
for _ in during("nothing"):
    os.close(os.open("pipe", os.O_RDONLY))

profiled = train(during("train"))
taken = len(Path("step.0").read_text()) // 2
sleep, time.sleep = time.sleep, lambda _: None
print("same result:", profiled == train(range(taken)))
time.sleep = sleep

with torch.profiler.profile(schedule=torch.profiler.schedule(wait=0, warmup=9**9, active=1)):
    for _ in during("own-profiler"):
        step()

for _ in during("cut-in"):
    step()
    if torch.autograd._profiler_enabled():
        with torch.profiler.profile() as own:
            step()
        print("own events:", any(event.name == "aten::linear" for event in own.events()))

for _ in during("evaluate"):
    step()
    while tell_state()["recording"]:
        time.sleep(0.01)

for _ in during("wasteful"):
    with torch.autograd.set_detect_anomaly(True):
        step()
        time.sleep(0.05)
    gc.collect()  # collect

for count in during("recompile"):
    exact(torch.randn(count + 1, 4)).sum().backward()
    optimizer.step()

for _ in during("end"):
    step()
    if sys.getprofile():
        break
"""


def test_a_profile_does_no_harm_declines_with_the_reason_and_finds_waste(muster):
    def begin(task):
        muster.write("going", task).rename(muster.folder / "task")
        muster.wait_for_file(f"{task}.0")

    def state():
        return json.loads((muster.folder / "state").read_text())

    def profile(*options):
        return muster("profile", "--json", *options)

    os.mkfifo(muster.folder / "pipe")
    muster.write("task", "stepless")
    run = muster.start_job(HARMLESS, ranks=1)
    begin("stepless")
    stepless = profile().json
    assert stepless["steps"] == 0 and stepless["seconds"] >= 3
    assert text_of(stepless["lines"][0]) == "time.sleep(0.05)  # infer"

    begin("nothing")
    hung = profile()
    assert hung.code == 2 and "`muster stacks r1`" in hung.err
    muster.write("task", "train")
    os.close(os.open(muster.folder / "pipe", os.O_WRONLY))

    take_steps(muster, 2)
    before = state()
    assert profile("--steps", 5).json["operators"]
    take_steps(muster, 2)
    assert state() == before and before["compilations"] == 1

    for number in (signal.SIGINT, signal.SIGKILL):
        endless = muster.start("profile", "--steps", 10_000)
        wait_for(lambda: state() != before, "the sampling to begin")
        assert "being profiled already" in profile("--steps", 1).err
        endless.process.send_signal(number)
        endless.result()
        wait_for(lambda: state() == before, "the rank to stop by itself")

    begin("own-profiler")
    declined = profile()
    assert declined.code == 2 and "the script's own profiler is active" in declined.err

    begin("cut-in")
    assert profile("--steps", 2).json["omissions"] == [
        "operators: the script's own profiler is active"
    ]

    begin("evaluate")
    assert profile("--steps", 2).json["omissions"] == ["operators: the job took no more steps"]
    take_steps(muster, 2)  # so torch's profiler has stopped, with no step at which to do it

    begin("wasteful")
    wasteful = profile("--steps", 3)
    assert sorted(wasteful.alarms) == ["anomaly-detection", "gc-pauses"]
    assert muster.blamed_lines(wasteful.finding("gc-pauses")) == {0: "gc.collect()  # collect"}

    begin("recompile")
    assert profile("--steps", 3).alarms == ["recompiling"]

    begin("end")
    assert profile("--steps", 2).json["steps"] == 2
    ended = run.result()
    assert ended.state == "succeeded"
    assert sorted(ended.alarms) == ["anomaly-detection", "gc-pauses", "recompiling"]
    assert ended.out.splitlines() == ["same result: True", "own events: True"]
    assert ended.report["profile"]["steps"] == 2


def test_bad_requests_are_refused_before_the_job_is_disturbed(muster):
    run = muster.start_run("--gpus", 0, "--exec", "sh", "-c", "touch up; exec sleep 600")
    muster.wait_for_file("up")
    for options, words in (
        (("--steps", 0), "--steps"),
        (("-o", "trace.py"), ".json"),
        (("-o", "nowhere/trace.json"), "no folder"),
    ):
        refused = muster("profile", *options)
        assert refused.code == 2 and words in refused.err
    muster("cancel", "r1")
    run.result()
    assert "start it with --profile" in muster("profile").err


def test_a_loader_worker_that_is_never_profiled_can_fork_be_signalled_and_use_gevent(muster):
    source = """
        import _thread

        # As under gevent, a new thread is a coroutine of the one that starts it.
        _thread.start_new_thread = lambda work, arguments: work(*arguments)

        def look(_):
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.1)
                time.sleep(600)
            except KeyboardInterrupt:
                child = os.fork() or os._exit(7)
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            return code, threading.active_count(), len(signal.pthread_sigmask(0, []))

        print(*torch.utils.data.DataLoader([0], num_workers=1, collate_fn=look, timeout=60))
        """
    result = muster.job(source, ranks=1)
    assert (result.code, result.out) == (0, "(7, 1, 0)\n"), result.err
