"""A job's devices, cores and limits. Plain folders stand for cgroups here."""

import os

import pytest

from muster_proto import hardware_pb2 as hw
from muster_worker.isolation import Isolator, cores, scopes
from muster_worker.sentinel.muster_sentinel.audit.devices import gpu_number
from muster_worker.shim import bounds, cgroup
from muster_worker.shim_process import Confinement

ABLE = scopes.Abilities("", "", "")
# Two sockets of four cores, with each core's second thread numbered 8 higher.
CORES = [cores.Core(n, n % 8 // 4, n % 8) for n in range(16)]
LIMITS = {"cores": [2, 3], "cpuset": True, "memory_bytes": 1 << 30}


def described(abilities, *files):
    machine = hw.Machine(gpus=[hw.Gpu(index=n, device_file=f) for n, f in enumerate(files)])
    isolator = Isolator(abilities)
    isolator.describe(machine)
    return isolator, machine.isolation


def test_the_policy_allows_all_but_the_other_gpus():
    isolator, _ = described(ABLE, "/dev/null", "/dev/zero")
    scope = isolator.confine([1]).scope
    allowed = {word.rpartition("=")[2] for word in scope if "DeviceAllow" in word}
    assert "--property=DevicePolicy=strict" in scope
    assert {"/dev/char/1:5", "/dev/char/195:255", "char-231", "char-511"} <= allowed
    assert not {"/dev/char/1:3", "char-1", "char-195"} & allowed


def test_a_failed_inventory_does_not_take_a_launching_jobs_gpus():
    isolator, _ = described(ABLE, "/dev/null", "/dev/zero")
    before = isolator.confine([1])
    isolator.describe(hw.Machine(driver_error="NVML did not answer"))
    assert isolator.confine([1]) == before


def test_what_is_not_enforced_says_why_and_hides_nothing():
    isolator, isolation = described(ABLE, "/dev/null", None)
    assert (isolation.gpus.enforced, isolation.memory.enforced) == (False, True)
    assert isolation.gpus.reason == "GPU 1 has no known device file"
    assert not isolator.confine([1]).scope
    limited = isolator.confine([1], memory_bytes=1 << 30)
    assert limited.scope and not limited.gpus
    isolator, _ = described(scopes.Abilities.none("no"), "/dev/null")
    advised = {"cores": [0], "cpuset": False, "memory_bytes": 0}
    assert isolator.confine([0], [0], 1 << 30) == Confinement(advised)


def test_gpus_are_renumbered_for_cuda_and_back_for_reports(monkeypatch):
    env = Confinement(gpus=[2, 5]).renumber({"CUDA_VISIBLE_DEVICES": "5,2"})
    assert env["CUDA_VISIBLE_DEVICES"] == "1,0"
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert [gpu_number(index) for index in range(3)] == [5, 2, None]
    by_uuid = {"CUDA_VISIBLE_DEVICES": "GPU-a"}
    assert Confinement(gpus=[2]).renumber(by_uuid).items() >= by_uuid.items()


@pytest.mark.parametrize(
    ("count", "near", "taken", "chosen"),
    [
        (4, [1], [], [4, 5, 12, 13]),
        (4, [0, 1], [], [0, 4, 8, 12]),
        (4, [1], [4, 5, 6, 12, 13, 14], [0, 7, 8, 15]),
        (2, [], range(1, 16), [0, 8]),
    ],
)
def test_a_job_gets_whole_free_cores_near_its_gpus(count, near, taken, chosen):
    assert cores.choose(count, CORES, near, taken) == chosen


def test_cores_are_read_from_sysfs(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {5, 9})
    folder = tmp_path / "sys/devices/system/cpu/cpu9"
    (folder / "node1").mkdir(parents=True)
    (folder / "topology").mkdir()
    (folder / "topology/thread_siblings_list").write_text("8-9\n")
    assert cores.usable(tmp_path) == [(5, None, 5), (9, 1, 8)]


def test_the_limits_are_the_jobs_and_not_the_shims(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroup, "is_delegated", lambda folder: folder == tmp_path)
    monkeypatch.setattr(cgroup, "own_cgroup", lambda: tmp_path)
    job = cgroup.create("muster-7")
    (job / "memory.swap.max").write_text("max")
    bounds.impose(job, LIMITS)
    assert {str(p.relative_to(tmp_path)): p.read_text() for p in tmp_path.rglob("*.*")} == {
        "worker/cgroup.procs": "0",
        "cgroup.subtree_control": "+cpuset +memory",
        "muster-7/cpuset.cpus": "2,3",
        "muster-7/memory.max": "1073741824",
        "muster-7/memory.swap.max": "0",
        "muster-7/memory.oom.group": "1",
    }
    with pytest.raises(OSError, match="no cgroup"):
        bounds.impose(None, LIMITS)


@pytest.mark.parametrize(("oom", "kills", "over"), [(1, 3, True), (0, 3, False), (1, 0, False)])
def test_only_a_kill_at_its_own_limit_is_held_against_a_job(tmp_path, oom, kills, over):
    (tmp_path / "memory.events").write_text(f"low 0\nmax 40\noom {oom}\noom_kill {kills}\n")
    (tmp_path / "memory.peak").write_text("1073745920\n")
    expected = {"limit_bytes": 1 << 30, "peak_bytes": 1073745920}
    assert bounds.over_memory(tmp_path, LIMITS) == (expected if over else None)
