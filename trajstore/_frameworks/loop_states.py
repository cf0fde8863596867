"""Storing a training loop's own state in a frame, and reading it back."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from trajstore._base import text
from trajstore._base.nesting import LOOP
from trajstore._frameworks import packed_values
from trajstore._frameworks.registry import to_array
from trajstore._frameworks.torch import torch_values
from trajstore._frameworks.trees import Builder
from trajstore._history.stored import StoredFrame

# In a loop's state: the arrays of each rank's large values, which only that rank reads.
LARGE_VALUES = "large_values"


@dataclass(frozen=True)
class Resumed:
    """What a session needs of the frame that its loop was restored from."""

    frame: str  # its id
    origin: int  # the count at which the loop began
    ranks: list[str | None]  # each one's own state, as `to_text` gives it
    setup: str | None = None  # how the run was set up, as JSON; format 2 has none
    # By key, the digests of the frozen weights that the state or its checkpoint does not hold.
    omitted: dict[str, int] = field(default_factory=dict)

    def of_rank(self, title: str, rank: int, size: int) -> dict[str, Any] | None:
        own = self.ranks[rank] if rank < len(self.ranks) else None
        if own is None or size != len(self.ranks):
            stored = sum(one is not None for one in self.ranks)
            text.warn_inexact(
                f"{title}: the random state is of {text.plural(stored, 'rank')}, and this run has "
                f"{size}, so it will not end bit for bit like an unbroken one."
            )
        return from_text(own) if own is not None and size == len(self.ranks) else None

    def of_any_rank(self) -> dict[str, Any] | None:
        """Return rank 0's state, for what all ranks share, such as whether they stopped early."""
        return from_text(self.ranks[0]) if self.ranks and self.ranks[0] else None


def to_text(value: Any) -> str:
    return json.dumps(packed_values.encode(value, None, to_array))


def from_text(stored: str) -> Any:
    return packed_values.decode(json.loads(stored), {}, torch_values.to_torch)


def loop_of(frame: StoredFrame) -> str | None:
    """Return the kind of training loop whose state a frame has, or None."""
    builder = Builder(frame)
    return (
        dict(builder.settings(LOOP)["value"]["dict"])["loop"] if builder.is_packed(LOOP) else None
    )


def has_setup(frame: StoredFrame) -> bool:
    """Whether a frame with a loop's state says how its run was set up."""
    return bool(dict(Builder(frame).settings(LOOP)["value"]["dict"]).get("setup"))


def of_loop(
    frame: StoredFrame, loop: str, prepare: Callable[[Builder], None] | None = None
) -> tuple[Any, Resumed] | None:
    """Return a frame's loop state and its `Resumed`; None unless it is of this kind of loop.

    `prepare` may give the builder stand-ins for tensors, instead of having all of them read.
    """
    if loop_of(frame) != loop:
        return None
    builder = Builder(frame)
    for key, slot in builder.slots.items():
        if key.startswith(f"{LOOP}/{LARGE_VALUES}/"):
            builder.stand_ins[slot] = frame.reader.unread(slot)
    if prepare:
        prepare(builder)
    else:
        builder.read(builder.slots.values())
    state = builder.value(LOOP)
    return state, Resumed(
        frame.info.id,
        state.pop("origin"),
        state.pop("ranks"),
        state.pop("setup", None),
        state.pop("omitted", {}),
    )
