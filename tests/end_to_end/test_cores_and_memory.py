"""--cpus and --memory through a real coordinator, and a worker that has no systemd."""

import os

import pytest

from lab import kill


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")
def test_jobs_get_cores_of_their_own_and_wait_for_more(lab, muster):
    machine, cores = muster.machine(2), os.sched_getaffinity(0)
    options = "--allow-root", "--split-by-gpu"
    lab.start_worker("a", machine, options)
    advice = "enforced: nothing; only advice: GPUs, cores, memory"
    assert f"{advice} (the worker runs without --isolate)" in lab("nodes", "-v").out
    assert advice in muster("doctor", "--quick", "--simulate", machine).out
    for asked, said in (("9000G", "none has more than"), ("0", "less than 16M"), ("lots", "24G")):
        refused = lab("submit", "--memory", asked, "--exec", "true")
        assert refused.code and said in refused.err

    first = os.sched_getaffinity(lab.started(lab.hold("--gpus", 1))[0])
    assert len(first) == len(cores) // 2
    kill(lab.workers["a"])
    lab.start_worker("a", machine, options)
    second = lab.started(lab.hold("--gpus", 0, "--cpus", len(cores - first)))[0]
    assert os.sched_getaffinity(second) == cores - first
    third = lab.hold("--gpus", 1)
    assert "too few cores" in lab.info(third)["activity"]
    lab.release()
    assert lab.wait(third).code == 0
