"""Running many small trainings in one job, and judging each as the coordinator would."""

from google.protobuf import json_format

from harness import JOBS, Muster
from muster_analysis.audit import findings_of
from muster_analysis.audit.measured import join
from muster_analysis.audit.summary import training_of
from muster_proto.job_pb2 import Attempt
from muster_proto.measures_pb2 import NodeMeasures


def measured_in(folder, script):
    muster = Muster(folder)
    result = muster.run("--gpus", 0, "--nproc-per-node", 2, JOBS / script)
    muster.finish()
    assert result.code == 0, result.err
    return muster.folder


def judged(folder, name):
    node = NodeMeasures()
    for rank in (0, 1):
        json_format.Parse((folder / f"{name}.{rank}.json").read_text(), node.ranks.add())
    job = join(Attempt(nodes=[{"name": "a", "ranks": 2}], ended_at=1), {0: node})
    training = training_of(job)
    return training, findings_of(job, training)
