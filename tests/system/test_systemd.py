"""The shipped units, the install script and the guide's commands, under real systemd.

The bed has no network, so the guide's lines with ssh and grpcurl are left out, and pip downloads
nothing: /opt/muster/torch is made beforehand, and lends the tests' own packages. The bed's root
cannot raise limits, so LimitMEMLOCK is not seen to work.
"""

import json
import re
import shlex
import subprocess
import sys

import pytest

from harness import wait_for
from system.systemd_bed import REPOSITORY, booted

pytestmark = pytest.mark.system

ROLES = ("coordinator", "worker")

BORROW = """
python3 -m venv --without-pip /opt/muster/torch
cd /opt/muster/torch/lib/python3*/site-packages
ln -s /usr/lib/python3/dist-packages/hatchling .
printf '/borrowed\\n/usr/lib/python3/dist-packages\\n' > borrowed.pth
"""

SIGN_IN = """
import urllib.request as web
browser = web.build_opener(web.HTTPCookieProcessor(), web.ProxyHandler({}))
print(browser.open("http://127.0.0.1:7471/sign-in", f"token={input()}".encode()).read().decode())
"""

JOB = """
import json, multiprocessing, os, pathlib, subprocess, sys, time
import torch.distributed as dist

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.05)

dist.init_process_group("gloo")
multiprocessing.Lock()  # in /dev/shm, as a data loader's are
pathlib.Path("/tmp/from-the-job").touch()
subprocess.run(["unshare", "--user", "true"], check=True)  # as a container would
print("before", flush=True)
facts = {"uid": os.getuid(), "pid": os.getpid(), "path": os.environ["PYTHONPATH"]}
pathlib.Path("facts").write_text(json.dumps(facts))
wait_for("speak")
print("meanwhile", flush=True)
pathlib.Path("spoken").touch()
wait_for("finish")
dist.barrier()
print("after", flush=True)
sys.exit(7)
"""


def guide(heading):
    """The commands under a heading."""
    page = (REPOSITORY / "docs/administering.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    lines = "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL)).splitlines()
    assert lines
    return "\n".join(line for line in lines if not re.search(r"\b(ssh|grpcurl) ", line))


def node_state(bed):
    return [node["state"] for node in json.loads(bed("muster nodes --json"))["nodes"]]


@pytest.fixture(scope="module")
def bed(tmp_path_factory):
    version = subprocess.check_output(["/usr/bin/python3", "-V"], text=True)
    if not version.startswith("Python {}.{}.".format(*sys.version_info)):
        pytest.skip(f"the system's {version.strip()} cannot borrow this environment's packages")
    with booted(tmp_path_factory.mktemp("bed")) as bed:
        bed(BORROW)
        bed("useradd --create-home --user-group alice")
        bed("umask 077\n" + guide("Install"))
        wait_for(lambda: node_state(bed) == ["idle"], "the node")
        yield bed


# One test, since a second process would spend longer on its own installation than on its share.
def test_a_cluster_is_run_as_the_guide_says(bed):
    check_the_installation(bed)
    check_that_bad_arguments_change_nothing(bed)
    job = start_a_job(bed)
    check_the_dashboard(bed)
    check_the_watchdog(bed)
    check_root_makes_tokens_while_the_daemons_are_stopped(bed)
    check_the_upgrade(bed)
    check_that_the_job_ends_whole(bed, job)
    check_backup_and_restore(bed, job)
    check_the_other_commands(bed)
    check_that_a_refused_worker_stays_down_until_it_joins_again(bed)


def check_the_dashboard(bed):
    bed("sh deploy/install.sh dashboard")
    unit = "/etc/systemd/system/muster-dashboard.service"
    bed(f"systemd-analyze security --offline=true --threshold=20 {unit}")
    assert bed(f"stat -c %u /proc/{bed.show('dashboard', 'MainPID')}") == bed(
        "id -u muster-dashboard"
    )
    token = "muster token user alice --state-dir /var/lib/muster-coordinator"
    page = bed(f"{token} | python3 -c {shlex.quote(SIGN_IN)}")
    assert "alice" in page and "Free GPUs" in page
    bed("systemctl stop muster-dashboard")
    assert bed.show("dashboard", "Result") == "success"


def check_the_installation(bed):
    for role in ROLES:
        assert bed(f"systemctl is-enabled muster-{role}") == "enabled"
        verified = bed.run(f"systemd-analyze verify --recursive-errors=no muster-{role}.service")
        assert (verified.returncode, verified.stderr) == (0, "")
        assert bed.show(role, "WatchdogUSec") == "1min"
    bed(
        "systemd-analyze security --offline=true --threshold=20 "
        "/etc/systemd/system/muster-coordinator.service"
    )
    assert bed(f"stat -c %U /proc/{bed.show('coordinator', 'MainPID')}") == "muster"
    assert bed("stat -c '%U %a' /var/lib/muster-*").splitlines() == ["muster 700", "root 711"]
    assert bed("find /opt/muster ! -type l '(' ! -user root -o -perm /022 ')'") == ""
    assert "join-token" not in bed("ls /var/lib/muster-worker")
    assert "_MUSTER_COMPLETE" in bed("cat /usr/local/share/bash-completion/completions/muster")


def check_that_bad_arguments_change_nothing(bed):
    before = [bed.show(role, "MainPID") for role in ROLES]
    for arguments, user, complaint in [
        ("wroker", "root", "unknown argument"),
        ("worker --join", "root", "holds no token"),
        ("worker --join muster1.abc", "root", "standard input"),
        ("worker -- --join=muster1.abc", "root", "standard input"),
        ("worker -- --name 'a b'", "root", "yourself"),
        ("coordinator", "alice", "as root"),
    ]:
        done = bed.run(f"sh /srv/muster/deploy/install.sh {arguments}", user)
        assert done.returncode == 2 and complaint in done.stderr, done
    assert [bed.show(role, "MainPID") for role in ROLES] == before


def start_a_job(bed):
    bed("muster login; cat > train.py", "alice", JOB)
    job = bed("muster submit --gpus 0 --nproc-per-node 1 train.py", "alice")

    def started():
        status = bed(f"muster status --json {job}")
        assert json.loads(status)["job"]["state"] in ("queued", "preflight", "running"), status
        return bed.run("cat facts", "alice").stdout

    facts = json.loads(wait_for(started, "the job to start"))
    assert facts["uid"] == int(bed("id -u alice"))
    assert facts["path"].startswith("/opt/muster/releases/")
    cgroup = bed(f"grep ^0:: /proc/{facts['pid']}/cgroup")
    assert re.search(r"/muster-worker\.service/muster-\d+$", cgroup)
    assert bed("cat /sys/fs/cgroup/system.slice/muster-worker.service/cgroup.procs") == ""
    bed("test -e /tmp/from-the-job")
    return job


def check_the_watchdog(bed):
    for role in ROLES:
        folder = f"/run/systemd/system/muster-{role}.service.d"
        quick = "[Service]\nWatchdogSec=4\nRestartSec=0\nLimitCORE=0\n"
        bed(f"mkdir {folder}; cat > {folder}/quick.conf", stdin=quick)
    bed("systemctl daemon-reload; systemctl restart muster-coordinator muster-worker")
    # While each waits for its turn or its partner's, it must keep its own watchdog quiet.
    for role, restarts in (("coordinator", ["1", "0"]), ("worker", ["1", "1"])):
        bed(f"kill -STOP {bed.show(role, 'MainPID')}")
        wait_for(lambda role=role: bed.show(role, "NRestarts") != "0", "the watchdog")
        wait_for(lambda role=role: bed.show(role, "SubState") == "running", "the restart")
        assert [bed.show(each, "NRestarts") for each in ROLES] == restarts
        assert "Watchdog timeout" in bed(f"journalctl --unit muster-{role}")
    bed("rm -r /run/systemd/system/muster-*.d; systemctl daemon-reload")


def check_root_makes_tokens_while_the_daemons_are_stopped(bed):
    bed("systemctl stop muster-coordinator muster-worker")
    assert [bed.show(role, "Result") for role in ROLES] == ["success", "success"]
    bed("touch speak", "alice")
    wait_for(lambda: bed.run("test -e spoken", "alice").returncode == 0, "the job to go on")
    token = bed("muster token user alice")
    assert bed("find /var/lib/muster-coordinator ! -user muster") == ""
    bed("systemctl start muster-coordinator")
    bed("muster login -", "alice", token)


def check_the_upgrade(bed):
    old = bed("ls -d /opt/muster/releases/*")
    listing = f"find {old} -type f ! -name '*.pyc' -printf '%p %i %T@\\n' | sort | sha256sum"
    before = bed(listing)
    bed("echo '# A later version.' >> cli/muster/__init__.py")
    bed(guide("Upgrade"))
    (new,) = set(bed("ls -d /opt/muster/releases/*").split()) - {old}
    for role in ROLES:
        assert bed(f"cat /proc/{bed.show(role, 'MainPID')}/cmdline").startswith(new)
    assert "A later version" in bed(
        "/opt/muster/python -I -c 'import muster; print(open(muster.__file__).read())'"
    )
    assert bed(listing) == before


def check_that_the_job_ends_whole(bed, job):
    bed("touch finish", "alice")
    assert bed.run(f"muster wait {job}", "alice").returncode == 1
    report = json.loads(bed(f"muster report --json {job}", "alice"))
    assert len(report["attempts"]) == 1
    assert re.search(r"code 7\b", json.dumps(report["findings"])), json.dumps(report)
    said = re.findall("before|meanwhile|after", bed(f"muster logs {job}", "alice"))
    assert said == ["before", "meanwhile", "after"]
    leftovers = "find /sys/fs/cgroup -type d -path '*/muster-worker.service/muster-*'"
    wait_for(lambda: not bed(leftovers), "the job's cgroup to go")


def check_backup_and_restore(bed, job):
    for _ in range(2):
        bed(guide("Back up"))
    later = bed("muster token user alice")
    bed(guide("Restore"))
    assert "meanwhile" in bed(f"muster logs {job}", "alice")
    assert bed.run("muster login -", "alice", later).returncode == 6
    wait_for(lambda: node_state(bed) == ["idle"], "the node to return")


def check_the_other_commands(bed):
    bed(guide("Nodes"))
    bed(guide("Tokens"))
    assert bed.run("muster ps", "alice").returncode == 6
    bed(guide("Health and reflection"))
    assert "BEGIN CERTIFICATE" in bed("cat muster.pem")
    bed(guide("Metrics"))
    fetch = "import urllib.request as r; print(r.urlopen('http://127.0.0.1:9470').read().decode())"
    served = bed("python3 -", stdin=fetch)
    assert 'muster_node_up{node="gpu01"}' in served and "process_cpu_seconds_total" in served


def check_that_a_refused_worker_stays_down_until_it_joins_again(bed):
    bed("muster token revoke node:gpu01")
    wait_for(lambda: bed.show("worker", "SubState") != "running", "the worker to be refused")
    wait_for(lambda: bed.show("worker", "ActiveState") != "deactivating", "the worker to end")
    assert (bed.show("worker", "SubState"), bed.show("worker", "ExecMainStatus")) == ("failed", "6")
    bed("muster token join | sh deploy/install.sh worker --join")
    wait_for(lambda: node_state(bed) == ["idle"], "the node to join again")
