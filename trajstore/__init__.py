"""A model's whole training history in one append-only archive.

The public interface is what `__all__` lists here, and `trajstore.errors`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from trajstore._analysis.change import TensorDiff
from trajstore._analysis.diff import Diff, diff
from trajstore._frames import Frames
from trajstore._history.frame import Frame
from trajstore.errors import TrajstoreError
from trajstore.trajectory import Trajectory

if TYPE_CHECKING:
    from trajstore.callbacks import Logger

__version__ = "0.1.0"
__all__ = [
    "Diff",
    "Frame",
    "Frames",
    "Logger",
    "TensorDiff",
    "Trajectory",
    "TrajstoreError",
    "diff",
]

# These import a framework, so they wait until they are asked for.
_LAZY = {"Logger": "callbacks"}


def __getattr__(name: str) -> Any:
    if name in _LAZY.values():
        return importlib.import_module(f"trajstore.{name}")
    if name in _LAZY:
        return getattr(importlib.import_module(f"trajstore.{_LAZY[name]}"), name)
    raise AttributeError(f"module 'trajstore' has no attribute {name!r}")
