"""Where a job's cgroup goes. Plain folders stand for cgroups; test_systemd.py has real ones."""

import pytest

from muster_worker.shim import cgroup


@pytest.fixture
def service(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroup, "is_delegated", lambda folder: folder == tmp_path)
    monkeypatch.setattr(cgroup, "own_cgroup", lambda: tmp_path)
    return tmp_path


def test_a_job_goes_beside_the_workers_leaf_and_not_below_it(service, monkeypatch):
    cgroup.move_to_leaf()
    assert (service / "worker/cgroup.procs").read_text() == "0"
    monkeypatch.setattr(cgroup, "own_cgroup", lambda: service / "worker")
    assert cgroup.create("muster-7") == service / "muster-7"
    monkeypatch.setattr(cgroup, "own_cgroup", lambda: service / "anothers")
    assert cgroup.create("muster-8") is None


def test_a_failure_is_not_taken_for_having_no_subtree(service):
    (service / "muster-7").touch()
    with pytest.raises(OSError, match="muster-7"):
        cgroup.create("muster-7")
