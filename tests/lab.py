"""A coordinator and workers as real processes."""

import contextlib
import getpass
import os
import signal

from harness import Result, wait_for
from muster import Client, MusterError
from muster_proto.contract_json import to_json

# Leaves torch out, so it starts quickly. It runs until the test makes the file "go".
HOLDER = """
import os, sys, time
name = f"{os.environ['MUSTER_JOB_ID']}.{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
print("before", flush=True)
with open(f"up.{name}", "a") as file:
    print(os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"], file=file)
while not os.path.exists("go"):
    time.sleep(0.05)
print("after", flush=True)
sys.exit(int(open("go").read() or 0))
"""


class Lab:
    def __init__(self, muster, listen="127.0.0.1:0", prefix=(), node_timeout_s=5):
        """`prefix` starts the coordinator, and the tests' own commands, on another host."""
        self.muster, self.prefix = muster, prefix
        self.state = muster.folder / "coordinator"
        self.workers = {}
        self.options = "--listen", listen, "--node-timeout", node_timeout_s
        self._started = []
        self.token = None

    def __call__(self, *arguments, **options):
        return self.muster(*arguments, **({"prefix": self.prefix} | options))

    def start_coordinator(self):
        self.coordinator = self.start_daemon(
            "coordinator", "--state-dir", self.state, *self.options, prefix=self.prefix
        )
        wait_for(lambda: "listening" in self.coordinator.err or self.coordinator.process.poll())
        assert self.coordinator.process.poll() is None, self.coordinator.err
        if self.token is None:
            self.token = self.make_token("user", getpass.getuser())
            self.join_token = self.make_token("join")
            self.muster.env["MUSTER_TOKEN"] = self.token
            self.client = Client(self.token)

    def make_token(self, *arguments):
        made = self("token", *arguments, "--state-dir", self.state)
        assert made.code == 0, made.err
        return made.out.strip()

    def start_worker(self, name, machine=None, options=("--allow-root",), prefix=(), state=None):
        state = state or self.muster.folder / f"node-{name}"
        arguments = [
            "worker",
            "--state-dir",
            state,
            *options,
            *(["--simulate", machine] if machine else []),
        ]
        if name not in self.workers:
            arguments += ["--name", name, "--join", self.join_token]
        # With no machine file it is a CPU node, even where there are GPUs.
        env = {} if machine else {"CUDA_VISIBLE_DEVICES": ""}
        worker = self.workers[name] = self.start_daemon(*arguments, prefix=prefix, env=env)
        wait_for(lambda: "connected" in worker.err or worker.process.poll())
        assert worker.process.poll() is None, worker.err
        wait_for(
            lambda: self.node(name).get("state") in ("idle", "busy", "drained", "unfit"),
            f"{name} to report",
        )

    def node(self, name):
        nodes = (
            self("nodes", "--json").json["nodes"]
            if self.prefix
            else map(to_json, self.client.nodes())
        )
        return next((node for node in nodes if node["name"] == name), {})

    def submit(self, *arguments, **options):
        submitted = self("submit", *arguments, **options)
        assert submitted.code == 0, submitted.err
        return submitted.out.strip()

    def hold(self, *options):
        """Submit a job that runs until the test releases it."""
        script = self.muster.folder / "hold.py"
        if not script.exists():
            self.muster.script(HOLDER, script.name, prelude="")
        return self.submit("--no-preflight", *options, "--exec", "python", script)

    def started(self, job, attempt=0):
        """The pid and the GPUs of a holder, once it runs."""
        path = self.muster.folder / f"up.{job}.{attempt}"
        pid, _, gpus = wait_for(lambda: path.exists() and path.read_text(), f"job {job}").partition(
            " "
        )
        return int(pid), gpus.strip()

    def release(self, code=""):
        self.muster.write("going", str(code)).rename(self.muster.folder / "go")

    def info(self, job):
        return (
            self("status", job, "--json").json["job"]
            if self.prefix
            else to_json(self.client.status(job).job)
        )

    def wait(self, job):
        ended = self("wait", job, "--json")
        return Result(ended.code, ended.out, ended.err, ended.json)

    def close(self):
        with contextlib.suppress(MusterError, AttributeError):
            if not self.prefix and self.coordinator.process.poll() is None:
                jobs = [info.id for info in self.client.jobs()]
                for job in jobs * 2:
                    self.client.cancel(job)
                for job in jobs:
                    self.client.wait(job)
                wait_for(
                    lambda: (
                        not list(self.muster.folder.glob("node-*/attempts/*/launch"))
                        or self._some_down()
                    )
                )
        for daemon in reversed(self._started):
            daemon.process.send_signal(signal.SIGCONT)
            daemon.process.terminate()
            daemon.process.wait()
        assert not [daemon.err for daemon in self._started if "Traceback" in daemon.err]

    def _some_down(self):
        return any(worker.process.poll() is not None for worker in self.workers.values())

    def start_daemon(self, *arguments, **options):
        self._started.append(self.muster.start(*arguments, **options))
        return self._started[-1]


def kill(daemon):
    daemon.process.kill()
    daemon.process.wait()


def is_alive(pid):
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as stat:
        return stat.read().rpartition(")")[2].split()[0] != "Z"
    return False


def kill_node(lab, name, pid):
    """As a power cut would: the worker, the shim and the job."""
    with open(f"/proc/{pid}/stat") as stat:
        shim = int(stat.read().rpartition(")")[2].split()[1])
    kill(lab.workers[name])
    os.kill(shim, signal.SIGKILL)
    wait_for(lambda: not is_alive(pid), "the job to die with its shim")
