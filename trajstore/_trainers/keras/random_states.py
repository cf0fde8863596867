"""Which random states a fit has drawn from, and those that cannot be stored."""

import sys
from collections.abc import Mapping
from typing import Any

from trajstore._base import text
from trajstore._frameworks import packed_values
from trajstore._frameworks.keras import which_keras
from trajstore._frameworks.keras.structure import outline
from trajstore._trainers.keras import tf_data
from trajstore._trainers.keras.running import RunningFit


def changed(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """Return the random states in `after` that differ from `before`."""
    return {
        k: v
        for k, v in after.items()
        if packed_values.encode(v) != packed_values.encode(before.get(k))
    }


def warn_if_unstored(title: str, model: Any, fit: RunningFit | None) -> None:
    """Warn of TensorFlow's own random operations, whose state no one can read."""
    if not (drawing := _stateful_operations(model, fit)):
        return
    way_out = "Draw from a keras.random.SeedGenerator that is an attribute of the layer or model."
    if which_keras.name_of(which_keras.package_of(model)) == which_keras.KERAS_2:
        way_out = "Call tf_keras.backend.experimental.enable_tf_random_generator() first."
    text.warn_inexact(
        f"{title}: the random state of {text.listing(drawing, 5)} cannot be stored, so the fit "
        f"will not end bit for bit like an unbroken one. {way_out}"
    )


def _stateful_operations(model: Any, fit: RunningFit | None) -> list[str]:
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
    return sorted({node.name for node in nodes if node.op.startswith(tf_data.RANDOM_OPERATIONS)})
