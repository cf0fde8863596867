"""What training needs to go on, apart from the weights: optimizers, and the state of dropout."""

import contextlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from trajstore._base.keys import escape, join
from trajstore._base.types import STATE
from trajstore._frameworks.binding import Binding
from trajstore._frameworks.keras import which_keras
from trajstore._frameworks.keras.structure import Structure, outline, short_name
from trajstore._frameworks.registry import bind

_BUILT_ON = "trains"


def of_optimizer(optimizer: Any, prefix: str = "") -> list[Binding]:
    """Bind an optimizer's step count, learning rate, slots and loss scale."""
    variables = optimizer.variables
    variables = list(variables if isinstance(variables, list) else variables())
    if which_keras.name_of(which_keras.package_of(optimizer)) == which_keras.KERAS_2:
        scale = getattr(optimizer, "_loss_scale", None)
        variables += getattr(scale, "_weights", {}).values()
        rate = rate_variable(optimizer)
        variables += [] if rate is None else [rate]
    return [
        bind(variable, join(prefix, f"w{i}"), join(prefix, short_name(variable)), STATE)
        for i, variable in enumerate(variables)
    ]


def rate_variable(optimizer: Any) -> Any:
    """Return an optimizer's learning rate variable, or None if the rate is a schedule."""
    rate = getattr(getattr(optimizer, "inner_optimizer", optimizer), "_learning_rate", None)
    return rate if hasattr(rate, "assign") else None


def of_model(model: Structure) -> list[Binding]:
    """Bind a model's optimizers and random state.

    A sole optimizer is built if need be, so that its slots exist before the first step too.
    """
    root, found = model.root, []
    named = optimizers(root)
    if list(named) == ["optimizer"]:  # where there are others, as in a GAN, it is an unused default
        _build(root, named["optimizer"], root.trainable_variables)
    for path, optimizer in named.items():
        found += of_optimizer(optimizer, path)
        if keys := _keys_built_on(optimizer, model):
            name = f"{path}/{_BUILT_ON}"
            found.append(
                Binding(name, name, partial(np.array, keys, object), lambda _: None, STATE)
            )
    seen = set()
    for path, layer in outline(root):
        for i, variable in enumerate(_random_states(layer)):
            if id(variable) not in seen:
                seen.add(id(variable))
                key = join(join("random", path), f"w{i}")
                found.append(bind(variable, key, f"{layer.name}/random_state", STATE))
    if which_keras.package_of(root).backend.backend() == "torch":
        from trajstore._frameworks.torch.adapter import generators

        found += generators()  # a dropout layer without a seed of its own draws from these
    return found


def optimizers(root: Any) -> dict[str, Any]:
    """Find a model's optimizers, by their paths through its attributes, dicts and lists."""
    found: dict[int, tuple[str, Any]] = {}
    waiting = [
        (name, vars(root)[name])
        for name in sorted(vars(root))
        if not name.startswith(("_self_", "_compile"))
    ]
    for path, value in waiting:
        if which_keras.is_optimizer(value):
            found.setdefault(id(value), (path, value))
        elif isinstance(value, Mapping | list | tuple) and path.count("/") < 3:
            items = value.items() if isinstance(value, Mapping) else enumerate(value[:100])
            waiting += [(f"{path}/{escape(step)}", item) for step, item in items]
    return dict(found.values())


def is_built(optimizer: Any) -> bool:
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    return bool(getattr(optimizer, "built", getattr(inner, "_built", False)))


def _keys_built_on(optimizer: Any, model: Structure) -> list[str]:
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if hasattr(inner, "_index_dict"):  # Keras 2
        keys = {inner._var_key(variable): key for key, variable in model.variables.items()}
        own = list(inner._index_dict)
    else:
        keys = {id(variable): key for key, variable in model.variables.items()}
        own = [id(variable) for variable in getattr(inner, "_trainable_variables", ())]
    return [keys[one] for one in own] if keys.keys() >= set(own) else []


def build_optimizers(root: Any, stored: Mapping[str, np.ndarray], prefix: str) -> None:
    """Build each of a model's optimizers on the weights that the frame says it trains.

    Otherwise only a first step would tell a GAN's optimizers whose weights they train.
    """
    model = Structure(root)
    for path, optimizer in optimizers(root).items():
        keys = stored.get(join(prefix, f"{path}/{_BUILT_ON}"))
        if keys is not None and model.variables.keys() >= set(keys):
            _build(root, optimizer, [model.variables[key] for key in keys])


def _build(model: Any, optimizer: Any, variables: list[Any]) -> None:
    if is_built(optimizer):
        return
    inner: Any = getattr(optimizer, "inner_optimizer", optimizer)
    strategy = getattr(model, "distribute_strategy", None)
    with strategy.scope() if strategy else contextlib.nullcontext():
        if which_keras.name_of(which_keras.package_of(model)) == which_keras.KERAS_3:
            optimizer.build(variables)
        elif hasattr(inner, "build"):
            inner.build(variables)
        else:
            inner._create_all_weights(variables)


def _random_states(layer: Any) -> list[Any]:
    states = [generator.state for generator in getattr(layer, "_seed_generators", ())]
    # Keras 2 keeps one only after tf_keras.backend.experimental.enable_tf_random_generator().
    generator = getattr(vars(layer).get("_random_generator"), "_generator", None)
    return states if generator is None else [*states, generator.state]
