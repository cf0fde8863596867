"""Decoding many tensors in one call of the kernel. It says only what it did not manage."""

from typing import Any

from trajstore._codec import native
from trajstore._codec.kinds import CHUNK_BYTES, MODELLED, kind_of
from trajstore._formats.packed.frames.plans import Part, Plan
from trajstore._storage.protocol import Readable

_Stretch = tuple[int, int, bytes]


def decode(source: Readable, parts: list[Part], thread_count: int) -> list[Part]:
    """Returns the parts that are left: of other codecs, or with a chunk that fails its checks."""
    if not native.kernel:
        return parts
    left, suited = [], []
    for part in parts:
        if stretches := _stretches(*part):
            suited.append((part, stretches))
        else:
            left.append(part)
    chains: list[tuple[Any, ...]] = []
    for (plan, chunks), stretches in suited:
        size, arrays = plan.part(chunks)
        steps = [
            (source.read(offset, length), offset, listed, len(one.base_keys), arrays.get(one.key))
            for one, (offset, length, listed) in zip(plan.places, stretches, strict=True)
        ]
        last, before, *_ = *map(arrays.get, plan.places[0].base_keys), None, None
        chains.append((kind_of(plan.request.dtype), size, last, before, steps))
    decoded, at = native.kernel.decode(chains, thread_count), 0
    for part, _ in suited if 0 in decoded else ():
        if 0 in decoded[at : at + len(part[1])]:
            left.append(part)
        at += len(part[1])
    return left


def _stretches(plan: Plan, chunks: range) -> list[_Stretch] | None:
    """Where each step's chunks lie; None unless each step stands on those just before it."""
    record = plan.request.place.record
    if kind_of(plan.request.dtype) is None or record.chunk_bytes != CHUNK_BYTES or not plan.places:
        return None
    found, recent = [], plan.places[0].base_keys
    for _, _, key, base_keys, record, listed in plan.places:
        if record.codec != MODELLED or base_keys != recent[: len(base_keys)]:
            return None
        if not (stretch := listed.stretch(record.first_chunk + chunks.start, len(chunks))):
            return None
        found.append(stretch)
        recent = (key, *recent[:1])
    return found
