"""Reads NVML, in a process of its own, because a call to a sick driver can block for ever.

    python -m muster_worker.hardware.nvml              one line of JSON: a Machine
    python -m muster_worker.hardware.nvml 0 2          a line now and then: a Machine with only
                                                       the health of these GPUs, by NVML's indices
    python -m muster_worker.hardware.nvml readings 0 2     the same, with only what nvidia-smi shows

A field that cannot be read is left out, which means unknown. MUSTER_NVML_TIMEOUT is how many
seconds of silence make a GPU lost.
"""

import contextlib
import ctypes
import functools
import itertools
import json
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import pynvml

from muster_worker.programs.system import block_job_signals, die_with_parent

Fields = dict[str, Any]

SILENCE_S = 10.0
HEALTH_PERIOD_S = 2.0
# After an Xid, until the driver is asked what it makes of it.
VERDICT_DELAY_S = 0.2
# A faulty kernel logs an Xid for each of its warps, and a fatal one may be queued behind them.
EVENTS_AT_ONCE = 1000
# One reading may be a spike.
THROTTLED_READINGS = 3
# A desktop's programs hold compute contexts too, but small ones.
DESKTOP_BYTES = 1 << 30
# Memory in use that no listed process explains belongs to another container.
UNEXPLAINED_BYTES = 2 << 30

_LOST = (15, 16, 999)  # GPU is lost, reset required, unknown error
_PATHS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
_COMPUTE_MODES = {0: "default", 1: "exclusive", 2: "prohibited", 3: "exclusive"}
_THROTTLES = {0x08: "a hardware slowdown", 0x60: "heat", 0x80: "the power supply's brake"}
_RECOVERY_FIELD = 230
# 5 asks for the IMEX domain to be mended, which is no fault of this GPU.
_RECOVERY_ACTIONS = {
    1: "a reset",
    2: "a reboot",
    3: "a reset",
    4: "a reset",
    6: "a reset",
    7: "a reboot",
}
_SWITCH = 2
_NOT_SUPPORTED = 3
_WORDS = {
    4: "no permission",
    9: "the driver is not loaded",
    15: "it has fallen off the bus",
    16: "it needs a reset",
    18: "driver/library version mismatch",
}
# For a few functions that an old driver lacks, the library raises an error of another family.
_NO_ANSWER = (
    pynvml.NVMLError,
    AttributeError,
    getattr(pynvml, "NVMLLibraryMismatchError", AttributeError),
)


def _ask(name: str, *arguments: Any) -> Any:
    """None if this GPU, this driver or this release of the library cannot answer."""
    try:
        value = getattr(pynvml, name)(*arguments)
    except _NO_ANSWER:
        return None
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _bus_id(info: Any) -> str:
    bus = info.busId.decode() if isinstance(info.busId, bytes) else info.busId
    domain, _, rest = bus.lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}"


def _health(handle: Any) -> Fields:
    """Raises NVMLError if the GPU is lost."""
    fields: Fields = {}
    try:
        fields["memory_bytes"] = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    except pynvml.NVMLError as error:
        if error.value in _LOST:
            raise
    fields["uncorrected_errors"] = _ask("nvmlDeviceGetTotalEccErrors", handle, 1, 0)
    if rows := _ask("nvmlDeviceGetRemappedRows", handle):
        fields["remap_pending"], fields["remap_failed"] = bool(rows[2]), bool(rows[3])
    elif (retiring := _ask("nvmlDeviceGetRetiredPagesPendingStatus", handle)) is not None:
        fields["remap_pending"] = bool(retiring)
    reasons = _ask("nvmlDeviceGetCurrentClocksEventReasons", handle)
    if reasons is None:
        reasons = _ask("nvmlDeviceGetCurrentClocksThrottleReasons", handle)
    fields["throttling"] = [words for bits, words in _THROTTLES.items() if (reasons or 0) & bits]
    fields["pcie_max_width"] = _ask("nvmlDeviceGetMaxPcieLinkWidth", handle)
    # NVML tells an Xid without its message. This is the driver's own verdict on it.
    for answer in _ask("nvmlDeviceGetFieldValues", handle, [_RECOVERY_FIELD]) or ():
        if answer.nvmlReturn == pynvml.NVML_SUCCESS:
            fields["recovery_action"] = _RECOVERY_ACTIONS.get(answer.value.uiVal, "")
    return fields


def _processes(handle: Any, kind: str) -> dict[int, int | None]:
    """The memory of each, by pid."""
    name = f"nvmlDeviceGet{kind}RunningProcesses"
    found = _ask(name, handle)
    if found is None:
        found = _ask(f"{name}_v2", handle)  # all that an old driver has
    return {process.pid: process.usedGpuMemory for process in found or ()}


def _memory(handle: Any) -> Any:
    # The first version counts what the driver reserves for itself as used.
    memory = _ask("nvmlDeviceGetMemoryInfo", handle, getattr(pynvml, "nvmlMemory_v2", None))
    return memory or _ask("nvmlDeviceGetMemoryInfo", handle)


def _lends_memory_to_host(handle: Any) -> bool:
    """The memory of a GH200 or GB200 is a NUMA node, and the kernel's own pages count as used."""
    # The GH200's first drivers have no call for this.
    by_name = "GH200" in (_ask("nvmlDeviceGetName", handle) or "")
    return by_name or _ask("nvmlDeviceGetNumaNodeId", handle) is not None


def _used_bytes(handle: Any) -> int | None:
    if _lends_memory_to_host(handle):
        return sum(filter(None, _processes(handle, "Compute").values())) or None
    memory = _memory(handle)
    return int(memory.used) if memory else None


def _holders(handle: Any) -> list[Fields]:
    computing = _processes(handle, "Compute") | _processes(handle, "MPSCompute")
    drawing = _processes(handle, "Graphics")
    holders: list[Fields] = [
        {"pid": pid, "memory_bytes": size}
        for pid, size in computing.items()
        if pid not in drawing or (size or 0) >= DESKTOP_BYTES
    ]
    memory = None if _lends_memory_to_host(handle) else _memory(handle)
    if memory and not holders and None not in drawing.values():
        unexplained = memory.used - sum(filter(None, drawing.values()))
        if unexplained > max(UNEXPLAINED_BYTES, memory.total // 20):
            holders.append(
                {"command": "a process that NVML does not list", "memory_bytes": unexplained}
            )
    return holders


def _fabric_ready(handle: Any) -> bool | None:
    for call, structure in (("InfoV", "c_nvmlGpuFabricInfoV_t"), ("Info", "c_nvmlGpuFabricInfo_t")):
        if hasattr(pynvml, structure):
            info = getattr(pynvml, structure)()
            _ask(f"nvmlDeviceGetGpuFabric{call}", handle, ctypes.byref(info))
            if info.state and info.status != _NOT_SUPPORTED:  # the state is zero if the call failed
                return bool(info.state == 3 and info.status == 0)
    return None


def _nvlinks(handle: Any) -> list[str]:
    """For each active link, the bus id at its other end, "switch", or "" if NVML does not say."""
    remotes = []
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):  # active links can have gaps between them
        if _ask("nvmlDeviceGetNvLinkState", handle, link):
            switch = _ask("nvmlDeviceGetNvLinkRemoteDeviceType", handle, link) == _SWITCH
            info = None if switch else _ask("nvmlDeviceGetNvLinkRemotePciInfo", handle, link)
            remotes.append("switch" if switch else _bus_id(info) if info else "")
    return remotes


def _read_gpu(gpu: Fields) -> None:
    handle = pynvml.nvmlDeviceGetHandleByIndex(gpu["index"])
    gpu["uuid"] = _ask("nvmlDeviceGetUUID", handle) or gpu["uuid"]
    gpu["model"] = _ask("nvmlDeviceGetName", handle)
    if pci := _ask("nvmlDeviceGetPciInfo", handle):
        gpu["bus_id"] = _bus_id(pci)
    if (minor := _ask("nvmlDeviceGetMinorNumber", handle)) is not None:
        gpu["device_file"] = f"/dev/nvidia{minor}"
    gpu.update(_health(handle))
    mig = _ask("nvmlDeviceGetMigMode", handle)
    gpu["mig"] = mig and bool(mig[0])
    gpu["compute_mode"] = _COMPUTE_MODES.get(_ask("nvmlDeviceGetComputeMode", handle))
    gpu["fabric_ready"] = _fabric_ready(handle)
    gpu["holders"] = _holders(handle)
    gpu["_nvlinks"], gpu["_handle"] = _nvlinks(handle), handle


def _read_link(a: Fields, b: Fields, link: Fields, bus_ids: set[str]) -> None:
    handles = a["_handle"], b["_handle"]
    # The library's own constant for "read" is a tuple by mistake, so it is a plain 0 here.
    statuses = {_ask("nvmlDeviceGetP2PStatus", x, y, 0) for x, y in (handles, handles[::-1])}
    if statuses == {0} or statuses & {1, 2, 3, 4, 5}:
        link["advertised"] = statuses == {0}
    # A far end that is none of our GPUs is a switch, or a GPU that is lost or that this container
    # cannot see. An old driver does not say which, but it knows whether NVLink joins the pair.
    outward = min(sum(remote not in bus_ids for remote in gpu["_nvlinks"]) for gpu in (a, b))
    named = all("switch" in gpu["_nvlinks"] for gpu in (a, b))
    if direct := a["_nvlinks"].count(b.get("bus_id")):
        link.update(path="PATH_NVL", nvlinks=direct)
    elif outward and (named or _ask("nvmlDeviceGetP2PStatus", *handles, 2) == 0):
        link.update(path="PATH_NVL", nvlinks=outward, nvswitch=True)
    elif path := _PATHS.get(_ask("nvmlDeviceGetTopologyCommonAncestor", *handles)):
        link["path"] = f"PATH_{path}"


def _silence_s() -> float:
    with contextlib.suppress(KeyError, ValueError):
        if 0 < (seconds := float(os.environ["MUSTER_NVML_TIMEOUT"])) < threading.TIMEOUT_MAX:
            return seconds
    return SILENCE_S


def _within_deadline(calls: Iterable[Callable[[], None]]) -> list[str | None]:
    """Run each call in a thread, so that one blocked GPU hides no other. Returns their errors.

    Each answer renews the deadline, because the driver may wake sleeping GPUs one at a time.
    """
    answers: queue.SimpleQueue[tuple[int, str | None]] = queue.SimpleQueue()

    def run(place: int, call: Callable[[], None]) -> None:
        try:
            call()
            answers.put((place, None))
        except Exception as error:
            answers.put((place, _words(error)))

    errors: list[str | None] = []
    for place, call in enumerate(calls):
        errors.append(f"NVML did not answer in {_silence_s():g} s")
        threading.Thread(target=run, args=(place, call), daemon=True).start()
    with contextlib.suppress(queue.Empty):
        for _ in errors:
            place, errors[place] = answers.get(timeout=_silence_s())
    return errors


def _words(error: Exception) -> str:
    if isinstance(error, pynvml.NVMLError):
        return _WORDS.get(error.value, f"NVML error {error.value} ({error})")
    return f"NVML's answer could not be read ({error!r})"


def inventory() -> Fields:
    driver = _ask("nvmlSystemGetDriverVersion")  # before a blocked call can hold the library's lock
    gpus = [{"index": i, "uuid": f"unread-{i}"} for i in range(pynvml.nvmlDeviceGetCount())]
    errors = _within_deadline(functools.partial(_read_gpu, gpu) for gpu in gpus)
    # A GPU outside this job's device cgroup is not this job's concern.
    gpus = [dict(g, lost=e) for g, e in zip(gpus, errors, strict=True) if e != "no permission"]
    # CUDA, and so CUDA_VISIBLE_DEVICES, numbers the rest without gaps.
    nvml_indices = [gpu["index"] for gpu in gpus]
    gpus = [dict(gpu, index=place) for place, gpu in enumerate(gpus)]
    bus_ids = {str(gpu["bus_id"]) for gpu in gpus if "bus_id" in gpu}
    links = [
        (a, b, {"pair": {"a": a["index"], "b": b["index"]}})
        for a, b in itertools.combinations(gpus, 2)
    ]
    _within_deadline(
        functools.partial(_read_link, a, b, link, bus_ids)
        for a, b, link in links
        if not a["lost"] and not b["lost"]
    )
    return {
        "driver": driver,
        "nvml_indices": nvml_indices,
        "gpus": [_public(gpu) for gpu in gpus],
        "links": [dict(link) for _, _, link in links],
    }


def _public(gpu: Fields) -> Fields:
    # A copy comes first, since a late thread may still be writing.
    return {key: value for key, value in dict(gpu).items() if key[0] != "_"}


def _gauges(handle: Any) -> Fields:
    use = _ask("nvmlDeviceGetUtilizationRates", handle)
    # The newer call takes the place of one that is deprecated.
    heat = _ask("nvmlDeviceGetTemperatureV", handle, pynvml.NVML_TEMPERATURE_GPU)
    if heat is None:
        heat = _ask("nvmlDeviceGetTemperature", handle, pynvml.NVML_TEMPERATURE_GPU)
    return {
        "utilisation_percent": use and use.gpu,
        "used_bytes": _used_bytes(handle),
        "temperature_c": heat,
    }


def follow_readings(indices: list[int]) -> None:
    """A GPU that does not answer is left out from then on."""

    def read(gpu: Fields) -> None:
        handle = pynvml.nvmlDeviceGetHandleByIndex(gpu["index"])
        gpu.update(_gauges(handle), holders=_holders(handle))

    gpus: list[Fields] = [{"index": index} for index in indices]
    while True:
        errors = _within_deadline(functools.partial(read, gpu) for gpu in gpus)
        gpus = [gpu for gpu, error in zip(gpus, errors, strict=True) if not error]
        print(json.dumps({"gpus": gpus}), flush=True)
        time.sleep(HEALTH_PERIOD_S)


def _read_in_use(gpu: Fields, events: Any) -> None:
    if "_handle" not in gpu:
        handle = gpu["_handle"] = pynvml.nvmlDeviceGetHandleByIndex(gpu["index"])
        gpu["uuid"] = _ask("nvmlDeviceGetUUID", handle)
        if events:
            _ask("nvmlDeviceRegisterEvents", handle, pynvml.nvmlEventTypeXidCriticalError, events)
    handle = gpu["_handle"]
    health = _health(handle)
    gpu["_throttled"] = gpu.get("_throttled", 0) + 1 if health["throttling"] else 0
    gpu.update(health if gpu["_throttled"] >= THROTTLED_READINGS else dict(health, throttling=[]))
    gpu.update(_gauges(handle))
    loaded = (gpu["utilisation_percent"] or 0) > 50
    if loaded and (width := _ask("nvmlDeviceGetCurrPcieLinkWidth", handle)):
        gpu["pcie_loaded_width"] = max(width, gpu.get("pcie_loaded_width", 0))


def _await_xids(gpus: list[Fields], events: Any, wait_s: float) -> bool:
    """Add those that come within this time, or are queued already. Returns whether any did."""
    # By handle, because a GPU that has fallen off the bus no longer tells its index.
    by_handle = {_address(gpu["_handle"]): gpu for gpu in gpus if "_handle" in gpu}
    for count in range(EVENTS_AT_ONCE):
        event = _ask("nvmlEventSetWait_v2", events, 0 if count else int(wait_s * 1000))
        if not event:
            return count > 0
        gpu = by_handle.get(_address(event.device))
        if gpu and event.eventData not in gpu["xids"]:
            gpu["xids"].append(event.eventData)
    return True


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def follow_health(indices: list[int]) -> None:
    gpus: list[Fields] = [{"index": index, "xids": []} for index in indices]
    events = _ask("nvmlEventSetCreate")

    def tell() -> None:
        print(json.dumps({"gpus": [_public(gpu) for gpu in gpus]}), flush=True)

    while True:
        answering = [gpu for gpu in gpus if not gpu.get("lost")]
        errors = _within_deadline(functools.partial(_read_in_use, g, events) for g in answering)
        for gpu, error in zip(answering, errors, strict=True):
            gpu["lost"] = error
        tell()
        due = time.monotonic() + HEALTH_PERIOD_S
        while (left_s := due - time.monotonic()) > 0:
            if events and _await_xids(gpus, events, left_s):
                tell()  # at once, since the job is probably about to end
                due = min(due, time.monotonic() + VERDICT_DELAY_S)
            # A storm of events, or a wait that fails at once, must not make this spin.
            time.sleep(0.05)


def main() -> None:
    die_with_parent()
    block_job_signals()
    try:
        pynvml.nvmlInit()
        if sys.argv[1:2] == ["readings"]:
            follow_readings([int(argument) for argument in sys.argv[2:]])
        elif sys.argv[1:]:
            follow_health([int(argument) for argument in sys.argv[1:]])
        machine = inventory()
    except pynvml.NVMLError as error:
        missing = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
        machine = {"no_library": True} if missing else {"driver_error": _words(error)}
    print(json.dumps(machine), flush=True)
    os._exit(0)  # a thread may be blocked in the driver


if __name__ == "__main__":
    main()
