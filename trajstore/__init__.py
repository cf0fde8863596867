"""A model's whole training history in one append-only archive.

The public interface is what `__all__` lists here, and the modules `callbacks`, `errors`,
`lightning`, `plot`, `ray`, `trajectory` and `transformers`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from trajstore._analysis.diff import Diff
from trajstore._analysis.tensor_diff import TensorDiff
from trajstore._frameworks.trials import AUTO
from trajstore._history.quota.rules import Keep
from trajstore.errors import TrajstoreError
from trajstore.trajectory import Trajectory, all_layers
from trajstore.trajectory.frame import Frame
from trajstore.trajectory.frames import Frames
from trajstore.trajectory.two_frames import diff, interpolate

if TYPE_CHECKING:
    from trajstore._analysis.doctor.findings import Diagnosis, Finding
    from trajstore._analysis.pca import Projection
    from trajstore._analysis.stats import Stats
    from trajstore._checkpoints.exporting import export
    from trajstore._checkpoints.importing.importing import import_checkpoints
    from trajstore._frameworks.leftovers import Leftovers
    from trajstore._frameworks.marks import State
    from trajstore._tools.converting import convert
    from trajstore._tools.datasets.loading import load_dataset
    from trajstore._tools.datasets.saving import save_dataset
    from trajstore._tools.pruning import prune
    from trajstore._tools.recovering import recover
    from trajstore._tools.verifying import verify
    from trajstore._trainers.own_loop.recorder import Recorder
    from trajstore.callbacks import GTARLogger, Logger
    from trajstore.trajectory.compare.comparing import Comparison, compare, pca
    from trajstore.trajectory.compare.finding import groups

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
    "Keep",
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
    "prune",
    "recover",
    "save_dataset",
    "verify",
]

# These import a framework, or are seldom needed, so they wait until they are asked for.
_LAZY = {
    "_analysis.doctor.findings": ["Diagnosis", "Finding"],
    "_analysis.pca": ["Projection"],
    "_analysis.stats": ["Stats"],
    "_checkpoints.exporting": ["export"],
    "_checkpoints.importing.importing": ["import_checkpoints"],
    "_frameworks.leftovers": ["Leftovers"],
    "_frameworks.marks": ["State"],
    "_tools.converting": ["convert"],
    "_tools.datasets.loading": ["load_dataset"],
    "_tools.datasets.saving": ["save_dataset"],
    "_tools.pruning": ["prune"],
    "_tools.recovering": ["recover"],
    "_tools.verifying": ["verify"],
    "_trainers.own_loop.recorder": ["Recorder"],
    "callbacks": ["GTARLogger", "Logger"],
    "trajectory.compare.comparing": ["Comparison", "compare", "pca"],
    "trajectory.compare.finding": ["groups"],
}
_LAZY_MODULES = ("callbacks", "lightning", "plot", "ray", "transformers")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_LAZY_MODULES})


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return importlib.import_module(f"trajstore.{name}")
    if module := next((module for module, names in _LAZY.items() if name in names), None):
        return getattr(importlib.import_module(f"trajstore.{module}"), name)
    raise AttributeError(f"module 'trajstore' has no attribute {name!r}")
