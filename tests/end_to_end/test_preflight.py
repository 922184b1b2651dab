"""Probes, rehearsals and healing, live on simulated machines."""

import json

from harness import wait_for

SHOW = """
import json, os, time
if os.environ["RANK"] == "0":
    with open(os.environ.get("SHOW", "env.json"), "w") as file:
        json.dump(dict(os.environ), file)
while os.environ.get("HOLD") and not os.path.exists("go"):
    time.sleep(0.05)
"""
BRIDGED = "X NV4 PHB\nNV4 X PHB\nPHB PHB X"
NVLS = {"NCCL_NVLS_ENABLE": "0"}


def start(muster, machine, *options, env=None):
    script = muster.script(SHOW, prelude="")
    return muster.start_run("--simulate", machine, *options, script, env=env)


def seen(muster, name="env.json"):
    return json.loads((muster.folder / name).read_text())


def link_states(machine):
    return {tuple(link["pair"]): link["state"] for link in machine["links"]}


def test_doctor_judges_every_pair_and_jobs_then_plan_from_the_cache(muster):
    faults = [
        {"kind": "p2p-hang", "pairs": [[0, 2]]},
        {"kind": "p2p-corrupt", "pairs": [[0, 3]]},
        {"kind": "p2p-slow", "pairs": [[1, 2]], "ratio": 0.2},
        {"kind": "p2p-slow", "pairs": [[1, 3]], "ratio": 0.45},
    ]
    machine = muster.machine("X NV2 SYS SYS\nNV2 X SYS SYS\nSYS SYS X PIX\nSYS SYS PIX X", faults)

    doctor = muster("doctor", "--simulate", machine, "--json")
    assert doctor.code == 3 and "probing GPUs 2↔3" in doctor.err
    assert link_states(doctor.json["machine"]) == {
        (0, 1): "good", (0, 2): "hung", (0, 3): "corrupt",
        (1, 2): "slow", (1, 3): "good", (2, 3): "good",
    }  # fmt: skip
    assert doctor.finding("p2p-hang")["pairs"] == [[0, 2]]
    assert doctor.json["topology"] == {"gpus": 4, "nvlink_pairs": [[0, 1]]}
    assert doctor.json["plan"]["env"] == {"NCCL_P2P_LEVEL": "PIX"}

    job = start(muster, machine, "--gpus", 4).result()
    assert job.code == 0 and "probing" not in job.err and "rehearsing" not in job.err
    assert job.finding("p2p-hang")["severity"] == "warning" and job.report["job"]["simulated"]
    expected = {
        "CUDA_VISIBLE_DEVICES": "0,1,2,3",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "NCCL_P2P_LEVEL": "PIX",
    }
    assert seen(muster).items() >= expected.items()

    exported = muster("doctor", "--simulate", machine, "--export")
    assert exported.code == 0
    assert {f"export {k}={v}" for k, v in expected.items()} <= set(exported.out.splitlines())
    quick = muster("doctor", "--simulate", machine, "--quick", "--gpus", 2)
    assert "SYS HUNG" in quick.out and "on simulated GPUs 0, 1 " in quick.out


def test_a_gpu_that_a_hung_copy_wedges_is_quarantined_and_the_rest_are_still_probed(muster):
    faults = [
        {"kind": "p2p-hang", "pairs": [[0, 1]]},
        {"kind": "gpu-lost", "gpus": [1], "when_exists": "wedged"},
    ]
    doctor = muster.start("doctor", "--simulate", muster.machine(3, faults), "--json")
    wait_for(lambda: "probing GPUs 0↔1" in doctor.err, "the probe")
    muster.write("wedged", "")
    result = doctor.result()
    assert result.finding("gpu-quarantined")["gpus"] == [1]
    states = link_states(result.json["machine"])
    assert (states[0, 2], states[1, 2], result.json["plan"]["gpus"]) == ("good", "unknown", [0, 2])


def test_retest_forgets_a_fault_that_has_been_mended(muster):
    fault = {"kind": "p2p-corrupt", "pairs": [[0, 1]], "when_exists": "broken"}
    arguments = "doctor", "--simulate", muster.machine(2, [fault]), "--json"
    broken = muster.write("broken", "")
    assert muster(*arguments).alarms == ["p2p-corrupt"]
    broken.unlink()
    assert muster(*arguments).alarms == ["p2p-corrupt"]
    retested = muster(*arguments, "--retest")
    assert (retested.code, retested.alarms, retested.json["plan"]["env"]) == (0, [], {})


def test_the_rehearsal_combines_the_cures_of_two_faults(muster):
    faults = [
        {"kind": "collective-error", "message": "Failed to bind NVLink SHARP", "cured_by": NVLS},
        {"kind": "collective-hang", "min_bytes": 8 << 20, "cured_by": {"NCCL_SHM_DISABLE": "1"},
         "message": "failed to extend /dev/shm/nccl-x"},
    ]  # fmt: skip
    result = start(muster, muster.machine("X NV4\nNV4 X", faults), "--gpus", 2).result()
    assert result.code == 0 and result.node["env"] == NVLS | {"NCCL_SHM_DISABLE": "1"}
    assert seen(muster)["NCCL_SHM_DISABLE"] == "1"


def test_a_collective_that_nothing_cures_rejects_the_job_or_shrinks_a_range(muster):
    fault = {"kind": "collective-error", "min_gpus": 3, "message": "strange trouble"}
    machine = muster.machine(3, [fault], p2p="none")
    rejected = start(muster, machine, "--gpus", 3).result()
    assert (rejected.code, rejected.state, rejected.report["attempts"]) == (3, "rejected", [])
    assert "strange trouble" in rejected.finding("rehearsal-failed")["evidence"]
    assert not (muster.folder / "env.json").exists()
    shrunk = start(muster, machine, "--gpus", "2:3").result()
    assert (shrunk.code, shrunk.node["gpus"], seen(muster)["WORLD_SIZE"]) == (0, [0, 1], "2")
    assert shrunk.finding("world-size-changed")


def test_a_job_on_one_gpu_is_only_warned_when_nccl_fails(muster):
    machine = muster.machine(1, [{"kind": "collective-error", "min_gpus": 1}])
    result = start(muster, machine, "--gpus", 1).result()
    assert (result.code, result.alarms) == (0, ["rehearsal-failed"])
    assert result.node["reason"].startswith("its rehearsal failed")
    assert "last ran" not in result.finding("rehearsal-failed")["summary"]
    again = start(muster, machine, "--gpus", 1, "--dry-run").result()
    assert "failed on GPU 0 when it last ran" in again.finding("rehearsal-failed")["summary"]


def test_the_rehearsal_checks_results_when_the_user_leaves_a_corrupt_pair_on(muster):
    machine = muster.machine(2, [{"kind": "p2p-corrupt", "pairs": [[0, 1]]}])
    result = start(muster, machine, "--gpus", 2, env={"NCCL_P2P_LEVEL": "SYS"}).result()
    assert result.code == 3 and result.finding("unsafe-setting")["pairs"] == [[0, 1]]
    assert "wrong results" in result.finding("rehearsal-failed")["summary"]


def test_after_a_stall_with_no_restart_left_the_report_gives_the_plan_that_would_work(muster):
    machine = muster.machine(
        BRIDGED, [{"kind": "p2p-corrupt", "pairs": [[0, 1]], "when_exists": "broken"}]
    )
    script = muster.script(
        "join()\nPath('broken').touch()\ndist.broadcast(torch.ones(1), 1 - RANK)"
    )
    result = muster.run("--simulate", machine, "--gpus", 2, "--hang-timeout", 2, script)
    assert (result.code, len(result.report["attempts"]), result.node["gpus"]) == (4, 1, [0, 1])
    assert result.alarms == ["p2p-corrupt", "collective-stalled"]
    assert result.report["plan"]["nodes"][0]["gpus"] == [0, 2] and "GPUs 0, 2" in result.err


def test_a_gpu_that_fails_under_a_job_is_left_out_of_its_restart(muster):
    machine = muster.machine(
        3, [{"kind": "gpu-ecc", "gpus": [1], "when_exists": "broken"}], p2p="none"
    )
    source = """
        import os
        if os.environ["RANK"] == "1" and not os.path.exists("broken"):
            open("broken", "w").close()
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        """
    script = muster.script(source, prelude="")
    result = muster.run("--simulate", machine, "--gpus", "2:3", "--max-restarts", 1, script)
    assert result.code == 0
    assert [a["nodes"][0]["gpus"] for a in result.report["attempts"]] == [[0, 1, 2], [0, 2]]
    assert (result.findings[0]["code"], result.findings[0]["gpus"]) == ("gpu-ecc", [1])
    assert "from 3 to 2" in result.finding("world-size-changed")["summary"]


def test_runs_with_different_homes_never_share_a_gpu_or_a_port(muster):
    machine = muster.machine(4)

    def holding(name, *options):
        env = {"SHOW": name, "HOLD": "1", "MUSTER_HOME": str(muster.folder / f"home-{name}")}
        return start(muster, machine, "--gpus", 2, "--master-port", 21987, *options, env=env)

    jobs = [holding("a"), holding("b")]
    wait_for(
        lambda: all((muster.folder / n).exists() and (muster.folder / n).read_text() for n in "ab")
    )
    a, b = seen(muster, "a"), seen(muster, "b")
    assert {a["CUDA_VISIBLE_DEVICES"], b["CUDA_VISIBLE_DEVICES"]} == {"0,1", "2,3"}
    assert a["MASTER_PORT"] != b["MASTER_PORT"]

    refused = holding("c").result()
    assert refused.code == 3 and "another Muster job" in refused.finding("gpu-busy")["summary"]
    jobs += [holding("d", "--wait", "--no-preflight"), holding("e", "--share-gpus")]
    muster.wait_for_file("e")
    wait_for(lambda: "waiting for GPUs" in jobs[2].err, "the job to wait")
    assert not (muster.folder / "d").exists()
    muster.write("go", "")
    assert [job.result().code for job in jobs] == [0, 0, 0, 0]


def test_cuda_visible_devices_bounds_the_probes_and_the_plan(muster):
    machine = muster.machine(4, [{"kind": "p2p-hang", "pairs": [[0, 1]]}])
    result = start(muster, machine, env={"CUDA_VISIBLE_DEVICES": "3,1"}).result()
    assert link_states(result.node["machine"]) == {(1, 3): "good"}
    assert (seen(muster)["CUDA_VISIBLE_DEVICES"], seen(muster)["WORLD_SIZE"]) == ("1,3", "1")
