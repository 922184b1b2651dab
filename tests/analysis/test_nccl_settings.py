"""NCCL's own rules: its default P2P level, its spellings, and its configuration files."""

import os
import pwd

import pytest

from machines import machine, spec
from muster_analysis.planning import health, p2p, span
from muster_analysis.planning.plan import make_plan
from muster_proto import hardware_pb2 as hw
from muster_proto.job_pb2 import AttemptNode, Report
from muster_worker.programs import nccl_conf

HUNG = hw.LINK_STATE_HUNG
DISABLE, LEVEL = "NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL"


def two_sockets(default, faulty=(1, 2), **fields):
    cells = {(0, 1): "PIX", (0, 2): "NODE", (1, 2): "SYS"}
    described = machine(3, lambda a, b: cells[a, b], {faulty: HUNG})
    described.MergeFrom(hw.Machine(nccl_p2p_default=default, **fields))
    return described


@pytest.mark.parametrize(
    ("default", "level"), [(hw.PATH_PXB, "PIX"), (None, "PIX"), (hw.PATH_SYS, "PHB")]
)
def test_the_chosen_level_is_never_wider_than_nccls_default(default, level):
    assert make_plan(spec(3), two_sockets(default)).env == {LEVEL: level}


def test_a_faulty_pair_that_nccl_sees_as_one_switch_rules_out_pix():
    described = machine(3, lambda a, b: "PIX" if (a, b) == (0, 1) else "PXB", {(1, 2): HUNG})
    assert make_plan(spec(3), described).env == {LEVEL: "PIX"}
    described.links[2].nccl_path = hw.PATH_PIX
    assert make_plan(spec(3), described).env == {DISABLE: "1"}


@pytest.mark.parametrize(
    ("described", "drains"),
    [
        (two_sockets(hw.PATH_PXB), False),
        (two_sockets(hw.PATH_PXB, faulty=(0, 1)), True),
        (two_sockets(None), True),
        (two_sockets(hw.PATH_PXB, nccl_conf={LEVEL: "SYS"}), True),
        (two_sockets(None, nccl_conf={DISABLE: "1"}), False),
    ],
)
def test_only_a_faulty_link_that_nccl_may_use_drains_a_node(described, drains):
    report = Report(findings=health.examine(described))
    report.plan.nodes.add(machine=described)
    report.plan.rehearsals.add(outcome=hw.REHEARSAL_OUTCOME_PASSED)
    assert [found.code for found in report.findings] == ["p2p-hang"]
    assert (health.reason_to_drain(report) is not None) == drains


@pytest.mark.parametrize(
    ("name", "values", "level"),
    [
        (LEVEL, ["LOC", "0", "0x"], "LOC"),
        (LEVEL, ["NVL", "NVB", "C2C"], "NVL"),
        (LEVEL, ["PXB", "P2C", "PXN", "2", "02", "0x2", "2 # near"], "PXB"),
        (LEVEL, ["SYS", "4", "5", "99"], "SYS"),
        (LEVEL, ["", "nvl", "NODE", "NET", " 2", "-1", "²", '"PIX"'], None),
        (DISABLE, ["1", " 1 ", "01", "0x1", "+1", "1x"], "LOC"),
        (DISABLE, ["0", "2", "10", "true", "-1", "9" * 5000], None),
    ],
)
def test_values_are_read_as_nccl_reads_them(name, values, level):
    expected = level and p2p.LEVELS.index(level)
    assert [p2p.reach_of({name: value}) for value in values] == [expected] * len(values)


@pytest.mark.parametrize("value", ["5", "C2C", "P2C", "PXN"])
def test_a_valid_level_gets_no_warning(value):
    assert make_plan(spec(2, env={LEVEL: value}), machine(2)).findings == []


def test_a_level_from_a_file_wins_like_the_users_own_and_the_environment_wins_over_it():
    described = two_sockets(None, nccl_conf={LEVEL: "SYS"})
    plan = make_plan(spec(3), described)
    (warning,) = [found for found in plan.findings if found.code == "unsafe-setting"]
    assert plan.env == {} and "/etc/nccl.conf" in warning.summary
    plan = make_plan(spec(3, env={LEVEL: "PIX"}), described)
    assert "unsafe-setting" not in [found.code for found in plan.findings]


@pytest.mark.parametrize(
    ("transport", "env", "warned"),
    [("NET/Socket", {}, True), ("NET/Libfabric", {}, False), ("NET/Socket", ["NCCL_NET"], False)],
)
def test_sockets_between_nodes_with_efa_are_noticed(transport, env, warned):
    node = AttemptNode(machine={"infiniband": [{"active": True, "link_layer": "EFA"}]})
    trial = hw.Rehearsal(transports=["P2P/CUMEM", transport])
    assert span.unused_efa([node, node], trial, env) == warned
    assert not span.unused_efa([node, AttemptNode()], trial, env)


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Each file sets NCCL_FROM to its own name."""
    for name in ("etc", "named", "home/.nccl.conf", "account/.nccl.conf"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"NCCL_FROM={name.partition('/')[0]}\n")
    account = pwd.struct_passwd(("u", "", 1, 1, "", str(tmp_path / "account"), ""))
    monkeypatch.setattr(pwd, "getpwuid", lambda _: account)
    monkeypatch.setattr(nccl_conf, "SYSTEM_FILE", str(tmp_path / "etc"))
    return tmp_path


@pytest.mark.parametrize(
    ("version", "env", "source"),
    [
        ("2.30.7", {}, "home"),
        ("2.27.5", {}, "account"),
        ("2.27.5", {"NCCL_CONF_FILE": "named"}, "named"),
        ("2.27.5", {"NCCL_CONF_FILE": ""}, "account"),
        ("2.27.5", {"NCCL_CONF_FILE": "missing"}, "etc"),
        ("2.21.5", {"NCCL_CONF_FILE": "named"}, "account"),
        ("2.30.7", {"NCCL_FROM": ""}, None),
    ],
)
def test_which_file_wins(files, version, env, source):
    build = f'["2.9.0", "/torch", "abc", ["nvidia_nccl_cu12-{version}.dist-info"]]'
    env = {"HOME": str(files / "home"), **env}
    assert nccl_conf.read(env, str(files), build).get("NCCL_FROM") == source


def test_lines_are_read_as_nccl_reads_them(files):
    (files / "named").write_bytes(
        b"# caf\xe9\n#NCCL_A=1\nexport NCCL_B=1\n NCCL_C=1\nNCCL_D\nGLOO_SOCKET_IFNAME=lo\n"
        b"NCCL_SOCKET_IFNAME==eth0\r\nNCCL_SOCKET_IFNAME=eth1\nNCCL_FROM=\nFI_PROVIDER='efa'"
    )
    assert nccl_conf.read({"NCCL_CONF_FILE": "named"}, str(files)) == {
        "NCCL_SOCKET_IFNAME": "=eth0",
        "NCCL_FROM": "",
        "FI_PROVIDER": "'efa'",
    }


def test_a_pipe_in_place_of_a_file_blocks_nothing(files):
    os.mkfifo(files / "pipe")
    assert nccl_conf.read({"NCCL_CONF_FILE": "pipe"}, str(files)) == {"NCCL_FROM": "etc"}
