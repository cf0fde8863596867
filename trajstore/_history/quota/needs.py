"""The room that a run takes at most."""

from collections.abc import Collection
from dataclasses import dataclass

from trajstore._base.fields import GroupKey
from trajstore._base.types import Schema

_BYTES_A_TENSOR, BYTES_A_FILE = 400, 16 << 10


def most_bytes(schema: Schema, leaving_out: Collection[int] = (), files: int = 1) -> int:
    """Return the room that tensors take at most, with their parity, in so many files."""
    own = (
        one
        for at, one in enumerate(schema.tensors)
        if one.alias_of is None and at not in leaving_out
    )
    fixed = BYTES_A_FILE + _BYTES_A_TENSOR * len(schema.tensors)
    return int(1.02 * sum(one.nbytes for one in own)) + files * fixed


@dataclass(frozen=True)
class Need:
    """The room that a run takes if nothing can be compressed."""

    group: GroupKey
    frames: int = 2  # that must stay, besides the first
    frame: int = 0
    first: int = 0  # if it is not stored yet
    states: int = 0  # that are there at once
    state: int = 0
    stored_state: int = 0  # what the last one took

    def bytes_with(self, frames: int) -> int:
        """Return the room for these, or for so many frames if that is more, and for the next."""
        kept = self.first + max(self.frames, frames) * self.frame
        # The next frame takes the place of the state that the next state has replaced.
        return kept + self.states * self.state + (0 if self.states > 1 else self.frame)

    def in_words(self) -> str:
        frames = (
            "the first, the best and the latest frame, any that are tagged or that `keep` names"
        )
        if self.states > 1:
            return f"{frames}, and {self.states} training states while one replaces another"
        return f"{frames}, and the next frame while it is written"
