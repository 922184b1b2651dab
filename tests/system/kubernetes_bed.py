"""A real Kubernetes of two nodes, on hosts in private namespaces with no route out.

The control plane and CoreDNS are on one host. Each node has a kubelet, containerd and runc. There
is no kube-proxy, which a headless Service does not need, and no device plugin.
"""

import contextlib
import json
import os
import secrets
import subprocess
import time
from pathlib import Path

import psutil

from harness import BIN, wait_for
from system.hosts_bed import Network
from system.kubernetes_image import IMAGE, image_archive

PROGRAMS = BIN.parent / "kubernetes"
FOLDERS = ("conda/bin", "debian/usr/bin", "debian/usr/sbin")
PATH = ":".join([*(str(PROGRAMS / folder) for folder in FOLDERS), "/usr/sbin", "/usr/bin"])
CONTROL = "10.77.0.1"
NODES = {"n1": 2, "n2": 3}  # the last number of a node's address, and the third of its pods'
# Kubernetes' own delays add up to minutes.
LIMIT_S = 420

# A kubelet would write these settings of the whole machine, unless it reads these values.
_KERNEL = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}

# The pods of a silent node are given up after 1 s, not after five minutes.
_CONTROL_PLANE = f"""
etcd --data-dir /run/etcd > etcd.log 2>&1 &
kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address {CONTROL} \
    --tls-cert-file cert --tls-private-key-file key --token-auth-file tokens \
    --service-account-key-file cert --service-account-signing-key-file key \
    --service-account-issuer test --service-cluster-ip-range 10.96.0.0/24 \
    --default-unreachable-toleration-seconds 1 \
    --kubelet-preferred-address-types InternalIP > apiserver.log 2>&1 &
until kubectl get --raw /readyz > /dev/null 2>&1; do kill -0 $!; sleep 1; done
alone="--kubeconfig kubeconfig --leader-elect=false --secure-port 0"
kube-controller-manager $alone --root-ca-file cert --flex-volume-plugin-dir /run/flex \
    > controller-manager.log 2>&1 &
kube-scheduler $alone > scheduler.log 2>&1 &
coredns -conf Corefile > coredns.log 2>&1 &
"""

# With the usual cache, which goes on giving a replaced pod's address.
_COREFILE = """.:53 {
    errors
    kubernetes cluster.local in-addr.arpa ip6.arpa {
        kubeconfig kubeconfig test
        ttl 30
    }
    cache 30
}
"""

_CONTAINERD = f"""version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{bin_dir = "{PROGRAMS}/debian/usr/lib/cni", conf_dir = "/run/cni"}}
"""

_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "clusterDNS": [CONTROL],
    "clusterDomain": "cluster.local",
    "resolvConf": "",
    "failSwapOn": False,
    "localStorageCapacityIsolation": False,
    "makeIPTablesUtilChains": False,
    "maxOpenFiles": 4096,
    "oomScoreAdj": 0,
    "volumePluginDir": "/run/flex",
}

_NODE = """
mount -t tmpfs bed /var/lib
mount -t tmpfs bed /var/log
mount --make-rshared /
mkdir /run/cni
cp "$(hostname).conflist" /run/cni
containerd --config containerd.toml > "$(hostname).containerd.log" 2>&1 &
until ctr version > /dev/null 2>&1; do kill -0 $!; sleep 1; done
ctr --namespace k8s.io images import image.tar
kubelet --config kubelet.json --kubeconfig kubeconfig > "$(hostname).kubelet.log" 2>&1 &
"""


def eventually(condition, what):
    """Slower than `wait_for`, since each look starts a kubectl."""
    deadline = time.monotonic() + LIMIT_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(1)
    return result


class Cluster:
    def __init__(self, folder, stack):
        assert PROGRAMS.is_dir(), "`make test-kubernetes` installs Kubernetes"
        self._folder, self._stack, self._hosts = folder, stack, {}
        self._env = {"PATH": PATH, "HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}
        _write_files(folder)
        self._network = Network(folder, dict.fromkeys(["control", *NODES], "eth0"), known=True)
        stack.callback(self._network.close)
        self._boot("control", _CONTROL_PLANE)
        for name in NODES:
            self._boot(name, _NODE)
        eventually(self._ready, f"the cluster, whose logs are in {folder}")

    def kubectl(self, *words, stdin=None, check=True):
        done = subprocess.run(
            [*self._network.hosts["control"].prefix(self._folder), "kubectl", *words],
            env=self._env,
            input=stdin and json.dumps(stdin),
            capture_output=True,
            text=True,
            timeout=LIMIT_S,
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def advertise_gpus(self, node, count):
        """Only a number, by which the scheduler places pods. They get no device."""
        patch = json.dumps({"status": {"capacity": {"nvidia.com/gpu": str(count)}}})
        self.kubectl("patch", "node", node, "--subresource=status", "--patch", patch)

    def processes(self, node):
        return psutil.Process(self._hosts[node].pid).children(recursive=True)

    def power_off(self, node):
        """The cable goes first, so that no peer hears of closed connections."""
        self._network.switch.run(f"ip link set {node} nomaster")
        self._hosts[node].kill()

    def _ready(self):
        for name, host in self._hosts.items():
            assert host.poll() is None, (self._folder / f"{name}.log").read_text()
        nodes = self.kubectl("get", "nodes", "--no-headers", check=False)
        return nodes.split().count("Ready") == len(NODES)

    def _boot(self, name, script):
        routes = [f"10.88.{n}.0/24 via 10.77.0.{n}" for node, n in NODES.items() if node != name]
        self._network.hosts[name].run("\n".join(f"ip route add {route}" for route in routes))
        cgroups = self._stack.enter_context(_cgroups(f"muster-{name}-{secrets.token_hex(4)}"))
        join = "".join(f"echo 0 > {cgroup}/cgroup.procs\n" for cgroup in cgroups.values())
        # The shell stays as PID 1 to reap orphans, and ends with the tests' end of its pipe.
        inside = _confinement(cgroups) + script + "cat"
        with open(self._folder / f"{name}.log", "w") as log:
            host = subprocess.Popen(
                [
                    *self._network.hosts[name].prefix(self._folder),
                    *("sh", "-ec", join + 'exec "$@"', "-"),
                    *("setpriv", "--bounding-set", "-sys_module,-sys_boot,-sys_time"),
                    *("unshare", "--pid", "--ipc", "--cgroup", "--mount-proc", "--kill-child"),
                    *("sh", "-ec", inside),
                ],
                env=self._env,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        self._hosts[name] = self._stack.enter_context(host)
        self._stack.callback(host.kill)


@contextlib.contextmanager
def booted(folder):
    def settings():
        return {name: Path("/proc/sys", name).read_text() for name in _KERNEL}

    before = settings()
    with contextlib.ExitStack() as stack:
        yield Cluster(folder, stack)
    assert settings() == before, "a kubelet has changed this machine"


def _confinement(cgroups):
    """Of the kernel's settings a host can write only its network's, and it sees its own cgroups."""
    lines = [
        "mount -t tmpfs bed /run",
        "mount --bind /proc/sys/net /proc/sys/net",
        "mount --rbind /proc/sys /proc/sys",
        "mount -o remount,bind,ro /proc/sys",
    ]
    for number, (setting, value) in enumerate(_KERNEL.items()):
        lines.append(
            f"echo {value} > /run/{number}; mount --bind /run/{number} /proc/sys/{setting}"
        )
    lines += ["umount --recursive /sys", "mount -t sysfs -o ro sys /sys"]
    lines.append("mount -t tmpfs bed /sys/fs/cgroup")
    for controllers in filter(None, cgroups):
        place = f"/sys/fs/cgroup/{controllers.removeprefix('name=')}"
        lines.append(f"mkdir {place}; mount -t cgroup -o {controllers} cgroup {place}")
    return "\n".join(lines)


@contextlib.contextmanager
def _cgroups(name):
    """A new cgroup below this process's own in each hierarchy of version 1, by its controllers."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    made = {
        controllers: Path(f"/sys/fs/cgroup/{controllers.removeprefix('name=')}{path}", name)
        for _, controllers, path in lines
        if controllers
    }
    assert "cpuset" in made, "the Kubernetes tests need a machine with cgroups of version 1"
    with contextlib.ExitStack() as stack:
        for cgroup in made.values():
            cgroup.mkdir()
            stack.callback(_remove, cgroup)
        for file in ("cpuset.cpus", "cpuset.mems"):
            (made["cpuset"] / file).write_text((made["cpuset"].parent / file).read_text())
        # By default a whole host would get the time of one process on a busy machine.
        (cpu,) = (cgroup for names, cgroup in made.items() if "cpu" in names.split(","))
        (cpu / "cpu.shares").write_text("3072")
        yield made


def _remove(cgroup):
    def removed():
        for folder, _, _ in os.walk(cgroup, topdown=False):
            with contextlib.suppress(OSError):  # busy until its last process has gone
                os.rmdir(folder)
        return not cgroup.exists()

    wait_for(removed, f"{cgroup} to empty")


def _write_files(folder):
    subprocess.run(
        f"openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test "
        f"-addext subjectAltName=IP:{CONTROL}".split(),
        cwd=folder,
        check=True,
        capture_output=True,
    )
    token = secrets.token_hex()
    server = {"server": f"https://{CONTROL}:6443", "certificate-authority": str(folder / "cert")}
    files = {
        "tokens": f"{token},admin,admin,system:masters\n",
        "Corefile": _COREFILE,
        "containerd.toml": _CONTAINERD,
        "kubelet.json": _KUBELET,
        "kubeconfig": {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        },
    }
    for name, n in NODES.items():
        ipam = {"type": "host-local", "subnet": f"10.88.{n}.0/24"}
        bridge = {"type": "bridge", "isDefaultGateway": True, "ipam": ipam}
        files[f"{name}.conflist"] = {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    (folder / "image.tar").write_bytes(image_archive(PROGRAMS / "debian/bin/busybox"))
