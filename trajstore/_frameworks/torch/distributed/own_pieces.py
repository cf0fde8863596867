"""Giving a sharded target only this rank's piece of each stored tensor."""

import contextlib
import functools
import sys
from collections.abc import Iterable
from typing import Any

from trajstore._base import dtypes
from trajstore._base.keys import below
from trajstore._base.types import STATE
from trajstore._frameworks import stateful
from trajstore._frameworks.binding import Stateful
from trajstore._frameworks.torch.distributed import shards
from trajstore._frameworks.torch.modules import TorchModule
from trajstore._frameworks.tree import Walk
from trajstore._frameworks.trees import Builder


def take(stored: Builder, slot: int, like: Any) -> Any:
    """Read and return this rank's piece of a tensor, which `stored` gives from then on.

    Return None unless `like` is a distributed tensor of the same shape.
    """
    spec = stored.specs[slot]
    if not (shards.is_distributed(like) and like.shape == spec.shape):
        return None
    if slot not in stored.stand_ins and dtypes.is_number(spec.dtype):
        stored.stand_ins[slot] = shards.read_like(stored.frame.reader, slot, like)
    return stored.stand_ins.get(slot)


def of_stateful(stored: Builder, slots: Iterable[int], key: str, target: Stateful) -> None:
    """Make `stored` give this rank's pieces of a target's state, which the frame has at `key`."""
    if "torch.distributed.tensor" not in sys.modules and not target.as_it_is:
        return
    own: dict[str, Any] = {}
    whole: set[int] = set()  # which the target has as plain tensors
    if target.like is None:
        with contextlib.suppress(TypeError):  # its own state is about to be replaced
            own = {one.key: one.value for one in stateful.pack(target, key, key, STATE)}
    for slot in slots:
        spec = stored.specs[slot]
        number = (below(spec.key, key) or "").removeprefix("state/").partition("/")[0]
        if target.like and number.isdecimal():
            with contextlib.suppress(IndexError):  # a misfit, which is reported later
                own[spec.key] = target.like(int(number), spec.shape)
        like = own.get(spec.key)
        if (
            take(stored, slot, like) is None
            and like is not None
            and not shards.is_distributed(like)
        ):
            whole.add(slot)
    sharder = stored.sharder
    stored.sharder = lambda slot, how: None if slot in whole else sharder(slot, how)


def place_what_is_new(stored: Builder, walk: Walk) -> None:
    """Make stored DTensors that the target lacks so far come back as DTensors on its mesh."""
    if "torch.distributed.tensor" not in sys.modules:
        return

    @functools.cache
    def live() -> list[Any]:
        modules = (one.of.plain for one in walk.receivers if isinstance(one.of, TorchModule))
        every = [
            *(p for one in modules for p in one.parameters()),
            *(b.value for b in walk.bindings),
        ]
        found = {
            (one.device_mesh, one.placements): one for one in filter(shards.is_distributed, every)
        }
        return list(found.values())

    def sharder(slot: int, how: Any) -> Any:
        shape = stored.specs[slot].shape
        return take(stored, slot, shards.as_it_was(shape, how, live())) if live() else None

    stored.sharder = sharder
