"""PyTorch's modules, optimizers and tensors."""

import json
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from trajstore._adapters.binding import (
    Adapter,
    Binding,
    Bundle,
    Found,
    Place,
    escape,
    without_value,
)
from trajstore._adapters.registry import bind, to_array
from trajstore._base import dtypes, optional
from trajstore._base.types import STATE

if TYPE_CHECKING:
    import torch
else:
    torch = optional.Later("torch")


class _Torch(Adapter):
    def find(self, value: Any, place: Place) -> Found | None:
        if isinstance(value, torch.optim.Optimizer):
            return Found("optimizer", own=_optimizer(value, place.key, place.name))
        if isinstance(value, torch.nn.Module):
            tensors = value.state_dict(keep_vars=True).items()
            return Found("module", [bind(one, escape(step), step) for step, one in tensors])
        return None

    def to_array(self, value: Any) -> np.ndarray | None:
        if not isinstance(value, torch.Tensor):
            return None
        tensor = value.detach().resolve_conj().resolve_neg().to("cpu", copy=True).contiguous()
        raw = tensor.reshape(-1).view(torch.uint8).numpy()
        return dtypes.from_bytes(raw, _dtype(tensor), tuple(tensor.shape))

    def bind(self, value: Any, plain: Binding) -> Binding | None:
        if not isinstance(value, torch.Tensor):
            return None
        if torch.nn.parameter.is_lazy(value) or value.is_meta:
            return without_value(plain)
        if value.numel():  # a state_dict has two tensor objects for one tied weight
            layout = (value.shape, value.stride(), value.dtype)
            plain.identity = (value.device, value.data_ptr(), *layout)
        plain.write, plain.dtype = partial(_copy_into, value), _dtype(value)
        return plain


ADAPTER = _Torch()


def _copy_into(tensor: Any, array: np.ndarray) -> None:
    with torch.no_grad():
        tensor.copy_(to_torch(array))


def _dtype(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def to_torch(array: np.ndarray) -> Any:
    dtype = getattr(torch, array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    raw = torch.from_numpy(array.reshape(-1).view(np.uint8).copy())
    return raw.view(dtype).reshape(array.shape)


def generators() -> list[Binding]:
    """The global random states."""

    def of(name: str, device: Any) -> Binding:
        def write(array: np.ndarray) -> None:
            device.set_rng_state(to_torch(array))

        key, name = f"random/{name}", f"torch/{name}/random_state"
        return Binding(key, name, lambda: to_array(device.get_rng_state()), write, STATE)

    return [of("cpu", torch), *([of("cuda", torch.cuda)] if torch.cuda.is_available() else [])]


def _optimizer(value: Any, key: str, name: str) -> Bundle:
    """A fresh optimizer has no slots yet, so its state is loaded whole."""

    def read() -> dict[str, np.ndarray]:
        stored = value.state_dict()
        tensors, plain = {}, {}
        for number, slots in stored["state"].items():
            for slot, item in slots.items():
                if isinstance(item, torch.Tensor):
                    tensors[f"{number}/{slot}"] = to_array(item)
                else:
                    plain[f"{number}/{slot}"] = item
        settings = {"param_groups": stored["param_groups"], "plain": plain}
        return {"settings": to_array(json.dumps(settings, default=float)), **tensors}

    def misfit(found: Mapping[str, np.ndarray]) -> str | None:
        groups = json.loads(found["settings"].item())["param_groups"]
        sizes = [[len(group["params"]) for group in side] for side in (groups, value.param_groups)]
        return None if sizes[0] == sizes[1] else f"groups of {sizes[0]} parameters, not {sizes[1]}"

    def write(found: Mapping[str, np.ndarray]) -> None:
        settings = json.loads(found["settings"].item())
        tensors = {step: to_torch(array) for step, array in found.items() if step != "settings"}
        state: dict[int, dict[str, Any]] = {}
        for step, item in (tensors | settings["plain"]).items():
            number, _, slot = step.partition("/")
            state.setdefault(int(number), {})[slot] = item
        for stored, own in zip(settings["param_groups"], value.param_groups, strict=True):
            stored.update({k: tuple(v) for k, v in stored.items() if isinstance(own.get(k), tuple)})
        value.load_state_dict({"state": state, "param_groups": settings["param_groups"]})

    return Bundle(key, name, STATE, read, write, misfit)
