"""How a fit is set up, in values that are the same in every process."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from trajstore import _secrets
from trajstore._base.types import WEIGHT, checksum
from trajstore._frameworks import trials
from trajstore._frameworks.keras import state, which_keras
from trajstore._frameworks.keras.structure import Structure, children, outline
from trajstore._frameworks.registry import to_array
from trajstore._frameworks.tree import Walk
from trajstore._trainers.keras import plain, tf_data
from trajstore._trainers.keras.running import RunningFit
from trajstore._trainers.keras.stored_fits import FitSetup
from trajstore._trainers.options import Options
from trajstore._trainers.setups import settings, weights
from trajstore._trainers.setups.data import Sketch, sketch
from trajstore._trainers.setups.run_setup import TRAINING_DATA, RunSetup

_OBJECTS = ("initializer", "regularizer", "constraint", "activation")
_SAMPLED_ROWS = _MOST_INPUTS = 64
_OF_CALLBACKS = {
    "EarlyStopping": ("monitor", "patience", "restore_best_weights"),
    "ReduceLROnPlateau": ("monitor", "patience", "factor", "cooldown", "min_lr"),
}
_FIRST_SEEN = "_trajstore_first_seen"
DIGEST_OF_DATA = "the digest of the data"  # all that a fit of format 2 can be compared by


def describe(model: Any, fit: RunningFit | None, steps: int | None, options: Options) -> FitSetup:
    # A KerasTuner trial is a script of its own even in a shared group.
    trial = trials.current() if options.group is trials.AUTO else trials.of_keras_tuner()
    own = {f"hyperparameter {k}": plain.value(v) for k, v in trial.values.items()} if trial else {}
    data, seed_and_data = (
        {"the number of steps": steps},
        {settings.SEED: which_keras.seed_of(model)},
    )
    if fit is not None and fit.frame is not None:
        size = fit.argument("batch_size") or (32 if fit.has_arrays else None)
        data["batch_size"] = plain.value(size)
        data["class_weight"] = plain.value(fit.argument("class_weight"))
        seed_and_data[DIGEST_OF_DATA] = _sample_digest([fit.argument("x"), fit.argument("y")])
    name = trial.name if trial else None
    first = _as_first_seen(model, fit, options.name)
    start = replace(_start(fit, options), weights=first.weights, random=first.random)
    layers = _secrets.masked(own) | dict(first.model)
    return FitSetup(layers, first.overridden, data, seed_and_data, name, start=start)


def _as_first_seen(model: Any, fit: RunningFit | None, title: str) -> RunSetup:
    """Describe a model as it was before any of the fit's loggers restored it."""
    shared = vars(fit.listed) if fit and fit.frame else {}
    known: RunSetup | None = shared.get(_FIRST_SEEN)
    if known is None:
        known = shared[_FIRST_SEEN] = RunSetup(
            _layers(model),
            _compiled(model),
            weights=weights.sample(Walk(title, model, is_target=True)),
            random=settings.python_random(which_keras.seed_of(model)),
        )
    return known


def forget(fit: RunningFit | None) -> None:
    """Forget how the model was first seen, since a script may use one list of callbacks again."""
    if fit is not None:
        vars(fit.listed).pop(_FIRST_SEEN, None)


def _start(fit: RunningFit | None, options: Options) -> RunSetup:
    notes, sketches = settings.numbers_in(options.metadata, "metadata."), {}
    effective = _of_callbacks(getattr(fit and fit.listed, "callbacks", ()))
    if fit is not None and fit.frame is not None:
        given = [fit.argument(name) for name in ("x", "y", "sample_weight")]
        sketches[TRAINING_DATA] = _sketch(given)
        sketches["the validation data"] = _sketch([fit.argument("validation_data")])
        if tf_data.is_dataset(given[0]):
            notes["the digest of the numbers in the pipeline"] = tf_data.digest_of_constants(
                given[0]
            )
        for name, value in zip(sketches, (given[0], fit.argument("validation_data")), strict=True):
            if tf_data.is_dataset(value):
                effective[f"what the pipeline takes of {name}"] = tf_data.selections(value)
    numpy_random = settings.numpy_random()
    return RunSetup(
        settings=effective, notes=notes, data=sketches, numpy_random=numpy_random, run=""
    )


def _of_callbacks(callbacks: Iterable[Any]) -> dict[str, Any]:
    """Collect the settings of Keras's own callbacks that steer training."""
    found: dict[str, Any] = {}
    for one in callbacks:
        if which_keras.inherits(one, "LearningRateScheduler"):
            found |= settings.of_function("the schedule", getattr(one, "schedule", None))
        for kind, names in _OF_CALLBACKS.items():
            if which_keras.inherits(one, kind):
                found |= {f"{kind} {k}": plain.value(getattr(one, k, None)) for k in names}
    return found


def _sketch(given: list[Any]) -> Sketch:
    return sketch(*_columns(given))


def _columns(value: Any) -> list[Any]:
    """Take a fit's inputs apart, down to arrays and datasets."""
    if tf_data.is_dataset(value):
        return tf_data.sources(value)
    if isinstance(value, Mapping):
        value = [value[name] for name in sorted(value, key=str)]
    is_nested = isinstance(value, list | tuple) and 0 < len(value) <= _MOST_INPUTS
    if is_nested and not any(
        isinstance(item, plain.SCALARS) and item is not None for item in value
    ):
        return [column for item in value for column in _columns(item)]
    return [value]


def _sample_digest(data: Any) -> str:
    if isinstance(data, Mapping | list | tuple):
        items = list(data.values() if isinstance(data, Mapping) else data[:_SAMPLED_ROWS])
        data = "".join(map(_sample_digest, items)).encode()
    elif isinstance(data, np.ndarray) and data.ndim and not data.dtype.hasobject:
        data = data[:: len(data) // _SAMPLED_ROWS + 1].tobytes()
    else:
        return ""
    return f"{checksum(data):016x}"


def _layers(model: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    layers = list(outline(model))
    for path, layer in layers:
        title = f"layer {path}" if path else "the model"
        is_graph = which_keras.inherits(layer, "Functional", "Sequential")
        found[title] = type(layer).__name__
        if layer.built or is_graph:
            found[f"{title}'s number of layers"] = len(children(layer))
        if is_graph and not which_keras.inherits(layer, "Sequential"):
            found[f"the digest of {title}'s connections"] = _wiring(layer)
        config = {} if is_graph else plain.config(layer)
        config |= {"trainable": layer.trainable, "dtype": layer.dtype_policy.name}
        for name, value in config.items():
            items = value if isinstance(value, list | tuple) else [value]
            if name.endswith(_OBJECTS) or all(isinstance(one, plain.SCALARS) for one in items):
                found[f"{title}'s {name}"] = plain.value(value)
    if all(layer.built for _, layer in layers):
        weights = (one for one in Structure(model).bindings if one.role == WEIGHT)
        found["the weights' shapes"] = sorted(list(one.shape or ()) for one in weights)
    return found


def _wiring(model: Any) -> str:
    """Digest how the layers are connected: each call by its kind and the calls that feed it."""
    if not hasattr(model, "_nodes_by_depth"):  # which `internals` reports, and frames go on
        return "unknown"
    digests: dict[int, int] = {}
    for _, nodes in sorted(model._nodes_by_depth.items(), reverse=True):
        for node in nodes:
            called = getattr(node, "operation", None) or getattr(node, "layer", None)
            fed_by = [digests.get(id(parent)) for parent in node.parent_nodes]
            digests[id(node)] = checksum(repr((type(called).__name__, fed_by)).encode())
    return f"{checksum(repr(sorted(digests.values())).encode()):016x}"


def _compiled(model: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for path, wrapped in state.optimizers(model).items():
        optimizer = getattr(wrapped, "inner_optimizer", wrapped)
        found[path] = type(optimizer).__name__
        config = plain.config(optimizer)
        if not hasattr(rate := getattr(optimizer, "_learning_rate", np.float32()), "dtype"):
            config["learning_rate"] = rate  # a schedule, which may have no config
        found |= {f"{path} {name}": plain.value(value) for name, value in config.items()}
    if not hasattr(model, "_compile_config"):  # which `internals` reports
        return found
    given = getattr(model._compile_config, "config", {})
    return found | {name: plain.value(given.get(name)) for name in ("loss", "loss_weights")}


def rates(model: Any) -> dict[str, float]:
    """The learning rates that callbacks can change, by optimizer."""
    return {path: float(to_array(rate)) for path, rate in _rate_variables(model).items()}


def set_rates(model: Any, stored: Mapping[str, float]) -> None:
    for path, rate in _rate_variables(model).items():
        if path in stored:
            rate.assign(stored[path])


def _rate_variables(model: Any) -> dict[str, Any]:
    found = {path: state.rate_variable(one) for path, one in state.optimizers(model).items()}
    return {path: rate for path, rate in found.items() if rate is not None}
