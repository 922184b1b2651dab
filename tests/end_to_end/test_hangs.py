"""Live Gloo jobs that hang. The fixture checks that each leaves no process behind."""

import pytest

SOON = ("--hang-timeout", 3)
NEVER = ("--hang-timeout", "off")


def verdict(result, code):
    assert (result.code, result.state) == (4, "hung"), result.err
    assert result.findings[0]["code"] == code, result.err
    assert result.findings[0]["summary"][:40] in result.err
    return result.findings[0]


def test_uneven_batches_are_proven_even_if_the_ranks_resist(muster):
    result = muster.job(
        """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.run(["setsid", "-f", "sleep", "600"])
        join()
        train(ddp(), 5 - RANK)
        dist.barrier()
        """,
        *NEVER,
    )
    found = verdict(result, "collective-mismatch")
    assert muster.blamed_lines(found) == {1: "dist.barrier()"}
    assert "all_reduce" in found["summary"] and "model.join()" in found["remedy"]


def test_the_minority_of_a_mismatch_is_blamed_and_equal_stacks_are_grouped(muster):
    result = muster.job(
        """
        join()
        if RANK != 1:
            dist.all_reduce(torch.ones(2))
        dist.barrier()
        """,
        *NEVER,
        ranks=3,
    )
    found = verdict(result, "collective-mismatch")
    assert found["ranks"] == [1]
    assert [stack["ranks"] for stack in found["stacks"]] == [[1], [0, 2]]


def test_different_shapes_are_named_whether_they_hang_or_abort(muster):
    result = muster.job(
        """
        join()
        dist.all_reduce(torch.ones(1_000_000 * (1 + 2 * RANK)))
        dist.barrier()
        """,
        *NEVER,
    )
    assert result.findings[0]["code"] == "collective-mismatch", result.err


def test_an_exception_that_a_barrier_in_finally_hides_is_shown_even_in_a_thread(muster):
    result = muster.job(
        """
        def interact():
            try:
                RANK and int("label")
                dist.all_reduce(torch.ones(1))
            finally:
                dist.barrier()

        join()
        (trainer := threading.Thread(target=interact)).start()
        trainer.join()
        """,
        *NEVER,
    )
    found = verdict(result, "collective-mismatch")
    assert found["ranks"] == [1] and "ValueError" in found["summary"]
    assert muster.blamed_lines(found) == {0: "dist.all_reduce(torch.ones(1))", 1: "dist.barrier()"}


def test_a_cycle_across_subgroups_is_proven(muster):
    result = muster.job(
        """
        join()
        groups = [dist.new_group([0, 1]) for _ in range(2)]
        dist.all_reduce(torch.ones(1), group=groups[RANK], async_op=True).wait()
        """,
        *NEVER,
    )
    assert verdict(result, "collective-cycle")["ranks"] == [0, 1]


@pytest.mark.parametrize(
    "source",
    [
        "join()\nif RANK == 1:\n os.fork() or time.sleep(600)\n os._exit(0)\ndist.barrier()",
        "if RANK == 0:\n join()",
    ],
    ids=["with a child that holds its sockets", "before joining"],
)
def test_a_rank_that_exits_is_proven_missing(muster, source):
    assert verdict(muster.job(source, *NEVER), "rank-exited")["ranks"] == [1]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("threading.Event().wait()", "is idle"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "stopped"),
        ("__import__('ctypes').PyDLL(None).sleep(600)", "holds the GIL"),
    ],
)
def test_an_idle_rank_is_found_at_its_line_despite_a_chattering_thread(muster, line, words):
    result = muster.job(
        f"""
        def metrics():
            while True:
                Path("metrics").write_text("loss")
                time.sleep(0.1)

        threading.Thread(target=metrics, daemon=True).start()
        join()
        if RANK == 1:
            {line}
        dist.barrier()
        """,
        *SOON,
    )
    found = verdict(result, "rank-stuck")
    assert found["ranks"] == [1] and words in found["summary"]
    assert muster.blamed_lines(found) == {0: "dist.barrier()", 1: line}


def test_a_deadlocked_loader_shows_its_workers_stack(muster):
    result = muster.job(
        """
        lock = threading.Lock()

        class Data(list):
            def __getitem__(self, index):
                lock.acquire()

        join()
        if RANK == 0:
            subprocess.Popen([sys.executable, "-c", "import time\\nwhile True: time.sleep(0.2)"])
            lock.acquire()
            next(iter(torch.utils.data.DataLoader(Data([1]), num_workers=2)))
        dist.barrier()
        """,
        *SOON,
    )
    found = verdict(result, "rank-stuck")
    assert found["ranks"] == [0] and "spawn" in found["remedy"]
    workers = [stack for stack in found["stacks"] if stack["label"] == "its loader worker"]
    assert [stack["frames"][-1]["function"] for stack in workers] == ["__getitem__"]


def test_a_rank_that_never_joins_is_named(muster):
    result = muster.job("if RANK == 1:\n    time.sleep(600)\njoin()", *SOON)
    found = verdict(result, "rank-stuck")
    assert found["ranks"] == [1] and "init_process_group" in found["summary"]


@pytest.mark.parametrize(
    ("line", "code", "remedy"),
    [
        ("dist.send(torch.ones(1), 1 - RANK)", "collective-cycle", "Pair each send"),
        ("dist.irecv(torch.ones(1), 1 - RANK).wait()", "collective-cycle", "Pair each send"),
        ("dist.barrier() if RANK else dist.new_group([0, 1])", "collective-cycle", "new_group"),
        ("dist.broadcast(torch.ones(1), src=1 - RANK)", "collective-stalled", "src"),
    ],
)
def test_ranks_that_all_wait_end_at_the_hang_timeout(muster, line, code, remedy):
    found = verdict(muster.job(f"join()\n{line}", *SOON), code)
    assert muster.blamed_lines(found) == {0: line, 1: line} and remedy in found["remedy"]


def test_an_endless_loop_ends_at_the_busy_timeout(muster):
    result = muster.job("join()\nburn(600 * RANK)\ndist.barrier()", "--busy-timeout", 3)
    found = verdict(result, "rank-stuck")
    assert found["ranks"] == [1] and "is busy" in found["summary"]


def test_when_torchs_own_timeout_fires_first_the_missing_rank_is_still_named(muster):
    result = muster.job(
        """
        import datetime
        join()
        group = dist.new_group(timeout=datetime.timedelta(seconds=5))
        if RANK == 1:
            time.sleep(600)
        dist.all_reduce(torch.ones(1), group=group)
        """
    )
    assert muster.blamed_lines(verdict(result, "rank-stuck"))[1] == "time.sleep(600)"
    assert result.finding("watchdog-timeout")["ranks"] == [1]


def test_a_flood_of_invalid_text_does_not_hide_a_hang(muster):
    job = muster.start_job(
        """
        def flood():
            while True:
                os.write(2, b"\\xff\\x1b[2J" * 2000)
                time.sleep(0.001)

        join()
        threading.Thread(target=flood, daemon=True).start()
        dist.barrier() if RANK else dist.all_reduce(torch.ones(1))
        """,
        *NEVER,
    )
    verdict(job.result(), "collective-mismatch")


def test_whatever_blinds_the_watch_is_reported_and_kills_nothing(muster):
    result = muster.job(
        """
        join()
        native, c10d = torch._C._distributed_c10d, dist.distributed_c10d
        if RANK == 0:
            native._dump_fr_trace_json = lambda *_: '{"version": "3.0"}'
        else:
            names = c10d._pg_names
            del c10d._pg_names
            time.sleep(5)
            c10d._pg_names = names
        leave()
        """,
        *SOON,
    )
    assert (result.code, result.alarms) == (0, ["rank-unwatched"] * 2), result.err
    reasons = {found["ranks"][0]: found["summary"] for found in result.findings}
    assert "version 3.0" in reasons[0] and "_pg_names" in reasons[1]


def test_a_servers_own_ranks_are_not_taken_for_the_jobs(muster):
    result = muster.job(
        """
        # Its second rank waits for requests, as a tensor-parallel inference server's does.
        for place in range(2 * (RANK == 0)):
            if not os.fork():
                dist.init_process_group("gloo", f"file://{os.getcwd()}/s", rank=place, world_size=2)
                dist.broadcast(torch.ones(1), 0) if place else time.sleep(600)
        join()
        burn(2 * RANK)
        dist.barrier() if RANK else dist.all_reduce(torch.ones(1))
        """,
        *NEVER,
    )
    assert verdict(result, "collective-mismatch")["ranks"] == [0, 1]
    assert result.alarms == ["collective-mismatch"]


def test_a_rank_that_never_checks_in_is_reported_as_unwatched(muster):
    script = muster.script("import time, torch\ntime.sleep(3)", prelude="")
    result = muster.run("--gpus", 0, "--no-python", "python", "-I", script)
    assert (result.code, result.alarms) == (0, ["rank-unwatched"])
