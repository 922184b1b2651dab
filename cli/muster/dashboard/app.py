"""Serving the pages: as HTML, as a stream of changes at the same address, and their forms."""

import asyncio
import functools
import importlib.resources
import json
import time
import urllib.parse
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

from markupsafe import Markup
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp

from muster.dashboard import pages, sessions
from muster.dashboard.page import Download, Page
from muster.dashboard.rendering import changes, render
from muster.dashboard.sessions import OnePerson, Session, WholeLab
from muster.dashboard.site import Guard, Site
from muster.errors import Denied, MusterError, Unauthenticated, Unreachable

MAX_FORM_BYTES = 16 << 10
# By which a browser tells a page that does not change from a dashboard that has gone.
SIGN_OF_LIFE_S = 4.0

_FILES = {
    "report.css": ("muster_analysis.report.html", "style.css", "text/css"),
    "dashboard.css": ("muster.dashboard", "static/dashboard.css", "text/css"),
    "live.js": ("muster.dashboard", "static/live.js", "text/javascript"),
    "icon.svg": ("muster.dashboard", "static/icon.svg", "image/svg+xml"),
}


class _Shown(NamedTuple):
    title: str
    main: Markup
    status: int = 200
    trouble: str = ""


class Dashboard:
    def __init__(self, site: Site, people: OnePerson | WholeLab) -> None:
        self._site, self._people = site, people
        # Browsers keep one set of cookies for all of a host's ports.
        self._cookie = f"muster-{site.port}"
        self.closing = False

    def app(self) -> ASGIApp:
        def route(path: str, handle: Callable[..., Awaitable[Response]], *more: object) -> Route:
            async def endpoint(request: Request) -> Response:
                return await self._for_session(request, functools.partial(handle, *more))

            return Route(path, endpoint, methods=["GET", "POST"])

        routes = [
            Route("/static/{name}", _static),
            Route("/sign-in", self._sign_in, methods=["POST"]),
            route("/sign-out", self._sign_out),
            *(route(file.path, self._download, file) for file in pages.DOWNLOADS),
            *(route(page.path, self._page, page) for page in pages.PAGES),
            route("/{anything:path}", self._nowhere),
        ]
        return Guard(Starlette(routes=routes), self._site)

    async def _for_session(
        self, request: Request, handle: Callable[[Request, Session], Awaitable[Response]]
    ) -> Response:
        people, known = self._people, request.cookies.get(self._cookie, "")
        in_url = request.query_params.get("token", "") if isinstance(people, OnePerson) else ""
        if (session := people.find(in_url) or people.find(known)) is None:
            return self._door(request)
        try:
            if request.method == "POST":
                request.state.form = await _form(request)
                if not sessions.is_same(request.state.form.get("key", ""), session.form_key):
                    raise Denied("this form is not one of this session's; load its page again")
            response = await handle(request, session)
        except MusterError as error:
            if self._has_lapsed(session, error):
                return self._door(request, error.message)
            response = self._whole(_failure(error), session, live=False)
        if known != session.key:
            self._set_cookie(response, session)
        return response

    async def _page(self, kind: type[Page], request: Request, session: Session) -> Response:
        page = kind(session.lab, request.query_params, request.path_params.get("name", ""))
        if request.method == "POST":
            if onward := await run_in_threadpool(page.act, request.state.form):
                return RedirectResponse(onward, 303)
        elif "text/event-stream" in request.headers.get("accept", "") and page.period_s:
            # The header keeps nginx from holding events back.
            headers = {"X-Accel-Buffering": "no"}
            return StreamingResponse(self._follow(page, session), 200, headers, "text/event-stream")
        shown = await run_in_threadpool(self._show, page, session)
        return self._whole(shown, session, live=bool(page.period_s), tab=page.tab)

    def _show(self, page: Page, session: Session) -> _Shown:
        """Raises Unauthenticated if that ends the session."""
        try:
            title, values, trouble = page.content()
            if trouble and self._has_lapsed(session, trouble):
                raise trouble
        except MusterError as error:
            if self._has_lapsed(session, error):
                raise
            return _failure(error)
        main = render(page.template, form_key=session.form_key, **values)
        return _Shown(title, main, 200, trouble.message if trouble else "")

    async def _follow(self, page: Page, session: Session) -> AsyncIterator[str]:
        lines, said, said_at = list[str](), None, 0.0
        while not self.closing and self._people.find(session.key):
            began = time.monotonic()
            try:
                shown = await run_in_threadpool(self._show, page, session)
            except Unauthenticated:
                return
            if shown != said or began - said_at >= SIGN_OF_LIFE_S:
                news: dict[str, object] = {"trouble": shown.trouble}
                # Through an outage, the browser keeps what it has.
                if shown.status != 503:
                    old, lines = lines, str(shown.main).split("\n")
                    news |= {"title": shown.title, "changes": changes(old, lines)}
                said, said_at = shown, began
                yield f"data: {json.dumps(news)}\n\n"
            took_s = time.monotonic() - began
            await asyncio.sleep(max((page.period_s or 0) - took_s, 0.1))

    async def _download(self, file: Download, request: Request, session: Session) -> Response:
        name, data = await run_in_threadpool(file.open, session.lab, request.path_params["name"])
        headers = {"Content-Disposition": f'attachment; filename="{urllib.parse.quote(name)}"'}
        return StreamingResponse(data, 200, headers, file.media_type)

    async def _nowhere(self, request: Request, session: Session) -> Response:
        main = render("failure.html", message="there is no such page")
        return self._whole(_Shown("Not found", main, 404), session, live=False)

    async def _sign_in(self, request: Request) -> Response:
        if not isinstance(self._people, WholeLab):
            return self._door(request)
        form = await _form(request)
        onward = form.get("onward", "")
        # Browsers read a backslash as a slash, and two of those begin another site's address.
        onward = onward if onward[:1] == "/" and onward[1:2] not in "/\\" else "/"
        try:
            session = await run_in_threadpool(self._people.sign_in, form.get("token", ""))
        except MusterError as error:
            return self._door(request, error.message, onward)
        response = RedirectResponse(onward, 303)
        self._set_cookie(response, session)
        return response

    async def _sign_out(self, request: Request, session: Session) -> Response:
        if request.method == "POST" and isinstance(self._people, WholeLab):
            self._people.sign_out(session)
        return RedirectResponse("/", 303)

    def _has_lapsed(self, session: Session, error: MusterError) -> bool:
        """A token that was revoked or has expired ends its session."""
        if isinstance(error, Unauthenticated) and isinstance(self._people, WholeLab):
            self._people.sign_out(session)
            return True
        return False

    def _door(self, request: Request, problem: str = "", onward: str = "") -> Response:
        here = request.url.path + (f"?{request.url.query}" if request.url.query else "")
        main = render(
            "sign_in.html" if isinstance(self._people, WholeLab) else "locked.html",
            problem=problem,
            onward=onward or here,
        )
        return self._whole(_Shown("Sign in", main, 401), None, live=False)

    def _whole(self, shown: _Shown, session: Session | None, live: bool, tab: str = "") -> Response:
        tabs = [(page.tab, page.path) for page in pages.PAGES if page.tab]
        whole = render("shell.html", shown=shown, session=session, live=live, tabs=tabs, tab=tab)
        return HTMLResponse(whole, shown.status)

    def _set_cookie(self, response: Response, session: Session) -> None:
        response.set_cookie(
            self._cookie,
            session.key,
            max_age=sessions.LASTS_S,
            secure=self._site.is_secure,
            httponly=True,
            samesite="lax",  # so that a link in a message opens the page
        )


def _failure(error: MusterError) -> _Shown:
    if isinstance(error, Unreachable):
        return _Shown("Waiting", render("failure.html", message=""), 503, error.message)
    title, status = ("Not allowed", 403) if isinstance(error, Denied) else ("Not available", 404)
    return _Shown(title, render("failure.html", message=error.message), status)


async def _form(request: Request) -> dict[str, str]:
    body = b""
    async for part in request.stream():
        if len(body := body + part) > MAX_FORM_BYTES:
            raise HTTPException(413, f"A form may have at most {MAX_FORM_BYTES >> 10} KiB.")
    return dict(urllib.parse.parse_qsl(body.decode(errors="replace")))


async def _static(request: Request) -> Response:
    if (file := _FILES.get(request.path_params["name"])) is None:
        raise HTTPException(404)
    package, path, media_type = file
    data = importlib.resources.files(package).joinpath(path).read_bytes()
    return Response(data, 200, {"Cache-Control": "max-age=300"}, media_type)
