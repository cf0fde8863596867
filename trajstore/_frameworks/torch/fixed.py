"""The entries of a state_dict that cannot be loaded, so that restoring only compares them.

Those are bitsandbytes' 4-bit weights with their scales, and weights that are offloaded.
"""

import sys
from collections.abc import Mapping
from typing import Any

from trajstore._base import dtypes
from trajstore._base.types import checksum
from trajstore._frameworks.torch import offloaded, tensors, torch_values

ADVICE = (
    "a quantized or offloaded weight can only be compared, and this one has other values. Load the "
    "base model as it was loaded for the run"
)


def names_in(state: Mapping[str, Any]) -> set[str]:
    if not {"accelerate.hooks", "bitsandbytes"} & sys.modules.keys():
        return set()
    found = {
        k for k, one in state.items() if torch_values.is_tensor(one) and offloaded.place_of(one)
    }
    quantized = {name.rpartition(".quant_state.")[0] for name in state if _is_of_4_bits(name)}
    return found | {
        name
        for name in (state if quantized else ())
        if name in quantized or name.rpartition(".")[0] in quantized or _is_of_4_bits(name)
    }


def _is_of_4_bits(name: str) -> bool:
    return ".quant_state.bitsandbytes__" in name


def digest(tensor: Any, dtype: str | None = None) -> int:
    """Digest a tensor as a frame does that stores it in `dtype`."""
    array = tensors.to_array(tensor, dtype)
    return checksum(dtypes.to_bytes(array, dtypes.name_of(array)))
