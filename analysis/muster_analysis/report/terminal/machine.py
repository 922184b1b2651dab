"""GPUs, their pair matrix, and a plan."""

from collections.abc import Iterator, Sequence
from typing import Literal

from muster_analysis.planning.health import fault_of
from muster_analysis.report.terminal.style import styled
from muster_proto import hardware_pb2 as hw
from muster_proto.job_pb2 import Attempt, AttemptNode
from muster_proto.links import cell_of, ends
from muster_proto.util import text

# The word, for output without colour, and the colour.
LINK_LOOKS = {
    hw.LINK_STATE_GOOD: ("ok", "green"),
    hw.LINK_STATE_SLOW: ("SLOW", "yellow"),
    hw.LINK_STATE_CORRUPT: ("CORRUPT", "red"),
    hw.LINK_STATE_HUNG: ("HUNG", "red"),
    hw.LINK_STATE_NOT_ADVERTISED: ("no-p2p", "blue"),
    hw.LINK_STATE_UNKNOWN: ("?", None),
}


def gpu_lines(machine: hw.Machine) -> Iterator[str]:
    for gpu in machine.gpus:
        facts = [
            gpu.model or "unknown model",
            f"{gpu.memory_bytes / 2**30:.0f} GiB" if gpu.memory_bytes else "",
            gpu.bus_id,
            f"NUMA {gpu.numa_node}" if gpu.HasField("numa_node") else "",
        ]
        if fault := fault_of(gpu):
            state = styled(fault.code, "red")
        else:
            state = styled("busy", "yellow") if gpu.holders else styled("free", "green")
        yield f"{styled(f'GPU {gpu.index}  ' + ', '.join(filter(None, facts)))}  {state}"


def link_reading(link: hw.Link) -> str:
    """The speed of a good pair, or a word for any other."""
    if link.state == hw.LINK_STATE_GOOD and link.HasField("direct_gbps"):
        return f"{link.direct_gbps:.1f}" if link.direct_gbps < 100 else f"{link.direct_gbps:.0f}"
    return LINK_LOOKS[link.state][0]


def link_cell(link: hw.Link) -> str:
    return f"{cell_of(link)} {link_reading(link)}" if link.path else link_reading(link)


def matrix_lines(machine: hw.Machine) -> Iterator[str]:
    if not machine.links:
        return
    links = {pair: link for link in machine.links for pair in (ends(link), ends(link)[::-1])}
    indices = [gpu.index for gpu in machine.gpus]
    width = max(map(len, (*map(link_cell, machine.links), *(f"GPU {i}" for i in indices)))) + 2
    yield " " * 8 + "".join(f"GPU {index}".ljust(width) for index in indices).rstrip()
    for row in indices:
        cells = []
        for column in indices:
            link = links.get((row, column))
            cell = link_cell(link) if link else "-"
            cells.append(
                styled(cell, link and LINK_LOOKS[link.state][1]) + " " * (width - len(cell))
            )
        yield (f"GPU {row}".ljust(8) + "".join(cells)).rstrip()
    yield styled("A number is the pair's direct speed in GB/s; ? means not tested.", dim=True)


def describe_node(node: AttemptNode) -> str:
    """Such as "2 ranks on GPUs 0, 1 (GeForce GTX 1080 Ti) with NCCL_P2P_DISABLE=1"."""
    ranks = text.counted(node.ranks, "rank") + " on " if node.ranks else ""
    if not node.gpus:
        return f"{ranks}the CPU"
    models = sorted(
        {gpu.model for gpu in node.machine.gpus if gpu.index in node.gpus and gpu.model}
    )
    simulated = "simulated " if node.machine.simulated else ""
    return (
        f"{ranks}{simulated}{text.numbered('GPU', node.gpus)}"
        + (f" ({', '.join(models)})" if models else "")
        + (f" with {text.settings(node.env)}" if node.env else "")
    )


def some_names(names: Sequence[str]) -> str:
    """Such as "gpu01, gpu02, gpu03 and 29 more"."""
    if len(names) <= 4:
        return ", ".join(names)
    return f"{', '.join(names[:3])} and {len(names) - 3} more"


def plan_lines(attempt: Attempt, *, name_nodes: bool = False) -> Iterator[str]:
    """The choice, its reason, and what the rehearsal showed."""
    for node in attempt.nodes:
        where = f"{node.name}: " if name_nodes or attempt.nodes[1:] else ""
        yield f"{styled('plan:', bold=True)} {styled(where + describe_node(node))}"
        yield styled(f"  why: {node.reason}")
    env, spanning = dict(attempt.nodes[0].env), len(attempt.nodes) > 1
    for result in attempt.rehearsals:
        chosen = (
            bool(result.nodes) and dict(result.env).items() <= env.items()
            if spanning
            else dict(result.env) == env
        )
        if result.outcome == hw.REHEARSAL_OUTCOME_PASSED and chosen:
            facts = [
                ", ".join(result.transports),
                f"bus bandwidth {result.bus_gbps:.1f} GB/s" if result.bus_gbps else "",
                "cached" if result.cached else "",
            ]
            yield styled(f"  rehearsal: passed ({'; '.join(filter(None, facts))})")


def host_lines(name: str, machine: hw.Machine) -> Iterator[str]:
    gpus = text.counted(len(machine.gpus), "simulated GPU" if machine.simulated else "GPU")
    hidden = (
        f", and {machine.hidden_gpus} outside CUDA_VISIBLE_DEVICES" if machine.hidden_gpus else ""
    )
    yield styled(f"{name}: {gpus}{hidden}", bold=True)
    if machine.simulated or not machine.gpus:
        return

    def setting(field: Literal["iommu", "acs"]) -> str:
        if any(getattr(gpu, field) for gpu in machine.gpus):
            return "on"
        return "off" if all(gpu.HasField(field) for gpu in machine.gpus) else "unknown"

    memlock = "unlimited" if machine.memlock_bytes < 0 else f"{machine.memlock_bytes >> 10} KiB"
    shm = (
        f"{machine.shm_free_bytes >> 20} MiB free"
        if machine.HasField("shm_free_bytes")
        else "unknown"
    )
    yield styled(
        f"driver {machine.driver or 'unknown'}, IOMMU {setting('iommu')}, ACS {setting('acs')}, "
        f"/dev/shm {shm}, memlock {memlock}"
    )
    for port in machine.infiniband:
        yield styled(
            f"{port.name}: {port.link_layer}, {port.rate if port.active else 'not active'}"
        )
