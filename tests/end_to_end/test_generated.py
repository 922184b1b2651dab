"""Generated programs on Gloo: no correct one is killed or blamed, and each deadlock is named.

GENERATED=500 runs that many of each, as `make test-generated` does.
"""

import os

import pytest

from harness import JOBS
from jobs.generated import programs

PERFORM = JOBS / "generated" / "perform.py"
WATCHED = ("--gpus", 0, "--hang-timeout", programs.HANG_TIMEOUT_S)
SEEDS = range(int(os.environ.get("GENERATED", 3)))
# Programs of one world size share a job, since importing torch takes longer than they do.
BATCHES = [
    seeds[start : start + 4]
    for seeds in (SEEDS[offset::3] for offset in range(3))
    for start in range(0, len(seeds), 4)
]


@pytest.mark.parametrize("seeds", BATCHES, ids=lambda seeds: ",".join(map(str, seeds)))
def test_correct_programs_run_to_their_end_unblamed(muster, seeds):
    size = programs.size_of(seeds[0])
    result = muster.run(*WATCHED, "--nproc-per-node", size, PERFORM, *seeds)
    assert (result.code, result.alarms) == (0, []), result.err
    assert len(list(muster.folder.glob("done.*"))) == size * len(seeds)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_deadlock_among_a_programs_phases_is_named(muster, seed):
    program = programs.generate(seed, broken=True)
    result = muster.run(*WATCHED, "--exec", "python", PERFORM, "--broken", seed)
    assert result.state == "hung", result.err
    cause = result.findings[0]
    assert cause["code"] == programs.DEADLOCKS[program.deadlock], result.err
    assert program.breaker in cause["ranks"], result.err
    if program.deadlock in ("a lock", "an exit"):
        assert cause["ranks"] == [program.breaker], result.err
