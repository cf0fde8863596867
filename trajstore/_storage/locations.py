"""From a name to the back end that serves it."""

import os
from collections.abc import Mapping
from typing import Any

from trajstore._storage import urls
from trajstore._storage.local import LocalFile
from trajstore._storage.protocol import Source


def locate(name: str, storage_options: Mapping[str, Any] | None = None) -> str:
    """A URL, or a path that still leads there after a change of directory."""
    return urls.parse(name, storage_options) or os.path.realpath(os.path.expanduser(name))


def open_source(path: str, name: str) -> Source:
    if isinstance(path, urls.Url):
        from trajstore._storage.remote import RemoteFile

        return RemoteFile(path)
    return LocalFile(path, name)
