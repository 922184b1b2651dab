"""Two nodes under the system tests' Slurm, beside `srun torchrun`. It needs root."""

import contextlib
import json
import os
import sys
from pathlib import Path

from common import MUSTER, Figure, Row, at_most, workplace
from versus import JOB, MACHINE, difference

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from system.schedulers_bed import DAEMONS, Slurm

TORCHRUN = (
    'srun sh -c \'GLOO_SOCKET_IFNAME=$(ls /proc/sys/net/ipv4/conf | grep -E "enp|ib0") '
    f"exec torchrun --nnodes=2 --node-rank=$SLURM_NODEID --master-addr=10.77.0.2 {JOB} 1'"
)
BARE = f"muster run --simulate={MACHINE} {JOB} 1"
WAYS = {"srun muster run": f"srun {BARE}", "a bare muster run": BARE, "torchrun": TORCHRUN}


def measure(runs: int = 7) -> list[Row]:
    what = "Two nodes to their first collective, the rehearsal cached"
    target = at_most(2, "s more")
    if os.geteuid() or not DAEMONS.is_dir():
        return [
            Row(what, target, Figure(None, target.unit, "run `make test-system` first, as root"))
        ]
    times: dict[str, list[float]] = {way: [] for way in WAYS}
    with workplace() as folder:
        env = {"MUSTER_HOME": str(folder), "PATH": f"{Path(MUSTER).parent}:{os.environ['PATH']}"}
        with contextlib.closing(Slurm(folder, os.environ | env)) as slurm:
            for number in range(runs + 1):
                for way in list(WAYS)[:: 1 if number % 2 else -1]:
                    times[way].append(_first_collective(slurm, WAYS[way]))
    theirs = times.pop("torchrun")[1:]
    return [Row(f"{what}: {w}", target, difference(t[1:], theirs)) for w, t in times.items()]


def _first_collective(slurm: Slurm, command: str) -> float:
    job = slurm.submit("-N2 --gres=gpu:1", f"rm -f events; date +%s.%N > began; {command}")
    slurm(f"while squeue -h -j {job} | grep -q .; do sleep 1; done")  # polling would take a core
    state, _, output = slurm.ending(job)
    if state != "COMPLETED":
        raise RuntimeError(f"{command} ended as {state}:\n{output}")
    events = map(json.loads, (slurm.folder / "events").read_text().splitlines())
    reached = max(entry["at"] for entry in events if entry["event"] == "collective")
    return reached - float((slurm.folder / "began").read_text())
