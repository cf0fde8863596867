"""Telling weights that a script has loaded from those that it has drawn, which may differ anyway.

No framework records that. But some tensors start from known values, and PyTorch counts the writes
to each tensor.
"""

import math
from typing import Any

from trajstore._frameworks.keras import which_keras
from trajstore._frameworks.keras.structure import outline

_DRAWN, _MOST_WRITES = 1, 8  # a tensor's count once its layer is made; and before any training
_TINY = 1e-4  # some models draw their biases, but smaller than this


def keras_offsets(model: Any) -> list[Any]:
    """List the biases and normalizations' offsets that Keras has set to zero."""
    own = (layer for _, layer in outline(model) if which_keras.is_keras_own(type(layer)))
    return [
        getattr(layer, name, None)
        for layer in own
        for name in ("bias", "beta")
        if type(getattr(layer, f"{name}_initializer", None)).__name__ == "Zeros"
    ]


def _writes(tensor: Any) -> int:
    return int(getattr(tensor, "_version", _DRAWN))


def is_as_drawn(parameter: Any) -> bool:
    return _writes(parameter) == _DRAWN


def is_loaded(parameter: Any, layer: Any) -> bool:
    """Whether a PyTorch parameter of this layer is known to come from a file."""
    if _writes(parameter) > _MOST_WRITES:  # this script has trained it
        return False
    # `from_pretrained` marks the weights that it has read, but not a new head.
    if getattr(parameter, "_is_hf_initialized", False):
        return True
    if "Norm" in type(layer).__name__:
        return id(parameter) == id(getattr(layer, "bias", None)) and bool(parameter.count_nonzero())
    return type(layer).__module__.startswith("torch.nn") and _is_overwritten(layer)


def _is_overwritten(layer: Any) -> bool:
    """Whether a linear layer or convolution has got other values than any usual way to start."""
    weight, bias = (layer._parameters.get(name) for name in ("weight", "bias"))
    if weight is None or bias is None or "Transpose" in type(layer).__name__:
        return False
    if not _writes(weight) == _writes(bias) > _DRAWN or bias.max() - bias.min() < _TINY:
        return False
    largest_drawn = 1.01 / math.sqrt(weight[0].numel())
    return bool(weight[:16].abs().max() > largest_drawn)
