"""The web server of `sweep ui`: who may ask, and what they may ask for.

Other users of the machine can reach a port on loopback, and so can any site that the user's browser
has open. So all data needs the token, which the page keeps in its own origin's storage and sends in
a header. A bookmark has no token, so a cookie opens the empty page. Browsers send a cookie to every
port of a host, and therefore the cookie is another secret, which opens nothing else.

A proxy such as JupyterHub's may serve the page under a path of its own, so the page's addresses are
relative. The token has a header of its own, because a proxy may need `Authorization` for itself.
"""

from __future__ import annotations

import gc
import getpass
import json
import os
import re
import secrets
import socket
import sys
import tempfile
import threading
import webbrowser
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import lru_cache
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from sweeper.access.reading import is_running
from sweeper.coordinator import control
from sweeper.errors import ConfigError, SweeperError
from sweeper.formatting import printable
from sweeper.study.layout import StudyFolder, shown
from sweeper.study.steering import SteeringCommand
from sweeper.ui.feed import Feed, file_times
from sweeper.views.overview import listed, study_folders
from sweeper.views.report import empty_page, page_scripts, plotly_script

USUAL_PORT = 8642
"""Taken if it is free, so that bookmarks go on working."""
_OPEN_STUDIES = 24
# The port may be any, because ssh may forward from another.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def serve(folder: Path, port: int | None, *, open_browser: bool) -> None:
    """Serves the page until the process is interrupted."""
    if folder.is_file():
        raise ConfigError(f"{folder} is a file; name a folder of studies, such as sweeps")
    with _listen(port) as listener, tempfile.TemporaryDirectory(prefix="sweeper-") as private:
        port = listener.getsockname()[1]
        site = Site(folder.absolute(), port)
        address = f"http://127.0.0.1:{port}/?token={site.token}"
        print(address, flush=True)
        there = "" if folder.exists() else ", which does not exist yet"
        print(
            f"Serving the studies in {printable(str(folder))}{there}."
            " Ctrl-C ends this server, and no sweep.\n"
            "To open the address on another machine, first run there:\n"
            f"  ssh -N -L {port}:127.0.0.1:{port} {_login()}",
            file=sys.stderr,
        )
        if prefix := os.environ.get("JUPYTERHUB_SERVICE_PREFIX"):
            path = f"{prefix}proxy/{port}/?token={site.token}"
            print(f"Or open this path on JupyterHub:\n  {printable(path)}", file=sys.stderr)
        if open_browser and "SSH_CONNECTION" not in os.environ:
            # Every user can read a browser's command line, so the token is passed in a file.
            redirect = Path(private, "open.html")
            redirect.write_text(f'<meta http-equiv="refresh" content="0;url={address}">')
            threading.Thread(target=webbrowser.open, args=[redirect.as_uri()], daemon=True).start()
        # A study is millions of objects that stay. Looking them over again and again for garbage
        # would take a third of the time that it takes to read one.
        gc.set_threshold(200_000)
        threading.Thread(target=site.read_ahead, daemon=True).start()
        config = uvicorn.Config(
            site.app(), log_level="error", lifespan="off", ws="none", timeout_graceful_shutdown=2
        )
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _listen(0)
        problem = os.strerror(error.errno or 0)
        raise ConfigError(f"cannot listen on port {port}: {problem}; try another --port") from None


def _login() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # A container's user may have no name.
        return socket.gethostname()


class Site:
    """The routes of the page for one folder of studies. Each runs on a thread of starlette's."""

    def __init__(self, folder: Path, port: int) -> None:
        self.token = secrets.token_urlsafe(24)
        self._folder = folder
        self._cookie = f"sweeper-{port}", secrets.token_urlsafe(24)
        self._known: dict[str, StudyFolder] = {}
        self._feed_of = lru_cache(_OPEN_STUDIES)(Feed)
        self._ended_row = lru_cache(2**12)(lambda folder, _: self._read_row(folder))

    def read_ahead(self) -> None:
        """Reads the study that changed last, while the browser is still starting."""
        with suppress(Exception):  # The page says what is wrong when it asks for the study.
            folders = self._folders().values()
            self._feed_of(max(folders, key=lambda each: each.path.stat().st_mtime)).read()

    def app(self) -> Starlette:
        return Starlette(
            routes=[
                Route("/", self._page),
                Route("/page.js", self._script),
                Route("/plotly.js", self._plotly),
                Route("/api/studies", self._studies),
                Route("/api/study", self._study),
                Route("/api/trial", self._trial),
                Route("/api/preview", self._preview, methods=["POST"]),
                Route("/api/command", self._command, methods=["POST"]),
                Route("/api/stop", self._stop, methods=["POST"]),
            ],
            middleware=[
                Middleware(BaseHTTPMiddleware, dispatch=self._guard),
                # Megabytes through an ssh tunnel would take seconds.
                Middleware(GZipMiddleware, minimum_size=2**14, compresslevel=1),
            ],
            exception_handlers={SweeperError: _explain, OSError: _explain},
        )

    async def _guard(
        self, request: Request, answer: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        refusal = self._refusal(request)
        response = PlainTextResponse(refusal, 403) if refusal else await answer(request)
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    def _refusal(self, request: Request) -> str | None:
        headers = request.headers
        host, origin = headers.get("host", ""), headers.get("origin")
        # A proxy passes on its own name, which cannot be known here. The token alone then decides.
        is_proxied = any(name.startswith(("x-forwarded-", "forwarded")) for name in headers)
        if not (is_proxied or _OWN_HOST.fullmatch(host)):
            return "This server answers only at 127.0.0.1 and localhost, or to a proxy."
        is_own = not origin or origin.partition("://")[2] in (host, headers.get("x-forwarded-host"))
        if not (is_own or headers.get("sec-fetch-site") == "same-origin"):
            return "This server takes no request from another site."
        tokens = headers.get("x-sweeper-token", ""), request.query_params.get("token", "")
        if any(_same(token, self.token) for token in tokens):
            return None
        name, secret = self._cookie
        is_empty_page = request.scope["path"] in ("/", "/page.js", "/plotly.js")
        # The page keeps the token in its address, so a wrong one must not get that far.
        if (
            is_empty_page
            and "token" not in request.query_params
            and _same(request.cookies.get(name, ""), secret)
        ):
            return None
        return "This needs the token. Open the address that `sweep ui` printed when it started."

    def _page(self, request: Request) -> Response:
        page = empty_page("Sweeper", "script-src 'self' 'unsafe-eval'; connect-src 'self'")
        script = f'<script src="page.js" data-plotly="plotly.js?{version("plotly")}"></script>\n'
        response = HTMLResponse(page + script.encode())
        # With no path, the browser keeps the cookie to that of the page.
        response.set_cookie(*self._cookie, max_age=365 * 86400, path=None, httponly=True)
        return response

    def _script(self, request: Request) -> Response:
        scripts = [*page_scripts(), (files(__package__) / "live.js").read_bytes()]
        return Response(b"\n".join(scripts), media_type="text/javascript")

    def _plotly(self, request: Request) -> Response:
        """The browser may keep it, and then also keeps what it has compiled of it."""
        keep = {"Cache-Control": "private, max-age=31536000, immutable"}
        return Response(plotly_script(), headers=keep, media_type="text/javascript")

    def _studies(self, request: Request) -> Response:
        rows = [{"key": key, **self._row(folder)} for key, folder in self._folders().items()]
        return _json({"folder": shown(self._folder), "studies": rows})

    def _study(self, request: Request) -> Response:
        return _json(self._feed(request).changes(request.query_params.get("since", "")))

    def _trial(self, request: Request) -> Response:
        feed, query = self._feed(request), request.query_params
        if not re.fullmatch("[0-9]{1,12}", query.get("trial", "")):
            raise HTTPException(404, "A trial is named by its number.")
        return _json(feed.details(int(query["trial"]), with_log="log" in query))

    async def _preview(self, request: Request) -> Response:
        """A refusal is an answer like any other here, since the user is still typing."""
        command = await _command_in(request)

        def preview() -> dict[str, object]:
            feed = self._feed(request)
            try:
                trials = feed.read().study.get_trials(deepcopy=False)
                return {"said": control.preview(feed.folder, command, trials)}
            except ConfigError as refusal:
                return {"refusal": printable(str(refusal))}

        return _json(await run_in_threadpool(preview))

    async def _command(self, request: Request) -> Response:
        command = await _command_in(request)
        said = await run_in_threadpool(lambda: control.send(self._feed(request).folder, command))
        return _json(said)

    def _stop(self, request: Request) -> Response:
        return _json([control.ask_to_stop(self._feed(request).folder)])

    def _folders(self) -> dict[str, StudyFolder]:
        known = {}
        for key, folder in study_folders(self._folder).items():
            known[key] = folder
            if os.path.exists(folder.confirmation.manifest):
                known[f"{key}/confirmation"] = folder.confirmation
        self._known = known
        return known

    def _feed(self, request: Request) -> Feed:
        """A request's name for a study is only ever looked up, and never made into a path."""
        key = request.query_params.get("study", "")
        if folder := self._known.get(key) or self._folders().get(key):
            return self._feed_of(folder)
        raise HTTPException(404, printable(f"{shown(self._folder)} has no study named {key}."))

    def _row(self, folder: StudyFolder) -> dict[str, Any]:
        """An ended study is read again only when its files have changed."""
        if is_running(folder):
            return self._read_row(folder)
        return self._ended_row(folder, file_times(folder) + file_times(folder.confirmation))

    def _read_row(self, folder: StudyFolder) -> dict[str, Any]:
        row = listed(folder, lambda _: self._feed_of(folder).read())
        # In a confirmation, one seed's value decides nothing.
        hidden = {"best": None} if folder.is_confirmation else {}
        return {**row.to_json(), "problem": row.problem, **hidden}


async def _command_in(request: Request) -> SteeringCommand:
    try:
        return SteeringCommand.model_validate_json(await request.body())
    except ValidationError:
        raise HTTPException(400, "That is not a command.") from None


def _same(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode())


def _json(data: object) -> Response:
    """As ASCII, because users' text may hold what UTF-8 cannot encode."""
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    return Response(text, media_type="application/json")


def _explain(request: Request, error: Exception) -> Response:
    return PlainTextResponse(printable(str(error)), 400)
