"""Reading a sparse chunk of codec 5 with NumPy. docs/format.md names its parts."""

import numpy as np

from trajstore._formats.codec.reference.planes import Bits

_BANDS, _FULLEST_BAND = 3, 16
_MALFORMED = "its changes are malformed"


def decode(data: memoryview, base: np.ndarray, out: np.ndarray, fraction_bits: int) -> None:
    """Fill `out` with the words of `base`, and change those that the chunk lists."""
    reader, padding = _ListReader(data), np.uint32(32 - 8 * base.itemsize)
    shift, ends = reader.number(31), [0]
    top = 2 ** (8 * base.itemsize - 1 - fraction_bits) - 1
    for _ in range(_BANDS - 1):
        ends.append(ends[-1] + reader.number(top - ends[-1]))
    magnitudes = base & (np.iinfo(base.dtype).max >> 1)
    small = np.flatnonzero(magnitudes < ends[-1] << fraction_bits)
    exponents = magnitudes[small] >> fraction_bits
    out[:] = base
    for band in range(_BANDS):
        is_last = band == _BANDS - 1
        count = reader.number(base.size // _FULLEST_BAND if is_last or ends[-1] else 0)
        if not count:
            continue
        if is_last:
            places = reader.ascending(count, base.size)
        else:
            members = small[(ends[band] <= exponents) & (exponents < ends[band + 1])]
            places = members[reader.ascending(count, members.size)]
        moves = 1 - 2 * reader.bits(count).astype(np.int64)
        far = reader.ascending(reader.number(count), count)
        moves[far] *= reader.numbers(far.size) + 2
        words = (out[places].astype(np.uint32) << padding) + (moves << shift).astype(np.uint32)
        out[places] = words >> padding


class _ListReader(Bits):
    def __init__(self, data: memoryview) -> None:
        super().__init__(data)
        self._bits = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")
        self._ones = np.flatnonzero(self._bits)

    def bits(self, count: int) -> np.ndarray:
        start, self._at = self._at, self._at + count
        if self._at > self._bits.size:
            raise ValueError(_MALFORMED)
        return self._bits[start : self._at]

    def numbers(self, count: int) -> np.ndarray:
        if not count:
            return np.zeros(0, np.int64)
        low_bits, is_wide = self.number(30), self.number(1)
        ones = self._ones[self._ones.searchsorted(self._at) :][:count]
        if ones.size < count:
            raise ValueError(_MALFORMED)
        zeros, self._at = np.diff(ones, prepend=self._at - 1) - 1, int(ones[-1]) + 1
        widths = low_bits + zeros * is_wide
        if widths.max() > 31:
            raise ValueError(_MALFORMED)
        ends = widths.cumsum()
        bits = self.bits(int(ends[-1])).astype(np.int64)
        weighted = bits << (np.arange(bits.size) - np.repeat(ends - widths, widths))
        sums = np.concatenate([[0], weighted.cumsum()])
        high = (1 << zeros) - 1 if is_wide else zeros
        numbers: np.ndarray = (high << low_bits) + sums[ends] - sums[ends - widths]
        if numbers.max() >> 31:
            raise ValueError(_MALFORMED)
        return numbers

    def ascending(self, count: int, limit: int) -> np.ndarray:
        """Read a list of gaps, and return the numbers below `limit` that they lie between."""
        numbers = (self.numbers(count) + 1).cumsum() - 1
        if count and numbers[-1] >= limit:
            raise ValueError(_MALFORMED)
        return numbers
