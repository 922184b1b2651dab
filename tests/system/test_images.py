"""--image with real Apptainer, and an image whose Python is not this machine's."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from harness import JOBS, wait_for
from lab import is_alive
from system import image_bed
from system.test_accounts import host, lab, logged_in, muster  # noqa: F401
from terminal import Terminal

# ruff: noqa: F811 (the fixtures)
pytestmark = pytest.mark.system

INSIDE = """
import os, sys, only_in_image
names = "FROM_IMAGE", "CHOSEN", "QUOTED", "CUDA_VISIBLE_DEVICES"
print(sys.executable, os.getuid(), *map(os.environ.get, names), open("data").read())
open("result", "w").close()
"""


@pytest.fixture(scope="module")
def image():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield image_bed.build(Path(folder))


@pytest.fixture(autouse=True)
def apptainer(muster):
    muster.env["PATH"] += f":{image_bed.APPTAINER_BIN}"
    # As for ordinary users. Root's other way needs every capability, which a CI machine may lack.
    muster.env["APPTAINER_USERNS"] = "1"
    # Then only what Muster itself mounts is there.
    muster.env["APPTAINER_NO_MOUNT"] = "tmp,home,cwd"


def users_of(image):
    """Apptainer's own processes do not keep the environment by which the harness finds others."""
    found = []
    for link in Path("/proc").glob("[0-9]*/fd/3"):
        if os.path.realpath(link) == str(image):
            found.append(int(link.parts[2]))
    return found


def test_the_probes_the_rehearsal_and_the_job_run_in_the_image(muster, image):
    folder = muster.folder / 'a, "b": c'
    muster.write(folder / "data", "mine")
    script = muster.script(INSIDE, "code/train.py", prelude="")
    machine = muster.machine(3, [{"kind": "p2p-corrupt", "pairs": [[0, 1], [0, 2]]}])
    options = "--simulate", machine, "--gpus", 2, "--nproc-per-node", 1, "--env", "CHOSEN=user"
    ran = muster.start_run(
        *options, "--image", image, script, env={"QUOTED": "$(id)"}, prefix=("env", "-C", folder)
    ).result()
    assert (ran.code, ran.out) == (0, f"{image_bed.PYTHON} 0 image user $(id) 1,2 mine\n"), ran.err
    assert ran.alarms == ["p2p-corrupt"] and (folder / "result").exists()
    assert ran.report["attempts"][0]["rehearsals"][0]["outcome"] == "passed"
    assert {"apptainer", "--nv", str(image), image_bed.PYTHON} < set(ran.node["command"])


def test_a_hang_is_named_and_nothing_is_left_behind(muster, image):
    for name in ("job.py", "plain_job.py"):
        shutil.copy(JOBS / name, muster.folder)
    source = """
        join()
        stray = subprocess.Popen(["sleep", "1000"], start_new_session=True)
        Path(f"stray{RANK}").write_text(str(stray.pid))
        dist.all_reduce(torch.ones(1)) if RANK else dist.barrier()
        """
    ran = muster.job(source, "--image", image)
    assert ran.code == 4, ran.err
    assert sorted(muster.blamed_lines(ran.finding("collective-mismatch"))) == [0, 1]
    assert not any(is_alive(int((muster.folder / f"stray{n}").read_text())) for n in (0, 1))
    assert not users_of(image)


def test_a_command_hears_each_signal_once_and_keeps_its_files_to_the_end(muster, image):
    source = """
        import signal, sys, time
        def save(number, _):
            time.sleep(0.5)
            __import__({signal.SIGUSR1: "this", signal.SIGTERM: "mailbox"}[number])
            print("heard", number, flush=True)
            if number == signal.SIGTERM:
                sys.exit()
        for number in signal.SIGUSR1, signal.SIGTERM:
            signal.signal(number, save)
        print("up", flush=True)
        time.sleep(1000)
        """
    command = "--exec", "python3", muster.script(source, prelude="")
    job = muster.start_run("--gpus", 0, "--image", image, *command)
    wait_for(lambda: "up" in job.out or job.process.poll())
    assert users_of(image), job.err
    job.process.send_signal(signal.SIGUSR1)
    wait_for(lambda: "heard" in job.out or job.process.poll())
    job.process.terminate()
    ran = job.result()
    heard = [line for line in ran.out.splitlines() if "heard" in line]
    assert (ran.code, heard) == (143, ["heard 10", "heard 15"]), ran.err
    assert not users_of(image)


def test_a_run_that_is_killed_takes_its_container_with_it(muster, image):
    command = "--exec", "sh", "-c", "echo up; sleep 1000"
    job = muster.start_run("--gpus", 0, "--image", image, *command)
    wait_for(lambda: "up" in job.out or job.process.poll())
    assert users_of(image), job.err
    job.process.kill()
    wait_for(lambda: not users_of(image) and not muster.processes(), "the container to go")


def test_a_queued_job_runs_in_the_image_as_its_owner(lab, muster, host, image):
    lab.start_worker("a", muster.machine(1), options=(), prefix=lab.prefix)
    ann = logged_in(muster, host, "ann")
    muster.write("ann/data", "hers")
    muster.script(INSIDE, "ann/train.py", prelude="")
    # A folder, since only root may have /dev/fuse on this machine.
    muster.write("ann/job.yaml", f"script: train.py\ngpus: 1\nimage: {image.with_name('root')}")
    options = "--python", image_bed.PYTHON, "--env", f"PYTHONPATH={image_bed.PREFIX}/extra"
    ran = ann("submit", "--follow", *options, "job.yaml")
    assert (ran.code, ran.out) == (0, f"1\n{image_bed.PYTHON} 2001 None None None 0 hers\n"), (
        ran.err
    )
    assert "rehearsal: passed" in ran.err and (muster.folder / "ann/result").stat().st_uid == 2001

    assert lab("drain", "a").code == 0
    job = ann("submit", "--snapshot", "--no-preflight", *options, "job.yaml").out.strip()
    muster.write("ann/train.py", "raise SystemExit('edited')")
    assert lab("resume", "a").code == 0
    assert ann("logs", "-f", job).out == ran.out.removeprefix("1\n")


def test_what_is_wrong_with_an_image_is_said_before_anything_starts(muster, image):
    script = muster.write("train.py", "")
    for arguments, words in {
        ("--image", muster.write("text.sif", "no image"), script): "text.sif",
        ("--image", image, "--python", "python2", script): "python2",
        ("--image", image, "/opt/nowhere.py"): "there is no script /opt/nowhere.py",
    }.items():
        refused = muster("run", *arguments)
        assert refused.code == 2 and words in refused.err and "\x1b" not in refused.err
    in_image = f"{image_bed.PREFIX}/extra/only_in_image.py"
    assert muster("run", "--gpus", 0, "--dry-run", "--image", image, in_image).code == 0


def test_a_shell_and_one_beside_it_are_in_the_image(lab, muster, image):
    lab.start_worker("a", muster.machine(1), prefix=lab.prefix)
    with Terminal(muster, "--no-preflight", "--image", image, prefix=lab.prefix) as user:
        user.wait_until_open()
        assert user.ask("$FROM_IMAGE $CUDA_VISIBLE_DEVICES") == "image 0"
        user.type("sh -c 'echo pid $$; exec sleep 1000'\r")
        sleeper = int(user.expect(r"pid (\d+)")[1])
        user.type("\x03")
        wait_for(lambda: not is_alive(sleeper), "Ctrl-C to end it")
        beside = lab("shell", 1, "--", "python3", "-c", "import sys; print(sys.executable)")
        assert beside.out == f"{image_bed.PYTHON}\n", beside.err
        user.type("exit 4\r")
        assert user.exit_code() == 4
    assert not users_of(image)
