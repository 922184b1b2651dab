"""Hung and healthy jobs for one GPU, which also run on Gloo unless they need CUDA.

Each run leaves a recording in tests/fixtures/recordings, which test_recordings.py judges again.
"""

import gzip
import re
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

RECORDINGS = Path(__file__).parent / "fixtures" / "recordings"
HANG_TIMEOUT_S, BUSY_TIMEOUT_S = 5, 25

# NCCL refuses two ranks on one GPU of one host. With a host id each, it joins them by sockets.
START = """
if sys.argv[1] == "nccl":
    os.environ.update(NCCL_HOSTID=f"host{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(0)
    torch.set_default_device("cuda")
dist.init_process_group(sys.argv[1])
data, other = torch.ones(256), 1 - RANK
pair = [dist.new_group(), dist.new_group()]

def settle():
    data.sum().item()

def work(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        (torch.ones(256, 256) @ torch.ones(256, 256)).sum().item()

def fill_gpu(seconds):
    torch.cuda.synchronize()
    began = time.monotonic()
    torch.cuda._sleep(200_000_000)
    torch.cuda.synchronize()
    for _ in range(int(seconds / (time.monotonic() - began)) + 1):
        torch.cuda._sleep(200_000_000)

def exchange():
    ends = ((dist.isend, data), (dist.irecv, torch.ones(256)))
    for request in dist.batch_isend_irecv([dist.P2POp(op, t, other) for op, t in ends]):
        request.wait()

def capture(action):
    action()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        action()
    return graph

# NCCL connects at first use, for each group and kind of operation.
for group in (None, *pair):
    dist.all_reduce(data, group=group)
dist.broadcast(data, 0)
dist.reduce(data, 0)
settle()
"""
END = "\nsettle()\nleave()\n"


@dataclass(frozen=True)
class Case:
    source: str
    # What ends the job, and whom it blames. None for a healthy one.
    code: str | None = None
    ranks: tuple | None = None
    warning: str | None = None
    needs_cuda: bool = False


CASES = {
    "mismatch": Case(
        "dist.broadcast(data, 0) if RANK else dist.reduce(data, 0)", "collective-mismatch", (0, 1)
    ),
    "idle_rank": Case(
        "RANK and threading.Event().wait()\ndist.all_reduce(data)", "rank-stuck", (1,)
    ),
    "crossed_groups": Case(
        "dist.all_reduce(data, group=pair[RANK])\nsettle()\nthreading.Event().wait()",
        "collective-cycle",
        (0, 1),
    ),
    "both_receive": Case(
        """
        for sender in (0, 1):
            (dist.send if RANK == sender else dist.recv)(data, other)
        settle()
        dist.recv(data, other)
        dist.send(data, other)
        torch.cuda.synchronize()
        """,
        "collective-cycle",
        (0, 1),
    ),
    "endless_work": Case("work(600 * RANK)\ndist.all_reduce(data)", "rank-stuck", (1,)),
    "polled_collective": Case(
        """
        if RANK == 0:
            request, end = dist.all_reduce(data, async_op=True), time.monotonic() + 25
            while not request.is_completed() and time.monotonic() < end:
                time.sleep(0.01)
            mark("polled")
        else:
            until("polled.0")
            dist.all_reduce(data)
        """,
        warning="no-progress",
    ),
    "evaluation": Case("work(8 * RANK)\ndist.all_reduce(data)"),
    "overlap_in_opposite_orders": Case(
        """
        early = dist.all_reduce(data.clone(), group=pair[RANK], async_op=True)
        burn(8)
        dist.all_reduce(data, group=pair[other], async_op=True).wait()
        early.wait()
        """
    ),
    "batches_of_sends": Case(
        """
        exchange()
        for _ in range(3):
            ends = [dist.P2POp(dist.isend if RANK else dist.irecv, data, other) for _ in range(2)]
            for batch in [ends] if RANK else [ends[:1], ends[1:]]:
                for request in dist.batch_isend_irecv(batch):
                    request.wait()
        work(8 * RANK)
        dist.all_reduce(data)
        """
    ),
    "slow_backward_with_a_receive_posted": Case(
        """
        for sender in (0, 1):
            (dist.send if RANK == sender else dist.recv)(data, other, pair[0])
        weight = torch.ones(8, requires_grad=True)
        weight.register_hook(lambda _: burn(8))
        weight.sum().backward() if RANK else None
        if RANK == 0:
            early = dist.irecv(torch.ones(256), 1, pair[0])
            weight.sum().backward()
            weight.sum().backward()
        dist.all_reduce(data)
        settle()
        dist.send(data, 0, pair[0]) if RANK else early.wait()
        """
    ),
    "deep_queue": Case("fill_gpu(10)\ndist.all_reduce(data)", needs_cuda=True),
    "root_leaves_first": Case(
        """
        RANK and fill_gpu(8)
        dist.broadcast(data, 0)
        settle()
        dist.destroy_process_group()
        sys.exit()
        """,
        needs_cuda=True,
    ),
    "quiet_after_a_capture": Case(
        """
        graph = capture(exchange)
        graph.replay()
        settle()
        del graph
        fill_gpu(8) if RANK else time.sleep(8)
        settle()
        """,
        needs_cuda=True,
    ),
    "slow_capture": Case(
        """
        weight = torch.ones(8, requires_grad=True)
        weight.register_hook(lambda _: burn(3))
        with torch.cuda.stream(torch.cuda.Stream()):
            graph = capture(lambda: (exchange(), torch.autograd.grad(weight.sum(), weight)))
        graph.replay()
        settle()
        del graph
        """,
        needs_cuda=True,
    ),
    "graph_that_one_rank_skips": Case(
        """
        graph = capture(lambda: dist.all_reduce(data))
        graph.replay()
        settle()
        RANK and threading.Event().wait()
        graph.replay()
        """,
        "rank-stuck",
        (1,),
        needs_cuda=True,
    ),
}


def run_and_record(muster, name, backend):
    """The recording is kept even if the case fails, since it then shows what went wrong."""
    case, raw = CASES[name], muster.folder / "recording"
    script = muster.script(START + textwrap.dedent(case.source) + END)
    gpus = ("--gpus", 1, "--share-gpus") if backend == "nccl" else ("--gpus", 0)
    limits = ("--hang-timeout", HANG_TIMEOUT_S, "--busy-timeout", BUSY_TIMEOUT_S)
    env = {"MUSTER_RECORD_WATCH": str(raw)}
    result = muster.run(*gpus, "--nproc-per-node", 2, *limits, script, backend, env=env)
    portable = raw.read_text().replace(str(muster.folder), "/project")
    portable = portable.replace(str(Path(__file__).parent / "jobs"), "/project")
    portable = re.sub("|".join(map(re.escape, (sys.prefix, sys.base_prefix))), "/env", portable)
    RECORDINGS.mkdir(exist_ok=True)
    (RECORDINGS / f"{name}.{backend}.jsonl.gz").write_bytes(
        gzip.compress(portable.encode(), mtime=0)
    )
    assert result.state == ("hung" if case.code else "succeeded"), result.err
    assert result.alarms == list(filter(None, [case.code, case.warning])), result.err
    assert not case.code or tuple(result.findings[0]["ranks"]) == case.ranks, result.err
