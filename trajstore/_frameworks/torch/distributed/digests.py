"""A digest of all of a tensor, to tell whether ranks have the same one."""

from typing import Any

import numpy as np

from trajstore._base import dtypes
from trajstore._base.types import checksum
from trajstore._frameworks import registry
from trajstore._frameworks.torch import tensors, torch_values


def digest(value: Any) -> int:
    """Digest an array or a tensor where it lies, without a copy if its memory is one block."""
    if torch_values.is_tensor(value) and value.numel():
        if (data := tensors.bytes_of(value)) is not None:
            return checksum(data)
        if value.is_cuda and tensors.is_ordinary(value):
            return checksum(repr(tensors.fingerprint(value)).encode())
    array = value if type(value) is np.ndarray else registry.to_array(value)
    return checksum(dtypes.to_bytes(np.ascontiguousarray(array), dtypes.name_of(array)))
