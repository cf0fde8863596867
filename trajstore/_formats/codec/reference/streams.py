"""Entropy coding of a run of bytes, and of a run of integers as byte planes."""

import functools
import struct
import threading
from typing import Any

import numpy as np
import zstandard

_RAW, _FILL, _ZSTD, _SPARSE = range(4)
_U32 = struct.Struct("<I")
_MAX_SPARSE_DEPTH = 2
# zstd's own header outweighs what it can save on less.
_MIN_ZSTD_BYTES = 48
# Adding this to every byte of a signed number makes its leading bytes 0x80, whatever its sign.
_BIAS = 0x80


class _Coders(threading.local):
    def __init__(self) -> None:
        # Byte planes have no repeats worth finding, so this is as close to plain Huffman coding as
        # zstd gets: both faster and smaller here than level 1.
        huffman = zstandard.ZstdCompressionParameters(
            strategy=zstandard.STRATEGY_FAST,
            min_match=7,
            hash_log=6,
            chain_log=6,
            search_log=1,
            window_log=17,
            target_length=0,
            write_content_size=1,
        )
        self.huffman = zstandard.ZstdCompressor(compression_params=huffman)
        self.general = zstandard.ZstdCompressor(level=3, write_checksum=True)
        self.decompressor = zstandard.ZstdDecompressor()


_coders = _Coders()


def compress(data: bytes) -> bytes:
    return _coders.general.compress(data)


def decompress(data: bytes | memoryview, size: int) -> bytes:
    try:
        # zstd allocates what the frame claims, so check the claim first.
        if zstandard.frame_content_size(data) == size:
            return _coders.decompressor.decompress(data)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None
    raise ValueError(f"expected a zstd frame of {size} bytes")


class StreamWriter:
    def __init__(self, *head: bytes) -> None:
        self._parts: list[bytes | memoryview] = [*head]

    def getvalue(self) -> bytes:
        return b"".join(self._parts)

    def raw(self, data: np.ndarray) -> None:
        self._parts.append(data.data)

    def stream(self, data: np.ndarray, usual: int = 0, depth: int = 0) -> None:
        """Add a run of bytes, most of which may be `usual`."""
        if data.size >= _MIN_ZSTD_BYTES:
            unusual = data != usual
            count = np.count_nonzero(unusual)
            if count == 0:
                self._parts.append(bytes((_FILL, usual)))
                return
            # Huffman coding spends a whole bit on each usual byte; a packed mask does not.
            if 2 * count < data.size and data.size >= 512 and depth < _MAX_SPARSE_DEPTH:
                self._parts.append(bytes((_SPARSE, usual)))
                self.stream(data.take(self.mask(unusual, depth + 1)), usual, _MAX_SPARSE_DEPTH)
                return
            packed = _coders.huffman.compress(data.data)
            if len(packed) + _U32.size < 0.99 * data.size:
                self._parts += (bytes((_ZSTD,)), _U32.pack(len(packed)), packed)
                return
        self._parts += (bytes((_RAW,)), data.data)

    def mask(self, marked: np.ndarray, depth: int = 0) -> np.ndarray:
        """Add one bit for each element, and return the positions of those that are set."""
        self.stream(np.packbits(marked), 0, depth)
        return marked.nonzero()[0]

    def planes(self, words: np.ndarray, usual: int = 0) -> None:
        """Add unsigned integers: every lowest byte, then every next byte, and so on."""
        for plane in range(words.itemsize):
            # A narrowing cast is vectorized, where a copy of every n-th byte is not.
            self.stream(
                (words >> words.dtype.type(8 * plane) if plane else words).astype(np.uint8), usual
            )

    def residuals(self, words: np.ndarray) -> None:
        """Add integers that lie near zero, modulo their width. Overwrites `words`."""
        sample = words[::61]
        masked = words.itemsize > 1 and int(np.count_nonzero(sample)) < 0.6 * sample.size
        self._parts.append(bytes((masked,)))
        if masked:
            words = words.take(self.mask(words != 0))
        words += _repeated(_BIAS, words.itemsize)
        self.planes(words, _BIAS)


class Reader:
    """Reads what `StreamWriter` wrote, and raises ValueError on anything it cannot have written."""

    def __init__(self, data: bytes | memoryview) -> None:
        self._data = memoryview(data)
        self._at = 0

    def take(self, count: int) -> memoryview:
        part = self._data[self._at : self._at + count]
        if len(part) != count:
            raise ValueError("the chunk ends too early")
        self._at += count
        return part

    def byte(self) -> int:
        if self._at >= len(self._data):
            raise ValueError("the chunk ends too early")
        self._at += 1
        return self._data[self._at - 1]

    def stream(self, count: int, depth: int = 0) -> np.ndarray:
        mode = self.byte()
        if mode == _RAW:
            return np.frombuffer(self.take(count), np.uint8)
        if mode == _FILL:
            return np.full(count, self.byte(), np.uint8)
        if mode == _ZSTD:
            (length,) = _U32.unpack(self.take(_U32.size))
            return np.frombuffer(decompress(self.take(length), count), np.uint8)
        if mode == _SPARSE and depth < _MAX_SPARSE_DEPTH:
            data = np.full(count, self.byte(), np.uint8)
            positions = self.mask(count, depth + 1)
            data[positions] = self.stream(positions.size, _MAX_SPARSE_DEPTH)
            return data
        raise ValueError(f"unknown stream mode {mode}")

    def mask(self, count: int, depth: int = 0) -> np.ndarray:
        bits = self.stream((count + 7) // 8, depth)
        return np.unpackbits(bits, count=count).view(np.bool_).nonzero()[0]

    def planes(self, out: np.ndarray, usual: int = 0) -> None:
        width = out.itemsize
        columns = out.view(np.uint8).reshape(out.size, width)
        out[...] = self.stream(out.size)
        if usual and width > 1:
            out |= _repeated(usual, width) - out.dtype.type(usual)
        for plane in range(1, width):
            # Most high planes are `usual` nearly throughout, and that is in place already.
            head = self._data[self._at : self._at + 2]
            if head == bytes((_FILL, usual)):
                self._at += 2
            elif head == bytes((_SPARSE, usual)):
                self._at += 2
                positions = self.mask(out.size, 1)
                columns[:, plane][positions] = self.stream(positions.size, _MAX_SPARSE_DEPTH)
            else:
                columns[:, plane] = self.stream(out.size)

    def residuals(self, out: np.ndarray, onto: np.ndarray | None = None) -> None:
        """Fill `out` with the residuals, plus `onto` if it is given."""
        positions = self.mask(out.size) if self.byte() else None
        words = out if positions is None else np.empty(positions.size, out.dtype)
        self.planes(words, _BIAS)
        words -= _repeated(_BIAS, out.itemsize)
        if onto is not None:
            words += onto if positions is None else onto.take(positions)
        if positions is not None:
            out[...] = 0 if onto is None else onto
            out[positions] = words


@functools.cache
def _repeated(byte: int, width: int) -> Any:
    return np.frombuffer(bytes((byte,)) * width, f"u{width}")[0]
