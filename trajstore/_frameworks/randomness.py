"""The process's global random states, which data pipelines, dropout and callbacks draw from."""

import random
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from trajstore._frameworks.binding import Binding
from trajstore._frameworks.registry import to_array
from trajstore._frameworks.torch.adapter import generators

_KERAS = "keras.src.random.seed_generator"


def _torch() -> list[Binding]:
    return generators(every_device=True) if "torch" in sys.modules else []


def current() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    found = {"python": (version, np.array(words, np.uint32), gauss)}
    found["numpy"] = np.random.get_state(legacy=False)  # type: ignore[assignment]
    scope = sys.modules.get("keras.src.backend.common.global_state")
    # Asking Keras for its generator would make one, and draw its seed from Python's.
    if scope and (generator := scope.get_global_attribute("global_seed_generator")) is not None:
        found["keras"] = to_array(generator.state)  # type: ignore[assignment]
    return found | {one.key: one.read() for one in _torch()}


def restore(states: Mapping[str, Any]) -> None:
    if "keras" in states and _KERAS in sys.modules:
        sys.modules[_KERAS].global_seed_generator().state.assign(states["keras"])
    if "python" in states:
        version, words, gauss = states["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
    if "numpy" in states:
        np.random.set_state(states["numpy"])
    for one in _torch():
        if one.key in states and one.write:
            one.write(states[one.key])
