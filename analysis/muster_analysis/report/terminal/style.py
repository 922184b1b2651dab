"""Colour for a terminal."""

import click

from muster_proto.util.text import printable


def styled(text: str, colour: str | None = None, *, bold: bool = False, dim: bool = False) -> str:
    """Untrusted text, made harmless and then coloured. Colour is dropped off a terminal."""
    text = printable(text)
    return click.style(text, fg=colour, bold=bold or None, dim=dim or None) if text else text
