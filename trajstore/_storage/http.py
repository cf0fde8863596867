"""What fsspec's HTTP client needs to send a URL as it is, and to take no more than it asked for."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import aiohttp
import fsspec.asyn
import yarl
from fsspec.implementations.http import HTTPFileSystem

from trajstore._storage.connections import NoRangesError

_STRAY_PERCENT = "%(?![0-9a-fA-F]{2})"
_NOT_IN_A_URL = r"[^\w.~:/?#@!$&'()*+,;=%-]"
_PLAIN = ("", "identity")
_VERSION = ("ETag", "Last-Modified")


def sendable(url: str) -> str:
    """Escape only what cannot be sent in a URL as it is, as a signature may cover the spelling."""
    origin, rest = re.split(r"(?<=[^:/])(?=[/?#]|$)", url, maxsplit=1)
    if not origin.isascii():
        origin = str(yarl.URL(origin))
    rest = re.sub(_STRAY_PERCENT, "%25", rest)
    if re.search("[^!-~]", rest):  # typed by a person, then
        rest = re.sub(
            _NOT_IN_A_URL, lambda c: quote(c[0], errors="surrogateescape"), rest, flags=re.ASCII
        )
    return origin + rest


class _Request(aiohttp.ClientRequest):
    """A request that escapes its URL, since servers also redirect to names with spaces."""

    def __init__(self, method: str, url: yarl.URL, **options: Any) -> None:
        super().__init__(method, yarl.URL(sendable(str(url)), encoded=True), **options)


class _Response(aiohttp.ClientResponse):
    async def read(self) -> bytes:
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.request_info.headers.get("Range", ""))
        if not asked:
            return await super().read()
        if not self.ok:
            return b""
        most = int(asked[2]) - int(asked[1]) + 1
        sent = re.match(r"bytes (\d+)-", self.headers.get("Content-Range", ""))
        if (self.content_length or 0) <= most and (not sent or int(sent[1]) == int(asked[1])):
            parts, size = [], 0
            while size <= most and (part := await self.content.readany()):
                parts.append(part)
                size += len(part)
            if size <= most:
                return b"".join(parts)
        self.close()
        raise NoRangesError


def options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options for `HTTPFileSystem`. The user's own override our defaults."""
    client = {"requote_redirect_url": False, "request_class": _Request, "response_class": _Response}
    return {"encoded": True, **given, "client_kwargs": client | (given.get("client_kwargs") or {})}


def info(system: Any, url: str) -> dict[str, Any]:
    """Return the size and version of the file at a URL, without downloading it.

    Where HEAD is refused, as by a URL signed for GET, fsspec would start on the whole file.
    """
    found = None
    if isinstance(system, HTTPFileSystem):
        found = fsspec.asyn.sync(system.loop, _info, system, url)
    return found or dict(system.info(url))


async def _info(system: Any, url: str) -> dict[str, Any] | None:
    session = await system.set_session()

    async def ask(method: str, **more: str) -> dict[str, Any] | None:
        headers = {**system.kwargs.get("headers", {}), "Accept-Encoding": "identity", **more}
        settings = {**system.kwargs, "headers": headers}
        async with session.request(method, system.encode_url(url), **settings) as answer:
            if answer.status != 416:  # which an empty file gives, with its size
                answer.raise_for_status()
            size = answer.headers.get("Content-Length", "")
            if answer.status != 200 or "Content-Range" in answer.headers:
                size = answer.headers.get("Content-Range", "").partition("/")[2]
            if not size.isdigit() or answer.headers.get("Content-Encoding", "") not in _PLAIN:
                return None
            return {"size": int(size), **{name: answer.headers.get(name) for name in _VERSION}}

    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        if found := await ask("HEAD"):
            return found
    return await ask("GET", Range="bytes=0-0")
