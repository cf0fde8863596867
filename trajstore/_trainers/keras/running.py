"""The `fit` that is calling a hook. Keras hands a callback neither its fellows nor the data."""

import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from trajstore._frameworks.keras import which_keras


@dataclass(frozen=True)
class RunningFit:
    listed: Any  # Keras's list of callbacks
    frame: FrameType | None  # None where a loop of the user's calls that list

    def argument(self, name: str) -> Any:
        """Or any other variable of `fit`."""
        return self.frame.f_locals.get(name) if self.frame else None

    @property
    def feed(self) -> Any:
        """What hands out the batches."""
        feed = self.argument("epoch_iterator")
        return self.argument("data_handler") if feed is None else feed

    @property
    def adapter(self) -> Any:
        return getattr(self.feed, "data_adapter", None) or getattr(self.feed, "_adapter", None)

    @property
    def has_arrays(self) -> bool:
        return which_keras.inherits(self.adapter, "ArrayDataAdapter", "TensorLikeDataAdapter")

    def is_caller(self) -> bool:
        return any(frame is self.frame for frame in _callers(inspect.currentframe()))


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def find(callback: object) -> RunningFit | None:
    listed = None
    for frame in _callers(inspect.currentframe()):
        owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
        if which_keras.inherits(owner, "CallbackList") and _lists(owner, callback):
            listed = owner
        elif listed is not None:
            return RunningFit(listed, frame if frame.f_code.co_name == "fit" else None)
    return None


def is_in_a_fit(callback: object) -> bool:
    """Whether any thread is inside a `fit` that has this callback.

    An exception or Ctrl-C ends a fit without telling its callbacks, so only the stack knows.
    """
    return any(
        frame.f_code.co_name == "fit" and _lists(frame.f_locals.get("callbacks"), callback)
        for top in sys._current_frames().values()
        for frame in _callers(top)
    )


def _lists(listed: Any, callback: object) -> bool:
    everyone = (*getattr(listed, "callbacks", ()), *getattr(listed, "_trajstore_muted", ()))
    return any(one is callback for one in everyone)
