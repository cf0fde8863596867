"""PyTorch's modules and optimizers."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from trajstore._adapters.binding import Bundle, is_a, to_array, to_torch
from trajstore._base.types import STATE


def state_of_module(value: Any) -> Mapping[str, Any] | None:
    return value.state_dict(keep_vars=True) if is_a(value, "torch.nn", "Module") else None


def optimizer_bundle(value: Any, key: str, name: str) -> Bundle | None:
    """A fresh optimizer has no slots yet, so its state is loaded whole."""
    if not is_a(value, "torch.optim", "Optimizer"):
        return None

    def read() -> dict[str, np.ndarray]:
        stored = value.state_dict()
        tensors, plain = {}, {}
        for number, slots in stored["state"].items():
            for slot, item in slots.items():
                if is_a(item, "torch", "Tensor"):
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
