"""An object at a URL, read by byte ranges through fsspec."""

from collections.abc import Iterable
from typing import Any

from trajstore._base import text
from trajstore._storage import caches
from trajstore._storage.connections import HTTP, Connection, NoRangesError
from trajstore._storage.location import Location
from trajstore._storage.protocol import Source, StorageFeatures
from trajstore._storage.ranges import Ranges, fetch
from trajstore.errors import StorageError, UsageError

# Opening needs the header, and the last trailer with the index root before it.
HEAD_BYTES, TAIL_BYTES = 1024, 128 << 10
# Not every store tells versions apart, but the last trailer does.
_ENDING_BYTES = 2048
_VERSION: tuple[str, ...] = ("size", "created", "ETag", "etag", "generation", "mtime")
_VERSION += ("LastModified", "Last-Modified")


class RemoteFile(Connection, Source):
    features = StorageFeatures(grows=False, slow_requests=True)

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self._closed = False
        self._version = self._look()
        self._size: int = self._version["size"]
        if self._system is not self._origin:
            self._update_cache()
        self._ends, tail = Ranges(self.name, {}), max(0, self._size - TAIL_BYTES)
        tail = tail if tail > HEAD_BYTES else 0
        self._ends = self.fetch([(0, min(tail, HEAD_BYTES)), (tail, self._size - tail)])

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
        """Fetch the file's last bytes, bypassing any cache; None if the server has no ranges."""

        def get() -> bytes | None:
            try:
                return self._get(self._origin, max(0, self._size - _ENDING_BYTES), self._size)
            except NoRangesError:
                return None

        return self._patiently("read its end", get)

    def _look(self) -> dict[str, Any]:
        def look() -> Any:
            self._origin.invalidate_cache(self._key)
            if not HTTP.match(self._url):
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
        return fetch(self, ranges, self.is_parallel)

    def _request(self, start: int, stop: int) -> bytes:
        return self._patiently(f"read byte {start}", lambda: self._get(self._system, start, stop))

    def _get(self, system: Any, start: int, stop: int) -> bytes:
        data = bytes(system.cat_file(self._key, start=start, end=stop))
        if len(data) < stop - start:
            raise ConnectionError(
                f"expected {stop - start} bytes, got {len(data)}; was it replaced?"
            )
        if len(data) > stop - start:
            raise NoRangesError
        return data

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
