"""Storing an optimizer's state, and checking that it fits before it is loaded.

PyTorch itself would load it into any optimizer with as many parameters.
"""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from trajstore._base import optional
from trajstore._frameworks.binding import Stateful
from trajstore._frameworks.torch import tensors, torch_values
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
    step, hold = partial(_step, optimizer), partial(_hold, optimizer)
    return Stateful(keeper.state_dict, put, about, misfit, parameters, step, hold=hold)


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
    with keeping_dtypes(optimizer):
        keeper.load_state_dict(value)


@contextlib.contextmanager
def keeping_dtypes(optimizer: Any) -> Iterator[None]:
    """Keep `load_state_dict` from casting slots to their parameter's dtype, which rounds them."""
    optimizer, given = _unwrapped(optimizer), list[Any]()
    # PyTorch's own optimizers need their large slots cast, should the model's dtype have changed.
    is_pytorchs = type(optimizer).__module__.startswith("torch.optim")

    def note(_: Any, state: Any) -> None:
        numbers = (at for group in state.get("param_groups", ()) for at in group["params"])
        given[:] = [state["state"].get(number) for number in numbers]

    def undo_casts(_: Any) -> None:
        parameters = (one for group in optimizer.param_groups for one in group["params"])
        for parameter, stored in zip(parameters, given, strict=False):
            slots = optimizer.state[parameter] if isinstance(stored, dict) else {}
            for name in slots.keys() & (stored or {}).keys():
                old, new = stored[name], slots[name]
                is_cast = torch_values.is_tensor(old) and old.dtype != new.dtype and name != "step"
                if is_cast and not (is_pytorchs and old.ndim):
                    slots[name] = old.to(new.device)
        given.clear()

    with contextlib.ExitStack() as hooks:
        if hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks"):  # a wrapper may have none
            hooks.callback(optimizer.register_load_state_dict_pre_hook(note).remove)
            hooks.callback(optimizer.register_load_state_dict_post_hook(undo_casts).remove)
        yield


def _hold(optimizer: Any) -> Callable[[], None]:
    """Note an optimizer's tensors, and return a function that moves loaded values into them.

    Loading replaces them, but a CUDA graph that was captured goes on using their addresses.
    """
    slots = {key: dict(one) for key, one in optimizer.state.items() if isinstance(one, dict)}
    groups = list(map(dict, optimizer.param_groups))

    def settle() -> None:
        pairs = [
            (old, optimizer.state[key]) for key, old in slots.items() if key in optimizer.state
        ]
        written = set()
        for old, new in (*pairs, *zip(groups, optimizer.param_groups, strict=False)):
            for name in (name for name in old if name in new):
                # A tensor that two groups share may have another value in each by now.
                if _can_take(old[name], new[name]) and (
                    id(old[name]) not in written or old[name].equal(new[name].to(old[name].device))
                ):
                    tensors.fill(old[name], new[name])
                    new[name] = old[name]
                    written.add(id(old[name]))

    return settle


def _can_take(old: Any, new: Any) -> bool:
    if not all(torch_values.is_tensor(one) and torch_values.is_plain(one) for one in (old, new)):
        return False
    return type(old) is type(new) and (old.shape, old.dtype) == (new.shape, new.dtype)
