"""The real nvidia-ml-py and the real commands, on a stand-in for the driver."""

import ctypes
import os

import pynvml
import pytest

import nvml
from harness import wait_for
from nvml import GIB


@pytest.fixture
def driver(muster, tmp_path_factory):
    def install(count, era=nvml.NEW):
        libraries = nvml.build(tmp_path_factory.getbasetemp(), era)
        installed = nvml.Driver(muster.folder / "driver", libraries, count)
        muster.env.update(installed.env)
        return installed

    return install


def examine(muster, **env):
    return muster("doctor", "--json", "--quick", env=env)


def gpus_of(result):
    return result.json["machine"]["gpus"]


def links_of(result):
    return {tuple(link["pair"]): link for link in result.json["machine"]["links"]}


def verdicts(result):
    """What is said of GPUs. The rest depends on the host, as the size of /dev/shm does."""
    return {(f["code"], f["severity"], *f["gpus"]) for f in result.findings if f["gpus"]}


def start_shell_job(muster, source, *options):
    """A job without torch, which starts sooner."""
    return muster.start_run("--no-preflight", *options, "--exec", "sh", "-c", source)


def until(name):
    return f"until [ -e {name} ]; do sleep 0.02; done"


@pytest.mark.parametrize(
    ("ours", "theirs", "field"),
    [
        ("Memory", "c_nvmlMemory_t", "used"),
        ("Memory2", "c_nvmlMemory_v2_t", "used"),
        ("Pci", "nvmlPciInfo_t", "busId"),
        ("Process", "c_nvmlProcessInfo_t", "usedGpuMemory"),
        ("Use", "c_nvmlUtilization_t", "gpu"),
        ("Event", "c_nvmlEventData_t", "eventData"),
        ("Fabric", "c_nvmlGpuFabricInfoV_t", "state"),
        ("Field", "c_nvmlFieldValue_t", "value"),
    ],
)
def test_the_stand_in_lays_out_structures_as_pynvml_does(tmp_path_factory, ours, theirs, field):
    library = ctypes.CDLL(
        nvml.build(tmp_path_factory.getbasetemp(), nvml.NEW) / "libnvidia-ml.so.1"
    )
    structure = getattr(pynvml, theirs)
    layout = (ctypes.c_size_t * 2).in_dll(library, f"layout_{ours}")
    assert list(layout) == [ctypes.sizeof(structure), getattr(structure, field).offset]


def test_what_a_geforce_does_not_support_is_unknown_and_no_fault(muster, driver):
    gpus = driver(2)
    gpus.set(0, p2p=1)
    result = examine(muster)
    assert (result.code, verdicts(result)) == (0, set())
    assert result.json["simulated"] is False
    assert result.json["machine"]["driver"] == "580.1"
    gpu = gpus_of(result)[1]
    assert (gpu["uuid"], gpu["model"]) == (gpus.uuids[1], "Stand-in GeForce")
    assert (gpu["bus_id"], gpu["memory_bytes"]) == ("0000:1b:00.0", 24 * GIB)
    assert not {"uncorrected_errors", "remap_failed", "mig", "fabric_ready"} & set(gpu)
    assert links_of(result)[0, 1]["state"] == "not-advertised"
    assert result.json["plan"]["gpus"] == [0, 1]


def test_pcie_levels_and_nvlink_bridges_with_gaps(muster, driver):
    gpus = driver(5)
    gpus.bridge(1, 3, [0, 3, 4, 17])
    gpus.set(0, level1=10, level2=20, level3=40, level4=50, p2p4=6)
    result = muster("doctor", "--json", "--quick", "--gpus", 2)
    links = links_of(result)
    assert [links[0, b]["path"] for b in (1, 2, 3, 4)] == ["pix", "pxb", "node", "sys"]
    assert (links[1, 2]["path"], links[1, 2]["advertised"]) == ("phb", True)
    assert "advertised" not in links[0, 4]
    assert (links[1, 3]["nvlinks"], links[1, 3]["nvswitch"]) == (4, False)
    assert result.json["topology"]["nvlink_pairs"] == [[1, 3]]
    assert result.json["plan"]["gpus"] == [1, 3]


@pytest.mark.parametrize(("era", "far_bus"), [(nvml.NEW, -1), (nvml.OLD, 0xC0), (nvml.OLD, -1)])
def test_nvswitch_joins_every_pair_however_the_driver_names_it(muster, driver, era, far_bus):
    gpus = driver(3, era)
    for gpu in range(3):
        gpus.set(gpu, far_end=2, nvlink_p2p=0, **{f"link{n}": far_bus for n in range(12)})
    links = links_of(examine(muster)).values()
    assert [(k["path"], k["nvlinks"], k["nvswitch"]) for k in links] == [("nvl", 12, True)] * 3


def test_bridges_to_gpus_outside_the_cgroup_are_no_switch(muster, driver):
    gpus = driver(4)
    gpus.bridge(0, 1, [0, 1])
    gpus.bridge(2, 3, [0, 1])
    for gpu in (1, 3):
        gpus.fail(gpu, nvml.NO_PERMISSION)
    result = examine(muster)
    assert {pair: link["path"] for pair, link in links_of(result).items()} == {(0, 1): "phb"}
    assert verdicts(result) == set()


def test_lost_and_blocked_gpus_hide_no_other(muster, driver):
    gpus = driver(7)
    gpus.fail(0, nvml.LOST)
    gpus.fail(1, nvml.UNKNOWN)
    gpus.fail(2, nvml.RESET_REQUIRED, "nvmlDeviceGetMemoryInfo")
    gpus.fail(3, nvml.BLOCK)
    gpus.fail(4, nvml.BLOCK, "nvmlDeviceGetComputeMode")
    result = examine(muster, MUSTER_NVML_TIMEOUT="1")
    assert (result.code, verdicts(result)) == (3, {("gpu-lost", "error", n) for n in range(5)})
    reasons = ["fallen off the bus", "Unknown Error", "reset", "did not answer", "did not answer"]
    for gpu, reason in zip(gpus_of(result), reasons, strict=False):
        assert reason in gpu["lost"]
    assert links_of(result)[5, 6]["path"] == "phb"
    assert result.json["plan"]["gpus"] == [5, 6]


def test_gpus_that_wake_one_after_another_are_not_lost(muster, driver):
    gpus = driver(16)
    for gpu in range(16):
        gpus.set(gpu, wake_ms=100)
    result = examine(muster, MUSTER_NVML_TIMEOUT="1")
    assert result.json["plan"]["gpus"] == list(range(16))


@pytest.mark.parametrize(
    ("error", "code"), [(nvml.MISMATCH, "driver-mismatch"), (nvml.NOT_LOADED, "driver-error")]
)
def test_a_broken_driver_is_an_error_except_to_a_cpu_job(muster, driver, error, code):
    driver(2).fail("all", error)
    result = examine(muster)
    assert (result.code, result.alarms) == (3, [code])
    result = start_shell_job(muster, "echo ran").result()
    assert (result.code, result.alarms, result.out) == (3, [code], "")
    result = start_shell_job(muster, "echo ran", "--gpus", 0).result()
    assert (result.code, result.out) == (0, "ran\n")


def test_a_driver_that_never_answers_does_not_stop_a_cpu_job(muster, driver):
    driver(1).fail("all", nvml.BLOCK)
    assert start_shell_job(muster, "echo ran", "--gpus", 0).result().out == "ran\n"


def test_each_state_of_health_gets_its_finding(muster, driver):
    states = [
        ({"ecc": 0, "corrected": 9, "lifelong_ecc": 2, "rows": [3, 1, 0, 0], "fabric": 3}, None),
        ({"ecc": 2}, ("gpu-ecc", "error")),
        ({"rows": [0, 8, 0, 1]}, ("gpu-ecc", "error")),
        ({"rows": [0, 1, 1, 0]}, ("gpu-remap-pending", "note")),
        ({"retiring": 1}, ("gpu-remap-pending", "note")),
        ({"compute_mode": 2}, ("gpu-compute-mode", "warning")),
        ({"compute_mode": 3}, ("gpu-compute-mode", "note")),
        ({"mig": 1}, ("gpu-mig", "warning")),
        ({"mig": 0, "mig_pending": 1}, None),
        ({"fabric": 2}, ("fabric-manager", "error")),
        ({"fabric": 3, "fabric_status": nvml.UNKNOWN}, ("fabric-manager", "error")),
        ({"fabric": 3, "fabric_status": 3}, None),
        ({"throttle": 0x48}, ("gpu-throttled", "warning")),
        ({"throttle": 0x05, "width": 1}, None),  # idle and at its power cap, which is normal
    ]
    gpus = driver(len(states))
    for gpu, (keys, _) in enumerate(states):
        gpus.set(gpu, **keys)
    result = examine(muster)
    assert verdicts(result) == {(*said, gpu) for gpu, (_, said) in enumerate(states) if said}
    assert result.json["plan"]["gpus"] == [0, 3, 4, 6, 8, 11, 12, 13]
    assert "heat" in result.finding("gpu-throttled")["summary"]


def test_computing_makes_a_gpu_busy_and_a_desktop_does_not(muster, driver):
    gpus = driver(8)
    small, pid = GIB // 4, os.getpid()
    gpus.set(0, graphics=[1, 3 * GIB, 2, small], compute=[2, small], used=3 * GIB + small)
    gpus.set(1, graphics=[1, -1], used=3 * GIB)  # -1 is a size that NVML does not know
    gpus.set(2, reserved=3 * GIB)
    gpus.set(3, compute=[pid, small], used=small)
    gpus.set(4, compute=[pid, 8 * GIB], graphics=[pid, 8 * GIB], used=8 * GIB)
    gpus.set(5, compute=[pid, -1])
    gpus.set(6, mps=[pid, small])
    gpus.set(7, used=8 * GIB)  # by another container
    result = examine(muster)
    assert verdicts(result) == {("gpu-busy", "warning", gpu) for gpu in range(3, 8)}
    assert result.json["plan"]["gpus"] == [0, 1, 2]
    (holder,) = gpus_of(result)[3]["holders"]
    assert (holder["pid"], holder["memory_bytes"]) == (pid, small)
    assert holder["command"] and holder["user"]


def test_an_old_driver_still_shows_processes_and_throttling(muster, driver):
    gpus = driver(3, nvml.OLD)
    gpus.set(0, compute=[os.getpid(), GIB])
    gpus.set(1, throttle=0x80)
    assert verdicts(examine(muster)) == {
        ("gpu-busy", "warning", 0),
        ("gpu-throttled", "warning", 1),
    }


def test_a_library_that_lacks_most_functions_still_runs_a_job(muster, driver):
    driver(2, nvml.BARE)
    result = start_shell_job(muster, "echo $CUDA_VISIBLE_DEVICES", "--gpus", 2).result()
    assert (result.code, result.out, verdicts(result)) == (0, "0,1\n", set())


def test_a_job_gets_numbers_within_the_inherited_uuids(muster, driver):
    gpus = driver(4)
    gpus.set(2, compute=[os.getpid(), GIB])
    muster.env["CUDA_VISIBLE_DEVICES"] = f"{gpus.uuids[3]},{gpus.uuids[2]},{gpus.uuids[1][:12]}"
    job = start_shell_job(muster, "echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER", "--gpus", 2)
    assert job.result().out == "1,3 PCI_BUS_ID\n"


@pytest.mark.parametrize(("visible", "code"), [("1,1", "visible-devices"), ("MIG-ab", "gpu-mig")])
def test_a_list_that_shows_no_whole_gpu_rejects_the_job(muster, driver, visible, code):
    driver(2)
    muster.env["CUDA_VISIBLE_DEVICES"] = visible
    result = start_shell_job(muster, "true").result()
    assert (result.code, result.alarms) == (3, [code])


def test_a_fatal_xid_quarantines_the_gpu_and_the_restart_avoids_it(muster, driver):
    gpus = driver(3)
    first = f"[ $TORCHELASTIC_RESTART_COUNT = 1 ] || {{ {until('crash')}; exit 1; }}"
    job = start_shell_job(muster, first, "--gpus", 2, "--max-restarts", 1)
    gpus.wait_until_watched(1)
    gpus.fail(1, nvml.UNKNOWN, "nvmlDeviceGetIndex")
    gpus.set(1, xids=[13] * 900 + [48])
    wait_for(lambda: "Xid 48" in job.err, "the finding")
    muster.write("crash", "")
    result = job.result()
    assert result.state == "succeeded"
    assert [a["nodes"][0]["gpus"] for a in result.report["attempts"]] == [[0, 1], [0, 2]]
    assert {("gpu-ecc", "error", 1), ("gpu-xid", "warning", 1)} <= verdicts(result)
    assert verdicts(examine(muster)) == {("gpu-quarantined", "error", 1)}


def test_an_nvlink_xid_takes_a_gpu_out_only_if_the_driver_asks_for_a_reset(muster, driver):
    gpus = driver(3)
    first = f"[ $TORCHELASTIC_RESTART_COUNT = 1 ] || {{ {until('crash')}; exit 1; }}"
    job = start_shell_job(muster, first, "--gpus", 2, "--max-restarts", 1)
    for gpu, action in ((0, 0), (1, 1)):
        gpus.wait_until_watched(gpu)
        gpus.set(gpu, **{f"field{pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION}": action})
    gpus.set(0, xids=[145])
    gpus.set(1, xids=[146])
    wait_for(lambda: "Xid 145" in job.err and "needs a reset" in job.err, "the findings")
    muster.write("crash", "")
    result = job.result()
    assert [a["nodes"][0]["gpus"] for a in result.report["attempts"]] == [[0, 1], [0, 2]]
    assert verdicts(examine(muster)) == {("gpu-xid", "error", 1)}


def test_the_hosts_pages_in_a_superchips_memory_do_not_make_it_busy(muster, driver):
    gpus = driver(4)
    gpus.set(0, own_numa_node=0, used=20 * GIB)
    gpus.set(1, name="NVIDIA GH200 480GB", used=20 * GIB)
    gpus.set(2, own_numa_node=4, used=20 * GIB, compute=[os.getpid(), GIB])
    gpus.set(3, used=20 * GIB)
    assert verdicts(examine(muster)) == {("gpu-busy", "warning", 2), ("gpu-busy", "warning", 3)}


def test_gpus_without_permission_leave_no_gaps_in_the_numbers(muster, driver):
    gpus = driver(4)
    for gpu in (0, 2):
        gpus.fail(gpu, nvml.NO_PERMISSION)
    muster.env["CUDA_VISIBLE_DEVICES"] = "0,1"
    job = start_shell_job(muster, f"echo $CUDA_VISIBLE_DEVICES; {until('end')}", "--gpus", 2)
    gpus.wait_until_watched(3)
    gpus.set(3, xids=[31])
    wait_for(lambda: "GPU 1 logged Xid 31" in job.err, "the finding")
    muster.write("end", "")
    result = job.result()
    assert (result.state, result.out) == ("succeeded", "0,1\n")
    surveyed = result.report["attempts"][0]["nodes"][0]["machine"]["gpus"]
    assert [gpu["uuid"] for gpu in surveyed] == gpus.uuids[1::2]


def test_a_trainings_report_has_each_gpus_memory_and_utilisation(muster, driver):
    gpus = driver(2)
    source = """
        weight = torch.ones(1, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.1)
        while not Path("end").exists():
            weight.sum().backward()
            optimizer.step()
            time.sleep(0.01)
        """
    job = muster.start_run("--no-preflight", muster.script(source))
    gpus.wait_until_watched(1)
    gpus.set(0, used=9 * nvml.GIB, use=35)

    def seen():
        report = muster("status", "last", "--json").json
        gpus = report["attempts"][0].get("training", {}).get("gpus") if report["attempts"] else []
        return gpus and "utilisation_percent" in gpus[0]

    wait_for(seen, "the readings")
    muster.write("end", "")
    busy, unread = job.result().report["attempts"][0]["training"]["gpus"]
    assert (busy["peak_bytes"], busy["utilisation_percent"]) == (9 * nvml.GIB, 35)
    assert busy["memory"] and busy["total_bytes"] == 24 * nvml.GIB
    assert "utilisation_percent" not in unread


def test_trouble_during_a_job_is_seen_while_another_gpu_blocks(muster, driver):
    gpus = driver(6)
    gpus.set(2, throttle=0x40)
    gpus.set(3, use=100, width=4)
    gpus.set(4, use=0, width=1)  # an idle link narrows to save power
    muster.env["MUSTER_NVML_TIMEOUT"] = "1"
    job = start_shell_job(muster, until("end"), "--gpus", 6)
    for gpu in range(6):
        gpus.wait_until_watched(gpu)
    gpus.fail(0, nvml.BLOCK)
    gpus.fail(1, nvml.LOST)
    gpus.set(5, ecc=1)
    signs = ("did not answer", "fallen off", "heat", "PCIe x4", "ECC")
    wait_for(lambda: all(sign in job.err for sign in signs), "the findings")
    muster.write("end", "")
    result = job.result()
    assert result.state == "succeeded"
    assert verdicts(result) == {
        ("gpu-lost", "warning", 0),
        ("gpu-lost", "warning", 1),
        ("gpu-throttled", "warning", 2),
        ("pcie-narrow", "warning", 3),
        ("gpu-ecc", "warning", 5),
    }


def test_a_torch_that_cannot_use_the_gpus_blames_no_hardware(muster, driver):
    driver(3)
    result = muster("doctor", "--json")
    assert [link["state"] for link in links_of(result).values()] == ["unknown"] * 3
    assert "CUDA" in result.finding("p2p-unknown")["evidence"][0]
    rejection = result.finding("rehearsal-failed")
    assert "could not start" in rejection["summary"] and "CUDA" in rejection["summary"]
    assert "--python" in rejection["remedy"]
    assert (result.code, result.json["plan"]) == (3, None)


def test_uuids_replace_numbers_that_a_lost_gpu_has_shifted(muster, driver):
    gpus = driver(2)
    gpus.fail(0, nvml.LOST)
    rehearsals = muster("doctor", "--json").json["rehearsals"]
    assert [(r["env"], r["outcome"]) for r in rehearsals] == [
        ({}, "wrong-gpu"),
        # It got past the check, and as far as a stand-in allows.
        ({"CUDA_VISIBLE_DEVICES": gpus.uuids[1]}, "not-started"),
    ]


def test_a_gpus_device_file_goes_by_its_minor_number(muster, driver):
    driver(2).set(0, minor=3)
    assert [gpu.get("device_file") for gpu in gpus_of(examine(muster))] == ["/dev/nvidia3", None]
