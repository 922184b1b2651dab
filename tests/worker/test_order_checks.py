"""What a node takes from node 0, and what it does not."""

import pytest

from muster_analysis.findings.known_failures import CURES
from muster_analysis.planning import cures, p2p
from muster_proto import job_pb2
from muster_proto.hardware_pb2 import Machine
from muster_proto.job_pb2 import JobSpec
from muster_proto.node_pb2 import Assignment
from muster_worker.attempt.order_checks import NotAPlan, check_gpus, checked

OWN = JobSpec(command=[b"mine.py"], ranks_per_node=2, max_nodes=2)
MEETING = {"address": "10.0.0.1", "port": 20000, "node_rank": 1, "nodes": 2}
UUID = "GPU-00000000-0000-0000-0000-00000000000"


def launch(env=None, gpus=(), rendezvous=MEETING, ranks=2, **fields):
    order = {"placement": {"env": env, "gpus": gpus}, "ranks": ranks, "rendezvous": rendezvous}
    return Assignment(**{"job_id": "r1", "launch": order} | fields)


def test_a_node_runs_only_its_own_command_as_its_own_user():
    taken = checked(launch(spec=JobSpec(command=[b"theirs.py"]), owner="root"), OWN)
    assert (taken.spec, taken.owner) == (OWN, "")
    assert checked(launch(), JobSpec(purpose=job_pb2.PURPOSE_DRY_RUN, max_nodes=2)).launch.dry_run


def test_everything_that_a_plan_can_hold_is_accepted():
    levels = [p2p.settings_for(reach) for reach in range(p2p.EVERYWHERE)]
    interfaces = {"NCCL_SOCKET_IFNAME": "=bond0.12", "GLOO_SOCKET_IFNAME": "bond0.12"}
    for env in (CURES, *levels, interfaces, {cures.VISIBLE: f"{UUID}1,{UUID}2"}):
        assert checked(launch(env), OWN).launch.placement.env == env


@pytest.mark.parametrize(
    "order",
    [
        launch({"LD_PRELOAD": "/tmp/x.so"}),
        launch({"NCCL_NET_PLUGIN": "x"}),
        launch({"NCCL_TOPO_FILE": "/tmp/x"}),
        launch({"NCCL_P2P_DISABLE": "1\n"}),
        launch({"GLOO_SOCKET_IFNAME": "../x"}),
        launch(rendezvous=MEETING | {"address": "host --no_python"}),
        launch(rendezvous=MEETING | {"nodes": 3}),
        launch(ranks=500),
        launch(job_id="../r1"),
        launch(signals=[11]),
        Assignment(job_id="r1", rehearse={"placement": {"env": {"PYTHONPATH": "/tmp"}}}),
    ],
)
def test_anything_else_is_refused(order):
    with pytest.raises(NotAPlan):
        checked(order, OWN)


@pytest.mark.parametrize(
    "order",
    [
        launch(gpus=[0]),
        launch({cures.VISIBLE: f"{UUID}0"}, gpus=[1]),
        Assignment(probe={"pairs": [{"a": 0, "b": 1}]}),
    ],
)
def test_a_gpu_outside_the_survey_is_never_used_or_probed(order):
    survey = Machine(gpus=[{"index": 1, "uuid": f"{UUID}1"}])
    check_gpus(launch({cures.VISIBLE: f"{UUID}1"}, gpus=[1]), survey)
    with pytest.raises(NotAPlan):
        check_gpus(order, survey)
