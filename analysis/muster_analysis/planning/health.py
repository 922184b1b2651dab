"""What an inventory and its probes say of a machine."""

from collections.abc import Iterable, Iterator

from muster_analysis.findings import ERROR, NOTE, WARNING, finding
from muster_analysis.findings.codes import CODES
from muster_analysis.findings.known.gpus import P2P_CURE
from muster_analysis.findings.xids import FATAL_XIDS, NVLINK_XIDS, RECOVERY_XID
from muster_analysis.planning import p2p
from muster_proto import hardware_pb2 as hw
from muster_proto.finding_pb2 import Finding
from muster_proto.job_pb2 import Report
from muster_proto.links import FAULTY, ends, has_efa
from muster_proto.util import text

# NCCL takes up to about 55 MiB of /dev/shm for each rank and communicator.
SHM_PER_GPU = 64 << 20

_LINK_FAULTS = {
    hw.LINK_STATE_HUNG: ("p2p-hang", "never finish"),
    hw.LINK_STATE_CORRUPT: ("p2p-corrupt", "deliver wrong bytes"),
    hw.LINK_STATE_SLOW: ("p2p-slow", "are far slower than through the host"),
}


def fault_of(gpu: hw.Gpu) -> Finding | None:
    """Why no job can use this GPU, if that is so."""
    fatal = [xid for xid in gpu.xids if xid in FATAL_XIDS]
    if gpu.lost:
        code, what = "gpu-lost", f"is lost: {gpu.lost}"
    elif gpu.uncorrected_errors:
        code, what = (
            "gpu-ecc",
            f"has {text.counted(gpu.uncorrected_errors, 'uncorrected ECC error')}",
        )
    elif gpu.remap_failed:
        code, what = "gpu-ecc", "failed to replace a bad row of memory"
    elif fatal:
        code, what = FATAL_XIDS[fatal[0]], f"logged Xid {fatal[0]}"
    elif gpu.recovery_action:
        code, what = "gpu-xid", f"needs {gpu.recovery_action} after a fault, its driver says"
    elif gpu.quarantine:
        code, what = "gpu-quarantined", f"is quarantined: {gpu.quarantine}"
    elif gpu.HasField("fabric_ready") and not gpu.fabric_ready:
        code, what = "fabric-manager", "has not joined its NVSwitch fabric"
    elif gpu.mig:
        code, what = "gpu-mig", "is split with MIG, and Muster places jobs on whole GPUs only"
    elif gpu.compute_mode == "prohibited":
        code, what = "gpu-compute-mode", "is in the compute mode 'prohibited'"
    else:
        return None
    return finding(code, ERROR, f"GPU {gpu.index} {what}", gpus=[gpu.index])


def busy_finding(gpu: hw.Gpu) -> Finding:
    holders = " and ".join(map(_describe_holder, gpu.holders[:4]))
    more = f" and {len(gpu.holders) - 4} more" if len(gpu.holders) > 4 else ""
    summary = f"GPU {gpu.index} is in use by {holders}{more}"
    return finding("gpu-busy", WARNING, summary, gpus=[gpu.index])


def _describe_holder(holder: hw.Holder) -> str:
    facts = [
        f"pid {holder.pid}" if holder.pid else "",
        f"user {holder.user}" if holder.user else "",
        f"{holder.memory_bytes >> 20} MiB" if holder.memory_bytes else "",
    ]
    name = "another Muster job" if holder.claim else holder.command or "a process"
    return f"{name} ({', '.join(filter(None, facts))})" if any(facts) else name


def gpu_warnings(gpu: hw.Gpu) -> Iterator[Finding]:
    """What is amiss with a GPU that still works."""
    name, gpus = f"GPU {gpu.index}", [gpu.index]
    if gpu.throttling:
        summary = f"{name} is slowed by {' and '.join(gpu.throttling)}"
        yield finding("gpu-throttled", WARNING, summary, gpus=gpus)
    if gpu.remap_pending:
        summary = f"{name} needs a reset to replace a bad row of memory"
        yield finding("gpu-remap-pending", NOTE, summary, gpus=gpus)
    if 0 < gpu.pcie_loaded_width < gpu.pcie_max_width:
        summary = (
            f"{name} runs at PCIe x{gpu.pcie_loaded_width} under load, of x{gpu.pcie_max_width}"
        )
        # Half the lanes is how many boards feed two slots.
        severity = WARNING if 2 * gpu.pcie_loaded_width < gpu.pcie_max_width else NOTE
        yield finding("pcie-narrow", severity, summary, gpus=gpus)
    for xid in gpu.xids:
        if xid not in FATAL_XIDS:
            remedy = "This Xid needs no reset. 13, 31 and 43 usually mean a bug in a GPU kernel."
            if xid in NVLINK_XIDS or xid == RECOVERY_XID:
                remedy = (
                    "Its line in dmesg says whether it is fatal. Muster leaves the GPU out if the "
                    "driver asks for a reset."
                )
            yield finding(
                "gpu-xid",
                WARNING,
                f"{name} logged Xid {xid}",
                remedy=remedy,
                gpus=gpus,
                subject=str(xid),
            )


def link_findings(machine: hw.Machine, among: list[hw.Link] | None = None) -> Iterator[Finding]:
    """One finding for each kind of faulty pair."""
    for state, (code, effect) in _LINK_FAULTS.items():
        links = [k for k in (machine.links if among is None else among) if k.state == state]
        if links:
            workaround = text.settings(p2p.settings_for(p2p.safe_reach(machine, machine.links)))
            yield finding(
                code,
                ERROR,
                f"direct copies {effect} between GPUs {pair_list(links)}",
                remedy=f"Muster avoids such pairs, or sets {workaround}. {_cure(machine, links)}",
                pairs=map(ends, links),
                evidence=[f"{pair_list([k])}: {k.detail}" for k in links if k.detail],
            )


def unknown_links(links: Iterable[hw.Link]) -> Iterator[Finding]:
    """Pairs that a probe tried and could not judge."""
    tried = [link for link in links if link.state == hw.LINK_STATE_UNKNOWN and link.detail]
    if tried:
        yield finding(
            "p2p-unknown",
            NOTE,
            f"P2P could not be probed between GPUs {pair_list(tried)}",
            pairs=map(ends, tried),
            evidence=sorted({link.detail for link in tried}),
        )


def pair_list(links: Iterable[hw.Link]) -> str:
    names = [f"{link.pair.a}↔{link.pair.b}" for link in links]
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more pairs" if len(names) > 8 else "")


def _cure(machine: hw.Machine, links: list[hw.Link]) -> str:
    involved = {index for link in links for index in ends(link)}
    gpus = [gpu for gpu in machine.gpus if gpu.index in involved]
    if all(link.path == hw.PATH_NVL for link in links):
        return "For a lasting cure, reset the GPUs, and reseat the NVLink bridge if there is one."
    if machine.virtual_machine:
        return "A virtual machine needs its IOMMU and ACS: ask the host's administrator about P2P."
    cures = []
    if any(gpu.iommu for gpu in gpus):
        cures.append(f"The IOMMU is on. {CODES['iommu-on'].remedy}")
    if any(gpu.acs for gpu in gpus):
        cures.append(f"PCIe ACS is on. {CODES['acs-on'].remedy}")
    if not cures and gpus and all(g.HasField("iommu") and g.HasField("acs") for g in gpus):
        return f"The IOMMU and ACS are off already; try a newer driver than {machine.driver}."
    return " ".join(cures) or P2P_CURE


def driver_finding(machine: hw.Machine) -> Finding:
    code = "driver-mismatch" if "mismatch" in machine.driver_error.lower() else "driver-error"
    return finding(code, ERROR, f"the NVIDIA driver does not work: {machine.driver_error}")


def host_warnings(machine: hw.Machine, gpu_count: int) -> Iterator[Finding]:
    """What a job on this many GPUs may trip over."""
    if gpu_count < 2:
        return
    if machine.HasField("shm_free_bytes") and machine.shm_free_bytes < gpu_count * SHM_PER_GPU:
        summary = (
            f"/dev/shm has {machine.shm_free_bytes >> 20} MiB free, "
            f"and NCCL may need {gpu_count * SHM_PER_GPU >> 20} MiB for {gpu_count} GPUs"
        )
        yield finding("shm-too-small", WARNING, summary)
    if machine.hidden_lost_gpus:
        summary = (
            f"{text.numbered('GPU', machine.hidden_lost_gpus)} outside CUDA_VISIBLE_DEVICES "
            "cannot be read, and NCCL queries every GPU when it starts"
        )
        yield finding("gpu-lost", WARNING, summary, gpus=machine.hidden_lost_gpus)


def setup_notes(machine: hw.Machine) -> Iterator[Finding]:
    """Settings that an administrator should know of, and that need not trouble every job."""
    risky = [k for k in machine.links if k.path != hw.PATH_NVL and p2p.offers_p2p(k)]
    if risky and not machine.virtual_machine:
        severity = WARNING if any(link.state in FAULTY for link in risky) else NOTE
        if gpus := [gpu.index for gpu in machine.gpus if gpu.iommu]:
            yield finding("iommu-on", severity, gpus=gpus)
        if gpus := [gpu.index for gpu in machine.gpus if gpu.acs]:
            yield finding("acs-on", severity, gpus=gpus)
    if gpus := [gpu.index for gpu in machine.gpus if gpu.compute_mode == "exclusive"]:
        summary = f"only one process at a time may use {text.numbered('GPU', gpus)}"
        yield finding("gpu-compute-mode", NOTE, summary, gpus=gpus)
    if machine.shm_removed_at_logout:
        yield finding("shm-removed-at-logout", NOTE)
    if down := [port.name for port in machine.infiniband if not port.active]:
        yield finding(
            "ib-port-down", NOTE, f"NCCL skips inactive InfiniBand ports: {', '.join(down)}"
        )
    limited = machine.HasField("memlock_bytes") and machine.memlock_bytes >= 0
    if limited and any(port.active for port in machine.infiniband):
        network = "EFA" if has_efa(machine) else "InfiniBand"
        summary = (
            f"memlock is limited to {machine.memlock_bytes >> 10} KiB, too little for {network}"
        )
        if machine.memlock_bytes < 1 << 30:
            yield finding("ib-memlock", WARNING, summary)


def reason_to_drain(report: Report) -> Finding | None:
    """A fault of the node itself.

    GPUs that are busy are none, nor is a broken interpreter, nor a link that NCCL would not use.
    """
    machine = report.plan.nodes[0].machine
    findings = examine(machine)
    began = [r for r in report.plan.rehearsals if r.outcome != hw.REHEARSAL_OUTCOME_NOT_STARTED]
    findings += report.findings if began else []
    of_links = {code for code, _ in _LINK_FAULTS.values()}
    findings = [found for found in findings if found.code not in of_links]
    findings += link_findings(machine, p2p.in_use(machine, machine.links, machine.nccl_conf))
    return next((found for found in findings if found.severity == ERROR), None)


def examine(machine: hw.Machine) -> list[Finding]:
    """Everything that `muster doctor` has to say of a machine."""
    if machine.driver_error:
        return [driver_finding(machine)]
    findings = []
    if machine.visibility_error:
        findings.append(finding("visible-devices", WARNING, machine.visibility_error))
    for gpu in machine.gpus:
        if fault := fault_of(gpu):
            # MIG and a compute mode are someone's choice; a health check must not drain for them.
            if fault.code in ("gpu-mig", "gpu-compute-mode"):
                fault.severity = WARNING
            findings.append(fault)
        elif gpu.holders:
            findings.append(busy_finding(gpu))
        findings += gpu_warnings(gpu)
    return [
        *findings,
        *link_findings(machine),
        *unknown_links(machine.links),
        *host_warnings(machine, len(machine.gpus)),
        *setup_notes(machine),
    ]
