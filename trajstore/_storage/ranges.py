"""Fetching many ranges of a slow source at once."""

import bisect
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

from trajstore._storage.protocol import Source

_REQUEST_BYTES = 8 << 20
_AT_ONCE = 8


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


def fetch(source: Source, ranges: Iterable[tuple[int, int]], in_parallel: bool) -> Ranges:
    """Fetch (offset, length) ranges, merging those that touch, and in parallel if asked."""
    size = source.size()
    runs: list[tuple[int, int]] = []
    for offset, length in sorted(set(ranges)):
        if (stop := min(offset + length, size)) <= offset:
            continue
        start, end = runs[-1] if runs else (-1, -1)
        if offset < end or (offset == end and stop - start <= _REQUEST_BYTES):
            offset, stop = start, max(stop, runs.pop()[1])
        runs.append((offset, stop))
    starts, lengths = [start for start, _ in runs], [stop - start for start, stop in runs]
    if in_parallel and len(runs) > 1:
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            parts = list(pool.map(source.read, starts, lengths))
    else:
        parts = list(map(source.read, starts, lengths))
    return Ranges(source.name, dict(zip(starts, parts, strict=True)))
