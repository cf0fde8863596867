"""Telling a URL from a path."""

import re
from collections.abc import Mapping
from typing import Any

from trajstore.errors import UsageError

# With fsspec's chains, such as simplecache::s3://, and up to the end of the host.
_START = re.compile(r"([a-zA-Z][a-zA-Z0-9+._-]*::)*[a-zA-Z][a-zA-Z0-9+._-]+://[^/]*")


class Url(str):
    """Goes wherever a path does, and carries fsspec's options along."""

    options: Mapping[str, Any] = {}

    @property
    def shown(self) -> str:
        """Without a password or a signature."""
        return re.sub(r"(://[^/:@]*):[^/]*@", r"\1@", self).partition("?")[0]


def parse(name: str, options: Mapping[str, Any] | None = None) -> Url | None:
    if not host_end(name):
        return None
    url = Url(name)
    url.options = dict(options or {})
    return url


def host_end(name: str) -> int:
    """0 if it is no URL."""
    return found.end() if (found := _START.match(name)) else 0


def refuse_writing(name: str) -> None:
    if url := parse(name):
        raise UsageError(
            f"{url.shown}: a URL is read-only. Log to a local file, and upload it when closed."
        )
