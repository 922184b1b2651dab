"""A node that prepares several GPU jobs at once."""

import random

import pytest

from model_lab import ModelLab
from muster_coordinator.scheduling import rooms
from muster_proto import job_pb2
from muster_worker.attempt import reconcile
from sharing_rules import Violation


def begun_at_once(lab, *wishes):
    jobs = [lab.submit(**wish) for wish in wishes]
    lab.cluster.schedule(lab.now)
    return [bool(job.parts) for job in jobs]


def test_jobs_begin_together_as_far_as_the_gpus_go():
    lab = ModelLab(4)
    assert begun_at_once(lab, {"gpus": 2}, {}, {}, {}) == [True, True, True, False]
    lab.run(20)
    assert sorted(lab.tests) == [("n0", 0, 1), ("n0", 2), ("n0", 3)]


def test_a_worker_of_an_earlier_release_gets_one_at_a_time():
    lab = ModelLab(4)
    lab.nodes["n0"].prepares_together = False
    lab.restart()
    assert begun_at_once(lab, {}, {}) == [True, False]


def mixed_lab():
    lab = ModelLab(4)
    lab.nodes["n0"].hardware.gpus[0].model = "H100"
    lab.nodes["n0"].start_worker()
    lab.restart()
    return lab


PICKY = [{"gpu_model": "h100"}, {"gpus": (1, 2)}, {"gpu_share_bytes": 5 << 30}]


@pytest.mark.parametrize("picky", [*PICKY, {"share_gpus": True}])
def test_a_job_to_which_more_than_a_count_matters_prepares_alone(picky):
    assert begun_at_once(mixed_lab(), picky, {}) == [True, False]
    assert begun_at_once(mixed_lab(), {}, picky) == [True, False]


def test_nobody_joins_a_preflight_while_a_job_ahead_waits_for_the_node():
    assert begun_at_once(mixed_lab(), {}, PICKY[0], {}) == [True, False, False]


def _tries(seed):
    """How many preflights each of a stream of jobs needs, with no fault anywhere."""
    pick, lab, jobs = random.Random(seed).choice, mixed_lab(), []
    for _ in range(30):
        jobs.append(lab.submit(seconds=pick((1, 4, 9)), **pick([{}, {}, {}, {"gpus": 2}, *PICKY])))
        lab.run(pick((0, 0, 1, 6)))
    lab.run(1000)
    assert {job.info.state for job in jobs} == {job_pb2.JOB_STATE_SUCCEEDED}
    return {job.preflights for job in jobs}


def test_no_job_is_promised_gpus_that_another_then_picks(monkeypatch):
    assert [_tries(seed) for seed in range(10)] == [{1}] * 10
    monkeypatch.setattr(rooms, "_takes_any", lambda need, room: True)
    assert any(_tries(seed) != {1} for seed in range(10))


def test_a_job_that_may_move_to_other_gpus_keeps_the_turn_while_it_rehearses(monkeypatch):
    def shrink():
        lab = ModelLab(4)
        node = lab.nodes["n0"]
        node.fails = lambda gpus: len(gpus) == 2
        # The best pair does not hold the GPU that a job of one gets.
        node.hardware.links[-1].direct_gbps = 500
        node.start_worker()
        lab.restart()
        job = lab.start((1, 2))
        lab.run(100)
        return lab.tests[0], list(job.attempts[-1].nodes[0].gpus)

    assert shrink() == (("n0", 2, 3), [0])
    monkeypatch.setattr(reconcile, "is_last_choice", lambda assignment: True)
    with pytest.raises(Violation, match="might probe it"):
        shrink()
