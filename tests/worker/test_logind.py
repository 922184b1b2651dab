"""When logind's RemoveIPC endangers a job, and that `doctor` then says so."""

import os
import pwd

import pytest

from muster_analysis.planning import health
from muster_proto import hardware_pb2 as hw
from muster_worker.hardware import logind, sysfs

MAIN = "etc/systemd/logind.conf"
OURS, VENDORS = "etc/systemd/logind.conf.d", "usr/lib/systemd/logind.conf.d"
YES, NO = "[Login]\nRemoveIPC=yes\n", "[Login]\nRemoveIPC=no\n"


def host(root, files):
    for name, text in {"run/systemd/seats/seat0": "", **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())
    return root


@pytest.mark.parametrize(
    ("files", "removes"),
    [
        ({}, True),
        ({MAIN: "[Login]\n#RemoveIPC=yes\n"}, True),
        ({MAIN: "[Login]\n#RemoveIPC=no\n"}, False),
        ({MAIN: "\ufeff[Login]\r\n#RemoveIPC=yes\r\n  RemoveIPC = Off \r\n"}, False),
        ({MAIN: NO + "RemoveIPC=perhaps\n"}, False),
        ({MAIN: "RemoveIPC=no\n[Login]\n[Other]\nRemoveIPC=no\n"}, True),
        ({MAIN: YES, "usr/lib/systemd/logind.conf": NO}, True),
        ({MAIN: YES, f"{VENDORS}/a.conf": NO}, False),
        ({f"{OURS}/a.conf": NO, f"{VENDORS}/a.conf": YES}, False),
        ({f"{OURS}/a.conf": NO, f"{VENDORS}/b.conf": YES}, True),
        ({f"{OURS}/a.conf.bak": NO}, True),
    ],
)
def test_the_files_are_read_in_loginds_order(tmp_path, files, removes):
    assert logind.removes_ipc(host(tmp_path, files), 1000) is removes


def test_system_users_lingering_users_and_hosts_without_logind_are_spared(tmp_path):
    nobody = pwd.getpwnam("nobody").pw_uid
    assert not logind.removes_ipc(tmp_path, nobody)
    assert logind.removes_ipc(host(tmp_path, {}), nobody)
    assert not logind.removes_ipc(tmp_path, 999)
    assert not logind.removes_ipc(host(tmp_path, {"var/lib/systemd/linger/nobody": ""}), nobody)


@pytest.mark.parametrize(("setting", "codes"), [(YES, ["shm-removed-at-logout"]), (NO, [])])
def test_an_administrator_is_told(tmp_path, monkeypatch, setting, codes):
    monkeypatch.setattr(os, "getuid", lambda: 0)
    machine = hw.Machine()
    sysfs.describe_host(machine, host(tmp_path, {MAIN: setting}))
    assert [found.code for found in health.examine(machine)] == codes
