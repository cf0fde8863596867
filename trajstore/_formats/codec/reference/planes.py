"""Codec 5's entropy coding, read with NumPy. docs/format.md names its parts."""

import numpy as np

from trajstore._formats.codec.reference.trends import Trend

ZERO_GUESS = 0x4000  # in place of an exponent
_SLOTS, _LEAST_STATE = 2048, 1 << 16
_MOST_SCALE, _MOST_BASE, _MOST_TABLES = 127, 8192, 32
_MALFORMED = "a plane's header is malformed"
TOO_SHORT = "the chunk ends too early"
UNFINISHED = "its stream does not end with its elements"


class Bits:
    def __init__(self, data: memoryview) -> None:
        self._data, self._at = data, 0

    def number(self, most: int) -> int:
        byte = self._at >> 3
        ahead = int.from_bytes(self._data[byte : byte + 8], "little") >> (self._at & 7) | 1 << 60
        zeros = (ahead & -ahead).bit_length() - 1
        value = (ahead >> zeros + 1 & (1 << zeros) - 1) + (1 << zeros) - 1
        self._at += 2 * zeros + 1
        if value > most or self._at > 8 * len(self._data):
            raise ValueError(_MALFORMED)
        return value

    def signed(self, most: int) -> int:
        value = self.number(2 * most)
        return value >> 1 ^ -(value & 1)

    def rest(self) -> memoryview:
        return self._data[-(-self._at // 8) :]


def read(
    data: memoryview, exponents: np.ndarray, trend: Trend | None = None
) -> tuple[np.ndarray, memoryview]:
    """Decode one plane, and return each element's change and the bytes after the plane.

    `exponents` has twice the exponent of each element's guess.
    """
    header, count = Bits(data), exponents.size
    shift = header.number(31)
    tables, plain, table_count = _contexts(header, exponents)
    if trend:
        tables, table_count = tables + table_count * trend.has_moved, 2 * table_count
    if table_count > _MOST_TABLES:
        raise ValueError(_MALFORMED)
    slots = np.concatenate([_table(header) for _ in range(table_count)], axis=1)
    lanes = 1 << header.number(6)
    end = 4 * lanes + 2 * header.number(3 * count)
    if len(data := header.rest()) < end:
        raise ValueError(_MALFORMED)
    stream = _Stream(np.frombuffer(data, "<u4", lanes), np.frombuffer(data[4 * lanes : end], "<u2"))
    symbols, bits, low = stream.decode(slots, tables * _SLOTS, plain)
    token = (symbols >> 2) - 1
    size = (np.where(token < 8, token, 2 + (token & 1)) << bits) + 1 + low
    change = (np.where(symbols & 2, -size, size) << shift) + (symbols << 31)
    change = np.where(trend.is_down, -change, change) if trend else change
    return change.astype(np.uint32), data[end:]


def _contexts(header: Bits, exponents: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Return each element's table, each element's number of plain bits, and the table count."""
    by_exponent = header.number(1)
    width = 16 + header.number(2**15 - 16)
    phase, has_rows, has_columns = header.number(width - 1), header.number(1), header.number(1)
    low = header.number(95) - 16
    high = low + header.number(79 - low)
    fold_from = low + header.number(127)
    folds, coarse, most_plain = header.number(63), header.number(7), header.number(30)
    base = header.signed(_MOST_BASE)

    def scales(is_present: int, count: int) -> np.ndarray:
        return np.array([is_present and header.signed(_MOST_SCALE) for _ in range(count)])

    def table_of(levels: np.ndarray) -> np.ndarray:
        return (levels - low - np.clip((levels - fold_from) & ~1, 0, 2 * folds)) >> coarse

    table_count = int(table_of(np.arange(low, high + 1)).max()) + 1
    rows = scales(has_rows, -(-(exponents.size + phase) // width))
    expected = np.add.outer(rows, scales(has_columns, width)).ravel()[phase:][: exponents.size]
    levels = base + expected - (exponents if by_exponent else exponents & ZERO_GUESS)
    levels = levels.clip(low, high)
    return table_of(levels), ((levels - 2) >> 1).clip(0, most_plain), table_count


def _table(header: Bits) -> np.ndarray:
    """Read a table as three rows: each slot's symbol, its frequency, and the slot's rank in it."""
    weights = [0] * 4 * (header.number(64) + 1)
    flips = header.number(1)
    for symbol in range(len(weights)):
        if (flips or not symbol & 1) and (symbol >= 4 or not symbol & 2):
            earlier = weights[symbol - 2] if symbol & 2 else weights[symbol - 4] * (symbol >= 4)
            weights[symbol] = earlier + header.signed(255)
            if not 0 <= weights[symbol] <= 255:
                raise ValueError(_MALFORMED)
    squares = np.array(weights, np.int64) ** 2
    unit = ((_SLOTS - int(np.count_nonzero(squares))) << 20) // max(int(squares.sum()), 1)
    frequencies = (squares > 0) + (squares * unit >> 20)
    frequencies[squares.argmax()] += _SLOTS - frequencies.sum()
    symbols = np.repeat(np.arange(len(weights), dtype=np.int64), frequencies)
    ranks = np.arange(_SLOTS) - (frequencies.cumsum() - frequencies)[symbols]
    return np.stack([symbols, frequencies[symbols], ranks])


class _Stream:
    def __init__(self, states: np.ndarray, words: np.ndarray) -> None:
        self._states, self._words, self._at = states.astype(np.int64), words.astype(np.int64), 0

    def decode(self, slots: np.ndarray, starts: np.ndarray, plain: np.ndarray) -> np.ndarray:
        """Return three rows: each element's symbol, its number of plain bits, and their value."""
        symbols, frequencies, ranks = slots
        token = (symbols >> 2) - 1
        # Far enough below zero that a residual of zero gets no plain bits.
        extra = np.select([token < 0, token < 8], [-31, 0], (token >> 1) - 2)
        clipped = np.concatenate([np.arange(64).clip(0, 31), np.zeros(32, np.int64)])
        found = np.zeros((3, starts.size), np.int64)
        for first in range(0, starts.size, self._states.size):
            group = slice(first, first + self._states.size)
            own = found[:, group]
            states = self._states[: own.shape[1]]
            slot = starts[group] + (states & _SLOTS - 1)
            states[:] = frequencies[slot] * (states >> 11) + ranks[slot]
            self._refill(states)
            own[0], own[1] = symbols[slot], clipped[extra[slot] + plain[group]]
            for skipped in range(0, own[1].max(), 16):
                bits = np.maximum(own[1] - 16, 0) if skipped else np.minimum(own[1], 16)
                own[2] += (states & (1 << bits) - 1) << skipped
                states >>= bits
                self._refill(states)
        if self._at < self._words.size or (self._states != _LEAST_STATE).any():
            raise ValueError(UNFINISHED)
        return found

    def _refill(self, states: np.ndarray) -> None:
        (lanes,) = (states < _LEAST_STATE).nonzero()
        start, self._at = self._at, self._at + lanes.size
        if self._at > self._words.size:
            raise ValueError(TOO_SHORT)
        states[lanes] = states[lanes] << 16 | self._words[start : self._at]
