"""An object at a URL, read by byte ranges through fsspec."""

import bisect
import contextlib
import errno
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from trajstore._base import optional, text
from trajstore._base.system import hold_during_fork
from trajstore._storage import caches
from trajstore._storage.protocol import Features, Source
from trajstore._storage.urls import NoRangesError, Url
from trajstore.errors import MissingFileError, MissingPackageError, StorageError, UsageError

T = TypeVar("T")

# Opening needs the header, and the last trailer with the index root before it.
_HEAD_BYTES, _TAIL_BYTES = 1024, 128 << 10
# Not every store tells versions apart, but the last trailer does.
_ENDING_BYTES = 2048
_REQUEST_BYTES = 8 << 20
_AT_ONCE = 8
RETRY_SECONDS = (0.2, 0.6, 2.0, 6.0)
# The file systems that are not asynchronous, such as FTP and tar, share one connection or cursor.
_one_at_a_time = threading.Lock()
hold_during_fork(_one_at_a_time)
_VERSION: tuple[str, ...] = ("size", "created", "ETag", "etag", "generation", "mtime")
_VERSION += ("LastModified", "Last-Modified")
# The last link of a chain, if it is HTTP: it runs to the end, whatever its query holds.
_HTTP = re.compile(r"(|.*?::)((https?)://.*)", re.DOTALL)


class Ranges:
    """Bytes that were fetched ahead."""

    def __init__(self, name: str, parts: Mapping[int, bytes]) -> None:
        self.name, self._parts, self._starts = name, parts, sorted(parts)

    def find(self, offset: int, length: int) -> bytes | None:
        if at := bisect.bisect_right(self._starts, offset):
            start = self._starts[at - 1]
            if offset + length <= start + len(part := self._parts[start]):
                return part[offset - start : offset - start + length]
        return None

    def read(self, offset: int, length: int) -> bytes:
        return self.find(offset, length) or b""


class RemoteFile(Source):
    features = Features(grows=False, slow_requests=True)

    def __init__(self, url: Url) -> None:
        self._url, self.name, self._closed = url, url.shown, False
        self._skips_cache = False
        self._connect()
        self._version = self._look()
        self._size: int = self._version["size"]
        if self._system is not self._origin:
            self._update_cache()
        self._ends, tail = Ranges(self.name, {}), max(0, self._size - _TAIL_BYTES)
        tail = tail if tail > _HEAD_BYTES else 0
        self._ends = self.fetch([(0, min(tail, _HEAD_BYTES)), (tail, self._size - tail)])

    def _connect(self) -> None:
        core = optional.load("fsspec.core", f"{self.name}: reading a URL")
        try:
            self._system, self._key = _file_system(core, self._url)
        except ImportError as error:
            raise MissingPackageError(f"{self.name}: {self._reason(error)}") from None
        except OSError as error:
            raise self._error("open it", error, 1) from None
        except Exception as error:
            raise UsageError(
                f"{self.name}: fsspec cannot use it ({self._reason(error)})."
            ) from None
        self._pid, self._origin = os.getpid(), caches.origin(self._system)
        if self._skips_cache:
            self._system = self._origin
        # Threads would read a cache's copy while another is still writing it.
        is_cached = self._system is not self._origin
        self._is_parallel = not is_cached and getattr(self._system, "async_impl", False)

    def _update_cache(self) -> None:
        cache, name = self._system, caches.name(self._system)
        if cache.compression:
            raise UsageError(
                f"{self.name}: cannot read through {name} with `compression`. Leave it out, or "
                "download the archive and decompress it."
            )
        ending = self._ending()
        if ending is None and not caches.copies_whole_files(cache):
            raise self._error("open it", NoRangesError(), 1)
        if not self._patiently(
            f"copy it to {name}", lambda: caches.update(cache, self._key, self._version, ending)
        ):
            text.warn(
                f"{self.name}: {name} holds another version of it, so it is read without the "
                f"cache. Empty {text.listing(cache.storage)} to use the cache again."
            )
            self._skips_cache = True
            self._connect()

    def _ending(self) -> bytes | None:
        """The last bytes as they are now, past any cache. None if the server has no byte ranges."""

        def get() -> bytes | None:
            try:
                return self._get(self._origin, max(0, self._size - _ENDING_BYTES), self._size)
            except NoRangesError:
                return None

        return self._patiently("read its end", get)

    def _look(self) -> dict[str, Any]:
        def look() -> Any:
            self._origin.invalidate_cache(self._key)
            if not _HTTP.match(self._url):
                return self._origin.info(self._key)
            from trajstore._storage import http

            return http.info(self._origin, self._key)

        info = self._patiently("open it", look)
        if info.get("type") == "directory" or not isinstance(info.get("size"), int):
            raise StorageError(f"{self.name}: expected a file of a known size. Name one .tar.")
        return {field: info.get(field) for field in _VERSION}

    def size(self) -> int:
        return self._size

    def read(self, offset: int, length: int) -> bytes:
        if self._closed:
            raise UsageError(f"{self.name}: the archive is closed. Read inside the `with` block.")
        if (length := min(length, self._size - offset)) <= 0:
            return b""
        return self._ends.find(offset, length) or self._request(offset, offset + length)

    def fetch(self, ranges: Iterable[tuple[int, int]]) -> Ranges:
        """Offsets and lengths: those that touch share a request, and several run at once."""
        runs: list[tuple[int, int]] = []
        for offset, length in sorted(set(ranges)):
            if (stop := min(offset + length, self._size)) <= offset:
                continue
            start, end = runs[-1] if runs else (-1, -1)
            if offset < end or (offset == end and stop - start <= _REQUEST_BYTES):
                offset, stop = start, max(stop, runs.pop()[1])
            runs.append((offset, stop))
        starts, lengths = [start for start, _ in runs], [stop - start for start, stop in runs]
        if self._is_parallel and len(runs) > 1:
            with ThreadPoolExecutor(_AT_ONCE) as pool:
                parts = list(pool.map(self.read, starts, lengths))
        else:
            parts = list(map(self.read, starts, lengths))
        return Ranges(self.name, dict(zip(starts, parts, strict=True)))

    def _request(self, start: int, stop: int) -> bytes:
        return self._patiently(f"read byte {start}", lambda: self._get(self._system, start, stop))

    def _get(self, system: Any, start: int, stop: int) -> bytes:
        data = bytes(system.cat_file(self._key, start=start, end=stop))
        if len(data) < stop - start:
            raise OSError(f"expected {stop - start} bytes, got {len(data)}; was it replaced?")
        if len(data) > stop - start:
            raise NoRangesError
        return data

    def _patiently(self, action: str, attempt: Callable[[], T]) -> T:
        if self._pid != os.getpid():  # a connection does not survive a fork
            self._connect()
        waits = iter(RETRY_SECONDS)
        while True:
            try:
                with contextlib.nullcontext() if self._is_parallel else _one_at_a_time:
                    return attempt()
            except Exception as error:  # each file system has errors of its own
                if not _may_pass(error):
                    raise self._error(action, error, 1) from None
                if (wait := next(waits, None)) is None:
                    raise self._error(action, error, len(RETRY_SECONDS) + 1) from None
            time.sleep(wait)

    def _error(self, action: str, error: Exception, tries: int) -> StorageError:
        cause = _cause(error)
        if isinstance(cause, NoRangesError):
            return StorageError(
                f"{self.name}: the server does not serve byte ranges. Download the archive first, "
                "or put simplecache:: before the URL."
            )
        if isinstance(cause, FileNotFoundError) or getattr(cause, "status", None) in (404, 410):
            missing = MissingFileError(f"{self.name}: cannot {action}: there is no such object.")
            missing.errno = errno.ENOENT
            return missing
        advice = (
            f" Gave up after {tries} tries." if tries > 1 else " Check the URL and credentials."
        )
        return StorageError(f"{self.name}: cannot {action}: {self._reason(cause)}.{advice}")

    def _reason(self, error: BaseException) -> str:
        """The library's words, without the URL, which may hold a signature."""
        return re.sub(r",? ?(url=)?(URL\()?'?\w+://\S+|\?\S+", "", text.first_line(error))

    def is_at(self, path: str) -> bool:
        return path == self._url and not self.is_stale()

    def is_stale(self) -> bool:
        if self._look() != self._version:
            return True
        if (ending := self._ending()) is None:
            return not caches.tells_versions_apart(self._version)
        return ending != self.read(self._size - len(ending), len(ending))

    def close(self) -> None:
        self._closed = True


def _file_system(core: Any, url: Url) -> tuple[Any, str]:
    """It, and what it calls the object."""
    if not (found := _HTTP.match(url)):
        system, key = core.url_to_fs(str(url), **url.options)
        return system, key
    core.get_filesystem_class("http")  # says what to install
    from trajstore._storage import http

    chain, target, protocol = found[1], http.sendable(found[2]), found[3]
    options = dict(url.options)
    own = options.pop(protocol, {})
    options = {**options, protocol: http.options(own)} if chain else http.options(own | options)
    if "://" in chain:  # a file inside the one at the URL
        system, key = core.url_to_fs(chain + target, **options)
        return system, key
    # fsspec would split the URL at any "::" in it.
    return core.url_to_fs(f"{chain}{protocol}://", **options)[0], target


def _cause(error: BaseException) -> BaseException:
    """fsspec reports any failure to look at an HTTP file as a missing file."""
    cause = error.__cause__
    from_http = type(cause).__module__.startswith("aiohttp") or isinstance(
        cause, OSError | TypeError
    )
    return cause if isinstance(error, FileNotFoundError) and cause and from_http else error


def _may_pass(error: BaseException) -> bool:
    cause = _cause(error)
    if isinstance(status := getattr(cause, "status", None), int):
        return status in (408, 429) or status >= 500
    lasting = (FileNotFoundError, PermissionError, IsADirectoryError, ValueError, TypeError)
    if isinstance(cause, NoRangesError):
        return False
    return not isinstance(cause, lasting) and "Credentials" not in type(cause).__name__
