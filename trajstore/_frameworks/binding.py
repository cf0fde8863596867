"""Live objects' tensors, with the means to read and write them; and what an adapter offers."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trajstore._base.keys import join
from trajstore._base.on_disk import OnDisk
from trajstore._base.types import WEIGHT

NOT_BUILT = "the variable has no value yet"  # a problem that the first step may solve


@dataclass
class Binding:
    key: str
    name: str
    read: Callable[[], np.ndarray | None]  # a copy; None where there is nothing to store yet
    write: Callable[[np.ndarray], object] | None  # None where the value cannot be changed
    role: str = WEIGHT
    identity: Hashable = None  # equal for tied tensors
    shape: tuple[int | None, ...] | None = None  # what `write` accepts; None for anything
    dtype: str | None = None
    problem: str | None = None  # why it can be neither read nor written
    node: Any = "tensor"  # what the stored tree calls it
    on_gpu: Any = None  # the tensor itself, if it can be copied together with others
    on_disk: OnDisk | None = None
    value: Any = None  # the array or PyTorch tensor itself
    tensor: Any = None  # likewise, of any framework
    cast_to: str | None = None  # the dtype in which it is to be copied out


@dataclass
class Bundle:
    """Tensors that an object gives and takes only together, and that vary with its state."""

    key: str
    name: str
    role: str
    read: Callable[[], dict[str, np.ndarray]]
    write: Callable[[Mapping[str, np.ndarray]], object]
    misfit: Callable[[Mapping[str, np.ndarray]], str | None] = lambda found: None

    def bindings(self) -> list[Binding]:
        key, name = partial(join, self.key), partial(join, self.name)
        found = ((step, partial(np.asarray, array)) for step, array in self.read().items())
        return [Binding(key(step), name(step), read, None, self.role) for step, read in found]


@dataclass
class Stateful:
    """An object that gives and takes its state as one nested value, as through `state_dict`."""

    get: Callable[[], Any]
    put: Callable[[Any], object] = lambda value: None
    about: Callable[[], dict[str, Any]] = dict  # JSON to store beside the value
    # Given what was stored: why it does not suit this object.
    misfit: Callable[[Mapping[str, Any], Any], str | None] = lambda about, value: None
    parameters: Sequence[Any] | None = None  # an optimizer's
    step: Callable[[], Any] = lambda: None  # and how many steps it has taken, if it counts them
    # An optimizer's: given a parameter's position and a slot's shape, a tensor spread as that is.
    like: Callable[[int, tuple[int, ...]], Any] | None = None
    as_it_is: "Stateful | None" = None  # where it is translated, for a frame in which it was not
    # Called before `put`. Calling its result moves the new values into the tensors that were there.
    hold: Callable[[], Callable[[], None]] | None = None


@dataclass
class Recognized:
    """An adapter's description of an object that it knows: its tensors, children and state."""

    kind: str  # its name in the stored tree
    below: list[Binding] = field(default_factory=list)  # keyed from the object down
    own: Binding | Bundle | None = None
    model: Any = None
    children: Iterable[tuple[str | None, Any]] = ()  # a step of None adds nothing to the key
    stateful: Stateful | None = None
    module: Any = None  # a `TorchModule`
    # A tree that stands for the object, and how to put a changed one into it.
    through: tuple[Any, Callable[[Any], object]] | None = None
    is_state: bool = False


class Place(NamedTuple):
    key: str
    name: str
    tracked: bool  # whether it is among another `Recognized`'s children
    with_state: bool
    known: Any  # the model that an earlier walk found here
    root: Any = None  # all that is walked
    in_shards: bool = False  # whether every rank walks it, each for its own share


class Adapter:
    """Recognizes one framework's objects. Each method returns None for any other object."""

    def find(self, value: Any, place: Place) -> Recognized | None:
        """Describe a model, an optimizer or a similar object of this framework."""
        return None

    def node(self, value: Any) -> tuple[list[tuple[str, Any]], Callable[[list[Any]], Any]] | None:
        """Return a container's named children, and a function that rebuilds it from new ones."""
        return None

    def to_array(self, value: Any) -> np.ndarray | None:
        return None

    def cast(self, value: Any, dtype: str) -> np.ndarray | None:
        """Like `to_array`, but cast the values on their own device first."""
        return None

    def bind(self, value: Any, plain: Binding) -> Binding | None:
        """Return a binding for a tensor if `plain`, made from its attributes alone, is wrong."""
        return None

    def like(self, old: Any, array: np.ndarray) -> Any:
        """Convert `array` to a tensor like `old`, which is immutable and so must be replaced."""
        return None


def without_value(plain: Binding, why: str = NOT_BUILT) -> Binding:
    return replace(plain, problem=why, write=lambda array: None)
