"""What each tensor of a new frame stands on. The one place that knows keyframes."""

import contextlib
from collections.abc import Sequence

from trajstore._base.types import TensorSpec
from trajstore._codec.kinds import CHUNK_BYTES, RAW
from trajstore._formats.packed.frames.decoder import lineage
from trajstore._formats.packed.frames.tables import ALIAS, SAME, Place, Table, Tables, TensorRecord
from trajstore.errors import DamageError


def choose_bases(
    tables: Tables,
    previous: Table | None,
    interval: int,
    wanted: Sequence[tuple[TensorSpec, TensorRecord, bool]],
) -> tuple[int, list[tuple[TensorRecord, Place | None]]]:
    """A reference for a tensor that is unchanged, else a delta, else the record as it is.

    Each of `wanted` says whether it would be coded with an error.
    Returns the frame's distance from its keyframe, and each record with that of the frame before.
    """
    if previous is None:
        return 0, [(record, None) for _, record, _ in wanted]
    since_keyframe = previous.since_keyframe + 1 if previous.since_keyframe + 1 < interval else 0
    slots = {
        (lineage(spec), spec.dtype, spec.shape): slot if spec.alias_of is None else spec.alias_of
        for slot, spec in enumerate(tables.schema(previous).tensors)
    }
    chosen: list[tuple[TensorRecord, Place | None]] = []
    for spec, record, is_bounded in wanted:
        old, slot = None, slots.get((lineage(spec), spec.dtype, spec.shape))
        with contextlib.suppress(DamageError):  # old damage must not spread to new frames
            if slot is not None and record.codec != ALIAS:
                old = tables.origin(previous.place(slot))
        if old is None or old.record.size != record.size:
            chosen.append((record, None))
        else:
            chosen.append((_based(record, is_bounded, old, interval if since_keyframe else 0), old))
    return since_keyframe, chosen


def _based(record: TensorRecord, is_bounded: bool, old: Place, most_depth: int) -> TensorRecord:
    known = old.record
    if known.given_digest == record.digest and known.bound <= record.bound:
        bound = known.bound if is_bounded else record.bound
        return known.without_chunks(SAME)._replace(bases=(old.address,), bound=bound)
    if record.codec == RAW or known.depth + 1 >= most_depth or known.chunk_bytes != CHUNK_BYTES:
        return record
    return record._replace(bases=(old.address, *known.bases[:1]), depth=known.depth + 1)
