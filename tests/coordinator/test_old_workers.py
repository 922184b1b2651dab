import pytest

from model_lab import ModelLab
from muster_proto import job_pb2, snapshots
from muster_proto.job_pb2 import JobSpec
from muster_proto.snapshot_pb2 import Manifest

MANIFEST = Manifest(roots=[b"/p"])


def submit(lab, **fields):
    spec = JobSpec(name="1000 0", python="/python", workdir=b"/p", command=[b"t.py"], **fields)
    spec.gpus.min = spec.gpus.max = 1
    job = lab.cluster.jobs[lab.cluster.submit(spec, "ann", "", f"u{next(lab.numbers)}", lab.now)]
    lab.run(20)
    return job


@pytest.mark.parametrize(
    ("fields", "task"),
    [
        ({"code": {"snapshot": snapshots.id_of(MANIFEST)}}, "unpack a snapshot"),
        ({"image": b"/torch.sif"}, "run a job in an image"),
        ({"shell": True}, "give a terminal"),
    ],
)
def test_a_worker_that_would_ignore_part_of_a_job_is_skipped(fields, task):
    lab = ModelLab(1, 2)
    lab.cluster.snapshots.add("ann", MANIFEST, lab.now)
    lab.nodes["n0"].is_old = True
    moved, pinned = (submit(lab, **fields, node_names=names) for names in ([], ["n0"]))
    assert [node.name for attempt in moved.attempts for node in attempt.nodes] == ["n1"]
    assert [found.subject for found in moved.findings] == [f"its worker is too old to {task}"]
    assert "upgrade" in moved.findings[0].remedy
    assert pinned.info.state == job_pb2.JOB_STATE_REJECTED
    plain = submit(lab, node_names=["n0"])
    assert plain.info.state == moved.info.state == job_pb2.JOB_STATE_RUNNING
