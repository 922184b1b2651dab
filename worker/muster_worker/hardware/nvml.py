"""Reads NVML, in a process of its own, because a call to a sick driver can block for ever.

    python -m muster_worker.hardware.nvml              one line of JSON: a Machine
    python -m muster_worker.hardware.nvml 0 2          a line now and then: a Machine with only
                                                       the health of these GPUs

A field that cannot be read is left out, which means unknown.
"""

import ctypes
import functools
import itertools
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import pynvml

from muster_worker.programs.system import die_with_parent

Fields = dict[str, Any]

GPU_DEADLINE_S = 10.0
HEALTH_PERIOD_S = 2.0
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
_SWITCH = 2


def _ask(name: str, *arguments: Any) -> Any:
    """None if this GPU, this driver or this release of the library cannot answer."""
    try:
        value = getattr(pynvml, name)(*arguments)
    except (pynvml.NVMLError, AttributeError):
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
    return fields


def _holders(handle: Any) -> list[Fields]:
    computing = _ask("nvmlDeviceGetComputeRunningProcesses", handle) or []
    computing += _ask("nvmlDeviceGetMPSComputeRunningProcesses", handle) or []
    drawing = {
        p.pid: p.usedGpuMemory or 0
        for p in _ask("nvmlDeviceGetGraphicsRunningProcesses", handle) or []
    }
    holders = [
        {"pid": process.pid, "memory_bytes": process.usedGpuMemory}
        for process in computing
        if process.pid not in drawing or (process.usedGpuMemory or 0) >= DESKTOP_BYTES
    ]
    memory = _ask("nvmlDeviceGetMemoryInfo", handle)
    if memory and not holders:
        unexplained = memory.used - sum(drawing.values())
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
            if info.state:  # zero also if the call failed
                return bool(info.state == 3 and info.status == 0)
    return None


def _nvlinks(handle: Any) -> list[str]:
    """For each active link, the bus id at its other end, or "switch"."""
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
    gpu.update(_health(handle))
    mig = _ask("nvmlDeviceGetMigMode", handle)
    gpu["mig"] = mig and bool(mig[0])
    gpu["compute_mode"] = _COMPUTE_MODES.get(_ask("nvmlDeviceGetComputeMode", handle))
    gpu["fabric_ready"] = _fabric_ready(handle)
    gpu["holders"] = _holders(handle)
    gpu["_nvlinks"], gpu["_handle"] = _nvlinks(handle), handle


def _read_link(a: Fields, b: Fields, link: Fields, bus_ids: set[str]) -> None:
    handles = a["_handle"], b["_handle"]
    # An old driver does not name the far end's type; a far end that is no GPU is then a switch.
    switched = min(
        sum(r == "switch" or (r != "" and r not in bus_ids) for r in g["_nvlinks"]) for g in (a, b)
    )
    # The library's own constant for "read" is a tuple by mistake, so it is a plain 0 here.
    statuses = [_ask("nvmlDeviceGetP2PStatus", x, y, 0) for x, y in (handles, handles[::-1])]
    if all(status == 0 for status in statuses) or any(
        status in (1, 2, 3, 4, 5) for status in statuses
    ):
        link["advertised"] = all(status == 0 for status in statuses)
    if (
        switched
        and "switch" not in a["_nvlinks"]
        and _ask("nvmlDeviceGetP2PStatus", *handles, 2) != 0
    ):
        switched = 0  # its links lead to a GPU that this container cannot see
    if count := a["_nvlinks"].count(b.get("bus_id")) or switched:
        link.update(
            path="PATH_NVL",
            nvlinks=count,
            nvswitch=count == switched and b.get("bus_id") not in a["_nvlinks"],
        )
    elif path := _PATHS.get(_ask("nvmlDeviceGetTopologyCommonAncestor", *handles)):
        link["path"] = f"PATH_{path}"


def _within_deadline(calls: Iterable[Callable[[], None]]) -> list[str | None]:
    """Run each call in a thread, so that one blocked GPU hides no other. Returns their errors."""
    errors: list[str | None] = []

    def run(place: int, call: Callable[[], None]) -> None:
        try:
            call()
            errors[place] = None
        except pynvml.NVMLError as error:
            errors[place] = _words(error)

    threads = []
    for place, call in enumerate(calls):
        errors.append(f"NVML did not answer in {GPU_DEADLINE_S:.0f} s")
        threads.append(threading.Thread(target=run, args=(place, call), daemon=True))
        threads[-1].start()
    deadline = time.monotonic() + GPU_DEADLINE_S
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return list(errors)


def _words(error: Any) -> str:
    known = {4: "no permission", 15: "it has fallen off the bus", 16: "it needs a reset",
             9: "the driver is not loaded", 18: "driver/library version mismatch"}  # fmt: skip
    return known.get(error.value, f"NVML error {error.value}")


def inventory() -> Fields:
    gpus = [{"index": i, "uuid": f"unread-{i}"} for i in range(pynvml.nvmlDeviceGetCount())]
    errors = _within_deadline(functools.partial(_read_gpu, gpu) for gpu in gpus)
    # A GPU outside this job's device cgroup is not this job's concern.
    gpus = [dict(g, lost=e) for g, e in zip(gpus, errors, strict=True) if e != "no permission"]
    bus_ids = {str(gpu.get("bus_id")) for gpu in gpus}
    links = [
        (a, b, {"pair": {"a": a["index"], "b": b["index"]}})
        for a, b in itertools.combinations(gpus, 2)
    ]

    def read_links() -> None:
        for a, b, link in links:
            if not a["lost"] and not b["lost"]:
                _read_link(a, b, link, bus_ids)

    _within_deadline([read_links])
    return {
        "driver": _ask("nvmlSystemGetDriverVersion"),
        "gpus": [{key: value for key, value in gpu.items() if key[0] != "_"} for gpu in gpus],
        "links": [link for _, _, link in links],
    }


def follow_health(indices: list[int]) -> None:
    handles = {index: pynvml.nvmlDeviceGetHandleByIndex(index) for index in indices}
    gpus: dict[int, Fields] = {
        index: {"index": index, "uuid": _ask("nvmlDeviceGetUUID", handle), "xids": []}
        for index, handle in handles.items()
    }
    events = _ask("nvmlEventSetCreate")
    for handle in handles.values():
        _ask("nvmlDeviceRegisterEvents", handle, pynvml.nvmlEventTypeXidCriticalError, events)
    streaks = dict.fromkeys(indices, 0)
    while True:
        for index, handle in handles.items():
            gpu = gpus[index]
            try:
                gpu.update(_health(handle))
            except pynvml.NVMLError as error:
                gpu["lost"] = _words(error)
            streaks[index] = streaks[index] + 1 if gpu.get("throttling") else 0
            if streaks[index] < THROTTLED_READINGS:
                gpu["throttling"] = []
            use = _ask("nvmlDeviceGetUtilizationRates", handle)
            if use and use.gpu > 50 and (width := _ask("nvmlDeviceGetCurrPcieLinkWidth", handle)):
                gpu["pcie_loaded_width"] = max(width, gpu.get("pcie_loaded_width", 0))
        print(json.dumps({"gpus": list(gpus.values())}), flush=True)

        began = time.monotonic()
        event = _ask("nvmlEventSetWait_v2", events, int(HEALTH_PERIOD_S * 1000)) if events else None
        if event:
            gpu = gpus.get(_ask("nvmlDeviceGetIndex", event.device), {"xids": []})
            gpu["xids"] = list(dict.fromkeys([*gpu["xids"], event.eventData]))
        # A storm of events, or a wait that fails at once, must not make this spin.
        time.sleep(0.05 if event else max(began + HEALTH_PERIOD_S - time.monotonic(), 0))


def main() -> None:
    die_with_parent()
    try:
        pynvml.nvmlInit()
        if sys.argv[1:]:
            follow_health([int(argument) for argument in sys.argv[1:]])
        machine = inventory()
    except pynvml.NVMLError as error:
        missing = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
        machine = {"no_library": True} if missing else {"driver_error": _words(error)}
    print(json.dumps(machine), flush=True)
    os._exit(0)  # a thread may be blocked in the driver


if __name__ == "__main__":
    main()
