"""How a fit is set up, in values that are the same in every process."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from trajstore import _secrets
from trajstore._base import text
from trajstore._base.types import WEIGHT, checksum
from trajstore._frameworks import restore, trials
from trajstore._frameworks.keras import budget, state, training, which_keras
from trajstore._frameworks.keras.resolve import Resolver
from trajstore._frameworks.keras.structure import Structure, children, outline
from trajstore._frameworks.registry import to_array
from trajstore._history.stored import StoredFrame
from trajstore._trainers.keras import plain
from trajstore._trainers.keras.running import RunningFit
from trajstore._trainers.keras.stored_fits import FitSetup, differences

_OBJECTS = ("initializer", "regularizer", "constraint", "activation")
_SAMPLED_ROWS = 64


def describe(model: Any, fit: RunningFit | None, steps: int | None) -> FitSetup:
    trial = trials.current()
    own = {f"hyperparameter {k}": plain.value(v) for k, v in trial.values.items()} if trial else {}
    data, seed_and_data = {"the number of steps": steps}, {"the random seed": _seed(model)}
    if fit is not None and fit.frame is not None:
        size = fit.argument("batch_size") or (32 if fit.has_arrays else None)
        data["batch_size"] = plain.value(size)
        data["class_weight"] = plain.value(fit.argument("class_weight"))
        seed_and_data["the digest of the data"] = _sample_digest(
            [fit.argument("x"), fit.argument("y")]
        )
    name = trial.name if trial else None
    return FitSetup(
        _secrets.masked(own) | _layers(model), _compiled(model), data, seed_and_data, name
    )


def _seed(model: Any) -> Any:
    """The one that `set_random_seed` passed on to the back end, if that keeps it."""
    keras = which_keras.package_of(model)
    if which_keras.name_of(keras) == which_keras.KERAS_2:
        return sys.modules["tensorflow.python.eager.context"].global_seed()
    from keras.src.backend.common import global_state

    return global_state.get_global_attribute("global_random_seed")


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
    given = getattr(getattr(model, "_compile_config", None), "config", {})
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


def compile_as_stored(
    model: Any, fit: RunningFit | None, frame: StoredFrame, old: FitSetup
) -> None:
    """If the script has changed more than a plain learning rate, which the state brings back."""
    changed = differences(old.compiled, _compiled(model))
    plain = {f"{path} learning_rate" for path in _rate_variables(model)}
    if all(name in plain and isinstance(old.compiled[name], float) for name in changed):
        return
    part = restore.find_part(frame, None)
    if part is None or part.training is None or fit is None or fit.feed is None:
        return
    allowed = budget.of_frame(frame.schema.tensors, part)
    training.compile_model(frame.title, model, part.training, Resolver(None, True), allowed)
    if which_keras.package_of(model).backend.backend() != "tensorflow":
        model._symbolic_build(iterator=fit.feed)  # as `fit` did for the optimizer that it had
        fit.feed.reset()
    model.make_train_function()


def warn_of_changes(title: str, model: Any, old: FitSetup, new: FitSetup) -> None:
    """Warn of settings that differ from the stored fit's, once that has been restored."""
    undone = differences(new.compiled, _compiled(model))
    ignored, used = (
        [],
        list(
            differences(
                {**old.data, **old.seed_and_data}, {**new.data, **new.seed_and_data}
            ).values()
        ),
    )
    for name, said in differences(old.compiled, new.compiled).items():
        if name in undone:
            ignored.append(said)
        elif not name.endswith("learning_rate"):  # which is then the one that callbacks had set
            used.append(said)
    if ignored:
        text.warn(
            f"{title}: the unfinished fit goes on as it was stored, so these changes are ignored: "
            f"{'; '.join(ignored[:5])}. To train with them, choose "
            "another `group`."
        )
    if used:
        text.warn_inexact(
            f"{title}: the unfinished fit goes on, but not as it began: "
            f"{'; '.join(used[:5])}. To start afresh, choose another `group`."
        )
