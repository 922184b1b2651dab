"""The `muster` command. Subcommands load on demand, so that none pays for another's imports."""

import gc
import importlib
import signal
import sys

import click

from muster.console import streams
from muster.errors import CannotWrite

COMMANDS = {
    "run": "Check the GPUs, launch a job on them and watch it.",
    "doctor": "Check this machine and show what a job would get.",
    "diagnose": "Explain saved logs and the output of NVIDIA's tools.",
    "submit": "Queue a job on a cluster.",
    "shell": "Open a shell on GPUs from the queue, or beside a job.",
    "rerun": "Run a past job or sweep again.",
    "ps": "List jobs.",
    "top": "Watch GPUs, jobs and ranks live.",
    "dashboard": "The same, with curves and logs, in a browser.",
    "status": "Show how a job stands.",
    "logs": "Print a job's output.",
    "stacks": "Show where a running job's ranks stand.",
    "profile": "Show which lines make a running job slow.",
    "wait": "Wait for jobs to end, and exit with their code.",
    "cancel": "Stop a job.",
    "hold": "Keep a queued job from starting.",
    "release": "Let a held job or sweep go on.",
    "priority": "Change a queued job's priority.",
    "report": "Show a job's report.",
    "compare": "Show what differs between two runs, or rank many.",
    "nodes": "List a cluster's nodes.",
    "usage": "Show who has used how much GPU time.",
    "limits": "Show or set each user's limits.",
    "drain": "Keep new jobs off a node or a GPU.",
    "resume": "Put a node or a GPU back into use.",
    "login": "Save your token for a cluster.",
    "logout": "Forget your saved token.",
    "schema": "Print the JSON Schema of a job's spec.",
    "coordinator": "Run a cluster's coordinator.",
    "worker": "Run a node's worker.",
    "token": "Make, list and revoke a cluster's tokens.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        for number in (signal.SIGUSR1, signal.SIGUSR2) if cmd_name == "run" else ():
            signal.signal(number, lambda *_: None)  # a scheduler's warning, with no script to warn
        gc.disable()  # imports make no garbage, and nothing that they make is ever freed
        try:
            if cmd_name == "run" and not (ctx.resilient_parsing or ctx.obj):
                from muster.head_start import HEAD_START, head_start

                ctx.meta[HEAD_START] = ctx.with_resource(head_start(sys.argv))
            module = importlib.import_module(f"muster.commands.{cmd_name}")
        finally:
            gc.freeze()
            gc.enable()
        command: click.Command = getattr(module, cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="gpu-muster", message="muster %(version)s")
def muster() -> None:
    """Launch PyTorch jobs on GPUs that were seen working, and learn why they hang or crash."""


def main(arguments: list[str] | None = None, ticket: object = None) -> None:
    streams.install()
    try:
        muster(arguments, prog_name="muster", obj=ticket)
    except CannotWrite as error:  # click prints shell completion outside its own handler
        error.show()
        sys.exit(error.exit_code)
