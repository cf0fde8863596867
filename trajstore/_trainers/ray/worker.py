"""What Ray Train, or Tune, offers the function that is running."""

import json
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from trajstore._base import optional, stack, text
from trajstore._base.types import checksum
from trajstore._storage.location import Location, host_end, join
from trajstore._trainers.ray import stores
from trajstore.errors import UsageError

_current = threading.local()
_UPLOAD_SECONDS = 3600


@dataclass
class Worker:
    api: Any  # ray.train or ray.tune
    rank: int
    folder: str  # the run's, or the trial's
    file_system: Any  # pyarrow's, which holds that folder
    config: dict[str, Any]
    restarted_from: Any  # a checkpoint, or None
    fits: int = 0  # that the function has begun
    positions: dict[str, Any] = field(default_factory=dict)  # how far each history has come
    _uploaded: threading.Event | None = None

    def locate(self, name: str) -> Location:
        """Locate a history. A relative name is in the run's storage."""
        if os.path.isabs(name) or host_end(name):
            if self.api.__name__ != "ray.tune":
                return Location.of(name)
            parent, file = os.path.split(name)  # or trials would share it
            return Location.of(join(join(parent, os.path.basename(self.folder)), file))
        if (found := stores.locate(self.file_system, self.folder, name)) is None:
            raise UsageError(
                f"{name}: trajstore cannot write to the run's storage, {self.folder}. Give a URL "
                "as `filename`, or an absolute path on a disk that all nodes share."
            )
        return found

    def report(self, metrics: dict[str, Any], write: Callable[[str], None] | None) -> None:
        """Report to Ray. `write` fills a checkpoint's folder, under Ray Train in the background."""
        folder = tempfile.mkdtemp(prefix="trajstore-") if write else None
        checkpoint = folder and self.api.Checkpoint.from_directory(folder)
        if mode := getattr(self.api, "CheckpointUploadMode", None):
            upload = write and folder and self._uploader(write, folder)
            options = {"checkpoint_upload_mode": mode.ASYNC, "checkpoint_upload_fn": upload}
            options["delete_local_checkpoint_after_upload"] = False
            self.api.report(metrics, checkpoint=checkpoint, **options)
            return
        try:
            if write and folder:
                write(folder)
            self.api.report(metrics, checkpoint=checkpoint)
        finally:
            if folder:
                shutil.rmtree(folder, ignore_errors=True)

    def _uploader(self, write: Callable[[str], None], folder: str) -> Callable[[Any, str], Any]:
        storage, held = self.api.get_context().get_storage(), [write]
        self._uploaded = done = threading.Event()

        def upload(checkpoint: Any, name: str) -> Any:
            try:
                held.pop()(folder)
                return storage.persist_current_checkpoint(checkpoint, name)
            finally:
                shutil.rmtree(folder, ignore_errors=True)
                done.set()

        return upload

    def wait_for_upload(self) -> None:
        """Keep only one checkpoint in memory. The wait has a limit, as Ray may drop a report."""
        if self._uploaded:
            self._uploaded.wait(_UPLOAD_SECONDS)


def digest(data: bytes) -> str:
    return f"{checksum(data):016x}"


def config_digest(config: dict[str, Any]) -> str:
    return digest(json.dumps(config, sort_keys=True).encode())


def current(name: str) -> Worker:
    """Return this thread's worker. Ray starts a new thread each time that it runs the function."""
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
    return Worker(api, rank, folder, storage.storage_filesystem, config, api.get_checkpoint())


def _trainable() -> Any:
    """Find the Trainable that called us, since Tune's context lacks a trial's hyperparameters."""
    kind = getattr(sys.modules.get("ray.tune"), "Trainable", ())
    owners = (frame.f_locals.get("self") for frame in stack.callers())
    return next((one for one in owners if isinstance(one, kind)), None)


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
