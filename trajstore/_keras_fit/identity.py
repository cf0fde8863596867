"""How a fit is set up, in values that are the same in every process."""

import contextlib
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from trajstore._adapters import restore
from trajstore._adapters.keras import budget, state, training, which_keras
from trajstore._adapters.keras.resolve import Resolver
from trajstore._adapters.keras.structure import Structure, children, outline
from trajstore._adapters.registry import to_array
from trajstore._base import text
from trajstore._base.types import WEIGHT
from trajstore._history import trials
from trajstore._history.stored import StoredFrame
from trajstore._keras_fit.running import Running
from trajstore._recording.fits import Setup, differences

_SCALARS = (bool, int, float, str, type(None))
# These differ from process to process, or from back end to back end.
_UNSTABLE = frozenset(
    ("name", "seed", "module", "registered_name", "shared_object_id", "build_config", "code")
)


def describe(model: Any, fit: Running | None, steps: int | None) -> Setup:
    trial = trials.current()
    own = {f"hyperparameter {k}": _plain(v) for k, v in trial.values.items()} if trial else {}
    data = {"the number of steps": steps}
    if fit is not None and fit.frame is not None:
        data["batch_size"] = _plain(fit.argument("batch_size") or (32 if fit.has_arrays else None))
        data["class_weight"] = _plain(fit.argument("class_weight"))
    return Setup(own | _layers(model), _compiled(model), data, trial.name if trial else None)


def _layers(model: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    layers = list(outline(model))
    for path, layer in layers:
        title = f"layer {path}" if path else "the model"
        is_graph = which_keras.inherits(layer, "Functional", "Sequential")
        found[title] = type(layer).__name__
        if layer.built or is_graph:
            found[f"{title}'s number of layers"] = len(children(layer))
        config = {"trainable": layer.trainable} | ({} if is_graph else _config(layer))
        for name, value in config.items():
            if isinstance(value, _SCALARS) or name.endswith(("regularizer", "size", "strides")):
                found[f"{title}'s {name}"] = _plain(value)
    if all(layer.built for _, layer in layers):
        weights = (one for one in Structure(model).bindings if one.role == WEIGHT)
        found["the weights' shapes"] = sorted(list(one.shape or ()) for one in weights)
    return found


def _compiled(model: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for path, wrapped in state.optimizers(model).items():
        optimizer = getattr(wrapped, "inner_optimizer", wrapped)
        found[path] = type(optimizer).__name__
        config = _config(optimizer)
        if not hasattr(rate := getattr(optimizer, "_learning_rate", np.float32()), "dtype"):
            config["learning_rate"] = rate  # a schedule, which may have no config
        found |= {f"{path} {name}": _plain(value) for name, value in config.items()}
    given = getattr(getattr(model, "_compile_config", None), "config", {})
    return found | {name: _plain(given.get(name)) for name in ("loss", "loss_weights")}


def _config(thing: Any) -> dict[str, Any]:
    try:
        config = dict(thing.get_config())
    except Exception:  # a user's class need not have one
        attributes = getattr(thing, "__dict__", {}).items()
        config = {k: v for k, v in attributes if isinstance(v, _SCALARS) and k[0] != "_"}
        config.pop("built", None)
    return {name: value for name, value in config.items() if name not in _UNSTABLE}


def _plain(value: Any, depth: int = 0) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, _SCALARS):
        return value
    if depth > 8 or (hasattr(value, "dtype") and hasattr(value, "shape")):
        return None
    if isinstance(value, Mapping):
        return {str(k): _plain(v, depth + 1) for k, v in value.items() if k not in _UNSTABLE}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, types.FunctionType):  # such as what focal_loss(gamma=2) returns
        bound = list(value.__defaults__ or ())
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):
                bound.append(cell.cell_contents)
        return [value.__name__, *(one for one in bound if isinstance(one, int | float))]
    return [type(value).__name__, _plain(_config(value), depth + 1)]


def rates(model: Any) -> dict[str, float]:
    """The learning rates that callbacks can change, by optimizer."""
    return {path: float(to_array(rate)) for path, rate in _rate_variables(model).items()}


def set_rates(model: Any, stored: Mapping[str, float]) -> None:
    for path, rate in _rate_variables(model).items():
        if path in stored:
            rate.assign(stored[path])


def _rate_variables(model: Any) -> dict[str, Any]:
    found = {
        path: getattr(getattr(one, "inner_optimizer", one), "_learning_rate", None)
        for path, one in state.optimizers(model).items()
    }
    return {path: rate for path, rate in found.items() if hasattr(rate, "assign")}


def compile_as_stored(model: Any, fit: Running | None, frame: StoredFrame, old: Setup) -> None:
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


def warn_of_changes(title: str, model: Any, old: Setup, new: Setup) -> None:
    """Call once the stored fit is restored."""
    undone = differences(new.compiled, _compiled(model))
    ignored, used = [], list(differences(old.data, new.data).values())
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
        text.warn(
            f"{title}: the unfinished fit goes on, but not as it began: "
            f"{'; '.join(used[:5])}. To start afresh, choose another `group`."
        )
