"""A node without processes or sockets. It follows the worker and its attempts' runner, and takes
its decisions from the real `reconcile`.

A job's name is its program: "SECONDS CODE". It prints a line a second, then exits with that code.
Its argument says how it uses its GPUs: see `USES`.
"""

from dataclasses import dataclass, field

from machines import machine
from muster_proto import hardware_pb2 as hw
from muster_proto.node_pb2 import Assignment, AttemptStatus, Contact, Reached
from muster_proto.service_pb2 import SyncRequest
from muster_proto.watch_pb2 import Exit, OverMemory
from muster_worker.attempt import reconcile
from muster_worker.observe.idleness import Idleness
from sharing_rules import GPU_BYTES, HURRY, Violation, host_share

FATAL_XID = 79
# A program with this code takes more memory than its share, if it has one.
OUTGROWS = 99
# And with this one more of the host's memory than its limit, if it has one.
OVER_MEMORY = 98
# A GPU's utilisation, by the node's name and the program's age. None is a reading without one.
USES = {
    b"idle": lambda node, age: 0,
    b"pauses": lambda node, age: 90 * (age % 14 == 0),
    b"brief-pauses": lambda node, age: 90 * (age % 4 == 0),
    b"unreadable": lambda node, age: 0 if age % 4 else None,
    b"one-node": lambda node, age: 90 * (node == "n0"),
}


@dataclass
class Shim:
    """A launch: its record on disk, and its processes until there is an `exit`."""

    assignment: Assignment
    gpus: set[int]
    ends_at: float
    code: int
    seconds: int
    exit: Exit | None = None
    # Once it has been told to stop.
    saved_at: float | None = None
    # What the worker keeps on disk of the GPUs' use.
    saved_use: AttemptStatus = field(default_factory=AttemptStatus)


@dataclass
class Runner:
    assignment: Assignment
    status: AttemptStatus
    surveyed: hw.Machine | None = None
    port: int = 0
    lines_sent: int = 0
    met_full_disk: bool = False
    # From its survey on. It might be probing any GPU that was idle then.
    has_turn: bool = False
    idleness: Idleness | None = None


class ModelNode:
    def __init__(self, name, gpus, world):
        self.name, self.world, self.hardware = name, world, machine(gpus)
        for gpu in self.hardware.gpus:
            gpu.memory_bytes = GPU_BYTES
        self.shims: dict[str, Shim] = {}
        self.foreign: set[int] = set()
        self.rehearsals = []
        self.powered = self.working = self.has_driver = True
        self.is_full = False
        # Of the first release, which knows no snapshots, images or shells.
        self.is_old = False
        self.reads_gpus, self.prepares_together = False, True
        # Whether a rehearsal on these GPUs fails.
        self.fails = lambda gpus: False
        self.runners: dict[str, Runner] = {}
        # By job id.
        self.claims: dict[str, set[int]] = {}
        self.inventory = self.look()

    def crash_worker(self):
        self.working, self.runners, self.claims = False, {}, {}

    def power_off(self):
        self.crash_worker()
        self.powered = False
        for shim in self.running():
            shim.exit = Exit(lost=True, error="the node restarted")

    def start_worker(self):
        self.powered = self.working = True
        for attempt_id, shim in self.shims.items():
            self.runners[attempt_id] = Runner(shim.assignment, self._launched(shim.assignment))
        self.inventory = self.look()

    def running(self):
        return [shim for shim in self.shims.values() if shim.exit is None]

    def look(self, job_id=None):
        seen = hw.Machine(cpus=self.hardware.cpus, isolation=self.hardware.isolation)
        if self.has_driver:
            seen.CopyFrom(self.hardware)
            for index in self._claimed(but=job_id):
                seen.gpus[index].holders.add(claim=True)
            for index in self.foreign:
                seen.gpus[index].holders.add(pid=7, command="python")
        if self.is_full:
            seen.unfit = "its disk is full"
        return seen

    def report(self, with_machine):
        statuses = [runner.status for runner in self.runners.values()]
        return SyncRequest(
            machine=self.inventory if with_machine else None,
            attempts=statuses,
            prepares_together=self.prepares_together,
        )

    def hear(self, response):
        assignments = response.assignments
        over = reconcile.unwanted(self.runners, assignments)
        for attempt_id in over:
            del self.runners[attempt_id]
            self.shims.pop(attempt_id, None)
        for job_id in set(self.claims) - {assignment.job_id for assignment in assignments}:
            del self.claims[job_id]
        if over:
            self.inventory = self.look()
        for assignment in assignments:
            new = Runner(assignment, AttemptStatus(attempt_id=assignment.attempt_id))
            self.runners.setdefault(assignment.attempt_id, new).assignment = assignment

    def tick(self, now):
        for shim in self.running():
            if now >= shim.ends_at:
                shim.exit = self._exit_of(shim)
        # Those that may give the turn come before those that wait for it.
        for attempt_id, runner in sorted(self.runners.items(), key=lambda r: not r[1].has_turn):
            if runner.assignment.step > runner.status.step:
                self._carry_out(runner, now)
            elif runner.assignment.HasField("hold") and runner.has_turn:
                self._claim(runner, runner.assignment.hold)
                runner.has_turn = False
            elif attempt_id in self.shims and not runner.status.done:
                self._watch(runner, self.shims[attempt_id], now)

    def _exit_of(self, shim):
        limit = host_share(shim.assignment.spec, self.hardware, len(shim.gpus))[1]
        if shim.code == OVER_MEMORY and limit:
            return Exit(code=-9, over_memory=OverMemory(limit_bytes=limit, peak_bytes=limit))
        return Exit(code=shim.code)

    def _read_gpus(self, runner, shim, now):
        gpus = []
        for index in shim.gpus:
            each = [self._use(one, now) for one in self.running() if index in one.gpus]
            each += [90] * (index in self.foreign)
            gpus.append(hw.Gpu(utilisation_percent=None if None in each else max(each)))
        unused = all(g.HasField("utilisation_percent") and not g.utilisation_percent for g in gpus)
        self.world.read(self.name, shim.assignment.attempt_id, unused, runner.idleness is None)
        runner.idleness = runner.idleness or Idleness(len(gpus), shim.saved_use)
        runner.idleness.note(gpus, now * HURRY)
        runner.idleness.report(shim.saved_use, now * HURRY)

    def _use(self, shim, now):
        use = USES.get(shim.assignment.spec.command[-1])
        return use(self.name, now - shim.ends_at + shim.seconds) if use else 90

    def _claimed(self, but):
        held = [gpus for job_id, gpus in self.claims.items() if job_id != but]
        return set().union(*held, *(shim.gpus for shim in self.running()))

    def _carry_out(self, runner, now):
        assignment = runner.assignment
        if runner.surveyed is None and (answer := reconcile.answer_without_memory(assignment)):
            runner.status = answer
            return
        if assignment.HasField("survey") and assignment.spec.gpus.max:
            if any(other.has_turn for other in self.runners.values() if other is not runner):
                return
            runner.has_turn = True
        status = AttemptStatus(attempt_id=assignment.attempt_id, step=assignment.step, done=True)
        runner.status, kind = status, assignment.WhichOneof("order")
        runner.met_full_disk |= self.is_full
        if runner.met_full_disk:
            status.claim_lost = True
        elif kind == "survey":
            self._survey(runner)
        elif not self._claim(runner, getattr(assignment, kind).placement):
            status.claim_lost = True
        elif kind == "reach":
            runner.has_turn = False
            status.free_port = 20000
            status.reached.extend(
                Reached(node=peer.node, address=peer.interfaces[0].address)
                for peer in assignment.reach.peers
                if self.world.listens(peer)
            )
        elif kind == "rehearse":
            placement = assignment.rehearse.placement
            self.world.tested(self, placement.gpus)
            if set(placement.gpus) & self._claimed(but=assignment.job_id):
                raise Violation(f"a GPU of {self.name} was tested while another job held it")
            runner.has_turn &= not (self.prepares_together and reconcile.is_last_choice(assignment))
            if self.fails(placement.gpus):
                outcome = hw.REHEARSAL_OUTCOME_WRONG_RESULT
                status.rehearsals.add(gpus=placement.gpus, env=placement.env, outcome=outcome)
                return
            passed = hw.Rehearsal(
                gpus=placement.gpus, env=placement.env, outcome=hw.REHEARSAL_OUTCOME_PASSED
            )
            status.rehearsals.append(passed)
            if not assignment.rehearse.rendezvous.nodes:
                passed.cached = True
                self.rehearsals.append(passed)
        elif not assignment.launch.dry_run:
            runner.has_turn = False
            self.world.started(self.name, assignment)
            seconds, code = map(int, assignment.spec.name.split())
            gpus = set(assignment.launch.placement.gpus)
            self.shims[assignment.attempt_id] = Shim(assignment, gpus, now + seconds, code, seconds)
            runner.status = self._launched(assignment)

    def _survey(self, runner):
        runner.surveyed = self.look(runner.assignment.job_id)
        if runner.assignment.survey.forget_good:
            self.rehearsals.clear()
        runner.status.machine.CopyFrom(runner.surveyed)
        if not self.is_old:
            runner.status.code.SetInParent()
        runner.status.rehearsals.extend(self.rehearsals)
        if runner.assignment.nodes > 1:
            runner.port = next(self.world.numbers)
            interface = hw.Interface(name="eth0", address=self.name)
            runner.status.contact.CopyFrom(
                Contact(node=self.name, interfaces=[interface], port=runner.port, network=self.name)
            )

    def _claim(self, runner, placement):
        job_id = runner.assignment.job_id
        taken = set(placement.gpus) & self._claimed(but=job_id)
        lost = {index for index in taken if not runner.surveyed.gpus[index].holders}
        new = set(placement.gpus) - lost - self.claims.get(job_id, set())
        if new and not runner.has_turn:
            raise Violation(f"a GPU of {self.name} was claimed while another job might probe it")
        self.claims[job_id] = set(placement.gpus) - lost
        return not lost

    def _launched(self, assignment):
        return AttemptStatus(
            attempt_id=assignment.attempt_id, step=assignment.step, command=["x"], beacon_port=1
        )

    def _watch(self, runner, shim, now):
        status = runner.status
        if shim.exit is None and runner.assignment.HasField("stop"):
            saves = shim.assignment.spec.preemptible and not shim.code
            shim.saved_at, status.dumped = shim.saved_at or now + 2 * saves, True
            if now >= shim.saved_at:
                shim.exit = Exit(code=0 if saves else -15, stopped=True)
        if share := shim.assignment.launch.share_bytes:
            status.share_used_bytes = share + (shim.code == OUTGROWS)
        if self.reads_gpus and shim.gpus:
            if shim.exit is None:
                self._read_gpus(runner, shim, now)
            for name in ("gpus_idle_total_s", "gpus_read_s", "gpus_busy_s"):
                setattr(status, name, getattr(shim.saved_use, name) / HURRY)
            status.gpus_idle_s = shim.saved_use.gpus_idle_s / HURRY if runner.idleness else 0
        status.sample += 1
        printed = shim.seconds - max(int(shim.ends_at - now), 0)
        if printed > (sent := runner.lines_sent):
            runner.lines_sent = self.world.push(self.name, shim.assignment, sent, printed)
        if shim.exit is not None and runner.lines_sent >= printed:
            status.exit.CopyFrom(shim.exit)
            status.done = True
            if shim.exit.code == FATAL_XID and shim.gpus:
                status.gpus.add(index=min(shim.gpus), uuid="GPU-x", xids=[FATAL_XID])
