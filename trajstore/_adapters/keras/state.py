"""What training needs to go on, apart from the weights: optimizers, and the state of dropout."""

import contextlib
import sys
from typing import Any

from trajstore._adapters.binding import Binding, bind, join, to_array, to_torch
from trajstore._adapters.keras import flavor
from trajstore._adapters.keras.structure import Structure, outline, short_name
from trajstore._base.records import STATE


def of_optimizer(optimizer: Any, prefix: str = "") -> list[Binding]:
    """Its step, rate, slots and loss scale."""
    variables = optimizer.variables
    variables = list(variables if isinstance(variables, list) else variables())
    if flavor.name_of(flavor.package_of(optimizer)) == flavor.KERAS_2:
        scale = getattr(optimizer, "_loss_scale", None)
        variables += getattr(scale, "_weights", {}).values()
        rate = getattr(getattr(optimizer, "inner_optimizer", optimizer), "_learning_rate", None)
        variables += [rate] if hasattr(rate, "assign") else []
    return [
        bind(variable, join(prefix, f"w{i}"), join(prefix, short_name(variable)), STATE)
        for i, variable in enumerate(variables)
    ]


def of_model(model: Structure) -> list[Binding]:
    """Builds the optimizer if need be, so that its slots exist before the first step too."""
    root, found = model.root, []
    _build_optimizer(root)
    optimizers = {id(v): (k, v) for k, v in sorted(vars(root).items()) if flavor.is_optimizer(v)}
    for attribute, optimizer in optimizers.values():
        found += of_optimizer(optimizer, attribute)
    seen = set()
    for path, layer in outline(root):
        for i, variable in enumerate(_random_states(layer)):
            if id(variable) not in seen:
                seen.add(id(variable))
                key = join(join("random", path), f"w{i}")
                found.append(bind(variable, key, f"{layer.name}/random_state", STATE))
    if flavor.package_of(root).backend.backend() == "torch":
        found += _torch_generators()
    return found


def _torch_generators() -> list[Binding]:
    """On PyTorch, a dropout layer without a seed of its own draws from these."""
    torch = sys.modules["torch"]
    devices = {"cpu": torch} | ({"cuda": torch.cuda} if torch.cuda.is_available() else {})
    return [
        Binding(
            f"random/{name}",
            f"torch/{name}/random_state",
            lambda device=device: to_array(device.get_rng_state()),  # type: ignore[misc]
            lambda array, device=device: device.set_rng_state(to_torch(array)),  # type: ignore[misc]
            STATE,
        )
        for name, device in devices.items()
    ]


def _build_optimizer(model: Any) -> None:
    optimizer = getattr(model, "optimizer", None)
    inner: Any = getattr(optimizer, "inner_optimizer", optimizer)
    if optimizer is None or getattr(optimizer, "built", getattr(inner, "_built", False)):
        return
    strategy = getattr(model, "distribute_strategy", None)
    with strategy.scope() if strategy else contextlib.nullcontext():
        if flavor.name_of(flavor.package_of(model)) == flavor.KERAS_3:
            optimizer.build(model.trainable_variables)
        elif hasattr(inner, "build"):
            inner.build(model.trainable_variables)
        else:
            inner._create_all_weights(model.trainable_variables)


def _random_states(layer: Any) -> list[Any]:
    states = [generator.state for generator in getattr(layer, "_seed_generators", ())]
    # Keras 2 keeps one only after tf_keras.backend.experimental.enable_tf_random_generator().
    generator = getattr(vars(layer).get("_random_generator"), "_generator", None)
    return states if generator is None else [*states, generator.state]
