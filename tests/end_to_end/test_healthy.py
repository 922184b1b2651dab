"""Live jobs that look stuck and are not. Each pause is twice the hang timeout."""

import os
import pty
import signal
import time

import psutil
import pytest

from harness import wait_for

SOON = ("--hang-timeout", 2.5)

PAUSES = {
    "work in a thread and in a child": """
        if RANK == 0:
            done = threading.Event()
            threading.Thread(target=lambda: (burn(5), done.set())).start()
            done.wait()
            subprocess.run([sys.executable, "-c", "import time\\nwhile time.process_time() < 3: 0"])
        """,
    "slow storage, directly and through a pool": """
        from concurrent.futures import ThreadPoolExecutor

        def save():
            with open("checkpoint", "wb", buffering=0) as file:
                for _ in range(7):
                    file.write(b"weights")
                    time.sleep(0.7)

        if RANK == 0:
            save()
            ThreadPoolExecutor().submit(save).result()
        """,
    "an upload to a slow server, and a slow loader": """
        import socket

        class Slow(list):
            def __getitem__(self, index):
                for _ in range(25):
                    time.sleep(0.2)
                return index

        if RANK == 0:
            client, server = socket.socketpair()
            threading.Timer(5, server.send, [b"ok"]).start()
            client.recv(2)
            list(torch.utils.data.DataLoader(Slow([1]), num_workers=1))
        """,
    "asynchronous collectives in opposite orders, and a long exchange of messages": """
        groups = [dist.new_group([0, 1]) for _ in range(2)]
        first = dist.all_reduce(torch.ones(1), group=groups[RANK], async_op=True)
        time.sleep(5)
        dist.all_reduce(torch.ones(1), group=groups[1 - RANK])
        first.wait()
        for turn in range(20):
            time.sleep(0.25 * (turn % 2 == RANK))
            (dist.send if turn % 2 == RANK else dist.recv)(torch.ones(1), 1 - RANK)
        """,
    "an upload behind a queue, and a saver thread that seems to close a cycle": """
        import queue, socket

        files, (client, server) = queue.Queue(), socket.socketpair()

        def upload():
            for _ in range(25):
                client.send(b"weights")
                time.sleep(0.2)
            files.put("done")

        if RANK == 0:
            threading.Thread(target=upload).start()
            files.get()
        savers = dist.new_group()
        saver = threading.Timer(2.2, dist.barrier, [savers])
        dist.barrier(savers) if RANK else saver.start()
        dist.all_reduce(torch.ones(1))
        """,
    "a hook on autograd's own thread, with a collective pending": """
        import _thread, ctypes

        def hook():
            ctypes.CDLL(None).prctl(15, b"pt_autograd_0")
            for _ in range(25):
                time.sleep(0.2)
            done.release()

        # The CPU has no such thread, so this stands in for the native wait for a GPU's.
        source = "def run_backward(): _thread.start_new_thread(hook, ()); done.acquire()"
        exec(compile(source, "/torch/autograd/graph.py", "exec"))
        done, groups = threading.Lock(), [dist.new_group() for _ in range(2)]
        done.acquire()
        first = dist.all_reduce(torch.ones(1), group=groups[RANK], async_op=True)
        RANK or run_backward()
        RANK and first.wait()
        dist.all_reduce(torch.ones(1), group=groups[1 - RANK])
        """,
    "groups made again": """
        for _ in range(3):
            dist.all_reduce(torch.ones(3))
        dist.destroy_process_group()
        burn(3 * RANK)
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=RANK, world_size=2)
        burn(3 * RANK)
        dist.broadcast(torch.ones(1), 1)
        """,
}


@pytest.mark.parametrize("pause", PAUSES)
def test_a_healthy_pause_survives(muster, pause):
    result = muster.job(f"\n        join(){PAUSES[pause]}leave()", *SOON)
    assert (result.code, result.alarms) == (0, []), result.err


def test_a_rank_at_a_breakpoint_gets_the_terminal_and_is_never_killed(muster):
    keyboard, terminal = pty.openpty()
    source = "join()\nif RANK == 0:\n    breakpoint()\nleave()"
    job = muster.start_job(source, *SOON, "--busy-timeout", 2.5, stdin=terminal)
    wait_for(lambda: "(Pdb)" in job.out, "the prompt")
    outlast_the_timeout(job)
    os.write(keyboard, b"p 6 * 7\nc\n")
    result = job.result()
    assert (result.code, result.alarms) == (0, []) and "42" in result.out


def test_ctrl_z_suspends_the_ranks_and_fg_resumes_them(muster):
    job = muster.start_job(
        "join()\nmark('up')\nRANK and until('go')\nleave()", *SOON, "--busy-timeout", "off"
    )
    muster.wait_for_file("up.0", "up.1")
    ranks = [
        p
        for p in psutil.Process(job.process.pid).children(True)
        if p.cmdline()[-1].endswith("train.py")
    ]
    job.process.send_signal(signal.SIGTSTP)
    wait_for(lambda: [rank.status() for rank in ranks] == ["stopped"] * 2, "the ranks to stop")
    outlast_the_timeout(job)
    muster.write("go", "")
    job.process.send_signal(signal.SIGCONT)
    assert (job.result().code, job.result().alarms) == (0, [])


def test_a_reader_that_stops_reading_is_no_hang(muster):
    reader, writer = os.pipe()
    source = "join()\nmark('up')\nRANK and print('x' * 2_000_000)\nleave()"
    job = muster.start_job(source, *SOON, stdout=writer)
    os.close(writer)
    muster.wait_for_file("up.1")
    outlast_the_timeout(job)
    with open(reader, "rb") as output:
        assert len(output.read()) == 2_000_001
    assert job.result().code == 0


def outlast_the_timeout(job):
    """The passing of time is itself the condition under test."""
    end = time.monotonic() + 6
    wait_for(lambda: time.monotonic() > end or job.process.poll() is not None)
    assert job.process.poll() is None, job.err


def test_a_job_of_long_steps_has_its_recorder_dumped_only_a_few_times(muster):
    source = """
        native, dumps = torch._C._distributed_c10d, []
        read = native._dump_fr_trace_json
        native._dump_fr_trace_json = lambda whole, *more: dumps.append(whole) or read(whole, *more)
        join()
        dumps.clear()
        slow = 0
        for step in range(10):
            began = time.monotonic()
            time.sleep(0.65 * RANK)
            dist.barrier()
            slow += time.monotonic() - began > 0.75  # a stall by any measure, on a busy machine
        RANK or tell(sum(dumps) - slow)
        leave()
    """
    assert int(muster.job(source).out) <= 3


def test_watching_keeps_nothing_of_the_scripts_alive(muster):
    source = """
        import gc, weakref
        gc.disable()
        join()
        group = weakref.ref(dist.group.WORLD)

        def evaluate():
            rows = torch.ones(4)
            time.sleep(1.5 * RANK)  # the sentinel looks at both ranks' frames meanwhile
            dist.all_reduce(rows)
            return weakref.ref(rows)

        rows = evaluate()
        leave()
        deadline = time.monotonic() + 10
        while (rows() is not None or group() is not None) and time.monotonic() < deadline:
            time.sleep(0.05)
        tell(rows(), group())
        """
    assert muster.job(source).out == "None None\n" * 2


def test_two_programs_side_by_side_are_not_judged_as_one_and_the_user_is_told(muster):
    result = muster.job(
        """
        for world in "ab":
            if not os.fork():
                store = f"file://{os.getcwd()}/{world}"
                dist.init_process_group("gloo", store, rank=RANK, world_size=2)
                # Rank 0 of one and rank 1 of the other wait in different collectives.
                time.sleep(9 * (RANK == (world == "a")))
                dist.barrier() if world == "a" else dist.all_reduce(torch.ones(1))
                os._exit(0)
        os.wait(), os.wait()
        """,
        *SOON,
    )
    assert (result.code, result.alarms) == (0, ["rank-unwatched"]), result.err
    assert "claim the same rank" in result.err
