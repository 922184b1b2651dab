"""From a job's wishes and a machine to its GPUs and NCCL variables, or to the reason why not."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from muster_analysis.findings import ERROR, NOTE, WARNING, finding
from muster_analysis.planning import health, p2p
from muster_analysis.planning.subset import best_subset, links_among, speed
from muster_proto import hardware_pb2 as hw
from muster_proto import job_pb2
from muster_proto.finding_pb2 import Finding
from muster_proto.job_pb2 import GpuRequest, JobSpec
from muster_proto.links import FAULTY, cell_of, ends
from muster_proto.specs import users_settings
from muster_proto.util import text

_ASK_THE_SCHEDULER = (
    "Ask the scheduler for GPUs. If it does not manage them and the whole node is yours, name them "
    "with --env CUDA_VISIBLE_DEVICES=0,1."
)


@dataclass(frozen=True)
class Plan:
    gpus: list[int]
    env: dict[str, str]
    ranks: int
    reason: str
    findings: list[Finding] = field(default_factory=list)


@dataclass(frozen=True)
class Shortage:
    findings: list[Finding]
    # Busy GPUs that would end it by becoming free.
    awaited: list[int] = field(default_factory=list)


def wanted(request: GpuRequest, machine: hw.Machine) -> tuple[int, int]:
    """The fewest and the most GPUs that the job will take."""
    if request.kind == GpuRequest.KIND_ALL:
        return max(len(machine.gpus), 1), max(len(machine.gpus), 1)
    if request.kind == GpuRequest.KIND_DEFAULT:
        if not (machine.gpus or machine.driver_error or machine.visibility_error):
            return 0, 0
        return request.min, request.max or max(len(machine.gpus), 1)
    return request.min, request.max


def pairs_to_probe(spec: JobSpec, machine: hw.Machine) -> list[hw.Link]:
    if spec.skip_preflight:
        return []
    idle = [gpu.index for gpu in machine.gpus if not gpu.holders and not health.fault_of(gpu)]
    if spec.purpose != job_pb2.PURPOSE_DOCTOR:
        fewest, most = wanted(spec.gpus, machine)
        if most < 2 or (len(idle) < fewest and not spec.share_gpus):
            return []
    return [
        link
        for link in links_among(machine.links, idle)
        if link.state == hw.LINK_STATE_UNKNOWN and not link.detail
    ]


def make_plan(spec: JobSpec, machine: hw.Machine, ceiling: int | None = None) -> Plan | Shortage:
    fewest, most = wanted(spec.gpus, machine)
    if most == 0:
        return _cpu_plan(spec, machine)
    if machine.driver_error:
        return Shortage([health.driver_finding(machine)])
    if fewest > len(machine.gpus):
        return Shortage([_too_few(fewest, machine)])

    faults = {gpu.index: fault for gpu in machine.gpus if (fault := health.fault_of(gpu))}
    healthy = [gpu for gpu in machine.gpus if gpu.index not in faults]
    free = [gpu for gpu in healthy if not gpu.holders]
    busy = [gpu for gpu in healthy if gpu.holders]
    shared = [gpu for gpu in busy if spec.share_gpus and gpu.compute_mode != "exclusive"]
    count = min(most, ceiling or most, len(free) + len(shared))
    if count < fewest:
        reasons = [*faults.values(), *map(health.busy_finding, busy)]
        for reason in reasons:
            reason.severity = ERROR
            reason.evidence.append(
                f"The job needs {text.counted(fewest, 'GPU')}, and {count} can be used"
                + (f"; a range such as --gpus {count}:{fewest} would shrink." if count else ".")
            )
        return Shortage(reasons, [gpu.index for gpu in busy] if len(healthy) >= fewest else [])

    pool = free if len(free) >= count else free + shared
    gpus = best_subset(pool, machine.links, count, p2p.likely_default(machine, count))
    links = links_among(machine.links, gpus)
    users_env = users_settings(spec, machine)
    env = {} if p2p.chosen_by_user(users_env) else p2p.settings_for(p2p.safe_reach(machine, links))
    ranks = spec.ranks_per_node or count

    worked_around = [*faults.values(), *(health.link_findings(machine) if count > 1 else ())]
    for fault in worked_around:
        fault.severity = WARNING
    findings = [
        *worked_around,
        *(w for gpu in pool if gpu.index in gpus for w in health.gpu_warnings(gpu)),
        *health.unknown_links(links),
        *health.host_warnings(machine, count),
        *_unsafe_settings(machine, links, users_env),
        *_unsafe_copies(spec, links, ranks, count),
    ]
    if machine.visibility_error:
        findings.append(finding("visible-devices", WARNING, machine.visibility_error))
    return Plan(gpus, env, ranks, _reason(spec, machine, gpus, env, list(faults)), findings)


def _cpu_plan(spec: JobSpec, machine: hw.Machine) -> Plan:
    ranks = spec.ranks_per_node or (spec.cpus or machine.cpus if spec.rank_per_cpu else 1)
    if spec.gpus.kind == GpuRequest.KIND_COUNT:
        notes = [finding("cpu-job", NOTE)] if machine.gpus else []
        return Plan([], {}, ranks, "the job asks for no GPU", notes)
    reason = "CUDA_VISIBLE_DEVICES hides every GPU" if machine.hidden_gpus else "there is no GPU"
    if machine.allotted:
        summary = "the allocation has none of this machine's GPUs, so the job runs on the CPU"
        found = finding("cpu-job", WARNING, summary, remedy=_ASK_THE_SCHEDULER)
        return Plan([], {}, ranks, "the allocation has no GPU", [found])
    return Plan([], {}, ranks, reason)


def _too_few(fewest: int, machine: hw.Machine) -> Finding:
    have = str(len(machine.gpus) or "none")
    if machine.hidden_gpus:
        total = len(machine.gpus) + machine.hidden_gpus
        bound = "the allocation has" if machine.allotted else "CUDA_VISIBLE_DEVICES shows"
        have = f"{total}, of which {bound} {have}"
    summary = f"the job needs {text.counted(fewest, 'GPU')}, and this machine has {have}"
    if machine.visibility_error:
        code = "gpu-mig" if machine.names_mig_slice else "visible-devices"
        return finding(code, ERROR, machine.visibility_error, evidence=[text.sentence(summary)])
    remedy = ""
    if machine.allotted:
        remedy = _ASK_THE_SCHEDULER
    elif not machine.gpus and not machine.hidden_gpus:
        remedy = "To run on the CPU, ask for no GPU: --gpus 0 --nproc-per-node N."
    return finding("too-few-gpus", ERROR, summary, remedy=remedy)


def _unsafe_settings(
    machine: hw.Machine, links: list[hw.Link], env: Mapping[str, str]
) -> Iterator[Finding]:
    if not p2p.chosen_by_user(env):
        return
    own = text.printable(text.settings({n: env[n] for n in (p2p.DISABLE, p2p.LEVEL) if n in env}))
    if p2p.chosen_by_user(machine.nccl_conf):
        own += " (see ~/.nccl.conf, NCCL_CONF_FILE and /etc/nccl.conf)"
    if exposed := p2p.exposed(machine, links, env):
        safe = text.settings(p2p.settings_for(p2p.safe_reach(machine, links)))
        yield finding(
            "unsafe-setting",
            WARNING,
            f"your {own} leaves P2P on for the faulty GPUs {health.pair_list(exposed)}",
            remedy=f"Unset it, and Muster will use {safe}.",
            pairs=map(ends, exposed),
        )
    elif links and p2p.reach_of(env) is None and (env.get(p2p.LEVEL) or env[p2p.DISABLE] != "0"):
        remedy = f"{p2p.DISABLE} takes 1, and {p2p.LEVEL} one of {', '.join(p2p.LEVELS)}."
        yield finding("unsafe-setting", WARNING, f"NCCL ignores your {own}", remedy=remedy)


def _unsafe_copies(spec: JobSpec, links: list[hw.Link], ranks: int, gpus: int) -> Iterator[Finding]:
    faulty = [link for link in links if link.state in FAULTY]
    if faulty and ranks < gpus and spec.launcher != job_pb2.LAUNCHER_EXEC:
        summary = (
            "one process drives several GPUs, as DataParallel does, and no NCCL variable keeps its "
            f"own copies off the faulty {health.pair_list(faulty)}"
        )
        yield finding("unsafe-copies", WARNING, summary, pairs=map(ends, faulty))


def _reason(
    spec: JobSpec, machine: hw.Machine, gpus: list[int], env: dict[str, str], faulty: list[int]
) -> str:
    links = links_among(machine.links, gpus)
    parts = []
    if bad := [link for link in links if link.state in FAULTY]:
        parts.append(f"no {len(gpus)} usable GPUs avoid a faulty pair ({health.pair_list(bad)})")
        if p2p.LEVEL in env:
            parts.append("P2P stays on for the nearer pairs")
    elif links:
        reach = p2p.likely_default(machine, len(gpus))
        slowest = min(links, key=lambda link: speed(link, reach))
        facts = [cell_of(slowest)] if slowest.path else []
        if not p2p.offers_p2p(slowest):
            facts.append("without P2P")
        elif p2p.distance(slowest) > p2p.widest_default(machine):
            facts.append("where NCCL's default is to copy through the host")
        elif slowest.HasField("direct_gbps"):
            facts.append(f"{slowest.direct_gbps:.1f} GB/s")
            facts += ["bytes checked"] if slowest.HasField("probed_at") else []
        else:
            facts.append("not probed")
        which = "the link" if len(links) == 1 else "the slowest link"
        parts.append(f"{which} is {', '.join(facts)}")
        if avoided := [link for link in machine.links if link.state in FAULTY]:
            parts.append(f"this avoids the faulty {health.pair_list(avoided)}")
    busy = {gpu.index for gpu in machine.gpus if gpu.holders and gpu.index not in faulty}
    for indices, state in (
        (faulty, "left out as unusable"),
        (busy - set(gpus), "left out as busy"),
        (busy & set(gpus), "shared, and not probed"),
    ):
        if indices:
            parts.append(f"{text.numbered('GPU', indices)} {state}")
    if spec.skip_preflight:
        parts.append("nothing was tested now")
    return "; ".join(parts) or "it shows no fault"
