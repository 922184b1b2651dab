"""Errors that end a command with a message and one of the contract's exit codes."""

import signal

import click

from muster_proto.util.text import visible

FOUND_ERROR = 3


class MusterError(click.ClickException):
    """What the Python client raises, too."""

    def show(self, file: object = None) -> None:
        # Indented, so that a name with a newline cannot pass for another message.
        click.echo(f"muster: {visible(self.message)}".replace("\n", "\n  "), err=True)


class BadInput(MusterError):
    exit_code = 2


class Rejected(MusterError):
    """No node could ever run the job."""

    exit_code = 3


class Denied(MusterError):
    exit_code = 6


class Unauthenticated(Denied):
    """The token is wrong, expired or revoked."""


class Unreachable(MusterError):
    exit_code = 6


class HungUp(MusterError):
    """A shell was ended from the other side."""

    exit_code = 128 + signal.SIGHUP


class CannotWrite(MusterError):
    def __init__(self, stream: str, error: OSError) -> None:
        super().__init__(f"cannot write to standard {stream}: {error.strerror}")
        # A reader such as `head` has had enough, which needs no word.
        self.quiet = isinstance(error, BrokenPipeError)
        self.exit_code = 128 + signal.SIGPIPE if self.quiet else 1  # type: ignore[misc]

    def show(self, file: object = None) -> None:
        if not self.quiet:
            super().show(file)
