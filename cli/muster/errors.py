"""Errors that end a command with a message and one of the contract's exit codes."""

import click

from muster_proto.util.text import printable

FOUND_ERROR = 3


class MusterError(click.ClickException):
    """What the Python client raises, too."""

    def show(self, file: object = None) -> None:
        click.echo(f"muster: {printable(self.message)}", err=True)


class BadInput(MusterError):
    exit_code = 2


class Rejected(MusterError):
    """No node could ever run the job."""

    exit_code = 3


class Denied(MusterError):
    exit_code = 6


class Unreachable(MusterError):
    exit_code = 6
