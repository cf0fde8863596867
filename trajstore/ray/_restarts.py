"""What every rank takes up again when Ray restarts the function."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from trajstore._adapters.keras import fitting, training
from trajstore._base.types import checksum
from trajstore._history.frame import Frame
from trajstore._recording import resume
from trajstore.ray import _checkpoints
from trajstore.trajectory import Trajectory


def owner(folder: str) -> str:
    """Tells one run's frames from another's."""
    return f"{checksum(os.fsencode(folder)):016x}"


def config_digest(config: Mapping[str, Any]) -> str:
    return f"{checksum(json.dumps(config, sort_keys=True).encode()):016x}"


@contextlib.contextmanager
def frame_in(checkpoint: Any) -> Iterator[Frame | None]:
    """None unless the callback reported it."""
    name = _checkpoints.FRAME_FILE
    if checkpoint is None or checkpoint.get_metadata().get(_checkpoints.MODEL_KEY) != name:
        yield None
        return
    with checkpoint.as_directory() as folder, Trajectory(os.path.join(folder, name)) as run:
        yield run[-1] if "run" in run[-1]._info.fields else None


def earlier_frames(path: str | os.PathLike[str], folder: str, fit: int) -> list[Frame]:
    """Those that this run logged in this fit."""
    if not os.path.exists(path):
        return []
    run, ours = Trajectory(path), owner(folder)
    frames = run._history.frames(range(len(run)))
    return [one for one in frames if (one.fit, one._info.fields.get("run")) == (fit, ours)]


def restore(frame: Frame, model: Any, config: Mapping[str, Any]) -> None:
    rate = fitting.learning_rate(model)
    resume.restore(resume.Plan(0, frame, frame._info.has_state), model)
    # Tune has changed the hyperparameters, and the optimizer's state must not undo that.
    if frame._info.fields.get("config") != config_digest(config):
        training.set_learning_rate(model, rate)
