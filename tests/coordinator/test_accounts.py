"""GPU time by user, node and day."""

import csv
import sqlite3
from pathlib import Path

import pytest

from model_lab import ModelLab
from muster_analysis.report.usage import as_csv
from muster_coordinator.scheduling.accounts import Spell, Tally
from muster_coordinator.storage import store
from muster_proto import job_pb2
from muster_proto.node_pb2 import AttemptStatus
from muster_proto.sharing_pb2 import Account
from muster_proto.state_pb2 import Job


def test_accounts_hold_through_preemption_a_restart_and_pruning(monkeypatch):
    monkeypatch.setattr(store, "KEPT_JOBS", 0)
    lab = ModelLab(2)
    victim = lab.start(2, seconds=100, preemptible=True)
    lab.start(1, seconds=50, owner="bob", priority=1, code=1)
    lab.start(seconds=48, owner="cy", gpu_share_bytes=(12 << 30) - (512 << 20), priority=1)
    lab.run(500)
    assert lab.store.tidy() == []  # none is in the accounts yet
    before = lab.accounts()
    assert len(lab.store.tidy()) == 3
    lab.restart()
    assert lab.accounts() == before
    assert len(victim.attempts) == 2
    assert [(u.name, u.gpu_seconds, u.crashed_gpu_seconds, u.starts) for u in before.users] == [
        ("ann", 200, 0, 2),
        ("bob", 50, 50, 1),
        ("cy", 24, 0, 1),
    ]
    assert before.users[0].waited_seconds == victim.info.ended_at - victim.info.submitted_at - 100


def test_a_running_job_counts_up_to_now():
    lab = ModelLab(2)
    job = lab.start(2)
    assert lab.accounts().total.gpu_seconds == 2 * (lab.now - job.info.started_at)


def test_a_job_that_trains_nothing_has_its_utilisation_and_idleness_while_it_runs():
    lab = ModelLab(2)
    job = lab.start(2)
    lab.run(1000)
    (runner,) = lab.nodes["n0"].runners.values()
    runner.status.MergeFrom(AttemptStatus(gpus_read_s=900, gpus_busy_s=90, gpus_idle_total_s=600))
    lab.restart()
    total = lab.accounts().total
    assert (total.utilisation_percent, total.idle_gpu_seconds) == pytest.approx((10, 1200))
    runner.status.gpus_read_s += 2
    lab.restart()
    assert lab.cluster.jobs[job.info.id].attempts[0].nodes[0].read_s == 900, "no commit so soon"


def test_spells_are_cut_at_the_start_and_at_midnight():
    tally = Tally(50, [0, 100, 200])
    hung = Spell("ann", "a", 0, 200, 2, job_pb2.JOB_STATE_HUNG, 50, 90, 7)
    tally.add(
        [
            hung,
            Spell("ann", "b", 100, 200, 1, 0, 0, 10, 3),
            Spell("old", "a", 0, 9, 1, 0, 0, None, 1),
        ]
    )
    found = tally.result()
    assert [day.gpu_seconds for day in found.days] == [100, 300, 0]
    (ann,) = found.users
    assert (ann.idle_gpu_seconds, ann.hung_gpu_seconds, ann.waited_seconds) == (75, 225, 3)
    assert ann.utilisation_percent == pytest.approx(70)


def test_jobs_of_the_first_schema_are_counted_and_left_as_they_were(tmp_path):
    old = Job(info={"id": "90", "owner": "old", "state": job_pb2.JOB_STATE_HUNG, "submitted_at": 5})
    attempt = old.attempts.add(launched_at=10, ended_at=40, outcome=job_pb2.JOB_STATE_HUNG)
    attempt.nodes.add(name="gone", gpus=[0, 1])
    database = sqlite3.connect(tmp_path / "muster.db")
    database.executescript((Path(__file__).parents[1] / "fixtures/muster-schema-1.sql").read_text())
    row = old.info.SerializeToString(), old.SerializeToString()
    database.execute("INSERT INTO jobs VALUES (90, '90', 'old', NULL, 1, ?, ?)", row)
    database.commit()
    bodies = database.execute("SELECT body FROM jobs").fetchall()
    database.close()
    lab = ModelLab(store=store.Store(tmp_path / "muster.db"))
    (found,) = [user for user in lab.accounts().users if user.name == "old"]
    assert (found.gpu_seconds, found.hung_gpu_seconds, found.waited_seconds) == (60, 60, 5)
    assert lab.store.rows("SELECT body FROM jobs") == bodies


def test_names_stay_text_in_a_spreadsheet():
    names = ["ann", "gpu01", "=1+1", "-2", "@x", "007", "1e5", "mar-1", "TRUE"]
    rows = list(csv.reader(as_csv("user", [Account(name=name) for name in names]).splitlines()))
    assert [row[0] for row in rows[1:]] == names[:2] + [f"'{name}" for name in names[2:]]
