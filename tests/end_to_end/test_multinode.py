"""A `muster run` on each of several nodes, all of them on loopback."""

import json
import os
import signal
import socket

import psutil
import pytest

from harness import wait_for
from muster_proto.rpc import tokens
from muster_proto.rpc.channels import grpc
from muster_proto.service_pb2 import JoinRequest, ListRequest, PushLogsRequest
from muster_proto.service_pb2_grpc import JobsStub, NodesStub
from muster_worker.preflight import claims

SECRET = {"MUSTER_SECRET": "between us"}
CPU = ("--gpus", 0, "--no-preflight")

SUM = """
    join()
    total = torch.ones(1)
    dist.all_reduce(total)
    print("rank", RANK, "of", int(total), sys.argv[1:], "MUSTER_SECRET" in os.environ)
    leave()
"""


@pytest.fixture
def port():
    number, claim = claims.take_port(0)
    claim.close()
    return number


@pytest.fixture
def node(muster, port):
    def start(rank, *arguments, nnodes=2, env=SECRET):
        place = ["--nnodes", nnodes, "--master-addr", "127.0.0.1", "--master-port", port]
        numbered = [] if rank is None else ["--node-rank", rank]
        return muster.start_run(*place, *numbered, *arguments, env=env)

    return start


def nothing_is_left(muster):
    wait_for(lambda: not muster.processes(), "every process to end")


def test_nodes_start_in_any_order_and_each_runs_its_own_command(muster, node):
    script = muster.script(SUM)
    second = node(1, "--gpus", 0, script, "second")
    wait_for(lambda: "waiting for node 0" in second.err)
    first = node(0, "--gpus", 0, script, "first").result()
    second = second.result()
    assert (first.code, second.code, first.alarms, second.report) == (0, 0, [], None), first.err
    assert (first.out, second.out) == (
        "rank 0 of 2 ['first'] False\n",
        "rank 1 of 2 ['second'] False\n",
    )
    assert "as open as" not in first.err
    assert muster("logs", "last", "--rank", 1).out == second.out
    assert not first.report["attempts"][0]["rehearsals"][0].get("cached")

    again = [node(rank, "--gpus", 0, "--dry-run", script) for rank in (0, 1)]
    first, second = (started.result() for started in again)
    assert first.report["attempts"][0]["rehearsals"][0]["cached"]
    assert ["--node_rank=1" in line for line in first.out.splitlines()] == [False, True]
    assert (second.code, second.out) == (0, "")


def test_the_rendezvous_form_needs_no_numbers_and_a_hang_ends_every_node(muster, port):
    script = muster.script("""
        join()
        if RANK == 0:
            dist.all_reduce(torch.ones(1))
        else:
            dist.barrier()
    """)
    form = ["--nnodes=2", "--rdzv_backend=c10d", f"--rdzv_endpoint=localhost:{port}", "--rdzv_id=7"]
    results = [n.result() for n in [muster.start_run(*form, *CPU, script) for _ in range(2)]]
    assert [result.code for result in results] == [4, 4]
    first, second = sorted(results, key=lambda result: result.report is None)
    assert muster.blamed_lines(first.finding("collective-mismatch"))[1] == "dist.barrier()"
    assert (first.err + second.err).count("as open as torchrun's rendezvous") == 1
    assert "entered barrier" in second.err


def test_every_node_gets_the_strictest_plan_and_may_have_its_own_count_of_gpus(muster, node):
    script = muster.script("""
        join()
        plan = os.environ["CUDA_VISIBLE_DEVICES"], os.environ["NCCL_P2P_DISABLE"]
        tell(RANK, dist.get_world_size(), *plan)
        leave()
    """)
    sound = muster.machine(1, name="sound.yaml")
    faulty = muster.machine(2, [{"kind": "p2p-corrupt", "pairs": [[0, 1]]}], name="faulty.yaml")
    nodes = [
        node(n, "--gpus", "all", "--simulate", m, script) for n, m in enumerate([sound, faulty])
    ]
    first, second = (started.result() for started in nodes)
    assert (first.code, second.code) == (0, 0), first.err
    assert (first.out, sorted(second.out.splitlines())) == ("0 3 0 1\n", ["1 3 0,1 1", "2 3 0,1 1"])
    assert first.finding("p2p-corrupt")["node"] == first.report["attempts"][0]["nodes"][1]["name"]


def test_each_nodes_nccl_configuration_file_is_left_in_force(muster, port):
    own = muster.write("first.conf", "NCCL_SOCKET_IFNAME=^docker\nNCCL_P2P_LEVEL=NVL\n")
    sound = muster.machine(1, name="sound.yaml")
    faulty = muster.machine(2, [{"kind": "p2p-corrupt", "pairs": [[0, 1]]}], name="faulty.yaml")
    script = muster.script("", prelude="")
    nodes = [
        muster.start_run(
            *(
                "--nnodes=2",
                f"--node_rank={rank}",
                "--master_addr=127.0.0.1",
                f"--master_port={port}",
            ),
            *("--gpus", "all", "--simulate", machine, "--dry-run", script),
            env=env,
        )
        for rank, (machine, env) in enumerate([(sound, {"NCCL_CONF_FILE": str(own)}), (faulty, {})])
    ]
    first, second = (started.result() for started in nodes)
    assert (first.code, second.code) == (0, 0), first.err
    assert [node["env"] for node in first.report["attempts"][0]["nodes"]] == [
        {"GLOO_SOCKET_IFNAME": "lo"},
        {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo", "NCCL_P2P_DISABLE": "1"},
    ]


@pytest.mark.parametrize("victim", [0, 1])
def test_losing_any_node_leaves_nothing_running(muster, node, victim):
    script = muster.script("join(); mark('running'); time.sleep(1000)")
    nodes = [node(rank, *CPU, script) for rank in (0, 1)]
    muster.wait_for_file("running.0", "running.1")
    nodes[victim].process.kill()
    survivor = nodes[1 - victim].result()
    nothing_is_left(muster)
    if victim:
        assert (survivor.code, survivor.finding("node-lost")["ranks"]) == (1, [1])
    else:
        assert survivor.code == 6 and "node 0 at 127.0.0.1" in survivor.err


@pytest.mark.parametrize("wedged", [0, 1])
def test_a_wedged_node_is_given_up_at_the_busy_timeout(muster, node, wedged):
    script = muster.script("join()\nmark('up')\nuntil('never')")
    nodes = [node(rank, *CPU, "--busy-timeout", 25, script) for rank in (0, 1)]
    muster.wait_for_file("up.0", "up.1")
    frozen = [psutil.Process(nodes[wedged].process.pid)]
    frozen += frozen[0].children(recursive=True)
    for process in frozen:
        process.suspend()
    result = nodes[1 - wedged].result()
    for process in frozen:
        process.resume()
    assert result.code == (1 if wedged else 6) and nodes[wedged].result().code
    assert "though its kernel answers" in " ".join(result.err.split())
    nothing_is_left(muster)


def test_signals_to_every_node_reach_each_rank_once(muster, node):
    script = muster.script("""
        def save(*_):
            mark("saving")
            until("saved")
            sys.exit(0)
        signal.signal(signal.SIGUSR1, lambda *_: mark("warned"))
        signal.signal(signal.SIGTERM, save)
        mark("running")
        until("never")
    """)
    nodes = [node(rank, *CPU, script) for rank in (0, 1)]
    for number, awaited in ((signal.SIGUSR1, "warned"), (signal.SIGTERM, "saving")):
        muster.wait_for_file("running.0", "running.1")
        for started in reversed(nodes):
            started.process.send_signal(number)
        muster.wait_for_file(f"{awaited}.0", f"{awaited}.1")
    muster.write("saved", "")
    assert [started.result().code for started in nodes] == [143, 143]
    marks = [*muster.folder.glob("warned.*"), *muster.folder.glob("saving.*")]
    assert [file.read_text() for file in marks] == ["x\n"] * 4


def test_a_range_starts_with_the_nodes_that_pass_and_restarts_with_those_that_stay(muster, node):
    script = muster.script("""
        join()
        mark(f"world{dist.get_world_size()}")
        time.sleep(0 if ATTEMPT else 1000)
    """)
    sound, lost = (
        muster.machine(1),
        muster.machine(1, [{"kind": "gpu-lost", "gpus": [0]}], name="l.yaml"),
    )
    options = ("--gpus", 1, "--no-preflight", "--max-restarts", 1, "--simulate")
    nodes = [node(n, *options, m, script, nnodes="1:3") for n, m in enumerate([sound, lost, sound])]
    muster.wait_for_file("world2.0", "world2.1")
    nodes[2].process.terminate()
    first, unfit, left = (started.result() for started in nodes)
    assert (first.code, unfit.code, left.code) == (0, 0, 143), first.err
    assert [len(attempt["nodes"]) for attempt in first.report["attempts"]] == [2, 1]
    assert {"gpu-lost", "node-lost", "world-size-changed"} <= set(first.alarms)


def test_a_node_that_never_arrives_is_named_and_strangers_get_nothing(muster, node, port):
    script = muster.script("")
    nodes = [node(rank, *CPU, "--join-timeout", 8, script, nnodes=3) for rank in (0, 2)]
    wait_for(lambda: "waiting for node 1 to join (up to 8 s)" in nodes[0].err)
    route = tokens.pinned_route(*tokens.fetch_certificate(f"127.0.0.1:{port}"), "a guess")
    with grpc.secure_channel(route.target, route.credentials, route.options) as channel:
        for call, request, code in (
            (JobsStub(channel).List, ListRequest(), grpc.StatusCode.UNIMPLEMENTED),
            (NodesStub(channel).Join, JoinRequest(), grpc.StatusCode.UNAUTHENTICATED),
            (NodesStub(channel).PushLogs, PushLogsRequest(), grpc.StatusCode.UNAUTHENTICATED),
        ):
            with pytest.raises(grpc.RpcError) as refusal:
                call(request)
            assert refusal.value.code() == code
    first, third = (started.result() for started in nodes)
    assert (first.code, third.code) == (3, 3)
    assert first.finding("node-missing")["summary"].startswith("Node 1 did not join within")
    assert "Node 1 did not join" in third.err


def test_each_node_that_does_not_fit_is_told_why_and_named_in_the_report(muster, node):
    script = muster.script("")
    nodes = [
        node(0, *CPU, script, nnodes=4),
        node(1, *CPU, script, nnodes=4, env={"MUSTER_SECRET": "another"}),
        node(2, *CPU, "--nproc-per-node", 2, script, nnodes=4),
    ]
    wait_for(lambda: "waiting for" in nodes[0].err)
    nodes.append(node(3, *CPU, "absent.py", nnodes=4))
    results = [started.result() for started in nodes]
    assert [result.code for result in results] == [3, 6, 3, 2]
    said = " ".join(found["summary"] for found in results[0].findings)
    for result, why in zip(results[1:], (
        "(node rank 1) has another MUSTER_SECRET",
        "(node rank 2) has --nproc-per-node 2, where node 0 has no --nproc-per-node",
        "there is no script absent.py",
    ), strict=True):  # fmt: skip
        assert why in result.err and why in said


def test_a_closed_port_and_one_in_use_are_named(muster, node, port):
    script = muster.script("")
    alone = node(1, *CPU, "--rdzv-conf", "join_timeout=1", script).result()
    assert alone.code == 6 and f"127.0.0.1:{port}: the port is closed" in alone.err
    with socket.create_server(("", port)):
        first = node(0, *CPU, script).result()
    assert first.code == 2 and f"cannot listen on port {port}" in first.err


def test_in_an_allocation_only_its_gpus_are_touched(muster):
    """GPU 0 is another job's, and probing it would hang."""
    machine = muster.machine(3, [{"kind": "p2p-hang", "pairs": [[0, 1], [0, 2]]}])
    step = {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NODELIST": "n1",
        "SLURMD_NODENAME": "n1",
    }
    plan = ("--simulate", machine, "--dry-run", muster.script(""))
    given = muster.run(
        *plan, env=step | {"SLURM_STEP_GPUS": "1,2", "CUDA_VISIBLE_DEVICES": "0,1,2"}
    )
    assert (given.node["gpus"], given.node["ranks"], given.alarms) == (
        [1, 2],
        2,
        ["visible-devices"],
    )
    none = muster.run("--gpus", 1, *plan, env=step)
    assert none.code == 3 and "the allocation has none" in none.finding("too-few-gpus")["summary"]


def test_nodes_that_started_together_hear_of_node_0s_bad_input(muster, port):
    step = {"SLURM_JOB_ID": str(port), "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "localhost,n2"}
    command = ("run", "--report", "absent/r.json", muster.script(""))
    nodes = [muster.start(*command, env=step | {"SLURM_NODEID": rank}) for rank in "10"]
    for result in (started.result() for started in nodes):
        assert result.code == 2 and "there is no folder absent" in result.err


REMOTE_START = """\
    #!/bin/sh
    # Starts a command as PBS and LSF document it: in the home, with no input, and with only the
    # scheduler's own variables.
    echo "$(basename "$0") $*" >> {folder}/starts
    [ "$1" = -h ] && shift
    shift; cd /
    [ "$(basename "$0")" = blaunch ] && set -- sh -c "$*"
    exec env -i TEST_TAG="$TEST_TAG" {variables} "$@" < /dev/null
"""


@pytest.mark.parametrize("starter", ["pbs_tmrsh", "pbsdsh -h", "blaunch"])
def test_pbs_and_lsf_start_the_other_nodes_with_their_own_commands(muster, starter):
    here = os.uname().nodename
    if starter == "blaunch":
        env = {"LSB_JOBID": "7", "LSB_MCPU_HOSTS": f"{here} 4 other 4", "CUDA_VISIBLE_DEVICES": "1"}
        there = "LSB_JOBID=7 LSF_PM_TASKID=2 CUDA_VISIBLE_DEVICES=2"
    else:
        env = {
            "PBS_JOBID": "7.head",
            "PBS_NODEFILE": str(muster.write("nodes", f"{here}\n{here}\nother\nother\n")),
            "PBS_GPUFILE": str(muster.write("gpus", f"{here}-gpu1\nother-gpu2\n")),
        }
        there = "PBS_JOBID=7.head PBS_NODENUM=1 PBS_NODEFILE=/absent"
    text = REMOTE_START.format(folder=muster.folder, variables=there)
    muster.write(f"bin/{starter.split()[0]}", text).chmod(0o755)
    script = muster.script("""
        join()
        seen = os.environ["CUDA_VISIBLE_DEVICES"], os.environ["A"], sys.argv[1]
        Path(f"saw.{RANK}").write_text(" ".join(seen))
        leave()
    """)
    env |= {"PATH": f"{muster.folder}/bin:{muster.env['PATH']}", "A": "a b"}
    result = muster.run(
        "--no-preflight", "--simulate", muster.machine(3), script, "$(x); 'y'", env=env
    )
    assert (result.code, result.alarms) == (0, []), result.err
    assert [(muster.folder / f"saw.{n}").read_text() for n in (0, 1)] == [
        f"{n} a b $(x); 'y'" for n in (1, 2)
    ]
    assert (muster.folder / "starts").read_text().startswith(f"{starter} other /usr/bin/env")
    assert "as open as" not in result.err and not list(muster.folder.glob("home/tickets/*"))
    assert "a b" not in json.dumps(result.report)
