"""How long preflight takes, on simulated machines with the deadlines that real ones get."""

import itertools
import json
import random
import time
from pathlib import Path

from common import Row, at_most, spread, timed, workplace, write
from muster_analysis.planning.plan import make_plan
from muster_proto import hardware_pb2 as hw
from muster_proto.job_pb2 import GpuRequest, JobSpec
from muster_proto.links import link_from_cell

BROKEN = Path(__file__).resolve().parents[1] / "examples/four-1080ti.yaml"


def eight_gpus(folder: Path) -> Path:
    rows = [" ".join("X" if a == b else "NV12" for b in range(8)) for a in range(8)]
    return write(
        folder / "eight.yaml", json.dumps({"model": "A100", "memory_gib": 80, "links": rows})
    )


def planning_ms(seed: int) -> float:
    """The hardest request, 8 of 16, on a machine with no regularity to exploit."""
    rng, machine = random.Random(seed), hw.Machine()
    for index in range(16):
        machine.gpus.add(index=index, model="A")
    for a, b in itertools.combinations(range(16), 2):
        link = link_from_cell(a, b, rng.choice(["NV1", "NV2", "PIX", "PXB", "PHB", "SYS"]))
        link.direct_gbps, link.host_gbps = rng.uniform(5, 50), rng.uniform(3, 5)
        link.state = hw.LINK_STATE_HUNG if rng.random() < 0.1 * (seed % 4) else hw.LINK_STATE_GOOD
        machine.links.append(link)
    began = time.perf_counter()
    make_plan(JobSpec(gpus=GpuRequest(min=8, max=8)), machine)
    return (time.perf_counter() - began) * 1000


def measure() -> list[Row]:
    broken, cold, added = [], [], []
    for _ in range(3):
        with workplace() as folder:
            broken.append(timed(folder, "doctor", "--simulate", BROKEN, code=3))
            machine, script = eight_gpus(folder), write(folder / "train.py", "")
            cold.append(timed(folder, "doctor", "--simulate", machine))
            plan = "run", "--dry-run", "--simulate", machine, "--gpus"
            added += [
                timed(folder, *plan, 8, script) - timed(folder, *plan, 0, script) for _ in range(3)
            ]
    planning = spread([planning_ms(seed) for seed in range(12)], "ms", 0)
    return [
        Row(
            "Doctor, simulated four 1080 Ti with three hung pairs",
            at_most(12),
            spread(broken, digits=1),
        ),
        Row("Doctor, simulated healthy eight GPUs, cold", at_most(10), spread(cold, digits=1)),
        Row("A cached plan for eight GPUs, beyond a CPU job's", at_most(0.2), spread(added)),
        Row("Planning 8 of 16 GPUs", at_most(100, "ms"), planning),
    ]
