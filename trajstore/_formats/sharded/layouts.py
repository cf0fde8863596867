"""Which rank has which piece of each tensor."""

import functools
import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from trajstore._base import boxes, dtypes
from trajstore._base.boxes import Box
from trajstore._base.cached import cached
from trajstore._base.types import Schema, TensorSpec
from trajstore._formats import checked, frame_json

Cut = tuple[tuple[int, Box], ...]  # a tensor's pieces, each with its rank


@dataclass(frozen=True, eq=False)
class ShardLayout:
    specs: tuple[TensorSpec, ...]
    cuts: tuple[Cut, ...]  # many tensors are cut alike
    numbers: tuple[int | None, ...]  # of each tensor's cut; None if it is tied, or rank 0 has it

    def cut(self, slot: int) -> Cut:
        if (number := self.numbers[slot]) is None:
            return ((0, Box.whole(self.specs[slot].shape)),)
        return self.cuts[number]

    @cached
    def slots_by_rank(self) -> dict[int, np.ndarray]:
        found = defaultdict(list)
        for slot, spec in enumerate(self.specs):
            for rank, _ in self.cut(slot) if spec.alias_of is None else ():
                found[rank].append(slot)
        return {rank: np.array(slots) for rank, slots in found.items()}

    @cached
    def stored(self) -> bytes:
        tensors = frame_json.schema_json(Schema(self.specs))["tensors"]
        cuts = [[[rank, *box] for rank, box in cut] for cut in self.cuts]
        return checked.dump({"tensors": tensors, "cuts": cuts, "numbers": self.numbers})


@functools.lru_cache(maxsize=8)
def parse(stored: bytes) -> ShardLayout:
    """Parse a stored layout. Call it within `checked.parsing`, which reports a malformed one."""
    specs = frame_json.parse_schema(fields := checked.fields(json.loads(stored))).tensors
    cuts = tuple(
        tuple((checked.natural(rank), Box(*map(_naturals, box))) for rank, *box in cut)
        for cut in fields["cuts"]
    )
    numbers = tuple(None if n is None else checked.natural(n) for n in fields["numbers"])
    pairs = zip(numbers, specs, strict=True)
    for number, shape, dtype in {(n, one.shape, one.dtype) for n, one in pairs if n is not None}:
        if not (
            dtypes.is_number(dtype) and boxes.fill_exactly([b for _, b in cuts[number]], shape)
        ):
            raise ValueError(f"its pieces do not make a tensor of shape {shape}")
    return ShardLayout(specs, cuts, numbers)


def _naturals(stored: Any) -> tuple[int, ...]:
    return tuple(map(checked.natural, stored))
