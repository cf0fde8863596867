"""A cheap sign of whether the weights were swapped after the last step.

Any step may be the last. Reading a weight back at each would make the CPU wait for the GPU, so a
few values are copied where they lie, and are read only at the end.
"""

import math
from collections.abc import Callable
from typing import Any

from trajstore._base import dtypes, nesting
from trajstore._base.types import UNTRAINED, WEIGHT
from trajstore._frameworks import registry
from trajstore._frameworks.torch import torch_values
from trajstore._frameworks.torch.distributed import shards, zero
from trajstore._frameworks.torch.modules import TorchModule
from trajstore._frameworks.tree import Walk

_SAMPLED = 4096


class Sample:
    """Copies of a few of the weights' values. Comparing two is what reads them."""

    def __init__(self, copies: list[Any]) -> None:
        self._copies = copies

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sample) and self._bytes() == other._bytes()

    def _bytes(self) -> bytes:
        return b"".join(registry.to_array(one).tobytes() for one in self._copies)


Probe = Callable[[], Sample]


def _copy_in_place(tensor: Any) -> Any:
    local = shards.local(tensor.detach() if torch_values.is_tensor(tensor) else tensor)
    some = local.reshape(-1)[:_SAMPLED]
    return some.clone() if torch_values.is_tensor(some) else some.copy()


def of_smallest(walk: Walk) -> Probe:
    untrained = {key for one in nesting.modules(walk.shape) for key in one.frozen | one.buffers}
    trained = [
        one
        for one in walk.bindings
        if one.role == WEIGHT and one.key not in untrained and not UNTRAINED.search(one.name)
        if one.shape and dtypes.is_float(one.dtype or "") and not one.problem
        if one.node != "jax"  # which may be donated
    ]
    smallest = sorted(trained, key=lambda one: math.prod(filter(None, one.shape or ())))[:2]
    return lambda: Sample(
        [one.read() if one.value is None else _copy_in_place(one.value) for one in smallest]
    )


def of_own_pieces(title: str, source: Any) -> Probe:
    """Probe this rank's pieces, since one rank may not ask a sharded model for its state_dict."""
    walk = Walk(title, source, is_target=True)
    modules = [one.of.module for one in walk.receivers if isinstance(one.of, TorchModule)]
    parameters = (one for module in modules for one in module.parameters())
    trained = [zero.own_values(one) for one in parameters if one.requires_grad]
    trained += [one.value for one in walk.bindings if one.role == WEIGHT and one.value is not None]
    some = [one for one in trained if math.prod(shards.local(one).shape)][:2]
    return lambda: Sample(list(map(_copy_in_place, some)))
