"""A shell under a root worker is its owner's, and nobody else's."""

import pytest

from system.hosts_bed import ACCOUNTS
from system.test_accounts import host, lab, logged_in, muster  # noqa: F401
from terminal import Terminal

# ruff: noqa: F811 (the fixtures)
pytestmark = pytest.mark.system

WHO = "$(id -u) $(id -ru) $(id -G) $(stat -c %u $(tty)) $(grep CapEff /proc/self/status | cut -f2)"


def test_a_shell_runs_as_its_owner_and_only_its_owner_joins_it(lab, muster, host):
    lab.start_worker("a", muster.machine(1), options=(), prefix=lab.prefix)
    ann, bob = (logged_in(muster, host, name) for name in ACCOUNTS)
    home = muster.folder / "ann"
    # What her variables claim counts for nothing.
    env = {"MUSTER_HOME": str(home), "MUSTER_TOKEN": "", "USER": "bob", "LOGNAME": "root"}
    as_ann = {"env": env, "prefix": host.prefix(home, "ann")}

    with Terminal(muster, "--no-preflight", **as_ann) as own:
        own.wait_until_open()
        with Terminal(muster, 1, **as_ann) as beside:
            beside.wait_until_open()
            for user in (own, beside):
                assert user.ask(WHO) == f"2001 2001 2001 2001 {0:016}"
                assert "Permission denied" in user.ask("$(ls ../bob 2>&1)")
                # Nothing of the root worker's has come along.
                assert user.ask("$(echo $(ls /proc/self/fd))") == "0 1 2 3"
        piped = ann("shell", 1, "--", "sh", "-c", "id -u > /dev/stdout")
        assert (piped.code, piped.out) == (0, "2001\n"), piped.err

        assert lab("status", 1).code == 0  # root is an administrator
        for other in (bob, lab):
            refused = other("shell", 1, "--", "touch", "intruder")
            assert refused.code == 6 and "belongs to ann" in refused.err
        own.type("exit\r")
        assert own.exit_code() == 0
    assert not (home / "intruder").exists()

    assert bob("shell", "--gpus", 0, "--", "id", "-u").out == "2002\n"
    as_root = lab("shell", "--gpus", 0, "--", "id", "-u")
    assert (as_root.code, as_root.out) == (3, "") and "--allow-root" in as_root.err
