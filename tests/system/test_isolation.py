"""The shipped worker unit keeps each job to its own GPUs, under real systemd and a real kernel.

The GPUs are simulated, and their device files have numbers that no driver serves. Opening one
fails with ENXIO where the policy allows it, and with EPERM where it does not.
"""

import json
import shlex

import pytest

from harness import wait_for
from system.systemd_bed import booted
from system.test_systemd import BORROW

pytestmark = pytest.mark.system

# Major 120 is set aside for local use. As with NVIDIA's, a file's number is not its GPU's.
MINORS = (2, 0, 1)
MACHINE = f"""
model: Test
memory_gib: 8
links: [X PIX SYS, PIX X SYS, SYS SYS X]
device_files: {[f"/dev/gpu{minor}" for minor in MINORS]}
"""

LOOK = f"""
import json, os, sys, time

def opens(path):
    try:
        os.close(os.open(path, os.O_RDWR))
    except OSError as error:
        return not isinstance(error, PermissionError)
    return True

def look():
    print(json.dumps({{
        "gpus": [gpu for gpu, minor in enumerate({MINORS}) if opens(f"/dev/gpu{{minor}}")],
        "others": all(map(opens, ["/dev/null", "/dev/ptmx", "/dev/other"])),
        "visible": os.environ["CUDA_VISIBLE_DEVICES"],
        "numbers": os.environ.get("MUSTER_GPU_NUMBERS"),
        "cores": sorted(os.sched_getaffinity(0)),
    }}), flush=True)

look()
for name in sys.argv[1:]:
    while not os.path.exists(name):
        time.sleep(0.05)
    look()
"""

# An interpreter of the owner's, which also runs before the launch.
WRAPPER = """#!/bin/sh
echo "$(for n in 2 0 1; do cat /dev/gpu$n 2>&1 | grep -c permitted; done | xargs) $3" >> denied
exec /opt/muster/python "$@"
"""


@pytest.fixture(scope="module")
def bed(tmp_path_factory):
    with booted(tmp_path_factory.mktemp("bed"), real_root=True) as bed:
        bed(BORROW)
        bed("useradd --create-home --user-group alice; mknod -m 666 /dev/other c 121 0")
        for minor in MINORS:
            bed(f"mknod -m 666 /dev/gpu{minor} c 120 {minor}")
        bed("cat > /srv/machine.yaml", stdin=MACHINE)
        bed("cat > look.py", "alice", stdin=LOOK)
        bed("cat > wrapper; chmod +x wrapper", "alice", stdin=WRAPPER)
        bed("sh deploy/install.sh coordinator")
        bed(
            "muster token join --state-dir /var/lib/muster-coordinator | "
            "sh deploy/install.sh worker --join -- --simulate /srv/machine.yaml"
        )
        bed("muster login")
        bed("muster login", "alice")
        wait_for(lambda: (found := nodes(bed)) and found[0]["state"] == "idle", "the node")
        yield bed


def nodes(bed):
    return json.loads(bed("muster nodes --json", "alice"))["nodes"]


def submit(bed, options, *names):
    return bed(f"muster submit {options} --exec python3 look.py {shlex.join(names)}", "alice")


def seen(bed, job, times=1):
    def looks():
        lines = bed(f"muster logs {job}", "alice").splitlines()
        found = [json.loads(line[line.index("{") :]) for line in lines if '"gpus"' in line]
        assert found or '"failed"' not in (status := bed(f"muster status --json {job}")), status
        return found[times - 1 :]

    return wait_for(looks, f"job {job} to look")[0]


def test_each_job_can_open_only_its_own_gpus(bed):
    assert nodes(bed)[0]["machine"]["isolation"]["gpus"]["enforced"]
    assert "enforced: GPUs" in bed("muster nodes -v", "alice")
    assert "enforced: GPUs" in bed("muster doctor --quick --simulate /srv/machine.yaml", "alice")

    one = submit(bed, "--gpus 1 --cpus 1", "again")
    first = seen(bed, one)
    assert (first["gpus"], first["visible"], first["numbers"]) == ([2], "0", "2")
    assert first["others"] and len(first["cores"]) == 1

    # Its rehearsal checks by UUID that the new numbers mean the planned GPUs.
    two = submit(bed, "--gpus 2 --python ./wrapper")
    second = seen(bed, two)
    assert (second["gpus"], second["visible"]) == ([0, 1], "0,1")
    bed(f"muster wait {two}", "alice")
    denied = set(bed("cat denied", "alice").splitlines())
    assert {"1 1 1 access", "0 0 1 rehearsal", "0 0 1 command"} <= denied

    on_cpu = seen(bed, submit(bed, "--gpus 0 --cpus 1"))
    assert on_cpu["gpus"] == [] and on_cpu["cores"] != first["cores"]
    assert json.loads(bed("muster shell --gpus 1 -- python3 look.py", "alice"))["gpus"] in (
        [0],
        [1],
    )

    bed("systemctl daemon-reload; systemctl restart muster-worker")
    wait_for(lambda: nodes(bed)[0]["state"] == "busy", "the worker")
    beside = wait_for(
        lambda: bed.run(f"muster shell {one} -- python3 look.py", "alice").stdout, "it"
    )
    assert json.loads(beside) == first
    bed("touch again", "alice")
    assert seen(bed, one, times=2) == first
    bed(f"muster wait {one}", "alice")
    wait_for(lambda: not bed("systemctl list-units --plain --no-legend 'muster-*.scope'"), "scopes")


def test_a_job_over_its_memory_is_killed_alone(bed):
    memory = nodes(bed)[0]["machine"]["isolation"]["memory"]
    if not memory["enforced"]:
        assert "memory" not in bed("cat /sys/fs/cgroup/cgroup.controllers")
        pytest.skip(f"the kernel's limit was not exercised: {memory['reason']}")
    neighbour = submit(bed, "--gpus 1 --memory 200M", "over")
    seen(bed, neighbour)
    greedy = "muster submit --gpus 1 --memory 200M --exec python3 -c 'b\"x\" * (400 << 20)'"
    job = bed(greedy, "alice")
    assert bed.run(f"muster wait {job}", "alice").returncode == 1
    found = json.loads(bed(f"muster status --json {job}", "alice"))["findings"][0]
    assert found["code"] == "host-oom" and "limit of 200 MiB" in found["summary"]
    bed(f"touch over; muster wait {neighbour}", "alice")
