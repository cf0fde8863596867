"""A quick digest of a tensor, to tell whether ranks have the same one."""

from typing import Any

import numpy as np

from trajstore._base import dtypes
from trajstore._base.types import checksum
from trajstore._frameworks import registry

_VALUES = 1024  # about so many of a large one


def digest(value: Any) -> int:
    most = _VALUES ** (1 / (sum(size > 1 for size in value.shape) or 1))
    steps = tuple(slice(None, None, max(1, int(size / most))) for size in value.shape)
    some = value.detach() if hasattr(value, "detach") else value
    array = np.asarray(registry.to_array(some[steps] if steps else some))
    return checksum(dtypes.to_bytes(array, dtypes.name_of(array)))
