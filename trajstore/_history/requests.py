"""What a caller says of a new frame."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trajstore._base.fields import FrameFields


@dataclass(frozen=True)
class About:
    label: str | None = None  # by default, the next number
    metrics: Mapping[str, Any] | None = None
    metadata: Mapping[str, Any] | None = None
    fields: FrameFields = field(default_factory=FrameFields)
    time: float | None = None


@dataclass(frozen=True)
class Storing:
    exact: bool = False
    supersede: bool = False
    models: bool = True
    compress: bool = True
    cast: bool = True  # whether `dtype` applies
    state: bool = True  # whether the snapshot's training state goes into the archive
    state_files: int = 0  # if so many are kept, the whole snapshot goes into a new one
    fit_state: Mapping[str, np.ndarray] = field(default_factory=dict)  # for that file alone


PLAINLY = Storing()
