"""Where a file is: at a path, or at a URL that fsspec can reach."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote

from trajstore import _secrets
from trajstore._base import text
from trajstore._base.base_models import BaseName
from trajstore.errors import UsageError, UsageTypeError

# With fsspec's chains, such as simplecache::s3://, and up to the end of the host.
_URL_START = re.compile(r"([a-zA-Z][a-zA-Z0-9+._-]*::)*[a-zA-Z][a-zA-Z0-9+._-]+://[^/]*")
# pathlib drops one of a URL's two slashes.
_URL_IN_A_PATH = re.compile(r"^(s3|gs|gcs|az|abfss?|hdfs|hf|https?):/(?!/)")


@dataclass(frozen=True)
class Location:
    """A file's place. As text it is the name that its user knows, and has no secret."""

    # A URL as it was given, or a path that still leads there after a change of directory.
    address: str = field(repr=False)
    name: str = field(compare=False)
    options: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # fsspec's
    # What its reader was told. They go wherever the archive, or a file of it, is opened again.
    base: BaseName | None = field(default=None, compare=False, repr=False)
    max_memory: int | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, given: Any, storage_options: Mapping[str, Any] | None = None) -> "Location":
        """Locate a path or a URL that a user has given. A `Location` stays as it is."""
        if isinstance(given, Location):
            return given if storage_options is None else replace(given, options=storage_options)
        typed = file_name(given)
        if not host_end(typed):
            return cls(os.path.realpath(os.path.expanduser(typed)), shown(typed))
        if not isinstance(storage_options, Mapping | None):
            raise UsageTypeError(f"{shown(typed)}: expected a dict for `storage_options`.")
        url = unquote(typed) if typed.startswith("file://") else typed
        return cls(url, shown(url), dict(storage_options or {}))

    def __str__(self) -> str:
        return self.name

    @property
    def is_url(self) -> bool:
        return bool(host_end(self.address))

    @property
    def file_name(self) -> str:
        return os.path.basename(self.address)

    def called(self, name: object) -> "Location":
        """Return the same place, under another name in messages."""
        return replace(self, name=str(name))

    def with_suffix(self, suffix: str, *, instead_of: str = "") -> "Location":
        """Return the place of something that belongs to this file, and goes by its name."""
        return replace(self, address=self.address.removesuffix(instead_of) + suffix)

    def beside(self, file_name: str) -> "Location":
        """Return the place of another file in the same folder."""
        return self.with_suffix(file_name, instead_of=self.file_name).called(file_name)

    def inside(self, file_name: str) -> "Location":
        """Return the place of a file in this folder."""
        return replace(self, address=join(self.address, file_name), name=join(self.name, file_name))

    def refuse_writing(self, *, is_archive: bool = False) -> None:
        """Raise unless this location is writable. Only an archive may go to an object store."""
        if not (self.is_url or _URL_IN_A_PATH.match(self.name)) or os.path.exists(self.address):
            return
        url = self.address if self.is_url else _URL_IN_A_PATH.sub(r"\1://", self.name)
        if not is_archive:
            raise UsageError(
                f"{shown(url)}: for this output a URL is read-only. Write it to a local path, and "
                "upload that."
            )
        if url.startswith("hf://"):
            raise UsageError(
                f"{shown(url)}: the Hub is read-only here, since each write would be a git commit. "
                "Log to a local file or a bucket, make one file of it with 'trajstore convert', "
                "and publish that with 'hf upload REPOSITORY run.tar'."
            )
        if url.startswith("http") or "::" in url.partition("://")[0]:
            raise UsageError(
                f"{shown(url)}: this URL is read-only. Log to a local file, and upload it when "
                "closed; or write the archive to a store such as s3://, without a cache before it."
            )
        if "//" in url.partition("://")[2] and not url.startswith("file://"):
            raise UsageError(
                f"{shown(url)}: this URL has two slashes in a row, so its state files could not be "
                "listed again. Leave one of them out."
            )
        if not self.is_url:
            raise UsageError(f"{self}: a Path drops one slash of a URL. Pass the text {url!r}.")


def file_name(given: Any) -> str:
    """Return a path or a URL as text. A final "/" asks for a folder, on any system."""
    try:
        name = os.fsdecode(given)
    except TypeError:
        raise UsageTypeError(
            f"expected a file name or a path, found {text.brief(given)}."
        ) from None
    if not name or "\0" in name:
        raise UsageError(f"expected a file name, found {name!r}.")
    return f"{name[:-1]}/" if name.endswith(os.sep) else name


def shown(typed: str) -> str:
    """Return a path as it is, and a URL without a user, a password or a signature."""
    if not (host_end(typed) or _URL_IN_A_PATH.match(typed)):
        return typed
    return _secrets.without_credentials(typed.replace(" ", "\0")).replace("\0", " ")


def host_end(typed: str) -> int:
    """Return where a URL's host ends, or 0 if the text is no URL."""
    return match.end() if (match := _URL_START.match(typed)) else 0


def join(folder: str, file: str) -> str:
    """Add a file's name to a folder's. In a URL, it goes before a query or a chain's next link."""
    if not host_end(folder):
        return os.path.join(folder, file)
    match = re.compile(r"\?|::(?![0-9a-f:]*\])").search(folder, folder.index("://"))
    end = match.start() if match else len(folder)
    return f"{folder[:end].removesuffix('/')}/{file}{folder[end:]}"
