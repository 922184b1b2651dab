"""A model of ranks that run collectives, which gives the watch its observations.

A program is a list of steps:
    ("compute", seconds)     ("sleep", seconds)     ("exit",)
    ("sync", group, op)      ("async", group, op)   ("wait",) for the oldest asynchronous one
On NCCL a "sync" returns at once, and the host blocks, spinning, at the next "wait".
"""

from collections import Counter

from muster_analysis.watch.hangs import Watch
from muster_proto import watch_pb2
from muster_proto.job_pb2 import JobSpec

TICK_S = 0.25


class Rank:
    def __init__(self, number, program):
        self.number, self.program = number, list(program)
        self.entries, self.unwaited = [], []
        self.entered = Counter()
        self.blocked_on = None
        self.left_s = self.idle_s = 0.0
        self.doing, self.line = "compute", 0
        self.exited = False


class Model:
    def __init__(self, groups, programs, nccl=False):
        self.groups, self.nccl = groups, nccl
        self.ranks = [Rank(number, program) for number, program in enumerate(programs)]

    def run(self, limit_s=2000, **options):
        """Returns the verdict or None, the notes, and the time."""
        watch, notes, now = Watch(JobSpec(**options)), [], 0.0
        while now < limit_s and not all(rank.exited for rank in self.ranks):
            now += TICK_S
            self._tick()
            assessment = watch.observe([self._observe(rank) for rank in self.ranks], now)
            notes += assessment.notes
            if assessment.verdict:
                return assessment.verdict, notes, now
        return None, notes, now

    def _finished(self, entry):
        return all(entry in self.ranks[member].entries for member in self.groups[entry[0]])

    def _tick(self):
        for rank in self.ranks:
            rank.left_s -= TICK_S
            rank.idle_s = 0 if rank.doing == "compute" else rank.idle_s + TICK_S
            while not rank.exited and rank.left_s <= 0:
                if rank.blocked_on and not self._finished(rank.blocked_on):
                    break
                rank.blocked_on = None
                self._begin(rank)

    def _begin(self, rank):
        if not rank.program and rank.unwaited:
            rank.program.append(("wait",))
        kind, *arguments = rank.program.pop(0) if rank.program else ("exit",)
        rank.doing, rank.line, rank.idle_s = kind, rank.line + 1, 0
        if kind in ("compute", "sleep"):
            rank.left_s = arguments[0]
        elif kind == "exit":
            rank.exited = True
        elif kind == "wait":
            rank.blocked_on = rank.unwaited.pop(0) if rank.unwaited else None
        else:
            group, op = arguments
            rank.entered[group] += 1
            rank.entries.append((group, rank.entered[group], op))
            if kind == "sync" and not self.nccl:
                rank.blocked_on = rank.entries[-1]
            else:
                rank.unwaited.append(rank.entries[-1])

    def _observe(self, rank):
        seen = watch_pb2.RankObservation(rank=rank.number, pid=100 + rank.number)
        beat = seen.heartbeat
        beat.joining = beat.joined = beat.recorder = True
        beat.nccl, beat.still, beat.sleeping = self.nccl, True, rank.doing == "sleep"
        beat.progress = len(rank.entries) + sum(map(self._finished, rank.entries))
        beat.stack.add(file="/project/train.py", line=rank.line, function="main")
        for name, members in self.groups.items():
            if rank.number in members:
                beat.groups.add(name=name, ranks=members, entered=rank.entered[name], timeout_s=600)
        for entry in rank.entries:
            group, sequence, op = entry
            pending = not self._finished(entry)
            beat.collectives.add(
                group=group, sequence=sequence, op=op, pending=pending, nccl=self.nccl
            )
        if rank.exited:
            seen.state = watch_pb2.PROCESS_STATE_EXITED
        elif rank.blocked_on:
            beat.call.name = "item" if self.nccl else rank.blocked_on[2]
            beat.call.communicates = not self.nccl
        seen.idle_s = 0 if rank.blocked_on and self.nccl else rank.idle_s
        # Pure computation shows no I/O and no wake-ups, just as spinning does.
        seen.main_quiet_s = 60
        return seen
