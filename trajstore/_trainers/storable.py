"""Finding out early that an optimizer's state cannot be stored, and not at the first frame."""

import contextlib
import sys
from collections.abc import Iterable
from typing import Any

from trajstore._frameworks import values
from trajstore._frameworks.torch import tensors, torch_values
from trajstore._frameworks.torch.distributed import shards
from trajstore.errors import UsageTypeError


def require(title: str, owner: Any) -> None:
    """Raise unless an object's `state_dict` can be stored. No tensor is read."""
    try:
        values.encode(owner.state_dict(), _require_readable)
    except TypeError as error:
        raise UsageTypeError(
            f"{title}: cannot store the state of {type(owner).__name__}: {error}. Nothing is "
            "pickled. Pass keep_states=0 to store the weights alone."
        ) from None


def _require_readable(tensor: Any, place: str) -> None:
    if torch_values.is_tensor(tensor) and not tensors.is_ordinary(piece := shards.local(tensor)):
        raise values.Unsupported(piece, place)


def watch(title: str, optimizers: Iterable[Any]) -> contextlib.ExitStack:
    """Check optimizers now, and after their first step, in which they make their state.

    Closing the result removes the hooks.
    """
    unchecked: set[int] = set()

    def after_step(optimizer: Any, *_: Any) -> None:
        if id(optimizer) in unchecked:
            unchecked.remove(id(optimizer))
            require(title, optimizer)

    with contextlib.ExitStack() as hooks:
        for optimizer in map(_innermost, optimizers):
            is_pytorchs = type(optimizer).__module__.startswith("torch.optim.")
            if not is_pytorchs and hasattr(optimizer, "_optimizer_step_post_hooks"):
                require(title, optimizer)
                unchecked.add(id(optimizer))
                hook = sys.modules["torch"].compiler.disable(after_step)
                hooks.callback(optimizer.register_step_post_hook(hook).remove)
        return hooks.pop_all()


def _innermost(optimizer: Any) -> Any:
    while (inner := vars(optimizer).get("optimizer")) is not None:  # as Accelerate wraps one
        optimizer = inner
    return optimizer
