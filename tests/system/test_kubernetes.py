"""The shipped Indexed Job on a real Kubernetes, with one pod on each of two nodes."""

import json
import textwrap
import time
import uuid
from datetime import datetime

import pytest
import yaml

from system.kubernetes_bed import NODES, booted, eventually
from system.kubernetes_image import BORROWED, IMAGE
from system.schedulers_bed import DEPLOY

pytestmark = pytest.mark.kubernetes

ENDS = ("Complete", "Failed")
COMPLETE = ("Complete", "CompletionsReached")
FAILED = ("Failed", "PodFailurePolicy")

TRAINS = """
    join()
    model = ddp()
    train(model, 3)
    tell("trained", RANK, dist.get_world_size(), ATTEMPT, model.module[0].weight.grad.sum().item())
    leave()
"""
HANGS = """
    join()
    mark("started")
    if RANK == 0:
        dist.broadcast(torch.ones(1), 1)
    else:
        dist.all_reduce(torch.ones(1))
    leave()
"""
# A first start goes on until something ends it.
RESUMES = """
    signal.signal(signal.SIGTERM, lambda *_: (mark("saved"), sys.exit(0)))
    join()
    if not Path(f"running.{RANK}").exists():
        mark("running")
        until("never")
    tell("resumed", RANK, "attempt", ATTEMPT)
    leave()
"""


class Job:
    """The manifest with another image, and the host's folders that stand for its content."""

    def __init__(self, cluster, folder):
        self._cluster, self.folder, self._namespace = cluster, folder, uuid.uuid4().hex[:8]
        cluster.kubectl("create", "namespace", self._namespace)

    def kubectl(self, *words, **options):
        return self._cluster.kubectl("--namespace", self._namespace, *words, **options)

    def apply(self, source, **env):
        (self.folder / "train.py").write_text("from job import *\n" + textwrap.dedent(source))
        service, job = yaml.safe_load_all((DEPLOY / "kubernetes/indexed-job.yaml").read_text())
        pod = job["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        container["image"] = IMAGE
        container["env"] += [{"name": name, "value": value} for name, value in env.items()]
        mounts = {path: path for path in BORROWED} | {"/job": str(self.folder)}
        for number, (inside, outside) in enumerate(mounts.items()):
            pod["volumes"].append({"name": f"host{number}", "hostPath": {"path": outside}})
            container["volumeMounts"].append(
                {"name": f"host{number}", "mountPath": inside, "readOnly": inside in BORROWED}
            )
        self.kubectl(
            "create", "secret", "generic", "train", f"--from-literal=secret={uuid.uuid4()}"
        )
        for resource in (service, job):
            self.kubectl("apply", "--filename", "-", stdin=resource)

    def start(self):
        self.apply(RESUMES)
        eventually(lambda: len(self.marks("running")) == 2, "both ranks")

    def marks(self, name):
        return sorted(path.name for path in self.folder.glob(f"{name}.*"))

    def status(self):
        return json.loads(self.kubectl("get", "job", "train", "--output=json"))["status"]

    def outcome(self):
        def ended():
            conditions = self.status().get("conditions", [])
            return [(c["type"], c["reason"]) for c in conditions if c["type"] in ENDS]

        return eventually(ended, "the Job to end")[0]

    def pods(self, index):
        """Oldest first."""
        label = f"--selector=batch.kubernetes.io/job-completion-index={index}"
        listed = json.loads(self.kubectl("get", "pods", label, "--output=json"))["items"]
        return sorted(listed, key=lambda pod: pod["metadata"]["creationTimestamp"])

    def codes(self, index):
        states = [pod["status"]["containerStatuses"][0]["state"] for pod in self.pods(index)]
        return [state["terminated"]["exitCode"] for state in states]

    def newest(self, index):
        return self.pods(index)[-1]["metadata"]["name"]

    def log(self, index):
        return self.kubectl("logs", self.newest(index))

    def created(self):
        """Counts pods that have since been deleted, too."""
        return self.kubectl("get", "events").count("SuccessfulCreate")

    def kill(self, index):
        """As the kernel does for want of memory."""
        (pod,) = self.pods(index)
        processes = self._cluster.processes(pod["spec"]["nodeName"])
        next(process for process in processes if process.name() == "muster").kill()

    def close(self):
        """What is printed here is shown if the test has failed."""
        print(self.kubectl("get", "events"), self.kubectl("get", "pods", "--output=wide"))
        for pod in self.kubectl("get", "pods", "--output=name").split():
            print(pod, self.kubectl("logs", "--timestamps", pod, check=False), sep="\n")
        self.kubectl("delete", "jobs,pods", "--all", "--grace-period=1", "--wait=false")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with booted(tmp_path_factory.mktemp("kubernetes")) as cluster:
        for node in NODES:
            cluster.advertise_gpus(node, 2)
        yield cluster


@pytest.fixture
def job(cluster, tmp_path):
    job = Job(cluster, tmp_path)
    yield job
    job.close()


def test_pods_on_two_nodes_meet_and_train(job):
    job.apply(TRAINS)
    assert job.outcome() == COMPLETE
    assert [job.codes(index) for index in (0, 1)] == [[0], [0]]
    assert {job.pods(index)[0]["spec"]["nodeName"] for index in (0, 1)} == set(NODES)
    lines = (job.log(0) + job.log(1)).splitlines()
    said = [line.split() for line in lines if line.startswith("trained")]
    assert {tuple(words[1:4]) for words in said} == {("0", "2", "0"), ("1", "2", "0")}
    assert len({words[4] for words in said}) == 1, "the ranks' gradients differ"


def test_a_hang_fails_the_job_and_its_report_stays_on_a_volume(job, muster):
    job.apply(HANGS, MUSTER_HOME="/job/home")
    assert (job.outcome(), job.created()) == (FAILED, 2)
    assert any("exit code 4" in condition["message"] for condition in job.status()["conditions"])
    assert (job.folder / "started.1").read_text() == "x\n" * 3
    report = muster("report", "last", "--json")
    assert report.json["job"]["state"] == "hung"
    blamed = muster.blamed_lines(report.finding("collective-mismatch"))
    assert blamed == {0: "dist.broadcast(torch.ones(1), 1)", 1: "dist.all_reduce(torch.ones(1))"}


def test_a_cancel_in_pod_0_is_not_undone_by_new_pods(job):
    job.start()
    assert "train.py" in job.kubectl("exec", job.newest(0), "--", "muster", "stacks", "last")
    # The container may end before the command does.
    job.kubectl("exec", job.newest(0), "--", "muster", "cancel", "last", check=False)
    assert (job.outcome(), job.created()) == (FAILED, 2)
    assert job.marks("saved") == ["saved.0", "saved.1"]


def test_a_killed_pod_is_replaced_and_the_job_restarts(job):
    job.start()
    job.kill(1)
    assert job.outcome() == COMPLETE
    assert [job.codes(index) for index in (0, 1)] == [[0], [137, 0]]
    assert "resumed 0 attempt 1" in job.log(0)


def test_all_pods_are_replaced_when_pod_0_is_killed(job):
    job.start()
    job.kill(0)
    assert job.outcome() == COMPLETE
    assert [job.codes(index) for index in (0, 1)] == [[137, 0], [6, 0]]
    assert "resumed 0 attempt 0" in job.log(0)


@pytest.mark.parametrize("index", [0, 1])
def test_an_eviction_lets_every_rank_save_and_a_new_run_begins(job, index):
    job.start()
    evicted = job.pods(index)[0]["metadata"]
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": evicted["name"]},
    }
    path = f"/api/v1/namespaces/{evicted['namespace']}/pods/{evicted['name']}/eviction"
    job.kubectl("create", "--raw", path, "--filename", "-", stdin=eviction)
    assert job.outcome() == COMPLETE
    assert job.marks("saved") == ["saved.0", "saved.1"]
    assert (job.codes(1 - index), job.status()["failed"]) == ([143, 0], 1)
    assert "resumed 0 attempt 0" in job.log(0)


# Last, since the cluster is left with one node.
def test_a_dead_node_s_pod_is_replaced_once_the_node_is_out_of_service(cluster, job):
    job.start()
    alive, dead = (job.pods(index)[0]["spec"]["nodeName"] for index in (0, 1))
    cluster.advertise_gpus(alive, 4)
    cluster.power_off(dead)
    eventually(lambda: job.status().get("terminating"), "Kubernetes to give the pod up")
    # Its grace ends then, and a replacement would be due within 10 s.
    due = datetime.strptime(job.pods(1)[0]["metadata"]["deletionTimestamp"], "%Y-%m-%dT%H:%M:%S%z")
    eventually(lambda: time.time() > due.timestamp() + 20, "the pod's grace to pass")
    assert (job.status()["terminating"], job.created()) == (1, 2)
    cluster.kubectl("taint", "node", dead, "node.kubernetes.io/out-of-service=:NoExecute")
    assert job.outcome() == COMPLETE
    assert job.codes(0) == [0]
    assert "resumed 0 attempt 1" in job.log(0)
