"""Taking tensors from one frame to another where they lie, with no second copy of them.

A tensor is trusted to hold what was last put there. If it does not, the result fails its digest,
and is then decoded from its keyframe.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trajstore._base import limits, on_disk
from trajstore._base.types import Schema
from trajstore._formats.checked import Fault
from trajstore._formats.codec import survey
from trajstore._formats.codec.reference import trends
from trajstore._formats.packed.frames.decoder import Decoder
from trajstore._formats.packed.frames.plans import Request, fault_at, make_plan
from trajstore._formats.packed.frames.tables import IN_BASE, Key, RecordPlace, Table, Tables
from trajstore._formats.protocol import Patched
from trajstore._storage.protocol import Readable

_PIECE_BYTES, _FETCH_BYTES = 4 << 20, 32 << 20
_SMALL_BYTES = 64 << 10
_MOST_IDLE_STEPS = 8


def plan_memory(table: Table, schema: Schema, tensors: Sequence[Patched], room: int) -> None:
    """Give memory for the frame before to those tensors whose steps stand on two frames.

    One that gets none is decoded from its keyframe whenever a step does.
    """
    counts, bounds = table.records["base_count"].tolist(), table.records["bound"].tolist()
    for one in tensors:
        spec, size = schema.tensors[one.slot], one.data.size
        slot = one.slot if spec.alias_of is None else spec.alias_of
        has_two = slot < len(counts) and counts[slot] == 2
        one.idle_steps = 0 if has_two or size <= _SMALL_BYTES else one.idle_steps + 1
        if one.idle_steps and (one.earlier is None or one.idle_steps > _MOST_IDLE_STEPS):
            one.earlier = None
            continue
        # An exact step of such floats uses only the trend, which is always worth its little room.
        holds_trend = spec.dtype in ("bfloat16", "float16") and not any(bounds[slot : slot + 1])
        size = -(-size // trends.TREND_SHARE) if holds_trend else size
        if not holds_trend and size > room:
            one.earlier = None
        elif one.earlier is None or one.earlier.size != size:
            one.earlier, one.earlier_digest = np.empty(size, np.uint8), 0
        one.holds_trend, room = holds_trend, room - size * (one.earlier is not None)


class _Piece(NamedTuple):
    tensor: Patched
    request: Request
    chain: list[RecordPlace]  # the records to decode, newest first
    held: tuple[Key, ...]  # the bases under them that the tensor has: itself, and its `earlier`


class Patcher:
    """Patches tensors in Python, a piece at a time, from any source and with any codec."""

    def __init__(self, tables: Tables, decoder: Decoder) -> None:
        self._tables, self._decoder = tables, decoder

    def patch(self, pairs: Sequence[tuple[Patched, Request]]) -> None:
        for _, request in self._try(self._try(pairs, is_last_try=False), is_last_try=True):
            raise fault_at(
                self._tables, request.place, "the decoded values do not match their digest"
            )

    def _try(
        self, pairs: Sequence[tuple[Patched, Request]], *, is_last_try: bool
    ) -> list[tuple[Patched, Request]]:
        """Return the tensors that have come out wrong."""
        changed = [(one, asked) for one, asked in pairs if one.digest != asked.place.record.digest]
        pieces = [piece for pair in changed for piece in self._pieces(*pair)]
        for one, _ in changed:
            one.digest = one.earlier_digest = 0
        for source, piece in self._fetched(pieces):
            try:
                self._decode(source, piece)
            except Fault:  # a wrong base makes sound chunks look malformed
                if is_last_try or not piece.held:
                    raise
        digests = survey.digests([one.data for one, _ in pairs])
        for (one, request), digest in zip(pairs, digests, strict=True):
            is_right = digest == request.place.record.digest
            if is_right and not one.digest and request.place.base_keys:
                one.earlier_digest = self._tables.bases(request.place)[0].record.digest
            one.digest = digest * is_right
        return [pair for pair in pairs if not pair[0].digest]

    def _pieces(self, tensor: Patched, request: Request) -> Iterator[_Piece]:
        chain, held, record = [request.place], tuple[Key, ...](), request.place.record
        while (bases := self._tables.bases(chain[-1])) and len(chain) <= limits.CHAIN:
            has = tensor.digest, tensor.earlier_digest * (tensor.earlier is not None)
            if tuple(one.record.digest for one in bases) == has[: len(bases)]:
                held = chain[-1].base_keys
                break
            chain.append(bases[0])
        chain = [one for one in chain if one.record.codec != IN_BASE]
        for start, stop in on_disk.spans(record.chunk_count, record.chunk_bytes, _PIECE_BYTES):
            yield _Piece(tensor, request._replace(chunks=range(start, stop)), chain, held)

    def _fetched(self, pieces: Sequence[_Piece]) -> Iterator[tuple[Readable, _Piece]]:
        """Yield each piece with a source that has its chunks, for which many share a request."""
        ranges = [
            [one.chunk(number)[:2] for one in piece.chain for number in piece.request.chunks or ()]
            for piece in (pieces if self._tables.source.features.slow_requests else ())
        ] or [[]] * len(pieces)
        sizes = [sum(length for _, length in some) for some in ranges]
        for batch in on_disk.batches(sizes, _FETCH_BYTES):
            source = self._tables.source.fetch([one for at in batch for one in ranges[at]])
            yield from ((source, pieces[at]) for at in batch)

    def _decode(self, source: Readable, piece: _Piece) -> None:
        tensor, request = piece.tensor, piece.request
        assert request.chunks
        size, share = (
            request.place.record.chunk_bytes,
            trends.TREND_SHARE if tensor.holds_trend else 1,
        )
        start, stop = request.chunks.start * size, request.chunks.stop * size
        own, earlier = tensor.data[start:stop], tensor.earlier
        earlier = None if earlier is None else earlier[start // share : stop // share]
        known = dict(zip(piece.held, (own,), strict=False))
        if len(piece.held) == 2 and earlier is not None:
            known[piece.held[1]] = trends.unpack(earlier, own) if tensor.holds_trend else earlier
        plan = make_plan(self._tables, request, known)
        self._decoder.decode(
            source, [(plan, number) for number in plan.chunks] if plan.places else []
        )
        values, *before = (plan.arrays[key] for key in plan.kept)
        if before and earlier is not None:
            earlier[:] = trends.pack(values, before[0]) if tensor.holds_trend else before[0]
        own[:] = values
