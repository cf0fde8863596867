"""Serves the page and its answers to this machine alone, and only to whoever has its token."""

import contextlib
import html
import json
import secrets
import socket
import threading
import webbrowser
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from trajstore._base import text
from trajstore._storage import scratch
from trajstore._storage.local import storage_error
from trajstore._viewer import page
from trajstore._viewer.session import ViewerSession
from trajstore.errors import MissingPackageError, TrajstoreError

try:
    import uvicorn
    from starlette.applications import Starlette
    from starlette.middleware import Middleware
    from starlette.middleware.trustedhost import TrustedHostMiddleware
    from starlette.requests import Request
    from starlette.responses import HTMLResponse, PlainTextResponse, Response
    from starlette.routing import Route
except ImportError as error:
    raise MissingPackageError(
        f"the viewer needs a server ({text.first_line(error)}). Run: pip install starlette uvicorn"
    ) from None

_HOST = "127.0.0.1"
# How long a slow answer may keep the others waiting.
_SLICE_SECONDS = 0.04
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
_NO_TOKEN = "This address lacks the viewer's token. Open the one that `trajstore view` printed."
_Endpoint = Callable[[Request], Awaitable[Response]]


def application(session: ViewerSession, token: str) -> Starlette:
    # The token stays in the address. A cookie would go to other users' servers on other ports too.
    def with_token(endpoint: _Endpoint, refusal: Response) -> _Endpoint:
        async def guarded(request: Request) -> Response:
            given = request.query_params.get("token", "").encode(errors="replace")
            is_right = secrets.compare_digest(given, token.encode())
            return await endpoint(request) if is_right else refusal

        return guarded

    # Coroutines, so that all of them run on one thread.
    async def index(request: Request) -> Response:
        return HTMLResponse(page.render(), headers=_HEADERS)

    async def answer(request: Request) -> Response:
        try:
            query = dict(json.loads(request.query_params.get("q", "{}")))
        except (ValueError, TypeError, RecursionError):
            return _json({"error": "expected a JSON object as `q`."}, 400)
        try:
            return _json(session.answer(request.path_params["question"], query, _SLICE_SECONDS))
        except TrajstoreError as failure:
            return _json({"error": str(failure)}, 400)

    return Starlette(
        routes=[
            Route("/", with_token(index, PlainTextResponse(_NO_TOKEN, 403, _HEADERS))),
            Route("/api/{question}", with_token(answer, _json({"error": _NO_TOKEN}, 403))),
        ],
        # Without this check, a web site could point its name at this machine and read the answers.
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=["localhost", _HOST])],
    )


def _json(value: Any, status: int = 200) -> Response:
    return Response(page.to_json(value), status, _HEADERS, "application/json")


def serve(session: ViewerSession, ports: list[int], *, open_browser: bool) -> None:
    """Serve the page on the first of the ports that is free, until interrupted."""
    token = secrets.token_hex(24)
    config = uvicorn.Config(application(session, token), log_config=None, lifespan="off", ws="none")
    with _listen(session.name, ports) as listener, contextlib.ExitStack() as stack:
        address = f"http://{_HOST}:{listener.getsockname()[1]}/?token={token}"
        print(f"{text.printable(session.name)} is at {address} (Ctrl-C stops it)", flush=True)
        if open_browser:
            _open_browser(address, stack.enter_context(scratch.folder(session.name)))
        uvicorn.Server(config).run([listener])


def _open_browser(address: str, private_folder: str) -> None:
    """Open the page through a private file, as any user can read a browser's command line."""
    file, link = Path(private_folder, "open.html"), html.escape(address)
    file.write_text(
        f'<meta http-equiv="refresh" content="0;url={link}"><a href="{link}">Open the viewer</a>'
    )
    threading.Thread(target=webbrowser.open, args=(file.as_uri(),), daemon=True).start()


def _listen(name: str, ports: list[int]) -> socket.socket:
    try:
        listener = socket.create_server((_HOST, ports[0]))
    except OSError as error:
        if ports[1:]:
            return _listen(name, ports[1:])
        advice = " Choose another with --port."
        raise storage_error(name, f"listen on port {ports[0]}", error, advice) from None
    # Connections inherit it. Without it, each small answer waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
