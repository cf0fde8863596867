"""Storing an optimizer's state, and checking that it fits before it is loaded.

PyTorch itself would load it into any optimizer with as many parameters.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from trajstore._base import optional
from trajstore._frameworks.binding import Stateful
from trajstore._frameworks.torch import torch_values
from trajstore._frameworks.torch.distributed import flat

if TYPE_CHECKING:
    import torch
else:
    torch = optional.Later("torch")

# A state without its class, as format 1's, is told by these settings and the shapes of these slots.
_SETTINGS = {"betas", "momentum", "nesterov", "alpha", "rho", "lr_decay", "etas", "lambd"}
_SETTINGS |= {"max_iter", "amsgrad", "momentum_decay"}
_SLOTS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "ax", "prev")
_Shapes = list[list[int] | None]


def as_stateful(optimizer: Any) -> Stateful:
    groups = [group["params"] for group in optimizer.param_groups]
    parameters = [one for group in groups for one in group]
    shapes = [None if torch.nn.parameter.is_lazy(one) else list(one.shape) for one in parameters]
    found = _stateful(optimizer, list(map(len, groups)), shapes, optimizer)
    return replace(found, like=lambda at, shape: parameters[at])


def in_shards(optimizer: Any, source: Any) -> Stateful | None:
    """Wrap an FSDP1 optimizer, whose model is in `source`. Return None for any other."""
    if not any(
        flat.is_flattened(one) for group in optimizer.param_groups for one in group["params"]
    ):
        return None
    if (model := flat.model_of(optimizer, source)) is None:
        return replace(own := as_stateful(optimizer), get=_needs_its_model, as_it_is=own)
    plain = flat.Optimizer(_unwrapped(optimizer), model)
    found = _stateful(optimizer, list(map(len, plain.groups)), plain.shapes(), plain)
    return replace(found, like=plain.like, as_it_is=as_stateful(optimizer))


def _needs_its_model() -> Any:
    raise TypeError("only FSDP's model knows what its optimizer holds. Put both into one dict")


def _stateful(optimizer: Any, sizes: list[int], shapes: _Shapes, keeper: Any) -> Stateful:
    """Wrap an optimizer whose groups have these `sizes`. `keeper` gives and takes its state."""

    def about() -> dict[str, Any]:
        groups, number = [], 0
        for group, size in zip(optimizer.param_groups, sizes, strict=True):
            groups.append({**group, "params": [*range(number, number + size)]})
            number += size
        plain = json.loads(json.dumps(groups, default=_number, skipkeys=True))  # for people
        return {"class": _class(optimizer), "shapes": shapes, "param_groups": plain}

    parameters = [one for group in optimizer.param_groups for one in group["params"]]
    put, misfit = partial(_load, optimizer, keeper), partial(_misfit, optimizer, sizes, shapes)
    return Stateful(keeper.state_dict, put, about, misfit, parameters, partial(_step, optimizer))


def _step(optimizer: Any) -> int | None:
    if not optimizer.state:
        return None
    first = next(iter(optimizer.state.values()))
    return int(first["step"]) if isinstance(first, dict) and "step" in first else None


def _number(value: Any) -> Any:
    return float(value) if getattr(value, "ndim", None) == 0 else str(value)


def _unwrapped(optimizer: Any) -> Any:
    while type(optimizer).__name__ == "AcceleratedOptimizer":
        optimizer = optimizer.optimizer
    return optimizer


def _class(optimizer: Any) -> str:
    return type(_unwrapped(optimizer)).__name__.removeprefix("Lightning")


def _misfit(
    optimizer: Any, sizes: list[int], own_shapes: _Shapes, about: Mapping[str, Any], value: Any
) -> str | None:
    own = _class(optimizer)
    if about.get("class", own) != own:
        return f"{about['class']} in the frame, {own} in the target"
    if not isinstance(value, Mapping) or not {"state", "param_groups"} <= value.keys():
        return None if "class" in about else "the frame has no optimizer's state there"
    groups = value["param_groups"]
    if (stored_sizes := [len(group["params"]) for group in groups]) != sizes:
        return f"groups of {stored_sizes} parameters, not {sizes}"
    if "class" not in about and not all(map(_are_alike, groups, optimizer.param_groups)):
        return f"the settings of another optimizer than {own}"
    shapes = about.get("shapes") or [
        next((list(slots[name].shape) for name in _SLOTS if slots.get(name) is not None), None)
        for slots in (value["state"].get(at, {}) for group in groups for at in group["params"])
    ]
    for at, pair in enumerate(zip(shapes, own_shapes, strict=False)):
        if None not in pair and pair[0] != pair[1]:
            stored, found = (tuple(one or ()) for one in pair)
            return f"parameter {at} has shape {stored} in the frame, {found} in the target"
    return None


def _are_alike(stored: Mapping[str, Any], own: Mapping[str, Any]) -> bool:
    decays = {one.get("decoupled_weight_decay") for one in (stored, own)} - {None}
    return not (stored.keys() ^ own.keys()) & _SETTINGS and len(decays) < 2


def _load(optimizer: Any, keeper: Any, value: Any) -> None:
    groups = value.get("param_groups", ()) if isinstance(value, Mapping) else ()
    for stored, own in zip(groups, optimizer.param_groups, strict=False):
        for name in stored.keys() & own.keys():
            if isinstance(own[name], tuple) and isinstance(stored[name], list):  # format 1
                stored[name] = tuple(stored[name])
            elif torch_values.is_tensor(own[name]) and torch_values.is_tensor(stored[name]):
                stored[name] = stored[name].to(own[name].device)
    keeper.load_state_dict(value)
