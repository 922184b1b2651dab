"""Two real accounts under a root worker, and a disk that really fills."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from harness import Muster, wait_for
from lab import Lab, kill
from system.hosts_bed import ACCOUNTS, Namespace, host_with_accounts

pytestmark = pytest.mark.system

WHO = "import os\nprint(os.getuid(), os.getgid(), os.getgroups())"


@pytest.fixture
def muster():
    """In a folder that other accounts can enter, which pytest's own is not."""
    command = Muster(Path(tempfile.mkdtemp()))
    command.folder.chmod(0o755)
    yield command
    command.finish()
    shutil.rmtree(command.folder)


@pytest.fixture
def host(muster):
    host = host_with_accounts(muster.folder)
    yield host
    host.close()


@pytest.fixture
def lab(muster, host):
    lab = Lab(muster, prefix=host.prefix(muster.folder))
    try:
        lab.start_coordinator()
        yield lab
    finally:
        lab.close()


def logged_in(muster, host, name):
    """Runs `muster` as this account, in its private home."""
    home = muster.folder / name
    home.mkdir(0o700)
    (home / "who.py").write_text(WHO)
    os.chown(home, ACCOUNTS[name], ACCOUNTS[name])
    env = {"MUSTER_HOME": str(home), "HOME": str(home), "MUSTER_TOKEN": ""}

    def command(*arguments):
        return muster(*arguments, env=env, prefix=host.prefix(home, name))

    assert command("login").code == 0
    return command


def test_each_job_runs_as_its_owner_and_only_its_owner_reads_it(lab, muster, host):
    lab.start_worker("a", muster.machine(1), options=(), prefix=lab.prefix)
    ann, bob = (logged_in(muster, host, name) for name in ACCOUNTS)

    ran = ann("submit", "--follow", "--output", "out.log", "who.py")
    assert (ran.code, ran.out) == (0, "1\n2001 2001 [2001]\n"), ran.err
    assert (muster.folder / "ann/out.log").stat().st_uid == 2001
    assert [bob(verb, 1).code for verb in ("status", "logs", "cancel")] == [6, 6, 6]
    assert bob("drain", "a").code == 6 and "ann" in bob("ps").out and "who" not in bob("ps").out

    # Root could write here, and the job's owner cannot.
    guarded = muster.write("guarded", "untouched")
    (muster.folder / "bob/link").symlink_to(guarded)
    refused = bob("submit", "--follow", "--output", "link", "who.py")
    assert refused.code == 3 and "cannot write" in refused.err
    assert guarded.read_text() == "untouched"

    as_root = lab.wait(lab.submit(muster.script(WHO, prelude="")))
    assert as_root.code == 3 and "--allow-root" in as_root.finding("node-unfit")["summary"]


def test_a_worker_that_is_not_root_runs_only_its_own_users_jobs(lab, muster, host):
    ann, bob = (logged_in(muster, host, name) for name in ACCOUNTS)
    prefix = host.prefix(muster.folder, "ann")
    lab.start_worker("a", options=(), prefix=prefix, state=muster.folder / "ann/state")
    assert ann("submit", "--follow", "who.py").code == 0
    refused = bob("submit", "--follow", "who.py")
    assert refused.code == 3 and "not root" in refused.err


def test_two_users_runs_never_take_the_same_gpu(muster, host):
    machine = muster.machine(2, p2p="none")
    source = """
        import os, time
        print(os.environ["CUDA_VISIBLE_DEVICES"])
        while not os.path.exists("go"):
            time.sleep(0.05)
        """
    run = (
        "run",
        "--simulate",
        machine,
        "--gpus",
        1,
        "--no-preflight",
        muster.script(source, prelude=""),
    )
    jobs = [muster.start(*run, prefix=host.prefix(muster.folder, name)) for name in ACCOUNTS]
    wait_for(lambda: all(job.out.endswith("\n") or job.process.poll() for job in jobs), "both jobs")
    muster.write("go", "")
    assert sorted((job.result().code, job.out) for job in jobs) == [(0, "0\n"), (0, "1\n")]


def test_a_full_disk_gives_an_error_and_loses_nothing(muster):
    state = muster.folder / "coordinator"
    state.mkdir()
    host = Namespace(
        ["--net", "--mount"], f"ip link set lo up; mount -t tmpfs -o size=4m full {state}"
    )
    lab = Lab(muster, prefix=host.prefix(muster.folder))
    try:
        lab.start_coordinator()
        lab.start_worker("a", prefix=lab.prefix)
        running = lab.hold()
        lab.started(running)
        host.run(f"head -c 8m /dev/zero > {state}/filler 2>/dev/null || true")
        padding = [f"--env=PAD{n}={'x' * 100_000}" for n in range(8)]
        refused = lab("submit", *padding, "hold.py")
        assert (refused.code, refused.out) == (6, "") and "full" in refused.err

        lab.release()
        host.run(f"rm {state}/filler")
        assert lab.wait(running).code == 0
        kill(lab.coordinator)
        lab.start_coordinator()
        assert [job["state"] for job in lab("ps", "--json").json["jobs"]] == ["succeeded"]
        assert lab.wait(lab.hold()).code == 0
    finally:
        lab.close()
        host.close()
