"""The sampler on real threads, its choice of steps, and the files that a job can tamper with."""

import _thread
import collections
import dis
import os
import queue
import sys
import threading
import time
import types

import pytest

from muster_proto.profile_pb2 import ProfileOrder, Timeline
from muster_worker.observe.profiles import ProfileFiles
from muster_worker.sentinel.muster_sentinel import profiling, start_thread, threads
from muster_worker.sentinel.muster_sentinel.profiling import bytecode, sampler, waits, window

NUMBERS = [n * 7919 % 1_000_003 for n in range(1_000_000)]


def costliest(work):
    """The text of the line that was seen most while `work` ran a few times."""
    timeline, watched, done = sampler.Timeline(), waits.TrainingThread(), []
    watched.thread = threading.current_thread()
    run = sampler.Sampler(timeline, lambda: watched.thread, watched.look).run
    sampling = threading.Thread(target=run, args=[lambda: not done])
    sampling.start()
    for _ in range(4):
        work()
    done.append(True)
    sampling.join()
    made, times = Timeline(**timeline.take()), collections.Counter()
    for seen, lasted in zip(made.seen, made.lasted_us, strict=True):
        own = [n for n in made.stacks[seen].frames if made.frames[n].file == __file__]
        times[made.sources[own[-1]]] += lasted
    del times["sampling.join()"]
    return times.most_common(1)[0][0]


def holds_the_gil():
    sorted(NUMBERS)  # this
    time.sleep(0.001)


def searches():
    numbers = NUMBERS * 2
    if -1 in numbers or -2 in numbers or -3 in numbers:  # this
        return
    time.perf_counter()
    time.sleep(0.001)


FEW = NUMBERS[:20_000]


def is_known(number, known):
    return number in known  # this


def searches_in_a_last_line():
    for number in range(-2, 0):
        is_known(number, NUMBERS)


class Sampling:
    def negative(self, number):
        found = number in FEW  # this
        if found:
            return self.negative(number - 1)
        return number


def searches_briefly_in_a_method():
    sampling = Sampling()
    return [sampling.negative(number) for number in range(-200, 0)]


def searches_briefly_past_a_call_that_is_not_made():
    kept = []
    for number in range(-200, 0):
        if number in FEW:  # this
            print(number)
        kept.append(number)


# As torch's does, it holds the GIL while it reads a list.
torch = types.SimpleNamespace(tensor=sorted)


def rate(step):
    return 0.999**step


def converts_after_a_cheap_power_and_search():
    scale = rate(3) ** 2 in FEW[:2]
    return scale, torch.tensor(NUMBERS)  # this


def hands_over():
    worker = threading.Thread(target=lambda: time.sleep(0.1))  # this
    worker.start()
    worker.join()
    # This one takes the number that the next worker would have got.
    threading.Timer(0.3, int).start()


@pytest.mark.parametrize(
    "work",
    [
        holds_the_gil,
        searches,
        searches_in_a_last_line,
        searches_briefly_in_a_method,
        searches_briefly_past_a_call_that_is_not_made,
        converts_after_a_cheap_power_and_search,
        hands_over,
    ],
)
def test_the_time_goes_to_the_line_that_took_it(work):
    before = sys.getswitchinterval()
    assert costliest(work).endswith("# this")
    assert sys.getswitchinterval() == before


def test_a_search_that_other_work_follows_is_blamed_only_for_a_long_hold():
    code = compile("for x in xs:\n  y = x in seen\n  kept = kept + more\n", "train.py", "exec")
    jump = max(one.offset for one in dis.get_instructions(code) if one.opname.startswith("JUMP"))
    blamed = (bytecode.where_time_went([(code, jump)], held, {})[0][0] for held in (False, True))
    assert [bytecode.line_of(*place) for place in blamed] == [3, 2]


def test_the_sentinels_own_threads_are_not_taken_for_autograds():
    idents, done = queue.SimpleQueue(), threading.Event()

    def bell():
        idents.put(threading.get_ident())
        done.wait()

    start_thread(bell)
    ours = idents.get()
    _thread.start_new_thread(lambda: bell(), ())
    autograds = idents.get()
    innermost = sys._current_frames()
    stack = threads.in_autograd({ident: innermost[ident] for ident in (ours, autograds)})
    done.set()
    assert stack[0].f_code.co_name == "<lambda>"


def sampled(lengths_ms, asked=0, period=None):
    ends = [0]
    while not window.has_enough(ends, asked, period):
        ends.append(ends[-1] + 1000 * lengths_ms(len(ends)))
    return len(ends) - 1


def test_a_rank_is_sampled_until_its_steps_are_a_fair_picture():
    assert sampled(lambda step: 20) == 125
    assert sampled(lambda step: 20, asked=7) == 7
    assert sampled(lambda step: 1000) == 10
    assert sampled(lambda step: 8000) == 2
    assert sampled(lambda step: 1000 if step % 200 == 50 else 20) == 250


def test_a_pause_that_the_audit_has_seen_twice_sets_the_steps():
    period = window.period_of([(330, 10.0, 2.0), (30, 18.0, 2.0)])
    assert period == (300, 8_000_000, 2_000_000)
    assert sampled(lambda step: 2000 if step == 270 else 20, period=period) == 300
    assert not window.period_of([(900, 10.0, 2.0), (600, 18.0, 2.0)])  # they have stopped
    assert not window.period_of([(400, 9.0, 2.0), (330, 10.0, 2.0), (30, 18.0, 2.0)])


def test_a_job_cannot_make_its_worker_follow_a_link_block_or_read_without_end(tmp_path):
    files, victim = ProfileFiles(tmp_path, ProfileOrder(id="ab")), tmp_path / "victim"
    victim.write_text('{"failed_guard": "secret"}')
    for name in (profiling.ORDER, profiling.BELL, "ab.1.recording"):
        (tmp_path / name).symlink_to(victim)
    with pytest.raises(OSError), files.ringing():
        pass
    os.mkfifo(tmp_path / "ab.2.recording")
    (tmp_path / "ab.3.recording").write_text('{"failed_guard": "%s"}' % ("x" * (5 << 20)))
    (tmp_path / "ab.4.recording").write_text("[" * 100_000)
    (tmp_path / "ab.5.recording").write_text("[1]")
    assert all("unreadable" in files.read(pid).declined for pid in range(1, 6))

    (tmp_path / "ab.6.recording").write_text("{}")
    (tmp_path / "ab.6.7.loader").write_text('{"seen": [1]}\n{"seen": [2]}\n{"seen": [3')
    assert files.read(6).loaders[0].seen == [1, 2]
    files.clear()
    assert not list(tmp_path.glob("ab.*")) and "secret" in victim.read_text()
