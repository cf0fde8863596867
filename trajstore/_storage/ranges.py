"""Fetching many ranges of a slow source at once."""

import bisect
from collections.abc import Iterable, Mapping

from trajstore._base import threads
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
    parts = threads.map_waiting(
        lambda run: source.read(run[0], run[1] - run[0]), runs, _AT_ONCE if in_parallel else 1
    )
    return Ranges(source.name, {start: part for (start, _), part in zip(runs, parts, strict=True)})
