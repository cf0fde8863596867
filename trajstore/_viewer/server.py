"""Serves the page and its answers to this machine alone."""

import json
import socket
import threading
import webbrowser
from typing import Any

from trajstore._base import text
from trajstore._storage.local import storage_error
from trajstore._viewer import page
from trajstore._viewer.session import Session
from trajstore.errors import MissingPackageError, TrajstoreError

try:
    import uvicorn
    from starlette.applications import Starlette
    from starlette.middleware import Middleware
    from starlette.middleware.trustedhost import TrustedHostMiddleware
    from starlette.requests import Request
    from starlette.responses import HTMLResponse, Response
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
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def application(session: Session) -> Starlette:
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
        routes=[Route("/", index), Route("/api/{question}", answer)],
        # Or any web site could point its own name at this machine, and read the answers.
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=["localhost", _HOST])],
    )


def _json(value: Any, status: int = 200) -> Response:
    return Response(page.to_json(value), status, _HEADERS, "application/json")


def serve(session: Session, ports: list[int], *, open_browser: bool) -> None:
    """On the first of the ports that is free, until it is interrupted."""
    config = uvicorn.Config(application(session), log_config=None, lifespan="off", ws="none")
    with _listen(session.name, ports) as listener:
        address = f"http://{_HOST}:{listener.getsockname()[1]}/"
        print(f"{text.printable(session.name)} is at {address} (Ctrl-C stops it)", flush=True)
        if open_browser:
            threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
        uvicorn.Server(config).run([listener])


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
