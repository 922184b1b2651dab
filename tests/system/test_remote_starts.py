"""Grid Engine, ssh and Kubernetes, between hosts in network namespaces."""

import contextlib
import json
import signal

import kubernetes_validate
import psutil
import pytest
import yaml

from harness import BIN, wait_for
from system.hosts_bed import Network
from system.schedulers_bed import DEPLOY, GridEngine, Ssh

pytestmark = pytest.mark.system

TELLS = """
    join()
    tell("saw", RANK, os.uname().nodename, *sys.argv[1:])
    leave()
"""
RUNS_ON = """
    signal.signal(signal.SIGINT, lambda *_: (mark("saved"), sys.exit(0)))
    join()
    mark("running")
    until("never")
"""


@pytest.fixture
def ssh(muster):
    with contextlib.closing(Ssh(muster.folder, muster.env)) as site:
        site.run = lambda *words: muster.start_run(*words, env=site.env, prefix=site.prefix())
        yield site


def test_the_example_job_runs_on_two_hosts_under_grid_engine(muster):
    muster.script(TELLS)
    (muster.folder / ".venv").symlink_to(BIN.parent)
    with contextlib.closing(GridEngine(muster.folder, muster.env)) as site:
        said = site(f"qsub -sync y -o out {DEPLOY}/gridengine/train.sge", check=False)
    output = (muster.folder / "out").read_text()
    assert "exit code 0" in said, output
    seen = sorted(line for line in output.splitlines() if line.startswith("saw"))
    assert seen in (["saw 0 n1", "saw 1 n2"], ["saw 0 n2", "saw 1 n1"])


@pytest.mark.parametrize("first", ["n1", "head"])
def test_a_hostfile_is_enough_and_arguments_stay_as_typed(muster, ssh, first):
    hostfile = muster.write("hostfile", f"{first}  # node 0\r\nn2\r\n")
    result = ssh.run("--hostfile", hostfile, muster.script(TELLS), "$(x); 'y'").result()
    assert (result.code, result.alarms) == (0, []), result.err
    assert sorted(result.out.splitlines()) == [f"saw 0 {first} $(x); 'y'", "saw 1 n2 $(x); 'y'"]


@pytest.mark.parametrize(("number", "saves"), [(signal.SIGINT, 2), (signal.SIGKILL, 0)])
def test_ending_the_command_ends_the_job_on_every_host(muster, ssh, number, saves):
    started = ssh.run("--hosts", "n1,n2", "--no-preflight", muster.script(RUNS_ON))
    muster.wait_for_file("running.0", "running.1")
    started.process.send_signal(number)
    assert started.result().code == (128 + number if saves else -number)
    wait_for(lambda: not muster.processes(), "every process to end")
    assert [file.read_text() for file in muster.folder.glob("saved.*")] == ["x\n"] * saves


def test_ctrl_z_suspends_every_host(muster, ssh):
    script = muster.script("""
        join()
        mark("running")
        until("go")
        leave()
    """)
    started = ssh.run("--hosts", "n1,n2", "--no-preflight", script)
    muster.wait_for_file("running.0", "running.1")

    def ranks():
        found = (psutil.Process(pid) for pid in muster.processes())
        return [rank.status() for rank in found if "RANK" in rank.environ()]

    started.process.send_signal(signal.SIGTSTP)
    wait_for(lambda: ranks() == [psutil.STATUS_STOPPED] * 2, "both ranks to stop")
    muster.write("go", "")
    wait_for(lambda: psutil.Process(started.process.pid).status() == psutil.STATUS_STOPPED)
    started.process.send_signal(signal.SIGCONT)
    assert (started.result().code, started.result().alarms) == (0, [])


def test_a_host_that_ssh_cannot_reach_is_named(muster, ssh):
    script = muster.script("")
    later, first = (ssh.run("--hosts", hosts, script) for hosts in ("n1,closed", "closed,n2"))
    assert (
        "closed (node rank 1) could not be started: ssh"
        in later.result().finding("node-refused")["summary"]
    )
    assert first.result().code == 6 and "ssh could not reach node closed" in first.err


class Pods:
    """Each host has a pod's name, and gets the manifest's command and variables."""

    def __init__(self, muster):
        manifest = (DEPLOY / "kubernetes/indexed-job.yaml").read_text()
        self._muster, self._job = muster, list(yaml.safe_load_all(manifest))[1]["spec"]
        self.network = Network(muster.folder, {"train-0": "eth0", "train-1": "eth0"})
        names = "".join(
            f"10.77.0.{n + 1} train-{n}.train.default.svc.cluster.local train-{n}\n" for n in (0, 1)
        )
        for name in self.network.hosts:
            muster.write(f"hosts.{name}", names)

    def start(self, index, *options):
        container = self._job["template"]["spec"]["containers"][0]
        env = {entry["name"]: entry.get("value", "from the secret") for entry in container["env"]}
        *given, script = container["command"][2:]
        return self._muster.start_run(
            *given, *options, script,
            env=env | {"JOB_COMPLETION_INDEX": str(index)},
            prefix=self.network.hosts[f"train-{index}"].prefix(self._muster.folder),
        )  # fmt: skip

    def replaces(self, code):
        """What the manifest tells Kubernetes to do with a first pod that exits so."""
        rules = self._job["podFailurePolicy"]["rules"]
        final = next(rule["onExitCodes"]["values"] for rule in rules if rule["action"] == "FailJob")
        return self._job["backoffLimit"] > 0 and code not in final


@pytest.fixture
def pods(muster):
    with contextlib.closing((pods := Pods(muster)).network):
        yield pods


def test_pods_find_pod_0_and_a_partition_leaves_nothing_running(muster, pods):
    muster.script(RUNS_ON)
    started = [pods.start(index, "--join-timeout", 20) for index in (0, 1)]
    muster.wait_for_file("running.0", "running.1")
    pods.network.isolate("train-1")
    first, second = (pod.result() for pod in started)
    assert (first.code, second.code, first.finding("node-lost")["node"]) == (1, 6, "train-1")
    assert "has not answered for 30 s" in second.err
    assert not pods.replaces(first.code)


@pytest.mark.parametrize(
    ("lost", "number", "replaced"),
    [(1, signal.SIGKILL, [1]), (0, signal.SIGKILL, [0, 1]), (1, signal.SIGTERM, [0, 1])],
    ids=["killed", "pod 0 killed", "evicted"],
)
def test_a_lost_pod_is_replaced_and_the_job_finishes(muster, pods, lost, number, replaced):
    muster.script("""
        join()
        if not Path(f"running.{RANK}").exists():
            mark("running")
            until("never")
        leave()
    """)
    started = [pods.start(index, "--no-preflight") for index in (0, 1)]
    muster.wait_for_file("running.0", "running.1")
    started[lost].process.send_signal(number)
    for code in [started[index].result().code for index in replaced]:
        assert pods.replaces(code if code >= 0 else 128 - code)
    for index in replaced:
        started[index] = pods.start(index, "--no-preflight")
    assert [pod.result().code for pod in started] == [0, 0], started[0].err


def test_the_manifests_fit_the_schema_of_the_kubernetes_api():
    def check(resource):
        kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)

    service, job = yaml.safe_load_all((DEPLOY / "kubernetes/indexed-job.yaml").read_text())
    kubeflow = yaml.safe_load((DEPLOY / "kubernetes/pytorchjob.yaml").read_text())
    for resource in (service, job):
        check(resource)
    for replica in kubeflow["spec"]["pytorchReplicaSpecs"].values():
        check({"apiVersion": "v1", "kind": "PodTemplate", "template": replica["template"]})
    assert job["spec"]["template"]["spec"]["subdomain"] == service["metadata"]["name"]
    with pytest.raises(kubernetes_validate.ValidationError):
        check(json.loads(json.dumps(job).replace("subdomain", "subDomain")))
