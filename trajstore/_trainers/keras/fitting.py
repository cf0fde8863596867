"""Looking into a running `fit`."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trajstore._base import text
from trajstore._base.types import checksum
from trajstore._frameworks.keras import rebuild, state, which_keras
from trajstore._frameworks.keras.structure import outline
from trajstore._frameworks.logs import numbers
from trajstore._frameworks.registry import to_array
from trajstore._trainers.keras import loose_variables


def when_built(model: Any, then: Callable[[], None]) -> None:
    """Call `then` once the model has its initial weights, and before the first step changes them.

    On TensorFlow, `fit` creates the weights of an unbuilt model inside that very step.
    """
    keras, step = which_keras.package_of(model), model.train_function
    unbuilt = any(not layer.built for _, layer in outline(model))
    if not unbuilt or step is None or keras.backend.backend() != "tensorflow":
        then()
        return
    step = getattr(step, "_trajstore_wraps", step)  # another Logger may be waiting too
    waiting = [*getattr(model.train_function, "_trajstore_waiting", ()), then]

    def first_step(iterator: Any) -> Any:
        model.train_function = step
        try:
            iterator = _build(model, iterator, keras)
        except Exception as error:
            text.warn(f"cannot build the model before its first step: {text.first_line(error)}")
        for call in waiting:
            call()
        return step(iterator)

    vars(first_step).update(_trajstore_wraps=step, _trajstore_waiting=waiting)
    model.train_function = first_step


def _build(model: Any, iterator: Any, keras: Any) -> Any:
    tf = sys.modules["tensorflow"]
    if model.run_eagerly or tf.config.functions_run_eagerly():
        batch = next(iterator)
        with contextlib.suppress(NotImplementedError):  # it has a train_step but no call
            model(keras.utils.unpack_x_y_sample_weight(batch)[0])
        return itertools.chain([batch], iterator)
    # Tracing creates the variables, and runs nothing.
    run = model.distribute_strategy.run
    trace = tf.function(
        lambda batches: run(model.train_step, args=(next(batches),)), autograph=False
    )
    trace.get_concrete_function(iterator)
    return iterator


def metrics(model: Any, logs: Mapping[str, Any] | None) -> dict[str, float]:
    found = numbers(logs, expand=True)
    # A scheduler logs the rate that the epoch ran with, and may have changed it since.
    if "learning_rate" not in found:
        rate = found["lr"] if "lr" in found else learning_rate(model)
        if rate is not None:
            found["learning_rate"] = rate
    return found


def _optimizer(model: Any) -> Any:
    """Find the optimizer in use. A GAN trains with its own, and leaves the default idle."""
    default = getattr(model, "optimizer", None)
    if default is not None and state.is_built(default):
        return default
    return next((one for one in state.optimizers(model).values() if one is not default), default)


def learning_rate(model: Any) -> float | None:
    optimizer = _optimizer(model)
    rate = getattr(optimizer, "learning_rate", None)
    if rate is not None and not hasattr(rate, "dtype") and callable(rate):
        rate = rate(optimizer.iterations) if hasattr(rate, "get_config") else rate()
    return None if rate is None else float(to_array(rate))


def optimizer_step(model: Any) -> int | None:
    step = getattr(_optimizer(model), "iterations", None)
    return None if step is None else int(to_array(step))


def loss_samples(model: Any) -> float | None:
    """Return how many samples the logged loss is the mean of, if Keras tells."""
    old_tracker = getattr(getattr(model, "compiled_loss", None), "_total_loss_mean", None)
    count = getattr(old_tracker or getattr(model, "_loss_tracker", None), "count", None)
    return None if count is None else float(to_array(count)) or None


def metric_variables(model: Any) -> list[Any]:
    return [variable for metric in model.metrics for variable in metric.variables]


@contextlib.contextmanager
def undisturbed(model: Any) -> Iterator[None]:
    """Undo what `evaluate` or `predict` does to a running fit's metrics, history and states."""
    variables = [*metric_variables(model), *loose_variables.of_stateful_layers(model).values()]
    values, history = list(map(to_array, variables)), vars(model).get("history")
    try:
        yield
    finally:
        model.reset_metrics()  # for those that were built meanwhile
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
        if history is not None:
            model.history = history


def probe(model: Any) -> int | None:
    """A cheap sign of whether the weights were swapped: the digest of the last trained one."""
    weights = model.trainable_weights
    return checksum(to_array(weights[-1]).tobytes()) if weights else None


class _Zero(int):
    """Epoch 0, in a form that Keras does not take for no epoch at all."""

    def __bool__(self) -> bool:
        return True


def start_at(model: Any, epoch: int | None) -> None:
    """Set the first epoch of the fit that is beginning, as Keras's own backup does; or unset it."""
    if which_keras.name_of(which_keras.package_of(model)) == which_keras.KERAS_3:
        model._initial_epoch = _Zero() if epoch == 0 else epoch
    elif epoch is None:
        vars(model).pop("_maybe_load_initial_counters_from_ckpt", None)
    else:
        vars(model)["_maybe_load_initial_counters_from_ckpt"] = lambda *_: (epoch, 0)


def build_as_stored(model: Any, layers: Any) -> None:
    """Build the layers from their records, since a fit that is skipped never calls its model."""
    described = {layer["path"]: layer for layer in layers}
    for path, layer in outline(model):
        if path in described:
            rebuild.build_layer(layer, described[path])
