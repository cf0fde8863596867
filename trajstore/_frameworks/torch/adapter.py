"""PyTorch's modules, optimizers, generators and tensors."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from trajstore._base import optional
from trajstore._base.nesting import OPTIMIZER, PACKED
from trajstore._base.types import STATE
from trajstore._frameworks import stateful
from trajstore._frameworks.binding import Adapter, Binding, Place, Recognized, without_value
from trajstore._frameworks.registry import to_array
from trajstore._frameworks.torch import loaders, offloaded, optimizers, tensors, torch_values
from trajstore._frameworks.torch.distributed import shards
from trajstore._frameworks.torch.modules import TorchModule

if TYPE_CHECKING:
    import torch
else:
    torch = optional.Later("torch")


class _Torch(Adapter):
    def find(self, value: Any, place: Place) -> Recognized | None:
        if isinstance(value, torch.optim.Optimizer):
            own = optimizers.in_shards(value, place.root) if place.in_shards else None
            return Recognized(OPTIMIZER, stateful=own or optimizers.as_stateful(value))
        if shards.is_older_kind(value):
            return Recognized("tensor", through=(shards.of_older_kind(value), lambda same: None))
        if isinstance(value, torch.nn.Module):
            return Recognized("module", module=TorchModule(value, place.in_shards))
        if isinstance(value, torch.Generator):
            own = stateful.of_class(value, value.get_state, lambda new: value.set_state(new.cpu()))
            return Recognized(PACKED, stateful=own)
        if loader := loaders.as_stateful(value):
            return Recognized(PACKED, stateful=loader)
        return None

    def to_array(self, value: Any) -> np.ndarray | None:
        return tensors.to_array(value) if isinstance(value, torch.Tensor) else None

    def cast(self, value: Any, dtype: str) -> np.ndarray | None:
        return tensors.to_array(value, dtype) if isinstance(value, torch.Tensor) else None

    def bind(self, value: Any, plain: Binding) -> Binding | None:
        if not isinstance(value, torch.Tensor):
            return None
        if torch.nn.parameter.is_lazy(value):
            return without_value(plain)
        if offloaded.place_of(value):
            plain.identity, plain.dtype = tensors.identity(value), torch_values.name_of(value.dtype)
            return plain
        if value.is_meta:
            return without_value(plain, "it is on the meta device, where it has no values")
        plain.identity, plain.node = tensors.identity(value), {"torch": torch_values.traits(value)}
        plain.read, plain.write = partial(tensors.to_array, value), partial(tensors.fill, value)
        plain.dtype, plain.value = torch_values.name_of(value.dtype), value
        if value.is_cuda and value.numel() and tensors.is_ordinary(value):
            plain.on_gpu = value
        return plain


ADAPTER = _Torch()


def generators(every_device: bool = False) -> list[Binding]:
    """Bind PyTorch's global random states: the CPU's, and the current GPU's or every device's."""

    def of(name: str, package: Any, *device: int) -> Binding:
        def read() -> np.ndarray:
            return to_array(package.get_rng_state(*device))

        def write(array: np.ndarray) -> None:
            package.set_rng_state(torch_values.to_torch(array), *device)

        return Binding(f"random/{name}", f"torch/{name}/random_state", read, write, STATE)

    found = [of("cpu", torch), *([of("cuda", torch.cuda)] if torch.cuda.is_available() else [])]
    if every_device and torch.cuda.is_available():
        others = set(range(torch.cuda.device_count())) - {torch.cuda.current_device()}
        found += [of(f"cuda:{number}", torch.cuda, number) for number in sorted(others)]
    for name in ("mps", "xpu") if every_device else ():
        if getattr(getattr(torch, name, None), "is_available", bool)():
            found.append(of(name, getattr(torch, name)))
    return found
