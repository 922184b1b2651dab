"""Hosts and accounts in private namespaces, which vanish with the processes that hold them."""

import shlex
import subprocess
import sys
from pathlib import Path

from harness import JOBS

ACCOUNTS = {"ann": 2001, "bob": 2002}


class Namespace:
    def __init__(self, kinds, script):
        self._holder = subprocess.Popen(
            ["unshare", *kinds, "sh", "-ec", f"{script}\necho ready\nexec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"ready\n"
        self.pid, self._kinds = self._holder.pid, kinds

    def prefix(self, folder, account=None):
        enter = ["nsenter", "--target", str(self.pid), *self._kinds, f"--wdns={folder}"]
        ids = [f"--re{kind}id={ACCOUNTS.get(account)}" for kind in "ug"]
        return [*enter, "setpriv", *ids, "--clear-groups"] if account else enter

    def run(self, script):
        subprocess.run([*self.prefix("/"), "sh", "-ec", script], check=True)

    def close(self):
        self._holder.communicate()


class Network:
    """Hosts as Debian and Docker leave them, on one switch with no route out."""

    def __init__(self, folder, interfaces, *, known=False):
        """Only `known` hosts can look each other up."""
        everyone = "".join(f"10.77.0.{n} {name}\n" for n, name in enumerate(interfaces, 1))
        self.switch = Namespace(["--net"], "ip link add br0 type bridge; ip link set br0 up")
        self.hosts = {}
        for number, (name, interface) in enumerate(interfaces.items(), 1):
            names = folder / f"hosts.{name}"
            names.write_text(
                "127.0.0.1 localhost\n" + (everyone if known else f"127.0.1.1 {name}\n")
            )
            (folder / "nsswitch").write_text("passwd: files\ngroup: files\nhosts: files\n")
            self.hosts[name] = Namespace(
                ["--net", "--uts", "--mount"],
                f"""
                hostname {name}
                mount --bind {names} /etc/hosts; mount --bind {folder}/nsswitch /etc/nsswitch.conf
                ip link set lo up
                ip link add docker0 type bridge; ip addr add 172.17.0.1/16 dev docker0
                ip link set docker0 up
                ip link add {interface} type veth peer name {name} netns {self.switch.pid}
                ip addr add 10.77.0.{number}/24 dev {interface}; ip link set {interface} up
                """,
            )
            self.switch.run(f"ip link set {name} master br0 up")

    def cut(self, *rules):
        """Drop what matches any rule. A host's port on the switch has the host's name."""
        drops = " ".join(f"{rule} drop;" for rule in rules)
        table = (
            f"table bridge cut {{ chain c {{ type filter hook forward priority 0; {drops} }}; }}"
        )
        self.switch.run(f"echo {shlex.quote(table)} | nft -f -")

    def isolate(self, name):
        self.cut(f'iifname "{name}"', f'oifname "{name}"')

    def heal(self):
        self.switch.run("nft delete table bridge cut")

    def close(self):
        for namespace in (*self.hosts.values(), self.switch):
            namespace.close()


def host_with_accounts(folder):
    """A view of this machine with two more accounts, who can reach the interpreter and the code."""
    lines = {"passwd": "{0}:x:{1}:{1}::/nonexistent:/bin/sh\n", "group": "{0}:x:{1}:\n"}
    script = ["ip link set lo up"]
    for file, line in lines.items():
        added = "".join(line.format(*account) for account in ACCOUNTS.items())
        (folder / file).write_text(Path("/etc", file).read_text() + added)
        script.append(f"mount --bind {folder / file} /etc/{file}")
    needed = {
        p for path in (sys.base_prefix, sys.prefix, JOBS) for p in Path(path).resolve().parents
    }
    closed = sorted(path for path in needed if not path.stat().st_mode & 0o001)
    for number, path in enumerate(closed):
        # An overlay's root takes the mode of its upper folder.
        upper, work = folder / f"upper{number}", folder / f"work{number}"
        script.append(f"mkdir -m 755 {upper} {work}")
        script.append(
            f"mount -t overlay -o lowerdir={path},upperdir={upper},workdir={work} o {path}"
        )
    return Namespace(["--net", "--mount"], "\n".join(script))
