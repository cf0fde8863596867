"""How a model was compiled: stored with it, and applied to the rebuilt one."""

import copy
import inspect
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

from trajstore._base import text
from trajstore._base.containers import map_leaves
from trajstore._base.types import Training
from trajstore._formats import keras_configs
from trajstore._frameworks.keras import customs, state, upgrade, which_keras
from trajstore._frameworks.keras.budget import Budget, OverBudget, enforced
from trajstore._frameworks.keras.resolve import Resolver
from trajstore.errors import ModelError

_BY_OUTPUT = ("loss", "loss_weights", "metrics", "weighted_metrics")


def describe(title: str, model: Any) -> Training:
    keras = which_keras.package_of(model)
    given = dict(model._compile_config.config)
    own = _own_parameters(model)
    given |= {
        name: getattr(model, name) for name in own if name not in given and hasattr(model, name)
    }
    config = {}
    for part, serialize in _parts(model, given, keras):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                config.update(json.loads(json.dumps(serialize())))
        except Exception as error:
            text.warn(
                f"{title}: cannot store the model's {part} ({text.first_line(error)}). The weights "
                "are stored all the same; `compile` the loaded model yourself."
            )
    for node in keras_configs.nodes(config):
        # PyTorch's own Adam, say, is plain Adam to any other backend.
        if re.match(r"keras\.src\.backend\.\w+\.optimizers", str(node.get("module"))):
            node["module"], node["registered_name"] = "keras.optimizers", None
    named = keras_configs.strings(config)
    found = [
        (keras.utils.get_registered_name(thing), thing) for thing in customs.find(given.values())
    ]
    found = [(n, thing) for n, thing in found if {n, thing.__name__} & named and n != "<lambda>"]
    for name in customs.namesakes(found):
        for part in [
            part for part in config if name in keras_configs.strings({part: config[part]})
        ]:
            del config[part]
            text.warn(
                f"{title}: cannot store the model's {part}: different objects in it are all named "
                f"{name!r}. The weights are stored; `compile` the loaded model yourself."
            )
    things = [customs.record(title, name, thing) for name, thing in found]
    details = {
        "config": config,
        "outputs": list(getattr(model, "output_names", None) or ()),
        "version": keras.__version__,
        "backend": keras.backend.backend(),
    }
    return Training(details, tuple(things))


def _own_parameters(model: Any) -> list[str]:
    """List the parameters of a subclass's own `compile`, such as a GAN's two optimizers."""
    if which_keras.is_keras_own(type(model).compile):
        return []
    every = list(inspect.signature(type(model).compile).parameters.values())[1:]
    return [one.name for one in every if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]


def _accepted(model: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Leave out the arguments that a subclass's own `compile` sets by itself."""
    parameters = inspect.signature(type(model).compile).parameters
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    is_own = not which_keras.is_keras_own(type(model).compile)
    return {k: v for k, v in given.items() if k in parameters or takes_any or not is_own}


def _parts(model: Any, given: dict[str, Any], keras: Any) -> Iterator[tuple[str, Any]]:
    if not which_keras.is_keras_own(type(model).get_compile_config):
        yield (
            "compile config",
            lambda: keras.utils.serialize_keras_object(model.get_compile_config()),
        )
        return
    for part, value in given.items():
        yield part, lambda one={part: value}: keras.utils.serialize_keras_object(one)


def compile_model(
    title: str,
    model: Any,
    training: Training,
    resolver: Resolver,
    budget: Budget,
    *,
    for_state: bool = False,
) -> None:
    """Compile a model as it was stored.

    A model that cannot be compiled still predicts, so that is an error only `for_state`.
    """
    keras = which_keras.package_of(model)
    try:
        config = copy.deepcopy(training.details["config"])
        if training.details.get("upgrade") and which_keras.name_of(keras) == which_keras.KERAS_3:
            config = upgrade.to_keras_3(config, keras)
        _rename_outputs(config, training.details.get("outputs", ()), model)
        if training.details.get("backend") != keras.backend.backend():
            config.pop("jit_compile", None)
        known = resolver.custom_objects(config, training.customs, keras)
        with (
            keras.utils.custom_object_scope(known),
            enforced(budget.for_compiling(), keras, config),
        ):
            if not which_keras.is_keras_own(type(model).compile_from_config):
                model.compile_from_config(config)
                return
            if (
                training.details.get("upgrade")
                and which_keras.name_of(keras) == which_keras.KERAS_2
            ):
                for node in keras_configs.nodes(config):
                    upgrade.name_module(node, keras)
            given = keras.utils.deserialize_keras_object(
                config, custom_objects=known, safe_mode=resolver.safe_mode
            )
            # A loss or metric given by name is looked up only at the first batch.
            named = {k: _named(v, known) if k in _BY_OUTPUT else v for k, v in given.items()}
            model.compile(**_accepted(model, named))
    except (Exception, OverBudget) as error:
        is_ours = which_keras.root_package(type(error)) == "trajstore"
        reason = f"{str(error).removesuffix('.')}." if is_ours else None
        if for_state:
            raise ModelError(
                f"{title}: the model cannot be compiled as it was, so it has no place for the "
                f"state: {reason or text.first_line(error)} Load it with compile=False, compile it "
                "yourself, and call `restore(model, frame, state=True)`."
            ) from error
        text.warn(
            f"{title}: the model is loaded but not compiled: {reason or text.first_line(error)} "
            "Pass compile=False if you need no `evaluate` or `fit`."
        )


def set_learning_rate(model: Any, rate: float | None) -> None:
    """Set the learning rate, which a callback may have changed; a schedule is left alone."""
    variable = state.rate_variable(getattr(model, "optimizer", None))
    if rate is not None and variable is not None:
        variable.assign(rate)


def _named(value: Any, known: dict[str, Any]) -> Any:
    return map_leaves(
        lambda one: known.get(one, one) if isinstance(one, str) else one, value, (list,)
    )


def _rename_outputs(config: dict[str, Any], then: Any, model: Any) -> None:
    """Replace the stored output names in a compile config with this model's.

    The stored architecture may be from another process, with other automatic names.
    """
    now = dict(zip(then, getattr(model, "output_names", None) or (), strict=False))
    for part in _BY_OUTPUT:
        value = config.get(part)
        if isinstance(value, dict) and value.keys() <= now.keys():
            config[part] = {now[name]: item for name, item in value.items()}
