"""Giving a sharded target only this rank's piece of each stored tensor."""

import contextlib
import sys
from collections.abc import Iterable
from typing import Any

from trajstore._adapters import stateful
from trajstore._adapters.binding import Stateful
from trajstore._adapters.torch import shards
from trajstore._base import dtypes
from trajstore._base.keys import below
from trajstore._base.types import STATE
from trajstore._history.trees import Builder


def take(stored: Builder, slot: int, like: Any) -> Any:
    """From now on `stored` gives that piece, if `like` is a distributed tensor of its shape."""
    spec = stored.specs[slot]
    if not (shards.is_distributed(like) and like.shape == spec.shape):
        return None
    if slot not in stored.stand_ins and dtypes.is_number(spec.dtype):
        stored.stand_ins[slot] = shards.read_like(stored.frame.reader, slot, like)
    return stored.stand_ins.get(slot)


def of_stateful(stored: Builder, slots: Iterable[int], key: str, target: Stateful) -> None:
    """`key` is where the frame has the target's state."""
    if "torch.distributed.tensor" not in sys.modules and not target.as_it_is:
        return
    own: dict[str, Any] = {}
    if target.like is None:
        with contextlib.suppress(TypeError):  # its own state is about to be replaced
            own = {one.key: one.value for one in stateful.pack(target, key, key, STATE)}
    for slot in slots:
        spec = stored.specs[slot]
        number = (below(spec.key, key) or "").removeprefix("state/").partition("/")[0]
        if target.like and number.isdecimal():
            with contextlib.suppress(IndexError):  # a misfit, which is reported later
                own[spec.key] = target.like(int(number), spec.shape)
        take(stored, slot, own.get(spec.key))
