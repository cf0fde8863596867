"""What every format's reader returns."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trajstore._base import dtypes
from trajstore._base.on_disk import OnDisk
from trajstore._base.types import Description, ModelPart, Training
from trajstore._formats.keras_files import AS_CONFIGURED
from trajstore._frameworks import registry
from trajstore._frameworks.binding import Binding

Tensor = tuple[str, str, str, Any]  # role, key, name, values
# A larger checkpoint goes through memory a few tensors at a time.
IN_MEMORY_BYTES = 128 << 20


@dataclass(frozen=True)
class Progress:
    """What a checkpoint says of its own place in training."""

    epoch: int | None = None
    step: int | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    logged_step: int | None = None  # Lightning's: the `step` of its rows in metrics.csv
    ends_epoch: bool = False
    every: int | None = None  # the steps between two checkpoints
    history: Mapping[tuple[int, str], float] = field(default_factory=dict)  # Trainer's, by step


@dataclass
class Checkpoint:
    bindings: list[Binding]
    tree: Any
    models: tuple[ModelPart, ...] = ()
    progress: Progress = field(default_factory=Progress)
    metadata: Mapping[str, Any] = field(default_factory=dict)
    # How to write its files again: for each name, its "kind", and a "value" that refers to tensors.
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    main: str | None = None  # the file whose value is the whole checkpoint, if one's is
    state: list[str] = field(default_factory=list)  # for people: what training state it has
    left_out: list[str] = field(default_factory=list)  # what another program has added to it
    secrets: set[str] = field(default_factory=set)  # the names of the values that were masked


def of_tensors(
    tensors: Iterable[Tensor],
    tree: Any,
    description: Description | None = None,
    training: Training | None = None,
) -> Checkpoint:
    bindings = []
    for role, key, name, values in tensors:
        if not isinstance(values, OnDisk):
            values = np.asarray(values, object if isinstance(values, bytes) else None)
        bindings.append(registry.bind(values, key, name, role))
    models = (ModelPart("", description, AS_CONFIGURED, training),) if description else ()
    return Checkpoint(bindings, tree, models)


def contiguous(array: np.ndarray) -> np.ndarray:
    return array if array.flags.c_contiguous and array.dtype.isnative else dtypes.own_copy(array)


def old_training(stored: Mapping[str, Any] | None) -> Training | None:
    """Convert the `training_config` of an .h5 file or a SavedModel to arguments of `compile`."""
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
    """Undo the wrapper that Keras 2 puts around a metric that was given by name."""
    if isinstance(metric, list):
        return [_by_function_name(one) for one in metric]
    if isinstance(metric, dict) and metric.get("class_name") == "MeanMetricWrapper":
        name, function = metric["config"].get("name"), metric["config"].get("fn")
        return name if name in ("accuracy", "acc", "mae", "mse") else function
    return metric
