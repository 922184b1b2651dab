"""A `muster run` that is one of several nodes, from its call to node 0 to its exit code."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable

from muster.console.output import say, view
from muster.errors import MusterError
from muster.runs.recording import Recording
from muster.runtime import roles
from muster.runtime.foreground import Foreground
from muster.runtime.hosting import run_settings
from muster.runtime.multinode import node_zero
from muster.runtime.multinode.joining import join_node_0
from muster.runtime.multinode.member import Member
from muster.runtime.multinode.terms import terms_of
from muster.runtime.parent_pipe import ParentPipe
from muster.runtime.roles import NodeRole
from muster.runtime.this_node import Node
from muster.spec.options import RunOptions
from muster_analysis.findings import ERROR
from muster_analysis.report.terminal.job import headline
from muster_proto import specs
from muster_proto.job_pb2 import JobSpec, Report
from muster_proto.rpc import meeting, tokens
from muster_proto.service_pb2 import Ending, MeetRequest
from muster_proto.util import text
from muster_worker.hardware import Hardware
from muster_worker.settings import Settings

# A node that cannot run the job tries for this long to tell node 0.
TELLING_S = 3.0
QUIET_WAIT_S = 2.0


@dataclasses.dataclass(frozen=True)
class NodeRun:
    role: NodeRole
    node: Node
    secret: str
    parent: ParentPipe | None

    def run(
        self,
        options: RunOptions,
        spec: JobSpec,
        hardware_of: Callable[[str], Hardware],
        record: Callable[[], Recording],
    ) -> int:
        """`hardware_of` takes the node's name in the job, and only node 0 calls `record`."""
        spec.min_nodes, spec.max_nodes = self.role.min_nodes, self.role.max_nodes
        hardware = hardware_of(self.node.name)
        request = self._request()
        request.terms.update(terms_of(options, spec, self.role, simulated=hardware.simulated))
        is_host = roles.setting(options, "is_host")
        port = node_zero.take_port(
            self.role, is_host.lower() in ("1", "t", "true", "y", "yes") if is_host else None
        )
        with run_settings(self.node, hardware) as settings:
            if port is None:
                return asyncio.run(self._follow(request, spec, settings, hardware_of))
            request.node_rank = 0
            with port[1]:
                return asyncio.run(self._lead(port[0], request, spec, settings, record()))

    def tell_of(self, problem: str) -> None:
        """So that the job ends now, and not when the other nodes have waited their full time."""
        role, request = self.role, self._request()
        request.problem = text.printable(problem)
        with contextlib.suppress(MusterError):
            if role.rank != 0:
                asyncio.run(join_node_0(role, request, self._secret, TELLING_S))
            # Nodes that were started by hand may well wait while the command here is corrected.
            elif role.hosts and (port := node_zero.take_port(role, None)):
                asyncio.run(node_zero.apologise(role, port[0], self._secret, request.problem))

    @property
    def _secret(self) -> bytes:
        return self.secret.encode(errors="surrogateescape")

    def _request(self) -> MeetRequest:
        return MeetRequest(node=self.node.name, node_rank=self.role.rank, job_key=self.role.key)

    def _foreground(self, *, quiet: bool) -> Foreground:
        return Foreground(self.parent, scheduled=bool(self.node.allotment), quiet=quiet)

    async def _lead(
        self,
        port: int,
        request: MeetRequest,
        spec: JobSpec,
        settings: Settings,
        recording: Recording,
    ) -> int:
        if not self.secret:
            say(
                f"{meeting.SECRET} is not set, so this job is as open as torchrun's rendezvous: "
                f"whoever reaches port {port} can join it"
            )
        keep = recording.keep
        with self._foreground(quiet=False) as foreground:
            async with node_zero.host(
                recording.job_id, self.role, port, request, self._secret, settings.scratch, keep
            ) as host:
                await host.own.submit(spec)
                if self.parent:
                    self.parent.report_gone_to(host.note_failed_start)
                member = Member(host.admission, settings, spec, may_leave=False)
                taking_part = asyncio.create_task(member.take_part(foreground))
                report = await host.own.follow(recording, taking_part)
                try:
                    # First, since srun may kill every task once one has failed.
                    recording.conclude(report)
                finally:
                    await host.dismiss(_ending(report))
                    await asyncio.gather(taking_part, return_exceptions=True)
        return specs.exit_code(report.job)

    async def _follow(
        self,
        request: MeetRequest,
        spec: JobSpec,
        settings: Settings,
        hardware_of: Callable[[str], Hardware],
    ) -> int:
        role, loop = self.role, asyncio.get_running_loop()
        # Nodes that were started together share one output, in which node 0 speaks for all.
        quiet, ended_by = bool(role.hosts), list[int]()
        place = tokens.join_address(role.addresses[0], role.ports[0])
        waiting = f"waiting for node 0 at {place} (up to {text.duration(role.join_s)})"
        notice = loop.call_later(QUIET_WAIT_S, say, waiting)
        if quiet:
            notice.cancel()
        joining = asyncio.create_task(join_node_0(role, request, self._secret, role.join_s))

        def give_up(number: int) -> None:
            if number in specs.ENDING_SIGNALS:
                ended_by.append(number)
                joining.cancel()

        with self._foreground(quiet=quiet) as foreground:
            foreground.send_to(give_up)
            await asyncio.wait([joining])
            notice.cancel()
            if ended_by:
                return 128 + ended_by[0]
            admission = joining.result()
            name = admission.response.node
            if not quiet:
                say(f"joined job {admission.response.job_id} at {admission.target} as {name}")
            elastic = bool(spec.max_restarts and role.min_nodes < role.max_nodes)
            settings = dataclasses.replace(settings, hardware=hardware_of(name))
            member = Member(admission, settings, spec, may_leave=elastic)
            ending = await member.take_part(foreground)
        if not quiet:
            say(ending.message)
        return ending.exit_code if 0 <= ending.exit_code < 256 else 1


def _ending(report: Report) -> Ending:
    code = specs.exit_code(report.job)
    cause = next((f.summary for f in report.findings if f.severity == ERROR and code), "")
    message = " ".join(
        filter(None, [f"{headline(report, view())}.", cause, "Node 0 has the report."])
    )
    return Ending(exit_code=code, message=message)
