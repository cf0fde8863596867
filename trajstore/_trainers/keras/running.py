"""The `fit` that is calling a hook. Keras hands a callback neither its fellows nor the data."""

from dataclasses import dataclass
from types import FrameType
from typing import Any

from trajstore._base import stack
from trajstore._frameworks.keras import which_keras


@dataclass(frozen=True)
class RunningFit:
    listed: Any  # Keras's list of callbacks
    frame: FrameType | None  # None unless a function named `fit` calls that list
    is_keras_own: bool  # whether Keras calls that list, and not a loop of the user's

    def argument(self, name: str) -> Any:
        """Return an argument or another variable of `fit`. `internals` checks that they exist."""
        return self.frame.f_locals.get(name) if self.frame else None

    @property
    def feed(self) -> Any:
        """The object that hands out the batches."""
        feed = self.argument("epoch_iterator")
        return self.argument("data_handler") if feed is None else feed

    @property
    def adapter(self) -> Any:
        return getattr(self.feed, "data_adapter", None) or getattr(self.feed, "_adapter", None)

    @property
    def has_arrays(self) -> bool:
        return which_keras.inherits(self.adapter, "ArrayDataAdapter", "TensorLikeDataAdapter")

    def is_caller(self) -> bool:
        return any(frame is self.frame for frame in stack.callers())


def find(callback: object) -> RunningFit | None:
    listed = None
    for frame in stack.callers():
        owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
        if which_keras.inherits(owner, "CallbackList") and _lists(owner, callback):
            listed = owner
        elif listed is not None:
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            is_own = package in (which_keras.KERAS_3, which_keras.KERAS_2)
            return RunningFit(listed, frame if frame.f_code.co_name == "fit" else None, is_own)
    return None


def is_in_a_fit(callback: object) -> bool:
    """Whether any thread is inside a `fit` that has this callback.

    An exception or Ctrl-C ends a fit without telling its callbacks, so only the stack knows.
    """
    return any(
        frame.f_code.co_name == "fit" and _lists(frame.f_locals.get("callbacks"), callback)
        for frame in stack.calls_of_all_threads()
    )


def _lists(listed: Any, callback: object) -> bool:
    everyone = (*getattr(listed, "callbacks", ()), *getattr(listed, "_trajstore_muted", ()))
    return any(one is callback for one in everyone)
