"""Blocks of metrics that were logged between frames, as rows of the index."""

import base64
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trajstore._formats import checked

# A NaN that no arithmetic makes, so that a gap differs from a NaN that was logged.
_GAP = 0x7FF8_0000_0000_0001
_COUNTS = 4  # the columns before the metrics
_VALUES_IN_A_BLOCK, _MOST_VALUES = 4096, 1 << 20


class Entry(NamedTuple):
    """What was logged at one moment."""

    progress: int | None  # the count that a frame's label would have
    step: int | None
    epoch: int | None
    time: float | None
    metrics: Mapping[str, float]


class Block(NamedTuple):
    after: str | None  # the id of the frame that the entries follow
    fit: int | None
    attempt: str  # another for each start or resume of a fit
    entries: Sequence[Entry]


def rows_of(block: Block) -> Iterator[dict[str, Any]]:
    """Yield a block as one row of the index, or as several if it is long."""
    start, names = 0, dict[str, None]()
    for at, entry in enumerate(block.entries):
        wider = names | dict.fromkeys(entry.metrics)
        if at > start and (at + 1 - start) * (_COUNTS + len(wider)) > _VALUES_IN_A_BLOCK:
            yield _row(block, block.entries[start:at], list(names))
            start, wider = at, dict.fromkeys(entry.metrics)
        names = wider
    if block.entries:
        yield _row(block, block.entries[start:], list(names))


def _row(block: Block, entries: Sequence[Entry], names: list[str]) -> dict[str, Any]:
    table = np.array([[*one[:_COUNTS], *map(one.metrics.get, names)] for one in entries], object).T
    is_gap = np.equal(table, np.array(None))
    numbers = np.ascontiguousarray(np.where(is_gap, 0, table), "<f8")
    numbers[np.isnan(numbers)] = np.nan
    bits = np.where(is_gap, np.uint64(_GAP), numbers.view("<u8"))
    bits[:, 1:] ^= bits[:, :-1].copy()
    planes = bits.view(np.uint8).reshape(*bits.shape, 8).transpose(0, 2, 1)
    values = base64.b64encode(zlib.compress(planes.tobytes())).decode()
    head = {"after": block.after, "fit": block.fit, "attempt": block.attempt}
    return head | {"names": names, "length": len(entries), "values": values}


def parse(row: Any) -> Block:
    """Take a row apart. One that is malformed raises an error that `checked.parsing` knows."""
    row = checked.fields(row)
    names = [checked.expect(one, str) for one in checked.expect(row["names"], list)]
    width = _COUNTS + len(names)
    length = checked.natural(row["length"], _MOST_VALUES // width)
    try:
        data = zlib.decompressobj().decompress(
            base64.b64decode(row["values"]), 8 * width * length + 1
        )
    except zlib.error as error:
        raise ValueError(error) from None
    planes = np.frombuffer(data, np.uint8).reshape(width, 8, length)
    changes = np.ascontiguousarray(planes.transpose(0, 2, 1)).view("<u8")[..., 0]
    bits = np.bitwise_xor.accumulate(changes, 1)
    entries = []
    for values in np.where(bits == _GAP, np.array(None), bits.view("<f8")).T.tolist():
        progress, step, epoch = (None if one is None else int(one) for one in values[:3])
        metrics = {k: v for k, v in zip(names, values[_COUNTS:], strict=True) if v is not None}
        entries.append(Entry(progress, step, epoch, values[3], metrics))
    after, fit = row["after"], row["fit"]
    return Block(
        None if after is None else checked.expect(after, str),
        None if fit is None else checked.natural(fit),
        checked.expect(row["attempt"], str),
        entries,
    )
