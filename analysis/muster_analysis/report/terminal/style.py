"""Colour for a terminal."""

import click

from muster_proto.util.text import one_line


def styled(text: str, colour: str | None = None, *, bold: bool = False, dim: bool = False) -> str:
    """Untrusted text, as one harmless line, and coloured. Colour is dropped off a terminal."""
    text = one_line(text)
    return click.style(text, fg=colour, bold=bold or None, dim=dim or None) if text else text
