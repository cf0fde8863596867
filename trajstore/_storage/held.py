"""A small file in segments whose bytes are held in memory, so that it outlives its deletion."""

from trajstore._storage.protocol import Source

_END_MARKER = 1024  # the next segment takes its place


class Held(Source):
    def __init__(self, source: Source) -> None:
        self.name, self.features, self._source = source.name, source.features, source
        self._data = b""
        self._catch_up()

    def _catch_up(self) -> None:
        if (size := self._source.size()) > len(self._data):
            start = max(len(self._data) - _END_MARKER, 0)
            self._data = self._data[:start] + self._source.read(start, size - start)

    def size(self) -> int:
        return len(self._data)

    def read(self, offset: int, length: int) -> bytes:
        return self._data[offset : offset + length]

    def is_at(self, path: str) -> bool:
        return self._source.is_at(path)

    def update(self) -> None:
        self._source.update()
        self._catch_up()

    def close(self) -> None:
        self._source.close()
