"""Several hosts, with real partitions between them."""

import time

import pytest

from harness import wait_for
from lab import Lab, is_alive, kill
from system.hosts_bed import Network

pytestmark = pytest.mark.system

INTERFACES = {"head": "eth0", "one": "enp3s0", "two": "ib0"}


@pytest.fixture
def network(muster):
    network = Network(muster.folder, INTERFACES)
    yield network
    network.close()


@pytest.fixture
def lab(muster, network):
    lab = Lab(muster, "0.0.0.0:7470", network.hosts["head"].prefix(muster.folder))
    try:
        lab.start_coordinator()
        for name in ("one", "two"):
            lab.start_worker(name, prefix=network.hosts[name].prefix(muster.folder))
        yield lab
    finally:
        lab.close()


def outlast_the_node_timeout():
    later = time.monotonic() + 12
    wait_for(lambda: time.monotonic() > later)


def test_each_node_gets_its_own_interface_and_a_verdict_spans_them(lab, muster, network):
    source = """
        join()
        mark("up")
        stop = torch.zeros(1)
        while not stop.item():
            stop += Path("go").exists()
            dist.all_reduce(stop)
            time.sleep(0.1)
        if RANK == 1:
            threading.Event().wait()
        dist.barrier()
        """
    job = lab.submit("--nnodes", 2, "--hang-timeout", 3, "--max-restarts", 0, muster.script(source))
    muster.wait_for_file("up.0", "up.1")

    # Cut off from the coordinator alone, with its worker killed too, the job still progresses.
    network.cut('iifname "two" oifname "head"', 'iifname "head" oifname "two"')
    kill(lab.workers["two"])
    outlast_the_node_timeout()
    assert lab.info(job)["state"] == "running"
    network.heal()
    lab.start_worker("two", prefix=network.hosts["two"].prefix(muster.folder))

    lab.release()
    result = lab.wait(job)
    assert (result.code, result.findings[0]["ranks"], result.findings[0]["node"]) == (4, [1], "two")
    assert [node["env"] for node in result.report["attempts"][0]["nodes"]] == [
        {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"} for name in ("enp3s0", "ib0")
    ]


def test_nodes_that_cannot_reach_each_other_start_nothing(lab, muster, network):
    network.cut('iifname "one" oifname "two" tcp flags == syn')
    result = lab.wait(lab.submit("--nnodes", 2, muster.script("open('ran', 'w')", prelude="")))
    found = result.finding("node-unreachable")
    assert (result.code, found["node"]) == (3, "two") and "one cannot reach two" in found[
        "evidence"
    ][0]
    assert not (muster.folder / "ran").exists()


def test_a_partitioned_job_restarts_elsewhere_if_it_may_and_runs_on_if_not(lab, network):
    movable, fixed = lab.hold("--max-restarts", 1), lab.hold("--node", "one")
    old, staying = lab.started(movable)[0], lab.started(fixed)[0]
    assert lab.info(movable)["place"] == "one:CPU"
    network.isolate("one")
    new, _ = lab.started(movable, attempt=1)
    outlast_the_node_timeout()
    assert is_alive(old) and lab.info(fixed)["state"] == "running"

    network.heal()
    wait_for(lambda: not is_alive(old), "the superseded attempt to be stopped")
    assert is_alive(new) and is_alive(staying)
    lab.release()
    assert (lab.wait(movable).code, lab.wait(movable).alarms) == (0, ["node-lost"])
    assert (lab.wait(fixed).code, lab("logs", fixed).out) == (0, "before\nafter\n")
