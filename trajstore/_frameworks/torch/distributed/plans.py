"""Choosing, for each piece of each tensor, one of the ranks that hold it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from trajstore._base import boxes, dtypes, text
from trajstore._base.boxes import Box
from trajstore._base.types import STATE
from trajstore._formats.sharded.layouts import Cut
from trajstore.errors import UsageError

Key = tuple[str, str]  # a tensor's role and key
_ALIKE = "Every rank must append the same source, with DTensors for what is sharded."


class LocalPiece(NamedTuple):
    """What one rank has of one tensor."""

    role: str
    key: str
    dtype: str
    shape: Sequence[int]
    box: Any  # its start and its shape


def choose(title: str, ranks: list[list[LocalPiece]]) -> dict[Key, Cut]:
    """Choose a rank to write each piece: of those that hold it, the least loaded.

    Weights and state are spread apart, so that weights stay where they are when state appears.
    """
    _check_and_sort_alike(title, ranks)
    loads = {is_state: [0] * len(ranks) for is_state in (False, True)}
    cuts, sound = {}, set()
    for same in zip(*ranks, strict=True):
        first, holders = same[0], defaultdict(list)
        for rank, one in enumerate(same):
            if (box := Box(*map(tuple, one.box))).size:
                holders[box].append(rank)
        if (kind := (tuple(first.shape), *holders)) not in sound:
            if not boxes.fill_exactly(list(holders), first.shape):
                raise UsageError(
                    f"{title}: the ranks' pieces of {first.key!r} do not make up its shape "
                    f"{tuple(first.shape)}. Give `sharded` a group with all the ranks that hold it."
                )
            sound.add(kind)
        load, cut = loads[first.role == STATE], []
        for box, able in holders.items():
            cut.append((rank := min(able, key=load.__getitem__), box))
            load[rank] += dtypes.byte_size(first.dtype, box.shape)
        cuts[first.role, first.key] = tuple(cut)
    return cuts


def _check_and_sort_alike(title: str, ranks: list[list[LocalPiece]]) -> None:
    """Raise unless all ranks have the same tensors, and sort each rank's in rank 0's order."""

    def kinds(own: list[LocalPiece]) -> dict[Key, str]:
        return {(one.role, one.key): f"{one.dtype} {tuple(one.shape)}" for one in own}

    first = kinds(ranks[0])
    order = {key: at for at, key in enumerate(first)}
    for rank, own in enumerate(ranks):
        if (found := kinds(own)) != first:
            odd = [key for key in first | found if first.get(key) != found.get(key)]
            ours, theirs = (side.get(odd[0], "absent") for side in (first, found))
            raise UsageError(
                f"{title}: ranks 0 and {rank} differ in {text.listing(key for _, key in odd)}: the "
                f"first is {ours} on one, and {theirs} on the other. {_ALIKE}"
            )
        own.sort(key=lambda one: order[one.role, one.key])
