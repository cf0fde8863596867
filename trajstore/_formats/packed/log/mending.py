"""A source that mends damaged bytes in memory, once a reader finds that they fail a check."""

import bisect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from trajstore._base import text
from trajstore._formats.packed.log import commits, parity
from trajstore._formats.packed.log.commits import Trailer
from trajstore._formats.packed.log.parity import Stripe
from trajstore._storage.protocol import Readable, Source

_WINDOW = 4 << 20
_FETCHED_BYTES = 32 << 20  # at once, of the lanes that are being mended
_NARROW = 128 << 10  # a request costs more than so many bytes
_Checked = tuple[Stripe, np.ndarray]  # with its blocks' checksums


class MendingSource(Source):
    def __init__(self, source: Source, *, warn: bool = True) -> None:
        self.name, self.features, self._source = source.name, source.features, source
        self._warn = warn
        self._stripes: dict[int, _Checked] = {}  # by their trailers' offsets
        self._hopeless: set[int] = set()  # the offsets of blocks that parity cannot mend
        self.mended: list[tuple[int, bytes]] = []  # blocks, in order; replaced whole

    def size(self) -> int:
        return self._source.size()

    def fetch(self, ranges: Iterable[tuple[int, int]]) -> Readable:
        return self._source.fetch(ranges)

    def descriptor(self) -> int | None:
        return self._source.descriptor()

    def is_at(self, path: str) -> bool:
        return self._source.is_at(path)

    def is_stale(self) -> bool:
        return self._source.is_stale()

    def update(self) -> None:
        self._source.update()

    def close(self) -> None:
        self._source.close()

    def read_unmended(self, offset: int, length: int) -> bytes:
        return self._source.read(offset, length)

    def read(self, offset: int, length: int) -> bytes:
        data = self._source.read(offset, length)
        if not self.mended or not (blocks := self._mended_in(offset, offset + len(data))):
            return data
        right = bytearray(data)
        for at, block in blocks:
            part = block[max(0, offset - at) : offset + len(data) - at]
            right[max(0, at - offset) : max(0, at - offset) + len(part)] = part
        return bytes(right)

    def _mended_in(self, start: int, stop: int) -> list[tuple[int, bytes]]:
        mended = self.mended
        first = bisect.bisect_right(mended, start, key=lambda one: one[0] + len(one[1]))
        return mended[first : bisect.bisect_left(mended, stop, key=lambda one: one[0])]

    def mend(self, offset: int, length: int) -> bool:
        if found := self._stripe_over(offset):
            self._mend_blocks(*found, offset, offset + length)
        if not self._mended_in(offset, offset + length):
            return False
        if self._warn:
            self._warn = False
            text.warn(
                f"{self.name}: the bytes near {offset} are damaged, and were mended in memory from "
                f"its parity. 'trajstore recover {self.name} OUT.tar' writes a clean copy."
            )
        return True

    def mend_all(self, advance: Callable[[int], None], start: int = 0) -> None:
        """Check and mend the stripes from `start` on. `advance` gets the bytes checked."""
        done: set[int] = set()
        while True:
            known = len(self.mended)
            for trailer in self._trailers(start):
                is_new = trailer.parity and trailer.offset not in done
                if is_new and (found := parity.read_stripe(self, trailer)):
                    done.add(trailer.offset)
                    self._mend_blocks(*found, found[0].start, found[0].end)
                    advance(found[0].end - found[0].start)
            if len(self.mended) == known:  # else a mended block may hold another stripe's trailer
                return

    def _stripe_over(self, offset: int) -> _Checked | None:
        """Return the stripe that covers an offset, with its blocks' checksums, or None.

        Its parity is the next in the file, unless a commit on the way says that none is owed.
        """
        for found in list(self._stripes.values()):
            if found[0].start <= offset < found[0].end:
                return found
        for trailer in self._trailers(offset):
            if not trailer.parity:
                if offset < trailer.end - trailer.owed:
                    return None
            elif (checked := parity.read_stripe(self, trailer)) and offset < checked[0].end:
                self._stripes[trailer.offset] = checked
                return checked if checked[0].start <= offset else None
        return None

    def _trailers(self, start: int) -> Iterator[Trailer]:
        """Yield the trailers from `start` on, except torn parity that the next commit skips."""
        held = None
        for at, trailer in commits.find_trailers(self, start, self.size()):
            if at == trailer.offset:
                if held and trailer.previous >= held.offset:
                    yield held
                if not (held := trailer if trailer.parity else None):
                    yield trailer
        if held:
            yield held

    def _mend_blocks(self, stripe: Stripe, sums: np.ndarray, start: int, stop: int) -> None:
        bad, width = list(self._bad_blocks(stripe, sums, start, stop)), stripe.block * stripe.lanes
        # Parity gives back one block of a lane. A lost segment takes many, so none is tried.
        per_lane = Counter(at % width for at in bad)
        todo = [at for at in bad if per_lane[at % width] == 1 and at not in self._hopeless]
        step = max(_FETCHED_BYTES * stripe.lanes // (stripe.end - stripe.start), 1)
        for first in range(0, len(todo), step):
            for at, block in self._from_their_lanes(stripe, todo[first : first + step]):
                if parity.block_checksum(block) == sums[(at - stripe.start) // stripe.block]:
                    self.mended = sorted({*self.mended, (at, block)})
                else:
                    self._hopeless.add(at)

    def _bad_blocks(self, stripe: Stripe, sums: np.ndarray, start: int, stop: int) -> Iterator[int]:
        start, stop = start - (start - stripe.start) % stripe.block, min(stop, stripe.end)
        for window in range(start, stop, _WINDOW):
            blocks = range(window, min(stop, window + _WINDOW), stripe.block)
            data = memoryview(
                self.read(window, min(blocks[-1] + stripe.block, stripe.end) - window)
            )
            for at in blocks:
                expected = sums[(at - stripe.start) // stripe.block]
                if parity.block_checksum(data[at - window :][: stripe.block]) != expected:
                    yield at

    def _from_their_lanes(self, stripe: Stripe, offsets: list[int]) -> Iterator[tuple[int, bytes]]:
        """Yield each of these blocks as the other blocks of its lane give it."""
        others = {
            offset: [(at, min(stripe.block, stripe.end - at)) for at in lane if at != offset]
            for offset in offsets
            for lane in [stripe.blocks[stripe.blocks.index(offset) % stripe.lanes :: stripe.lanes]]
        }
        wanted = [one for ranges in others.values() for one in ranges]
        if stripe.block * stripe.lanes <= _NARROW:
            wanted = [(stripe.start, stripe.end - stripe.start)]
        fetched = self._source.fetch(wanted)
        for offset, ranges in others.items():
            total = np.zeros(stripe.block, np.uint8)
            for data in (fetched.read(*one) for one in ranges):
                total[: len(data)] ^= np.frombuffer(data, np.uint8)
            yield offset, total[: stripe.end - offset].tobytes()
