"""A throwaway machine: the host's systemd as PID 1 of private namespaces, with only loopback.

Its root is an unprivileged uid of the host, its files are in memory, and it reads the host's /usr.
"""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from harness import LIMIT_S, wait_for
from muster_worker.shim.cgroup import own_cgroup

REPOSITORY = Path(__file__).parents[2]
SOURCE = "/srv/muster"
FIRST_UID = 1_900_000
PATH = "/usr/local/bin:/usr/sbin:/usr/bin"

_TARGET = "[Unit]\nDefaultDependencies=no\n"
_FILES = {
    "etc/passwd": "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n",
    "etc/group": "root:x:0:\nnogroup:x:65534:\n",
    "etc/hosts": "127.0.0.1 localhost\n127.0.1.1 gpu01\n",
    "etc/hostname": "gpu01\n",
    "etc/machine-id": "",
    **{f"units/{name}.target": _TARGET for name in ("basic", "shutdown", "network-online")},
    "units/sysinit.target": _TARGET + "Wants=systemd-journald.service\n",
    "units/multi-user.target": "[Unit]\nRequires=sysinit.target\n",
    "units/systemd-journald.service": _TARGET
    + "Requires=systemd-journald.socket\nAfter=systemd-journald.socket\n"
    + "[Service]\nType=notify\nExecStart=/lib/systemd/systemd-journald\nStandardOutput=null\n",
}

# As the host's root, in a mount namespace of its own.
_FURNISH = """
mount -t tmpfs -o mode=755 bed "$ROOT"
cp -a "$FILES/." "$ROOT"
cd "$ROOT"
mkdir -p usr proc sys dev run root home opt tmp var/tmp var/lib var/log local borrowed host \
    etc/systemd/system
chmod 1777 tmp var/tmp
ln -s usr/bin usr/sbin usr/lib usr/lib64 .
cp -a /etc/alternatives /etc/ld.so.cache /etc/login.defs /usr/lib/os-release etc/
cp /lib/systemd/system/systemd-journald.socket units/
mount -t tmpfs -o mode=755 dev dev
mkdir -m 1777 dev/shm
mkdir dev/pts
ln -s pts/ptmx dev/ptmx
ln -s /proc/self/fd dev/fd
chown -hR "$ID:$ID" . "$CGROUP"
for device in null zero full random urandom tty; do
    touch dev/$device
    mount --bind /dev/$device dev/$device
done
mount --bind -o ro /usr usr
mount --bind local usr/local
mount --bind -o ro "$PACKAGES" borrowed
echo 0 > "$CGROUP/cgroup.procs"
if [ "$ID" = 0 ]; then
    echo unmapped; read mapped
    exec unshare --mount --pid --net --uts --ipc --cgroup --kill-child sh -ec "$BOOT"
fi
exec setpriv --reuid "$ID" --regid "$ID" --clear-groups unshare --user sh -ec '
    echo unmapped; read mapped
    exec unshare --mount --pid --net --uts --ipc --cgroup --kill-child sh -ec "$BOOT"'
"""

_BOOT = """
mount --rbind "$ROOT" "$ROOT"
cd "$ROOT"
mount -t proc proc proc
if [ "$ID" = 0 ]; then
    mount --bind -o ro proc/sys proc/sys
    fewer="setpriv --bounding-set -sys_module,-sys_boot,-sys_time,-sys_rawio,-sys_tty_config"
    fewer="$fewer,-syslog,-audit_control,-audit_read,-mac_admin"
fi
mount -t sysfs -o ro sys sys
mount -t cgroup2 cgroup sys/fs/cgroup
mount -t devpts -o ptmxmode=666 pts dev/pts
pivot_root . host
cd /
umount --lazy /host
mount --make-rshared /
exec $fewer env -i container=test \
    SYSTEMD_UNIT_PATH=/etc/systemd/system:/run/systemd/transient:/run/systemd/system:/units \
    SYSTEMD_GENERATOR_PATH=/none SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/none \
    /lib/systemd/systemd --system --unit=multi-user.target --log-target=journal
"""


class Bed:
    def __init__(self, pid, real_root):
        self._enter = ["nsenter", "--target", str(pid), "-m", "-p", "-n", "-u", "-i", "-r"]
        self._enter += [] if real_root else ["-U"]

    def run(self, script, user="root", stdin=""):
        """Root starts in the source tree, and any other user at home."""
        home = "/root" if user == "root" else f"/home/{user}"
        become = ["setpriv", "--reuid", user, "--regid", user, "--init-groups"]
        start = f"cd {SOURCE if user == 'root' else home}\n"
        return subprocess.run(
            [*self._enter, *become, "sh", "-ec", start + script],
            # Without an index, pip builds with the hatchling that it finds. 0 means "no isolation".
            env={"PATH": PATH, "HOME": home, "PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"},
            input=stdin,
            capture_output=True,
            text=True,
            timeout=LIMIT_S,
        )

    def __call__(self, script, user="root", stdin=""):
        done = self.run(script, user, stdin)
        assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}\n{self.journal()}"
        return done.stdout.strip()

    def journal(self):
        return self.run("journalctl --lines 60 --no-pager").stdout

    def show(self, role, name):
        return self(f"systemctl show --value --property {name} muster-{role}")


def _write_files(folder):
    for name, content in _FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    source = folder / SOURCE.lstrip("/")
    for name in ("analysis", "cli", "coordinator", "proto", "worker", "deploy"):
        shutil.copytree(REPOSITORY / name, source / name, ignore=lambda *_: ["__pycache__"])
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, source)
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)


@contextlib.contextmanager
def booted(folder, *, real_root=False):
    """The packages of the tests' own environment are at /borrowed.

    Only the `real_root` may make device files and load a device policy. It gets the kernel's
    settings read-only, and sees no cgroup but the bed's.
    """
    _write_files(folder)
    with contextlib.ExitStack() as stack:
        # Not in `folder`, which the bed's root may not pass through.
        root = tempfile.mkdtemp(prefix="muster-bed-", dir="/tmp")
        stack.callback(os.rmdir, root)
        cgroup = own_cgroup() / Path(root).name
        cgroup.mkdir()
        stack.callback(_remove, cgroup)
        packages = Path(importlib.util.find_spec("torch").origin).parents[1]
        places = {"ROOT": root, "FILES": folder, "CGROUP": cgroup, "PACKAGES": packages}
        holder = subprocess.Popen(
            ["unshare", "--mount", "--propagation", "private", "sh", "-ec", _FURNISH],
            env={"PATH": PATH, "ID": "0" if real_root else str(FIRST_UID), "BOOT": _BOOT, **places},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=sys.stderr,
            umask=0o022,
        )
        stack.enter_context(holder)
        stack.callback(holder.kill)
        assert holder.stdout.readline() == b"unmapped\n"
        for name in () if real_root else ("uid_map", "gid_map"):
            Path(f"/proc/{holder.pid}/{name}").write_text(f"0 {FIRST_UID} 65536")
        os.write(holder.stdin.fileno(), b"\n")

        def running():
            assert holder.poll() is None, "systemd did not boot"
            for child in psutil.Process(holder.pid).children():
                if child.name() == "systemd":
                    bed = Bed(child.pid, real_root)
                    return bed.run("systemctl is-active systemd-journald").returncode == 0 and bed
            return None

        yield wait_for(running, "systemd")


def _remove(cgroup):
    (cgroup / "cgroup.kill").write_text("1")
    wait_for(lambda: "populated 0" in (cgroup / "cgroup.events").read_text(), "the bed to end")
    for folder, _, _ in os.walk(cgroup, topdown=False):
        os.rmdir(folder)
