"""What a branch takes over from its parent's fit, so that it can repeat that."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from trajstore._base import text
from trajstore._base.types import FIT
from trajstore._frameworks import packed_values
from trajstore._frameworks.keras import which_keras
from trajstore._frameworks.registry import to_array
from trajstore._history.stored import StoredFrame
from trajstore._trainers import branches
from trajstore._trainers.keras import fitting, inputs
from trajstore._trainers.keras.place import FitPosition
from trajstore._trainers.keras.running import RunningFit

_KEY = "branch"
# These callbacks' states are about the parent's own files.
NOT_INHERITED = ("ModelCheckpoint", "CSVLogger", "TensorBoard")


def pack(state: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {_KEY: np.array(json.dumps(packed_values.encode(state, None, to_array)), object)}


def _unpack(parent: StoredFrame, to_tensor: Callable[[np.ndarray], Any]) -> Any:
    frame = branches.with_any_state(parent)
    arrays = {} if frame is None else frame.of_role(FIT)
    found = packed_values.unpack(arrays, to_tensor)  # a state file has the whole state
    if found is None and _KEY in arrays:
        return packed_values.decode(json.loads(arrays[_KEY].item()), {}, to_tensor)
    return found


def state_to_go_on_with(
    title: str, model: Any, parent: StoredFrame, to_tensor: Callable[[np.ndarray], Any]
) -> dict[str, Any] | None:
    """Return the parent's fit state, if the model has its optimizer and the script its seed."""
    step, seed = parent.info.fields.step, which_keras.seed_of(model)
    if not step or fitting.optimizer_step(model) != step or seed is None:
        return None
    stored: dict[str, Any] | None = _unpack(parent, to_tensor)
    if stored is not None and stored.get("seed", seed) != seed:
        return None
    if stored is None or FitPosition.read(stored["place"]).batch not in (None, -1):
        warn_of_other_batches(title, parent)
        return None
    return stored


def warn_of_other_batches(title: str, parent: StoredFrame) -> None:
    text.warn_inexact(
        f"{title}: frame {parent.label!r} is within an epoch, or lacks the place of its data, so "
        "this branch may get other batches than its run did."
    )


def place_after(
    title: str, model: Any, fit: RunningFit | None, parent: FitPosition, first: int
) -> FitPosition:
    """Return the place of a fit that starts at epoch `first` and reads on from its parent."""
    inherited = parent.epochs_read
    if fit and inputs.has_only_its_own_epochs(model, fit):
        inherited = 0
        text.warn_inexact(
            f"{title}: tf_keras draws the order of arrays anew for each fit, so this branch gets "
            "other batches than its run did. Pass a tf.data.Dataset."
        )
    return replace(
        parent, first=first, epoch=first, inherited=inherited, batch=None, batches=0, stopped=False
    )
