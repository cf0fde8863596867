"""Telling whether an object belongs to Keras 2 or Keras 3, and importing either."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

from trajstore._base import text
from trajstore.errors import MissingPackageError

KERAS_3, KERAS_2 = "keras", "tf_keras"


def root_package(thing: Any) -> str:
    return str(getattr(thing, "__module__", None) or "").partition(".")[0]


@functools.lru_cache(maxsize=1024)
def _keras_bases(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__ if is_keras_own(base))


def is_keras_own(thing: Any) -> bool:
    return root_package(thing) in (KERAS_3, KERAS_2)


def class_inherits(kind: type, *names: str) -> bool:
    """Return whether a class derives from one that either Keras has under one of these names."""
    return not _keras_bases(kind).isdisjoint(names)


def inherits(value: Any, *names: str) -> bool:
    return class_inherits(type(value), *names)


def is_layer(value: Any) -> bool:
    return inherits(value, "Layer") and not inherits(value, "Metric")


def is_optimizer(value: Any) -> bool:
    return inherits(value, "Optimizer", "OptimizerV2", "BaseOptimizer", "LossScaleOptimizerV3")


def package_of(value: Any) -> ModuleType:
    own = next(base for base in type(value).__mro__ if is_keras_own(base))
    return sys.modules[root_package(own)]


def name_of(package: ModuleType) -> str:
    return KERAS_2 if package.__version__.startswith("2.") else KERAS_3


def load(name: str, purpose: str) -> ModuleType:
    """Import the Keras of this name. Up to TensorFlow 2.15, `keras` itself is Keras 2."""
    reason = "the other Keras is installed"
    for module in dict.fromkeys((name, KERAS_3)):
        try:
            package = importlib.import_module(module)
        except ImportError as error:
            reason = text.first_line(error) if module == name else reason
            continue
        if name_of(package) == name:
            return package
    needed = "tensorflow tf_keras" if name == KERAS_2 else "tensorflow keras"
    raise MissingPackageError(f"{purpose} needs {name} ({reason}). Run: pip install {needed}")


def seed_of(model: Any) -> Any:
    """Return the seed that `set_random_seed` was given, or None."""
    if name_of(package_of(model)) == KERAS_2:
        return sys.modules["tensorflow.python.eager.context"].global_seed()
    from keras.src.backend.common import global_state

    return global_state.get_global_attribute("global_random_seed")
