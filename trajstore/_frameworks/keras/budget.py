"""A limit on what Keras allocates for a config, set by the tensors that the frame stores.

Only Keras knows what a config's layers need, so each variable is counted just before it is made.
"""

import collections
import contextlib
import functools
import importlib
import inspect
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from trajstore._base import text
from trajstore._base.keys import join
from trajstore._base.types import EXTRA, ModelPart, TensorSpec
from trajstore._formats import keras_configs
from trajstore._frameworks.keras import which_keras

# All sizes count elements. This many are for what no frame stores: seeds, and metrics' sums.
SPARE = 1 << 24
# A variable takes memory however small it is.
_LEAST = 64
# A layer may be built in floats and then quantized, to as little as a bit for each weight.
_PACKED = {"int8": 8, "uint8": 8}
# A tie costs the archive nothing, so the copies that it stands for are limited too.
_MOST_COPIES = 32
# Arguments for which Keras makes a Python list of that length.
_LENGTHS = ("num_thresholds", "num_oov_indices")
_LIST_ITEM = 8


class OverBudget(BaseException):
    """A config needs more than its budget.

    This is no `Exception`, since Keras would swallow or reword one in many places.
    """


class Budget:
    def __init__(self, stored: int, limit: int) -> None:
        self.stored, self.limit, self.spent = stored, limit, 0

    def spend(self, what: str, size: int) -> None:
        self.spent += max(size, _LEAST)
        if self.spent > self.limit:
            raise OverBudget(
                f"its config asks for at least {self.spent:,} values, {size:,} of them for {what}, "
                f"but the frame stores {self.stored:,}"
            )

    def for_compiling(self) -> "Budget":
        """Return a larger budget, since a model's `compile` may build its optimizers' slots."""
        return Budget(self.stored, 4 * self.limit)


def of_frame(tensors: Sequence[TensorSpec], part: ModelPart) -> Budget:
    specs = {spec.key: spec for spec in tensors if spec.role != EXTRA}
    sizes = {
        key: max(math.prod(spec.shape), _LEAST) * _PACKED.get(spec.dtype, 1)
        for key, spec in specs.items()
    }
    own = [key for key, spec in specs.items() if spec.alias_of is None]
    tied = part.description.details.get("tied") if part.description else None
    firsts = tied.values() if isinstance(tied, dict) else ()
    copies = sum(sizes.get(join(part.key, str(key)), 0) for key in firsts)
    needed = min(sum(sizes.values()) + copies, _MOST_COPIES * sum(sizes[key] for key in own))
    # Twice: Keras builds some layers anew, and its own files merge LoRA's factors into the kernel.
    return Budget(sum(math.prod(specs[key].shape) for key in own), 2 * needed + SPARE)


class _Current(threading.local):
    budget: Budget | None = None


_current = _Current()
_patching = threading.Lock()
_users = collections.Counter[str]()  # by Keras package: how many loads are under way
_patches: dict[str, contextlib.ExitStack] = {}


@contextlib.contextmanager
def enforced(budget: Budget, keras: Any, config: Any) -> Iterator[None]:
    """Raise `OverBudget` if the variables that this thread makes in the block exceed a budget.

    The count starts from zero.
    """
    before, _current.budget = _current.budget, budget
    try:
        budget.spent = 0
        for node in keras_configs.nodes(config):
            for name in _LENGTHS:
                if isinstance(length := keras_configs.arguments(node).get(name), int):
                    budget.spend(f"`{name}`", length * _LIST_ITEM)
        with _counting(keras):
            yield
    finally:
        _current.budget = before


@contextlib.contextmanager
def _counting(keras: Any) -> Iterator[None]:
    """Patch Keras for as long as any thread is loading. The last to finish undoes it."""
    name = keras.__name__
    with _patching:
        if not _users[name]:
            _patches[name] = _patch(keras)
        _users[name] += 1
    try:
        yield
    finally:
        with _patching:
            _users[name] -= 1
            if not _users[name]:
                _patches.pop(name).close()


def _patch(keras: Any) -> contextlib.ExitStack:
    with contextlib.ExitStack() as undo:
        if which_keras.name_of(keras) == which_keras.KERAS_2:
            undo.enter_context(_counted(keras.layers.Layer, "add_weight", _variable))
        else:
            module = importlib.import_module("keras.src.backend.common.variables")
            undo.enter_context(_counted(module.Variable, "__init__", _variable))
        undo.enter_context(_counted(keras.layers.Normalization, "build", _fixed_statistics))
        return undo.pop_all()


@contextlib.contextmanager
def _counted(
    owner: type, method: str, need: Callable[[dict[str, Any]], tuple[str, Any]]
) -> Iterator[None]:
    original = getattr(owner, method)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def counted(*args: Any, **kwargs: Any) -> Any:
        if (budget := _current.budget) is not None:
            what, shape = need(signature.bind(*args, **kwargs).arguments)
            sizes = [1 if size is None else abs(int(size)) for size in _axes(shape)]
            budget.spend(f"{what} ({text.shape(sizes)})", math.prod(sizes))
        return original(*args, **kwargs)

    setattr(owner, method, counted)
    try:
        yield
    finally:
        setattr(owner, method, original)


def _axes(shape: Any) -> list[Any]:
    try:
        return list(shape)
    except (TypeError, ValueError):  # a bare number, or no shape
        return [shape] if isinstance(shape, int) else []


def _variable(arguments: dict[str, Any]) -> tuple[str, Any]:
    return f"the weight {arguments.get('name')!r:.80}", arguments.get("shape")


def _fixed_statistics(arguments: dict[str, Any]) -> tuple[str, Any]:
    """Return the name and shape of a Normalization layer's mean, if the config gives one.

    Such a mean is no variable, but is broadcast to the input's size.
    """
    layer, shape = arguments["self"], _axes(arguments.get("input_shape"))
    axes = layer.axis if layer.input_mean is not None else ()
    kept = [shape[axis] for axis in axes if -len(shape) <= axis < len(shape)]
    return f"the mean of {layer.name!r:.80}", [size for size in kept if isinstance(size, int)]
