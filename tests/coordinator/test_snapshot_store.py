import sqlite3
from pathlib import Path

import pytest

from muster_coordinator import lifecycle
from muster_coordinator.placement.shared_queue import SharedQueue
from muster_coordinator.scheduling import admission
from muster_coordinator.storage import snapshots as stored
from muster_coordinator.storage import store
from muster_proto import snapshots
from muster_proto.job_pb2 import JobSpec
from muster_proto.snapshot_pb2 import Manifest

NOW = 1e9
LATER = NOW + 2 * stored.UNCLAIMED_S


def upload(queue, *blocks, now=NOW):
    files = [{"path": b"/p/%d" % n, "blocks": [snapshots.digest(b)]} for n, b in enumerate(blocks)]
    manifest = Manifest(roots=[b"/p"], files=files)
    queue.snapshots.add_blocks("ann", blocks, now)
    assert queue.snapshots.add("ann", manifest, now)
    return snapshots.id_of(manifest)


def submit(queue, snapshot, owner="ann"):
    spec = JobSpec(command=[b"t.py"], python="/python", workdir=b"/p", code={"snapshot": snapshot})
    return queue.submit(spec, owner, "", "u", 0)


def cancel(queue, job_id):
    with queue.jobs.changing(0, job := queue.jobs[job_id]):
        lifecycle.cancel(job, None, 0)


def contents(queue):
    return sorted(data for (data,) in queue.store.rows("SELECT data FROM contents"))


def test_content_is_kept_once_and_only_while_a_kept_job_needs_it(tmp_path, monkeypatch):
    with sqlite3.connect(tmp_path / "db") as old:
        old.executescript((Path(__file__).parents[1] / "fixtures/muster-schema-1.sql").read_text())
    old.close()
    queue = SharedQueue(store.Store(tmp_path / "db"), 0)
    first, second = upload(queue, b"shared", b"one"), upload(queue, b"shared", b"two")
    queue.snapshots.add_blocks("ann", [b"abandoned"], NOW)
    queue.snapshots.collect(NOW + 1)
    assert contents(queue) == [b"abandoned", b"one", b"shared", b"two"]
    cancel(queue, submit(queue, first))
    with pytest.raises(admission.NotFound):
        submit(queue, second, "bob")
    queue.snapshots.collect(LATER)
    assert contents(queue) == [b"one", b"shared"]
    page = queue.sweeps.stored.folded_page(ended=True, owner=None, before=99, limit=9)
    assert page == ["3", "1"]  # the first is from before the migration
    monkeypatch.setattr(store, "KEPT_JOBS", 0)
    queue.ledger.book()
    queue.store.tidy()
    queue.snapshots.collect(LATER)
    assert contents(queue) == []


def test_a_full_share_gives_up_ended_jobs_snapshots_and_never_a_waiting_ones(monkeypatch):
    monkeypatch.setattr(stored, "USER_BYTES", 25_000)
    queue, (a, b, c, d) = SharedQueue(store.Store(), 0), (bytes([n]) * 10_000 for n in range(4))
    submit(queue, upload(queue, a))
    cancel(queue, submit(queue, upload(queue, b, now=NOW + 1)))
    submit(queue, upload(queue, c, now=NOW + 2))
    assert contents(queue) == [a, c]
    with pytest.raises(stored.NoRoom):
        upload(queue, d, now=LATER)


@pytest.mark.parametrize("path", [b"a", b"/a/../../b", b"//a", b"/a\0"])
def test_a_path_that_could_leave_the_copy_is_refused(path):
    with pytest.raises(admission.Refused, match="paths"):
        admission.check_snapshot(Manifest(roots=[b"/a"], files=[{"path": path}]), {})


def test_a_block_counts_each_time_that_it_would_be_unpacked():
    manifest = Manifest(roots=[b"/a"], files=[{"path": b"/a/b", "blocks": [b"x"] * 201}])
    with pytest.raises(admission.Refused, match="200 MiB"):
        admission.check_snapshot(manifest, {b"x": 1 << 20})
