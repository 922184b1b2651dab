"""As whom and in which folder an attempt runs, and whether it outlives its worker."""

import abc
import asyncio
import dataclasses
import logging
import os
import shutil
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from muster_proto import host_share, job_pb2
from muster_proto.hardware_pb2 import Machine
from muster_proto.node_pb2 import Assignment, AttemptStatus
from muster_proto.snapshot_pb2 import CodeOnNode
from muster_proto.specs import environment_of
from muster_proto.util import text
from muster_worker import accounts, state_folder
from muster_worker.attempt import launch_records, unpacking
from muster_worker.attempt.launching import container_of, launcher_env
from muster_worker.attempt.owners import Software, as_owner, look_around
from muster_worker.attempt.state import Attempt
from muster_worker.isolation import cores
from muster_worker.preflight import network, survey
from muster_worker.programs import nccl_conf
from muster_worker.programs.messages import LaunchOrder
from muster_worker.settings import Settings
from muster_worker.shim_client import Supervised
from muster_worker.shim_process import FAILURE_GRACE_S, Context, ShimProcess, ShimSpec

log = logging.getLogger("muster")


class Workspace(abc.ABC):
    # From `check` on. The context of `probing` also bounds the GPUs, by its CUDA_VISIBLE_DEVICES.
    job: Context
    probing: Context
    software: Software
    # The file in which the watch is recorded.
    recording: Path | None = None

    def __init__(self, settings: Settings, folder: Path | None = None) -> None:
        self._settings, self._folder = settings, folder
        self.code = CodeOnNode()

    @abc.abstractmethod
    async def set_up(self, assignment: Assignment) -> None:
        """Raises NotAllowed."""

    async def check(  # noqa: B027  # a run's command has checked
        self, assignment: Assignment, standing_by: Supervised | None
    ) -> None:
        """That the owner has what the job needs. Raises NotAllowed."""

    @abc.abstractmethod
    def mark_drained(self, machine: Machine) -> None:
        """Mark the GPUs that the attempt must avoid, and that its coordinator does not know of."""

    @abc.abstractmethod
    def start_shim(self, assignment: Assignment) -> Supervised: ...

    @abc.abstractmethod
    def launch(
        self, attempt: Attempt, shim: Supervised, order: LaunchOrder, held: list[int]
    ) -> None:
        """The shim takes over the claims that are `held`."""

    def as_run_here(self, assignment: Assignment) -> Assignment:
        """With the command, the folder and the variables that its snapshot calls for."""
        return assignment

    def may_stand_by(self, spec: job_pb2.JobSpec) -> bool:
        """Whether the job's program may start before its GPUs and cores are known."""
        return True

    def confined_to(self, gpus: Collection[int]) -> Context:
        """The job's context for a rehearsal."""
        return self.job

    def confine(self, attempt: Attempt) -> None:  # noqa: B027  # a run confines nothing
        """Hold the job to what its launch order gives it."""

    def expect_restart(self) -> None:  # noqa: B027  # it may be elsewhere
        """The attempt looks troubled, so the next one's torchrun may as well load."""

    def save_use(self, status: AttemptStatus) -> None:  # noqa: B027  # a run has no next worker
        """Keep the totals of the GPUs' use for the next worker."""

    def has_room(self) -> bool:
        """Whether an attempt can start. If not, it is placed again, so only a service says no."""
        return True

    async def remove(self) -> None:
        if self._folder:
            await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)
            if os.path.exists(self._folder):
                log.warning("cannot remove %s", self._folder)

    def _context(self, spec: job_pb2.JobSpec, scratch: Path) -> Context:
        workdir, env = os.fsdecode(spec.workdir), environment_of(spec)
        return Context(spec.python, workdir, env, scratch, container=container_of(spec, scratch))

    def _shim(self, assignment: Assignment, *, detached: bool) -> ShimSpec:
        spec = assignment.spec
        given = spec.HasField("shutdown_timeout_s")
        program = "command" if spec.launcher == job_pb2.LAUNCHER_EXEC else "launcher"
        return ShimSpec(
            "terminal" if spec.shell else program,
            dataclasses.replace(self.job, env={**self.job.env, **launcher_env(spec)}),
            attempt=assignment.attempt_number,
            echo=not detached,
            detached=detached,
            scheduled=self._settings.allotment is not None,
            grace_s=spec.shutdown_timeout_s if given else FAILURE_GRACE_S,
        )


class RunWorkspace(Workspace):
    """Under `muster run`, the job has this process's account and terminal, and ends with it."""

    def __init__(
        self, settings: Settings, rescue: Path | None = None, recording: Path | None = None
    ) -> None:
        """If this process is killed, the shim leaves its output in the folder `rescue`."""
        super().__init__(settings)
        self._rescue, self.recording = rescue, recording
        self._restart: ShimSpec | None = None

    async def set_up(self, assignment: Assignment) -> None:
        spec = assignment.spec
        self.job = self.probing = self._context(spec, self._settings.scratch)
        self.software = Software(nccl_conf.read(self.job.env, self.job.workdir, spec.torch_build))

    def mark_drained(self, machine: Machine) -> None:
        survey.honour_service(machine)

    def start_shim(self, assignment: Assignment) -> Supervised:
        spec = self._shim(assignment, detached=False)
        if spec.attempt <= assignment.spec.max_restarts:
            self._restart = dataclasses.replace(spec, attempt=spec.attempt + 1)
        shim = Supervised.of(self._settings.standby.take(spec))
        self._folder = shim.folder
        return shim

    def expect_restart(self) -> None:
        if self._restart:
            self._settings.standby.start(self._restart)
            self._restart = None

    def launch(
        self, attempt: Attempt, shim: Supervised, order: LaunchOrder, held: list[int]
    ) -> None:
        order["rescue"] = str(self._rescue or "")
        shim.order(order, held)


class ServiceWorkspace(Workspace):
    """The job runs as its owner, in a folder from which the next worker can adopt it."""

    def __init__(
        self, settings: Settings, folder: Path | None = None, fetch: unpacking.Fetch | None = None
    ) -> None:
        """Only one that is set up for a new attempt needs `fetch`."""
        super().__init__(settings, folder)
        self._fetch = fetch
        self._unpacked: unpacking.Unpacked | None = None

    def save_use(self, status: AttemptStatus) -> None:
        assert self._folder
        launch_records.save_use(self._folder, status)

    def has_room(self) -> bool:
        return not state_folder.fault_of(self._settings.scratch)

    async def set_up(self, assignment: Assignment) -> None:
        self._folder = self._folder or Path(tempfile.mkdtemp(dir=self._settings.scratch))
        self._folder.chmod(0o711)
        self.probing = self._settings.own_context(self._folder)
        spec = assignment.spec
        self.job = await as_owner(
            assignment, self._context(spec, self._folder), allow_root=self._settings.allow_root
        )
        if spec.code.snapshot:
            assert self._fetch
            copies = self._settings.scratch.with_name("jobs")
            self._unpacked = await unpacking.unpack(assignment, self.job, copies, self._fetch)
            assignment = self.as_run_here(assignment)
            here = self._context(assignment.spec, self._folder)
            self.job = dataclasses.replace(here, account=self.job.account, umask=self.job.umask)
            if assignment.spec.workdir != spec.workdir:
                self.code.runs_in = text.printable(here.workdir)

    async def check(self, assignment: Assignment, standing_by: Supervised | None) -> None:
        # A command's program has nothing to load, unlike torchrun, so it can answer at once.
        answers = assignment.spec.launcher == job_pb2.LAUNCHER_EXEC and not assignment.spec.shell
        here = self.as_run_here(assignment)
        self.software = await look_around(here, self.job, standing_by if answers else None)
        self.code.changed = self.software.script != assignment.spec.code.script_digest

    def as_run_here(self, assignment: Assignment) -> Assignment:
        return self._unpacked.applied_to(assignment) if self._unpacked else assignment

    async def remove(self) -> None:
        if self._folder:
            await asyncio.to_thread(unpacking.clear, self._folder)
        await super().remove()

    async def set_up_beside(self, assignment: Assignment, spec: job_pb2.JobSpec) -> None:
        """For a shell beside a running job. Raises NotAllowed."""
        allow_root, owner = self._settings.allow_root, assignment.owner
        account = await asyncio.to_thread(accounts.account_for, owner, allow_root=allow_root)
        self._folder = Path(tempfile.mkdtemp(dir=self._settings.scratch))
        self._folder.chmod(0o711)
        umask = spec.umask if spec.HasField("umask") else None
        launched = launch_records.read_all(self._settings.scratch)
        ours = (r.status for r in launched if r.assignment.attempt_id == assignment.attempt_id)
        if (status := next(ours, None)) is None:
            raise accounts.NotAllowed("the job has ended")
        context = self._context(spec, self._folder)
        workdir = status.code.runs_in or context.workdir
        context = dataclasses.replace(context, account=account, umask=umask, workdir=workdir)
        gpus = assignment.launch.placement.gpus
        self.job = self._confined(context, gpus, status.cores, status.memory_limit_bytes)

    def may_stand_by(self, spec: job_pb2.JobSpec) -> bool:
        isolator = self._settings.isolator
        return not isolator or not (
            isolator.machine.isolation.gpus.enforced
            or isolator.split_by_gpu
            or any(host_share.asked_by(spec))
        )

    def confined_to(self, gpus: Collection[int]) -> Context:
        return self._confined(self.job, gpus)

    def confine(self, attempt: Attempt) -> None:
        if not (isolator := self._settings.isolator):
            return
        gpus, status = attempt.assignment.launch.placement.gpus, attempt.status
        share = host_share.share_of(attempt.assignment.spec, isolator.machine, len(gpus))
        if share.cpus:
            own = [gpu for gpu in isolator.machine.gpus if gpu.index in gpus]
            near = [gpu.numa_node for gpu in own if gpu.HasField("numa_node")]
            others = launch_records.read_all(self._settings.scratch)
            taken = [core for record in others for core in record.status.cores]
            status.cores[:] = cores.choose(share.cpus, cores.usable(), near, taken)
        status.memory_limit_bytes = share.memory_bytes
        self.job = self._confined(self.job, gpus, status.cores, share.memory_bytes)

    def _context(self, spec: job_pb2.JobSpec, scratch: Path) -> Context:
        # The first check already runs the owner's interpreter, which could keep a GPU's file open.
        return self._confined(super()._context(spec, scratch), ())

    def _confined(
        self, context: Context, gpus: Collection[int], on: Sequence[int] = (), memory_bytes: int = 0
    ) -> Context:
        if not (isolator := self._settings.isolator):
            return context
        return dataclasses.replace(context, confinement=isolator.confine(gpus, on, memory_bytes))

    def mark_drained(self, machine: Machine) -> None:
        pass  # it was this coordinator that drained them

    def start_shim(self, assignment: Assignment) -> Supervised:
        return Supervised.of(ShimProcess(self._shim(assignment, detached=True)))

    def launch(
        self, attempt: Attempt, shim: Supervised, order: LaunchOrder, held: list[int]
    ) -> None:
        with network.beacon() as beacon:
            attempt.status.beacon_port, order["beacon"] = beacon.getsockname()[1], True
            attempt.status.code.runs_in = self.code.runs_in  # for a shell beside the job
            launch_records.write(
                self.job.scratch, attempt.assignment, attempt.status, shim.folder.name
            )
            shim.order(order, [*held, beacon.fileno()])
