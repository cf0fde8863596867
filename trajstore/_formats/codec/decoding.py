"""Decoding chunks into a frame's tensors, on as many threads as are worth it."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trajstore._base import threads
from trajstore._formats.codec import native
from trajstore._formats.codec.kinds import BOUNDED, LOSSLESS, RAW, kind_of
from trajstore._formats.codec.reference import bounded, lossless, modelled


class ChainLink(NamedTuple):
    key: Hashable  # names the values that it gives
    codec: int
    bases: Sequence[Hashable]
    frees: Sequence[Hashable]  # the bases that no later step needs


class Chain(NamedTuple):
    """One chunk of one tensor, with the same chunk of each earlier frame that it is a delta of."""

    dtype: str
    size: int
    steps: Sequence[ChainLink]  # oldest first
    chunks: Iterable[bytes]  # one a step, each taken only when its turn comes
    values: Mapping[Hashable, np.ndarray]  # bases that are at hand, and results to be filled


class MalformedChunk(Exception):
    """A chunk cannot be decoded. The arguments are the chain, the step's number and the reason."""


def decode_frame(chains: Sequence[Chain]) -> None:
    for _ in threads.ordered_map(_decode_chain, chains, [chain.size for chain in chains]):
        pass


def _decode_chain(chain: Chain) -> None:
    """Decode all of a chain's steps in a row, while the chunk is in the processor's cache."""
    values = dict(chain.values)
    for number, (step, chunk) in enumerate(zip(chain.steps, chain.chunks, strict=True)):
        if (out := values.get(step.key)) is None:
            out = values[step.key] = np.empty(chain.size, np.uint8)
        try:
            decode_chunk(step.codec, chunk, chain.dtype, [values[key] for key in step.bases], out)
        except ValueError as error:
            raise MalformedChunk(chain, number, error) from None
        for key in step.frees:
            values.pop(key, None)


def decode_chunk(
    codec: int, chunk: bytes, dtype: str, bases: Sequence[np.ndarray], out: np.ndarray
) -> None:
    if codec == RAW:
        out.data[:] = chunk
    elif codec == LOSSLESS:
        lossless.decode(chunk, dtype, bases, out)
    elif codec == BOUNDED:
        bounded.decode(chunk, dtype, bases, out)
    elif (kind := kind_of(dtype)) is None:
        raise ValueError(f"codec {codec} is impossible for {dtype}")
    else:
        (native.kernel or modelled).decode_chunk(kind, chunk, out, *bases)
