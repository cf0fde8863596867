"""What Ray Train, or Tune, offers the function that is running."""

import inspect
import json
import os
import sys
import threading
from dataclasses import dataclass, field
from typing import Any

from trajstore._base import optional, text
from trajstore._base.types import checksum
from trajstore.errors import UsageError

_current = threading.local()


@dataclass
class Worker:
    api: Any  # ray.train or ray.tune
    rank: int
    folder: str  # the run's, or the trial's
    is_mounted: bool
    config: dict[str, Any]
    restarted_from: Any  # a checkpoint, or None
    fits: int = 0  # that the function has begun
    positions: dict[str, Any] = field(default_factory=dict)  # how far each history has come

    def path_of(self, name: str) -> str:
        if not (self.is_mounted or os.path.isabs(name)):
            raise UsageError(
                f"{name}: the run's storage, {self.folder}, is an object store, where nothing can "
                "be appended to. Give an absolute `filename` on a disk that all nodes share."
            )
        if os.path.isabs(name) and self.api.__name__ == "ray.tune":  # or trials would share it
            parent, file = os.path.split(name)
            return os.path.join(parent, os.path.basename(self.folder), file)
        return os.path.join(self.folder, name)

    def report(self, metrics: dict[str, Any], folder: str | None) -> None:
        self.api.report(metrics, checkpoint=folder and self.api.Checkpoint.from_directory(folder))


def digest(data: bytes) -> str:
    return f"{checksum(data):016x}"


def config_digest(config: dict[str, Any]) -> str:
    return digest(json.dumps(config, sort_keys=True).encode())


def current(name: str) -> Worker:
    """Ray runs the function on a new thread each time, even where it reuses a process."""
    if "worker" not in vars(_current):
        _current.worker = _find(name)
    worker: Worker = _current.worker
    return worker


def _find(name: str) -> Worker:
    trial = _trainable()
    api = optional.load("ray.tune" if trial else "ray.train", "this callback", "ray[train]")
    try:
        context = api.get_context()
        storage, rank = context.get_storage(), 0 if trial else context.get_world_rank()
        folder = getattr(storage, "trial_fs_path", None) or storage.experiment_fs_path
    except (RuntimeError, AttributeError, NotImplementedError) as error:
        raise UsageError(
            f"{name}: this callback is for a Ray Train worker or a Tune trial "
            f"({text.first_line(error)}). Elsewhere, use trajstore.Logger."
        ) from None
    config = _as_json(trial.get_config()) if trial else {}
    is_mounted = storage.storage_filesystem.type_name == "local"
    return Worker(api, rank, folder, is_mounted, config, api.get_checkpoint())


def _trainable() -> Any:
    """Tune's context does not tell a trial's hyperparameters; the Trainable that called us does."""
    kind, frame = getattr(sys.modules.get("ray.tune"), "Trainable", ()), inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), kind):
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    value = (
        value.item() if getattr(value, "shape", None) == () and hasattr(value, "item") else value
    )
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError):
        return getattr(value, "__qualname__", None) or repr(value)[:200]
