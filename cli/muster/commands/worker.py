import asyncio
import errno
from pathlib import Path

import click

from muster import places
from muster.errors import BadInput, Denied, MusterError, Unreachable
from muster.runtime import daemons
from muster.runtime.hosting import hardware_for
from muster_proto.rpc.tokens import BadToken, NoAnswer, Token
from muster_proto.util import text
from muster_worker.hardware import Hardware
from muster_worker.isolation import Isolator, scopes
from muster_worker.preflight import claims
from muster_worker.service import daemon
from muster_worker.service.modes import ServiceWorker
from muster_worker.settings import Settings

_NOT_ASKED = "the worker runs without --isolate"


@click.command()
@click.option("--state-dir", type=Path, required=True, metavar="DIR", help="On local disk.")
@click.option("--join", "token", metavar="TOKEN", help="From `muster token join`. Needed once.")
@click.option("--join-file", type=Path, metavar="FILE", help="The same, kept off the command line.")
@click.option("--name", help="The node's name. Default: the host's.")
@click.option("--simulate", type=Path, metavar="FILE", help="Use the GPUs of a machine file.")
@click.option("--allow-root", is_flag=True, help="Run jobs of root and of system accounts too.")
@click.option(
    "--isolate/--no-isolate",
    help="Have systemd hold each job to its GPUs, cores and memory. It needs root.",
)
@click.option(
    "--split-by-gpu",
    is_flag=True,
    help="Give a job without --cpus or --memory its GPUs' part of this node's.",
)
def worker(
    state_dir: Path,
    token: str | None,
    join_file: Path | None,
    name: str | None,
    simulate: Path | None,
    allow_root: bool,
    isolate: bool,
    split_by_gpu: bool,
) -> None:
    """Run a node's worker. Its jobs outlive it, and the next worker adopts them."""
    # Jobs' owners must pass through it to their own attempt's folder.
    state = daemons.take_state_folder(state_dir, 0o711, "worker")
    daemons.start_logging()
    try:
        member = _membership(state, token, join_file, name)
        for folder, mode in (("attempts", 0o711), ("cache", 0o700)):
            daemons.make_folder(state / folder, mode)
        hardware = _hardware(simulate, state, member.name)
        abilities = scopes.try_out() if isolate else scopes.Abilities.none(_NOT_ASKED)
        settings = Settings(
            member.name,
            hardware,
            state / "attempts",
            state / "cache",
            allow_root=allow_root,
            isolator=Isolator(abilities, split_by_gpu),
        )
        asyncio.run(_serve(settings, member.token))
    except BadToken as error:
        raise BadInput(str(error)) from error
    except NoAnswer as error:
        raise Unreachable(str(error)) from error
    except daemon.Denied as error:
        raise Denied(f"the coordinator refuses this node: {error}") from error
    except OSError as error:
        # systemd starts it again after exit code 1, and a full disk may pass.
        kind = (
            MusterError if error.errno in (errno.ENOSPC, errno.EMFILE, errno.ENOMEM) else BadInput
        )
        raise kind(f"{error.filename or 'the worker stopped'}: {error.strerror}") from error


def _hardware(machine_file: Path | None, state: Path, name: str) -> Hardware:
    """The first worker to name a machine file has the GPUs that `muster run` sees in it."""
    hardware, mark = hardware_for(machine_file), state / "twin"
    if not hardware.simulated:
        return hardware
    if not mark.exists() and (claim := claims.take(f"simulated/{hardware.identity}")):
        claim.detach()  # held until this process ends
        return hardware
    if not mark.exists():
        mark.touch()
    return hardware_for(machine_file, name)


def _membership(
    state: Path, token: str | None, join_file: Path | None, name: str | None
) -> daemon.Membership:
    earlier = daemon.read_membership(state)
    joined = earlier if earlier and earlier.joined else None
    if join_file and not token and (join_file.exists() or not joined):
        token = join_file.read_text(errors="replace")
    if joined and name not in (None, joined.name):
        raise BadInput(
            f"{state} belongs to the node {joined.name}; use another --state-dir for {name}"
        )
    if not token:
        if joined:
            return joined
        raise BadInput("this node has not joined a cluster; give it --join or --join-file once")
    try:
        name = joined.name if joined else name or places.host_name()
        return daemon.join(state, text.printable(name), Token.decode(token, "join"), earlier)
    except (daemon.Denied, NoAnswer, BadToken):
        if joined:
            return joined  # the token has expired or is out of reach, and is not needed
        raise


async def _serve(settings: Settings, token: Token) -> None:
    node = ServiceWorker(settings)
    daemons.log.info("%s starts, with %d jobs from before", settings.name, node.adopt())
    try:
        await node.idle_checks.refresh()
        loops = (
            daemon.stay_connected(node, token),
            node.idle_checks.run(),
            node.idle_checks.watch_disk(),
        )
        await daemons.serve_until_stopped(*map(asyncio.create_task, loops))
    finally:
        await node.close()
