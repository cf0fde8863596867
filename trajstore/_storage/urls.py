"""Telling a URL from a path."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from trajstore import _secrets
from trajstore.errors import UsageError, UsageTypeError

# With fsspec's chains, such as simplecache::s3://, and up to the end of the host.
_START = re.compile(r"([a-zA-Z][a-zA-Z0-9+._-]*::)*[a-zA-Z][a-zA-Z0-9+._-]+://[^/]*")


class NoRangesError(Exception):
    """The server answered a request for some bytes with others, or with all of them."""


class Url(str):
    """Goes wherever a path does, and carries fsspec's options along."""

    options: Mapping[str, Any] = {}

    @property
    def shown(self) -> str:
        """Without a user, a password or a signature."""
        return _secrets.without_credentials(self.replace(" ", "\0")).replace("\0", " ")


def parse(name: str, options: Mapping[str, Any] | None = None) -> Url | None:
    if not host_end(name):
        return None
    if isinstance(name, Url) and options is None:
        return name
    url = Url(unquote(name) if name.startswith("file://") else name)
    if not isinstance(options, Mapping | None):
        raise UsageTypeError(f"{url.shown}: expected a dict for `storage_options`.")
    url.options = dict(options or {})
    return url


def shown(name: str) -> str:
    """Return a path as it is, and a URL without a user, a password or a signature."""
    return Url(name).shown if host_end(name) else name


def host_end(name: str) -> int:
    """0 if it is no URL."""
    return found.end() if (found := _START.match(name)) else 0


def join(folder: str, file: str) -> str:
    """In a URL, the folder's name ends before a query, or the next link of a chain."""
    if not host_end(folder):
        return os.path.join(folder, file)
    start = folder.index("://")
    found = re.compile(r"\?|::(?![0-9a-f:]*\])").search(folder, start)
    end = found.start() if found else len(folder)
    return f"{folder[:end].removesuffix('/')}/{file}{folder[end:]}"


def with_suffix(path: str, suffix: str, *, instead_of: str = "") -> str:
    """A URL keeps its options."""
    longer = path.removesuffix(instead_of) + suffix
    if isinstance(path, Url):
        (longer := Url(longer)).options = path.options
    return longer


def beside(path: str, name: str) -> str:
    """Return the path of another file in the same folder. A URL keeps its options."""
    return with_suffix(path, name, instead_of=os.path.basename(path))


def refuse_writing(name: str, *, is_archive: bool = False) -> None:
    """An archive can go to a store of objects. Nothing else can."""
    # pathlib drops one of the two slashes.
    whole = re.sub(r"^(s3|gs|gcs|az|abfss?|hdfs|https?):/(?!/)", r"\1://", name)
    if not (url := parse(name if os.path.exists(name) else whole)):
        return
    if not is_archive:
        raise UsageError(
            f"{url.shown}: for this output a URL is read-only. Write it to a local path, and "
            "upload that."
        )
    if url.startswith("http") or "::" in url.partition("://")[0]:
        raise UsageError(
            f"{url.shown}: this URL is read-only. Log to a local file, and upload it when closed; "
            "or write the archive to a store such as s3://, without a cache before it."
        )
    if whole != name:
        raise UsageError(f"{name}: a Path drops one slash of a URL. Pass the text {url.shown!r}.")
