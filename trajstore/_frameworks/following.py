"""Keeping a live model equal to the frames that it is shown."""

from collections.abc import MutableMapping
from typing import Any

from trajstore._base import memory_use
from trajstore._frameworks.patching import PatchingRestorer
from trajstore._history.stored import StoredFrame
from trajstore.errors import UsageTypeError

_ROOM = 64 << 20  # for values of the frame before, unless `max_memory` gives more


class FollowingModel:
    def __init__(self, model: Any, part: str | None, max_memory: int | None) -> None:
        room = memory_use.Allowance(max_memory).for_values if max_memory else _ROOM
        self._model = model
        self._restorer = PatchingRestorer(model, lambda held: room, part=part, cast=True)

    def show(self, frame: StoredFrame) -> None:
        if _refill(self._model, self._restorer.restore(frame)) is not self._model:
            raise UsageTypeError(
                f"{frame.title}: a {type(self._model).__name__} of such arrays cannot be changed "
                "in place. Put it into a dict, or call `run.restore(model, frame)` for each frame "
                "of `run.follow()`."
            )


def _refill(old: Any, new: Any) -> Any:
    """Put new leaves, such as JAX's arrays, into the old containers as far as those can change."""
    if old is new or not isinstance(old, MutableMapping | list):
        return new
    for key in list(old) if isinstance(old, MutableMapping) else range(len(old)):
        old[key] = _refill(old[key], new[key])
    return old
