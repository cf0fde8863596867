"""Encoding numbers for the page."""

import base64
import math
from typing import Any

import numpy as np

Answer = dict[str, Any]


def marked(value: float) -> float | str:
    """Return a value for JSON: as text if it is not finite, since null means no value."""
    return value if math.isfinite(value) else str(value)


def packed(values: np.ndarray) -> str:
    return base64.b64encode(np.ascontiguousarray(values, "<f4").tobytes()).decode()


def exact(value: Any) -> str:
    """Format one element with all the digits that tell it from the neighbouring values."""
    is_short = value.dtype.itemsize <= 2 and value.dtype.kind not in "iub"
    return str(np.float32(value) if is_short else value)
