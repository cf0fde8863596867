"""The process's global random states, which data pipelines and callbacks draw from."""

import random
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from trajstore._adapters.binding import Binding
from trajstore._adapters.keras import which_keras
from trajstore._adapters.keras.structure import outline
from trajstore._adapters.registry import to_array
from trajstore._base import text
from trajstore._keras_fit.running import Running
from trajstore._recording import values

_STATEFUL = ("Random", "TruncatedNormal", "ParameterizedTruncatedNormal", "Multinomial")
_KERAS = "keras.src.random.seed_generator"


def _torch() -> list[Binding]:
    if "torch" not in sys.modules:
        return []
    from trajstore._adapters.torch import generators

    return generators()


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


def changed(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `after` that differ."""
    return {k: v for k, v in after.items() if values.encode(v) != values.encode(before.get(k))}


def warn_if_unstored(title: str, model: Any, fit: Running | None) -> None:
    """TensorFlow's own random operations keep their state where no one can read it."""
    if not (drawing := _stateful_operations(model, fit)):
        return
    way_out = "Draw from a keras.random.SeedGenerator that is an attribute of the layer or model."
    if which_keras.name_of(which_keras.package_of(model)) == which_keras.KERAS_2:
        way_out = "Call tf_keras.backend.experimental.enable_tf_random_generator() first."
    text.warn(
        f"{title}: the random state of {text.listing(drawing, 5)} cannot be stored, so the fit "
        f"will not end bit for bit like an unbroken one. {way_out}"
    )


def _stateful_operations(model: Any, fit: Running | None) -> list[str]:
    keras = which_keras.package_of(model)
    if keras.backend.backend() != "tensorflow" or fit is None or fit.feed is None:
        return []
    is_stock = (
        which_keras.is_keras_own(type(layer)) and not which_keras.inherits(layer, "Lambda")
        for _, layer in outline(model)
    )
    if which_keras.name_of(keras) == which_keras.KERAS_3 and all(is_stock):
        return []
    tf, run = sys.modules["tensorflow"], model.distribute_strategy.run
    try:
        data = vars(fit.feed).get("_distributed_dataset", vars(fit.feed).get("_dataset"))
        step = tf.function(lambda batch: run(model.train_step, args=(batch,)))
        graph = step.get_concrete_function(data.element_spec).graph.as_graph_def()
    except Exception:  # a step that only runs eagerly
        return []
    nodes = [*graph.node, *(node for one in graph.library.function for node in one.node_def)]
    return sorted({node.name for node in nodes if node.op.startswith(_STATEFUL)})
