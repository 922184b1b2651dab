"""What every page is made of."""

import abc
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

from starlette.datastructures import QueryParams

from muster.errors import BadInput, MusterError
from muster.live.lab import Lab


class Content(NamedTuple):
    title: str
    # For the template.
    values: Mapping[str, Any]
    # Part of what it shows could not be brought up to date.
    trouble: MusterError | None = None


class Page(abc.ABC):
    """One is made for each request, and lives for as long as a browser follows it.

    Its methods run in a thread. They may block, and may raise a MusterError.
    """

    path: ClassVar[str]
    template: ClassVar[str]
    # Its name in the bar at the top, if it is there.
    tab: ClassVar[str] = ""
    # How often `content` is asked for again. None is never.
    period_s: float | None = 0.5

    def __init__(self, lab: Lab, query: QueryParams, name: str = "") -> None:
        """`name` is that part of `path`."""
        self.lab, self.query, self.name = lab, query, name

    @abc.abstractmethod
    def content(self) -> Content: ...

    def act(self, form: Mapping[str, str]) -> str | None:
        """Do what a form asks. Returns the address to go to, or None to show this page."""
        raise BadInput("there is nothing to do on this page")


class Download(abc.ABC):
    path: ClassVar[str]
    media_type: ClassVar[str]

    @abc.abstractmethod
    def open(self, lab: Lab, name: str) -> tuple[str, Iterator[bytes]]:
        """The file's name and its content. Whatever may be refused is refused here."""
