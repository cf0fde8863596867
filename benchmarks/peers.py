"""ZipNN, used as its documentation says: a whole frame as one buffer."""

from typing import Any

from benchmarks.common import Frames


class ZipNN:
    def __init__(self, frames: Frames, *, delta: bool, threads: int = 0) -> None:
        import zipnn

        self.buffers = [b"".join(array.tobytes() for array in one.values()) for one in frames]
        options = {"bytearray_dtype": next(iter(frames[0].values())).dtype.name, "threads": threads}
        self._alone = zipnn.ZipNN(**options)
        self._delta: Any = zipnn.ZipNN(delta_compressed_type="byte", **options) if delta else None
        self._packed: list[bytes] = []

    def encode(self) -> int:
        """Returns the bytes that it takes."""
        self._packed, previous = [], None
        for buffer in self.buffers:
            if self._delta and previous:
                self._packed.append(self._delta.compress(buffer, delta_second_data=previous))
            else:
                # It reorders the bits of its input in place.
                self._packed.append(self._alone.compress(bytes(bytearray(buffer))))
            previous = buffer
        return sum(map(len, self._packed))

    def decode(self) -> bytes:
        """Returns the last frame."""
        previous = b""
        for packed in self._packed:
            if self._delta and previous:
                previous = self._delta.decompress(packed, delta_second_data=previous)
            else:
                previous = self._alone.decompress(packed)
        return previous
