"""Errors that end a command with a message and one of the contract's exit codes."""

import click

from muster_proto.text import printable

FOUND_ERROR = 3


class CommandError(click.ClickException):
    def show(self, file: object = None) -> None:
        click.echo(f"muster: {printable(self.message)}", err=True)


class BadInput(CommandError):
    exit_code = 2


class Unreachable(CommandError):
    exit_code = 6
