"""Seeded distributed programs that are correct by construction, and the same made to deadlock.

A program is a list of steps for each rank; `perform.py` gives the steps their meaning. All ranks
go through the same phases in the same order, each at its own pace.
"""

import random
from dataclasses import dataclass, field

HANG_TIMEOUT_S = 3
# Work outlasts the hang timeout. A nap shows no activity, and only outlasts a proof.
WORK_S, NAP_S = 4.0, 1.5
WORKS = ("compute", "poll", "write", "thread", "pool", "child", "socket", "store", "backward")
COLLECTIVES = (
    "all_reduce", "barrier", "broadcast", "all_gather", "all_gather_into_tensor", "reduce",
    "gather", "scatter", "reduce_scatter_tensor", "all_to_all_single",
)  # fmt: skip
BATCHED = ("coalesced", "functional", "all_gather_object", "monitored_barrier")
# What names each kind of deadlock.
DEADLOCKS = {
    "another collective": "collective-mismatch",
    "a lock": "rank-stuck",
    "an exit": "rank-exited",
    "crossed groups": "collective-cycle",
    "both receive": "collective-cycle",
}


@dataclass
class Program:
    steps: list
    deadlock: str = ""
    breaker: int | None = None


@dataclass
class Writer:
    rng: random.Random
    size: int
    pauses: int = 0
    made: int = 0
    groups: dict = field(default_factory=dict)
    steps: list = field(default_factory=list)

    def add(self, ranks, *step):
        for rank in ranks:
            self.steps[rank].append(step)

    @property
    def everyone(self):
        return list(range(self.size))

    def pause(self, rank, kinds=(*WORKS, "nap", "nap")):
        if self.pauses:
            self.pauses -= 1
            kind = self.rng.choice(kinds)
            self.add([rank], "pause", kind, NAP_S if kind == "nap" else WORK_S)

    def maybe_pause(self, ranks):
        if self.rng.random() < 0.15:
            self.pause(self.rng.choice(ranks))

    def some_group(self):
        name = self.rng.choice(sorted(self.groups))
        return name, self.groups[name]

    def new_group(self, ranks=None):
        ranks = ranks or sorted(self.rng.sample(self.everyone, self.rng.randint(2, self.size)))
        self.made += 1
        self.groups[name := f"g{self.made}"] = ranks
        self.add(self.everyone, "new_group", name, ranks)
        return name

    def begin(self):
        self.groups = {"world": self.everyone}
        self.add(self.everyone, "join")

    def end(self):
        self.add(self.everyone, "leave")

    # The phases.

    def subgroup(self):
        self.maybe_pause(self.everyone)
        self.new_group()

    def mesh(self):
        self.made += 1
        shape = (2, 2) if self.size == 4 else (self.size, 1)
        self.add(self.everyone, "mesh", f"m{self.made}", shape)
        columns = [self.everyone[start :: shape[1]] for start in range(shape[1])]
        for number, ranks in enumerate(columns):
            self.maybe_pause(ranks)
            self.add(ranks, "collective", f"m{self.made}", "all_reduce", 3 + number, ranks[0])

    def twins(self):
        """Groups with one name and other members, which do different things meanwhile."""
        order = self.rng.sample(self.everyone, self.size)
        halves = [sorted(order[:2]), sorted(order[2:])]
        names = [self.new_group(ranks) for ranks in halves if ranks]
        for name in names:
            self.add(self.groups[name], "rename", name, f"twin{self.made}")
        for name in names:
            self.pause(self.rng.choice(self.groups[name]))
            self.collective(name)
        for name in names:
            self.add(self.groups.pop(name), "destroy", name)

    def collective(self, name=None, kinds=COLLECTIVES + BATCHED):
        name = name or self.some_group()[0]
        ranks = self.groups[name]
        self.maybe_pause(ranks)
        op, root = self.rng.choice(kinds), self.rng.choice(ranks)
        self.add(ranks, "collective", name, op, self.rng.randint(1, 64), root)

    def burst(self):
        """Asynchronous collectives of different groups may begin and be awaited in any order."""
        names = [self.new_group(), self.some_group()[0], self.some_group()[0]]
        calls = [
            (name, self.rng.choice(COLLECTIVES), self.rng.randint(1, 64), self.groups[name][0])
            for name in dict.fromkeys(names)
        ]
        for rank in self.everyone:
            own = [call for call in calls if rank in self.groups[call[0]]]
            for call in self.rng.sample(own, len(own)):
                self.add([rank], "begin", *call)
                self.maybe_pause([rank])
            for call in self.rng.sample(own, len(own)):
                self.add([rank], self.rng.choice(["finish", "finish", "poll"]), call[0])

    def exchange(self):
        name, ranks = self.some_group()
        if len(ranks) > 1:
            sender, receiver = self.rng.sample(ranks, 2)
            self.maybe_pause([sender, receiver])
            self.add([sender], self.rng.choice(["send", "isend"]), name, receiver)
            self.add([receiver], self.rng.choice(["recv", "irecv"]), name, sender)

    def ring(self):
        name, ranks = self.some_group()
        self.maybe_pause(ranks)
        for place, rank in enumerate(ranks):
            self.add([rank], "ring", name, ranks[(place + 1) % len(ranks)], ranks[place - 1])

    def crossed_while_receiving(self):
        """Two ranks' collectives look like a cycle while each waits for a third rank's message."""
        if self.size < 3:
            return self.burst()
        *pair, third = self.rng.sample(self.everyone, 3)
        names = [self.new_group(sorted(pair)) for _ in pair]
        self.pause(third, WORKS)
        for rank, (first, second) in zip(pair, (names, names[::-1]), strict=True):
            self.add([rank], "begin", first, "all_reduce", 4, rank)
            self.add([rank], self.rng.choice(["recv", "irecv"]), "world", third)
            self.add([rank], "collective", second, "all_reduce", 4, rank)
            self.add([rank], "finish", first)
            self.add([third], "send", "world", rank)
        return None

    def thread(self):
        """One rank's thread enters late the collective that the others enter first."""
        side = self.new_group()
        main, ranks = self.new_group(self.groups[side]), self.groups.pop(side)
        late, style = self.rng.choice(ranks), self.rng.choice(["thread", "daemon", "pool"])
        seconds, self.pauses = WORK_S * bool(self.pauses), max(self.pauses - 1, 0)
        self.add([late], "in_background", style, seconds, side)
        self.add(set(ranks) - {late}, "collective", side, "barrier", 1, late)
        self.add(ranks, "collective", main, "all_reduce", 2, late)
        self.add([late], "rejoin")

    def outsider(self):
        """A rank shares a second world with a helper process, which is slow."""
        seconds, self.pauses = WORK_S * bool(self.pauses), max(self.pauses - 1, 0)
        rank, op = self.rng.choice(self.everyone), self.rng.choice(["all_reduce", "recv", "irecv"])
        self.add([rank], "outsider", self.rng.randint(0, 1), op, seconds)

    def regroup(self):
        name, ranks = self.some_group()
        if name != "world":
            self.add(ranks, "collective", name, "barrier", 1, ranks[0])
            self.add(self.groups.pop(name), "destroy", name)
            self.new_group(ranks)

    def new_world(self):
        """The new groups take the old ones' names, whose entries are still in the recorder."""
        self.end()
        self.maybe_pause(self.everyone)
        self.begin()
        self.exchange()

    def deadlock(self, kind):
        """Returns the rank that must be among those blamed."""
        name, ranks = self.some_group()
        if len(ranks) < 2:
            name, ranks = "world", self.everyone
        breaker, other = self.rng.sample(ranks, 2)
        rest = set(ranks) - {breaker}
        if kind == "crossed groups":
            second = self.new_group(ranks)
            for some, order in (([breaker], [name, second]), (rest, [second, name])):
                for group in order:
                    self.add(some, "collective", group, "all_reduce", 2, breaker)
        elif kind == "both receive":
            for rank, peer in ((breaker, other), (other, breaker)):
                self.add([rank], "recv", name, peer)
                self.add([rank], "send", name, peer)
        else:
            self.add(rest, "collective", name, "all_reduce", 2, breaker)
            wrong = {"a lock": ("lock",), "an exit": ("exit",)}
            self.add([breaker], *wrong.get(kind, ("collective", name, "barrier", 1, breaker)))
        return breaker


PHASES = (
    *("collective", "collective", "collective", "subgroup", "burst", "burst", "exchange"),
    *("exchange", "ring", "mesh", "twins", "crossed_while_receiving", "thread", "outsider"),
    *("regroup", "new_world"),
)


def size_of(seed):
    return 2 + seed % 3


def generate(seed, *, broken=False):
    """The broken program is the correct one with a deadlock among its phases."""
    rng, size = random.Random(seed), size_of(seed)
    writer = Writer(rng, size, steps=[[] for _ in range(size)])
    phases = rng.choices(PHASES, k=rng.randint(6, 14))
    slow = rng.sample(range(len(phases)), 3)
    program, fatal = Program(writer.steps), rng.randrange(len(phases))
    writer.begin()
    for number, phase in enumerate(phases):
        if broken and number == fatal:
            program.deadlock = sorted(DEADLOCKS)[seed % len(DEADLOCKS)]
            writer.rng = random.Random(-seed)
            program.breaker, writer.rng = writer.deadlock(program.deadlock), rng
        writer.pauses = 2 * (number in slow)
        getattr(writer, phase)()
    writer.end()
    return program
