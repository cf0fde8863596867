"""Recognizing objects whose state is one nested value, and storing that value as tensors."""

import json
import random
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np
import numpy.random  # now: NumPy would import it inside the first append, where a signal may come

from trajstore._base.keys import join
from trajstore._base.nesting import SETTINGS
from trajstore._base.types import ASSET, WEIGHT
from trajstore._frameworks import registry, values
from trajstore._frameworks.binding import Binding, Stateful


def find(value: Any) -> Stateful | None:
    """Wrap a random generator, or anything with `state_dict` and `load_state_dict`; else None."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return of_class(value, value.getstate, value.setstate)
    if isinstance(value, np.random.RandomState):
        return of_class(value, partial(value.get_state, legacy=False), value.set_state)
    bits = value.bit_generator if isinstance(value, np.random.Generator) else value
    if isinstance(bits, np.random.BitGenerator):
        return of_class(bits, lambda: bits.state, partial(setattr, bits, "state"))
    if isinstance(value, type | Mapping):
        return None
    get, put = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return of_class(value, get, put) if callable(get) and callable(put) else None


def of_class(owner: Any, get: Callable[[], Any], put: Callable[[Any], object]) -> Stateful:
    """Make a `Stateful` that accepts only a state stored from its owner's class.

    Most objects would take any state, and say nothing.
    """
    own = type(owner).__name__

    def misfit(about: Mapping[str, Any], value: Any) -> str | None:
        stored = about.get("class", own)
        return None if stored == own else f"{stored} in the frame, {own} in the target"

    return Stateful(get, put, lambda: {"class": own}, misfit)


def pack(
    stateful: Stateful,
    key: str,
    name: str,
    role: str,
    weights: Mapping[Hashable, Any] | None = None,
) -> list[Binding]:
    """Bind an object's state as one JSON tensor and the arrays that it names.

    `weights` has what stands for each tensor that is not to be stored here, by its identity.
    """
    found: dict[str, Binding] = {}

    def keep(value: Any, place: str) -> Any:
        step = place.removeprefix("state/") if stateful.parameters is not None else place
        while not step or step in found or step == SETTINGS:
            step += "_" if step else "value"
        binding = registry.bind(value, join(key, step), join(name, step), role)
        if weights and binding.identity in weights:
            return weights[binding.identity]
        found[step] = binding
        return step

    settings = json.dumps({"value": values.encode(stateful.get(), keep)} | stateful.about())
    own = join(key, SETTINGS), join(name, SETTINGS), ASSET if role == WEIGHT else role
    return [registry.bind(settings, *own), *found.values()]
