"""fsspec's caches, which by themselves would serve an old copy of an archive for ever."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def origin(system: Any) -> Any:
    """Return the file system behind any of fsspec's caches."""
    from fsspec.implementations.cached import CachingFileSystem

    while isinstance(system, CachingFileSystem):
        system = system.fs
    return system


def name(cache: Any) -> str:
    return cache.protocol if isinstance(cache.protocol, str) else str(cache.protocol[0])


def copies_whole_files(cache: Any) -> bool:
    return name(cache) in ("simplecache", "filecache")


def tells_versions_apart(version: Mapping[str, Any]) -> bool:
    return any(value for field, value in version.items() if field != "size")


def update(cache: Any, key: str, version: Mapping[str, Any], ending: bytes | None) -> bool:
    """Bring the cached copy up to `version`, whose last bytes are `ending`; False if impossible.

    `ending` is None if the server has no byte ranges. A note beside the copy then has its version.
    """
    if not copies_whole_files(cache):
        # fsspec cannot forget blocks: it merges its list of them with the one on disk.
        return _matches(cache, key, version["size"], ending)
    copy = Path(cache.storage[-1], cache.hash_name(key))
    note, noted = Path(f"{copy}.version"), json.dumps(version, default=str)
    if ending is None:
        is_noted = note.exists() and note.read_text() == noted
        if not (is_noted and tells_versions_apart(version)):
            copy.unlink(missing_ok=True)
    is_current = _matches(cache, key, version["size"], ending)
    if not is_current and copy.exists():  # if not, it is in one of the read-only folders
        copy.unlink(missing_ok=True)
        is_current = _matches(cache, key, version["size"], ending)
    if is_current and ending is None:
        with contextlib.suppress(OSError):
            note.write_text(noted)
    return is_current


def _matches(cache: Any, key: str, size: int, ending: bytes | None) -> bool:
    """Return whether the cached copy has this size and ending, fetching what the cache lacks."""
    with cache.open(key, "rb") as file:
        if file.seek(0, os.SEEK_END) != size:
            return False
        file.seek(size - len(ending or b""))
        return not ending or bool(file.read(len(ending)) == ending)
