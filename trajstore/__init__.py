"""A model's whole training history in one append-only archive.

The public interface is what `__all__` lists here, and the modules `callbacks`, `errors`,
`lightning`, `plot`, `ray`, `trajectory` and `transformers`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from trajstore._analysis.diff import Diff, diff
from trajstore._analysis.tensor_diff import TensorDiff
from trajstore._frames import Frames
from trajstore._history.frame import Frame
from trajstore._history.trials import AUTO
from trajstore.errors import TrajstoreError
from trajstore.trajectory import Trajectory, all_layers

if TYPE_CHECKING:
    from trajstore._adapters.leftovers import Leftovers
    from trajstore._adapters.marks import State
    from trajstore._analysis.average import interpolate
    from trajstore._analysis.doctor.findings import Diagnosis, Finding
    from trajstore._analysis.pca import Projection
    from trajstore._analysis.stats import Stats
    from trajstore._import.importing import import_checkpoints
    from trajstore._loops.own import Recorder
    from trajstore._runs.comparing import Comparison, compare, pca
    from trajstore._runs.finding import groups
    from trajstore._tfdata.loading import load_dataset
    from trajstore._tfdata.saving import save_dataset
    from trajstore._tools.converting import convert
    from trajstore._tools.exporting import export
    from trajstore._tools.recovering import recover
    from trajstore._tools.verifying import verify
    from trajstore.callbacks import GTARLogger, Logger

__version__ = "0.1.0"
__all__ = [
    "AUTO",
    "Comparison",
    "Diagnosis",
    "Diff",
    "Finding",
    "Frame",
    "Frames",
    "GTARLogger",
    "Leftovers",
    "Logger",
    "Projection",
    "Recorder",
    "State",
    "Stats",
    "TensorDiff",
    "Trajectory",
    "TrajstoreError",
    "all_layers",
    "compare",
    "convert",
    "diff",
    "export",
    "groups",
    "import_checkpoints",
    "interpolate",
    "load_dataset",
    "pca",
    "recover",
    "save_dataset",
    "verify",
]

# These import a framework, or are seldom needed, so they wait until they are asked for.
_LAZY = {
    "_adapters.leftovers": ["Leftovers"],
    "_adapters.marks": ["State"],
    "_analysis.average": ["interpolate"],
    "_analysis.doctor.findings": ["Diagnosis", "Finding"],
    "_analysis.pca": ["Projection"],
    "_analysis.stats": ["Stats"],
    "_import.importing": ["import_checkpoints"],
    "_loops.own": ["Recorder"],
    "_runs.comparing": ["Comparison", "compare", "pca"],
    "_runs.finding": ["groups"],
    "_tfdata.loading": ["load_dataset"],
    "_tfdata.saving": ["save_dataset"],
    "_tools.converting": ["convert"],
    "_tools.exporting": ["export"],
    "_tools.recovering": ["recover"],
    "_tools.verifying": ["verify"],
    "callbacks": ["GTARLogger", "Logger"],
}


def __getattr__(name: str) -> Any:
    if name in ("callbacks", "lightning", "plot", "ray", "transformers"):
        return importlib.import_module(f"trajstore.{name}")
    if module := next((module for module, names in _LAZY.items() if name in names), None):
        return getattr(importlib.import_module(f"trajstore.{module}"), name)
    raise AttributeError(f"module 'trajstore' has no attribute {name!r}")
