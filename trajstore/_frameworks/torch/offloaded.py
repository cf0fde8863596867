"""Weights that Accelerate keeps on the CPU or on disk, while the module has them on "meta"."""

import sys
from collections.abc import Hashable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

_ATTRIBUTE = "trajstore_offloaded"


@dataclass(frozen=True)
class Place:
    weights: Mapping[str, Any]  # which may read a file for each
    name: str

    @property
    def identity(self) -> Hashable:
        return id(self.weights), self.name


def place_of(tensor: Any) -> Place | None:
    return getattr(tensor, _ATTRIBUTE, None) if tensor.is_meta else None


def read(tensor: Any) -> Any:
    """Return the values that a stand-in is for, and any other tensor as it is."""
    return (
        tensor
        if (place := place_of(tensor)) is None
        else place.weights[place.name].to(tensor.dtype)
    )


def put_in_stand_ins(state: MutableMapping[str, Any], module: Any) -> None:
    """Replace the offloaded entries of a state_dict by tensors that know where their values are."""
    if "accelerate.hooks" not in sys.modules:
        return
    for name, value in state.items():
        if getattr(value, "is_meta", False) is True and (place := _find(module, name)):
            state[name] = stand_in = value.detach()
            setattr(stand_in, _ATTRIBUTE, place)


def _find(module: Any, name: str) -> Place | None:
    """Look for an entry in the hooks of the modules on the way down to it."""
    while module is not None:
        hook = vars(module).get("_hf_hook")
        for one in getattr(hook, "hooks", [hook]):
            is_its_own = getattr(one, "place_submodules", False) or "." not in name
            if getattr(one, "offload", False) and is_its_own:
                return Place(one.weights_map, name)
        step, _, name = name.partition(".")
        module = module._modules.get(step)
    return None
