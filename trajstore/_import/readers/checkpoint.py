from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trajstore._base import dtypes
from trajstore._base.types import Description, ModelPart, Schema, Snapshot, TensorSpec, Training
from trajstore._formats.keras_files import AS_CONFIGURED
from trajstore._history.naming import unique_names

Tensor = tuple[str, str, str, Any]  # role, key, name, values


@dataclass(frozen=True)
class Checkpoint:
    snapshot: Snapshot
    metrics: Mapping[str, float] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)
    had_optimizer: bool = False  # whose state was left out


def snapshot(
    tensors: Iterable[Tensor],
    tree: Any,
    description: Description | None = None,
    training: Training | None = None,
) -> Snapshot:
    specs, arrays = [], []
    for role, key, name, values in tensors:
        array = np.asarray(values, object if isinstance(values, bytes) else None)
        if not (array.flags.c_contiguous and array.dtype.isnative):
            array = dtypes.own_copy(array)
        specs.append(TensorSpec(key, name, dtypes.name_of(array), array.shape, role))
        arrays.append(array)
    models = (ModelPart("", description, AS_CONFIGURED, training),) if description else ()
    return Snapshot(Schema(tuple(unique_names(specs)), tree), tuple(arrays), models)


def old_training(stored: Mapping[str, Any] | None) -> Training | None:
    """The `training_config` of an .h5 file or a SavedModel, as arguments of `compile`."""
    if not stored:
        return None
    config = {part: stored.get(part) for part in ("loss", "loss_weights")}
    config["optimizer"] = stored.get("optimizer_config")
    for part in ("metrics", "weighted_metrics"):
        metrics = _by_function_name(stored.get(part))
        one_output = (
            isinstance(metrics, list) and len(metrics) == 1 and isinstance(metrics[0], list)
        )
        config[part] = metrics[0] if one_output else metrics
    return Training({"config": config, "upgrade": True})


def _by_function_name(metric: Any) -> Any:
    """Keras 2 wraps a metric that was given by name."""
    if isinstance(metric, list):
        return [_by_function_name(one) for one in metric]
    if isinstance(metric, dict) and metric.get("class_name") == "MeanMetricWrapper":
        name, function = metric["config"].get("name"), metric["config"].get("fn")
        return name if name in ("accuracy", "acc", "mae", "mse") else function
    return metric
