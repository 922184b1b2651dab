"""Debian's Slurm, Grid Engine and sshd, on the hosts of a private network."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from harness import wait_for
from system.hosts_bed import Network

DAEMONS = Path(sys.prefix, "daemons")
DEPLOY = Path(__file__).parents[2] / "deploy"
NODES = ("n1", "n2")


class Site:
    """A login host called head, and two nodes. Closing it ends every process on them."""

    known = False

    def __init__(self, folder, env):
        assert DAEMONS.is_dir(), "`make test-system` unpacks the daemons"
        self.folder, self.env, self.state = folder, dict(env), folder / "site"
        self.state.mkdir()
        self._daemons = []
        interfaces = {"head": "eth0", "n1": "enp3s0", "n2": "ib0"}
        self.network = Network(folder, interfaces, known=self.known)
        try:
            for host in self.network.hosts.values():
                host.run(f"mount -t overlay -o lowerdir={DAEMONS}/usr:/usr usr /usr")
                host.run("mount -t tmpfs run /run")
            self.start()
        except BaseException:
            self.close()
            raise

    def prefix(self, host="head"):
        return self.network.hosts[host].prefix(self.folder)

    def __call__(self, command, host="head", check=True):
        done = subprocess.run(
            [*self.prefix(host), "sh", "-ec", command],
            env=self.env, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=180,
        )  # fmt: skip
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout.strip()

    def serve(self, host, command):
        """In a PID namespace, which ends when the pipe to its first process closes."""
        script = f"({command} || touch {self.state}/failed) & cat"
        inside = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", script]
        env = {name: value for name, value in self.env.items() if name != "TEST_TAG"}
        with open(self.state / f"{host}.log", "ab") as log:
            self._daemons.append(
                subprocess.Popen(
                    [*self.prefix(host), *inside],
                    env=env,
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                )
            )

    def wait_for(self, condition, what):
        wait_for(lambda: (self.state / "failed").exists() or condition(), what)
        logs = "".join(log.read_text() for log in self.state.glob("*.log"))
        assert not (self.state / "failed").exists(), logs

    def close(self):
        for daemon in self._daemons:
            daemon.communicate()
        self.network.close()


class Slurm(Site):
    """Each node has `gpus`. No host knows another's name, as where only slurm.conf has them."""

    def __init__(self, folder, env, settings="", gpus=4):
        self._settings, self._gpus = settings, gpus
        super().__init__(folder, env)

    def start(self):
        state = self.state
        for index in range(self._gpus):
            os.mknod(state / f"gpu{index}", 0o20666, os.stat("/dev/null").st_rdev)
        (state / "gres.conf").write_text(f"Name=gpu File={state}/gpu[0-{self._gpus - 1}]\n")
        (state / "slurm.conf").write_text(f"""
            ClusterName=test
            SlurmctldHost=head(10.77.0.1)
            SlurmUser=root
            AuthType=auth/none
            CredType=cred/none
            StateSaveLocation={state}
            SlurmdSpoolDir=/run
            SlurmctldPidFile=/run/slurmctld.pid
            SlurmdPidFile=/run/slurmd.pid
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/affinity
            MailProg=/bin/true
            SelectType=select/cons_tres
            SelectTypeParameters=CR_Core
            SlurmdParameters=config_overrides
            SchedulerParameters=batch_sched_delay=0,sched_interval=1
            GresTypes=gpu
            NodeName=n[1-2] NodeAddr=10.77.0.[2-3] CPUs=8 Gres=gpu:{self._gpus}
            PartitionName=gpu Nodes=ALL Default=YES State=UP
            {self._settings}
        """)
        self.env["SLURM_CONF"] = str(state / "slurm.conf")
        self.serve("head", "slurmctld -D -c -i")
        self.wait_for(lambda: "UP" in self("scontrol ping", check=False), "slurmctld")
        for node in NODES:
            self.serve(node, "slurmd -D")
        self.wait_for(lambda: self("sinfo -h -t idle -o %D") == "2", "both nodes")

    def submit(self, options, command):
        return self(f"sbatch --parsable -o %j.out {options} --wrap {shlex.quote(command)}")

    def ending(self, job):
        """Its state, exit code and output."""
        self.wait_for(lambda: not self(f"squeue -h -j {job}"), f"job {job} to end")
        facts = dict(word.partition("=")[::2] for word in self(f"scontrol show job {job}").split())
        return (
            facts["JobState"],
            int(facts["ExitCode"].partition(":")[0]),
            Path(facts["StdOut"]).read_text(),
        )


class GridEngine(Site):
    known = True

    def start(self):
        state, root = self.state, self.state / "root"
        shutil.copytree(DAEMONS / "var/lib/gridengine", root, symlinks=True)
        common, share = root / "default/common", "/usr/share/gridengine"
        for folder in (common, state / "db", state / "qmaster/job_scripts", state / "execd"):
            folder.mkdir(parents=True, exist_ok=True)
        (common / "act_qmaster").write_text("head\n")
        self.env |= {"SGE_ROOT": str(root), "SGE_CELL": "default", "SGE_QMASTER_PORT": "6444"}
        self.env |= {"SGE_EXECD_PORT": "6445", "LD_LIBRARY_PATH": "/usr/lib/gridengine"}
        moved = f"s|/var/spool/gridengine/spooldb|{state}/db|; s|/var/spool/gridengine|{state}|"
        self(f"""
            cd {state}; PATH=/usr/lib/gridengine:$PATH
            sed 's|sgeadmin|none|; {moved}' {share}/default-bootstrap > {common}/bootstrap
            sed -E '{moved}; s|^(min_.id).*|\\1 0|; s|^(load_report_time).*|\\1 0:0:2|
                s|/usr/bin/mail|/bin/true|; s/^((rsh|rlogin|qlogin)_(command|daemon)).*/\\1 builtin/
                ' {share}/default-configuration > settings
            spoolinit berkeleydb libspoolb {state}/db init
            spooldefaults configuration settings
            spooldefaults complexes {share}/util/resources/centry
            spooldefaults usersets {share}/util/resources/usersets
            spooldefaults managers root
        """)
        self.serve("head", "sge_qmaster")
        self.wait_for(lambda: self("qconf -sh", check=False), "sge_qmaster")
        (state / "pe").write_text(
            "pe_name mpi\nslots 8\nuser_lists NONE\nxuser_lists NONE\nstart_proc_args NONE\n"
            "stop_proc_args NONE\nallocation_rule 1\ncontrol_slaves TRUE\njob_is_first_task TRUE\n"
            "urgency_slots min\naccounting_summary FALSE\nqsort_args NONE\n"
        )
        self("qconf -as head; qconf -ah n1,n2")
        for node in NODES:
            self.serve(node, "sge_execd")
        self.wait_for(lambda: self("qconf -sel", check=False).split() == list(NODES), "both nodes")
        self(f"""
            cd {state}; qconf -Ap pe
            qconf -ssconf | sed -E 's/^(schedule_interval).*/\\1 0:0:1/' > scheduler
            qconf -Msconf scheduler
            qconf -sq | sed -E 's/^(qname).*/\\1 all.q/; s/^(hostlist).*/\\1 n1 n2/
                s/^(pe_list).*/\\1 mpi/; s/^(load_thresholds).*/\\1 NONE/' > queue
            qconf -Aq queue
        """)


class Ssh(Site):
    """The nodes are known only by the names in ssh's configuration."""

    def start(self):
        state = self.state
        self(f"cd {state}; for key in host user; do ssh-keygen -q -t ed25519 -N '' -f $key; done")
        (state / "sshd_config").write_text(f"""
            HostKey {state}/host
            AuthorizedKeysFile {state}/user.pub
            StrictModes no
            PidFile none
        """)
        (state / "known").write_text(f"10.77.0.* {(state / 'host.pub').read_text()}")
        (state / "ssh_config").write_text(f"""
            IdentityFile {state}/user
            UserKnownHostsFile {state}/known
            Host n1
            HostName 10.77.0.2
            Host n2
            HostName 10.77.0.3
            Host closed
            HostName 10.77.0.1
        """)
        (state / "passwd").write_text(
            f"root:*:0:0::{state}:/bin/sh\nsshd:*:105:65534::/:/bin/false\n"
        )
        self.env["MUSTER_SSH"] = f"ssh -F {state}/ssh_config"
        for node in NODES:
            self(f"mkdir /run/sshd; mount --bind {state}/passwd /etc/passwd", node)
            self.serve(node, f"/usr/sbin/sshd -D -e -f {state}/sshd_config")
            self.wait_for(
                lambda node=node: self(f"$MUSTER_SSH {node} hostname", check=False) == node, "sshd"
            )
