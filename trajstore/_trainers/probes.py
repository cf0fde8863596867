"""A cheap sign of whether the weights were swapped."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from trajstore._base import dtypes, nesting
from trajstore._base.types import UNTRAINED, WEIGHT
from trajstore._frameworks import registry
from trajstore._frameworks.torch.distributed import shards
from trajstore._frameworks.torch.modules import TorchModule
from trajstore._frameworks.tree import Walk

Probe = Callable[[], bytes]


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
    return lambda: b"".join(np.asarray(one.read()).tobytes() for one in smallest)


def of_own_pieces(title: str, source: Any) -> Probe:
    """Probe this rank's pieces, since one rank may not ask a sharded model for its state_dict."""
    walk = Walk(title, source, is_target=True)
    modules = [one.of.module for one in walk.receivers if isinstance(one.of, TorchModule)]
    trained = [one for module in modules for one in module.parameters() if one.requires_grad]
    trained += [one.value for one in walk.bindings if one.role == WEIGHT and one.value is not None]
    some = [one for one in trained if math.prod(shards.local(one).shape)][:2]
    return lambda: b"".join(
        registry.to_array(shards.local(one).reshape(-1)[:4096]).tobytes() for one in some
    )
