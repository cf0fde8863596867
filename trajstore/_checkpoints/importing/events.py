"""The scalars in TensorBoard's event files, as rows of metrics."""

import contextlib
import importlib.util
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trajstore._base import optional, text
from trajstore._checkpoints.importing.csv_log import STEP, Row
from trajstore._storage.local import os_errors
from trajstore.errors import FormatError, UsageError

_NAME = "*.tfevents.*"
_SPLITS = {"train": "", "validation": "val_"}  # Keras's folders, with its prefix for their metrics
_HEAD, _CHECKSUM = struct.Struct("<QI"), 4
_FLOATS = {1: "<f4", 2: "<f8"}  # by TensorFlow's number for the type
_DEPTH = 3
Scalars = dict[int, dict[str, float]]  # by the events' step


def is_file(path: Path) -> bool:
    return path.match(_NAME)


def beside(folder: Path) -> Path | None:
    """Return the folder of events in or below a folder, if there is just one and it can be read."""
    runs = _runs_in(folder)
    return runs[0] if len(runs) == 1 and importlib.util.find_spec("tensorboard") else None


def _runs_in(folder: Path) -> list[Path]:
    files = (path for depth in range(_DEPTH + 1) for path in folder.glob("*/" * depth + _NAME))
    parents = {path.parent for path in files}
    return sorted({one.parent if one.name in _SPLITS and one != folder else one for one in parents})


def read(path: Path) -> Scalars:
    """Read one file, or one run's folder. Of two values for a step, the later one counts."""
    files = [path]
    if path.is_dir():
        if len(runs := _runs_in(path)) != 1:
            found = f"those of several runs, in {text.listing(map(str, runs))}" if runs else "none"
            raise UsageError(f"{path}: expected one run's event files, found {found}. Name one.")
        files = [one for split in ("", *_SPLITS) for one in (runs[0] / split).glob(_NAME)]
    values = [(*one, file.parent.name) for file in files for one in _scalars(file)]
    scalars: Scalars = {}
    for _, step, tag, value, folder in sorted(values, key=lambda one: one[0]):
        if tag.startswith("epoch_") and folder in _SPLITS:
            scalars.setdefault(step, {"epoch": step})[_SPLITS[folder] + tag[6:]] = value
        elif not (folder in _SPLITS and tag.startswith(("batch_", "evaluation_"))):
            scalars.setdefault(step, {})[_SPLITS.get(folder, "") + tag] = value
    if not scalars:
        raise FormatError(f"{path}: expected TensorBoard's events with scalars, found none.")
    return scalars


def rows(scalars: Scalars, *, by_step: bool) -> list[Row]:
    """Return the scalars as a CSVLogger would have written them. Their step may count epochs."""
    found = []
    for step, values in sorted(scalars.items()):
        own = {name: value for name, value in values.items() if name not in ("epoch", "hp_metric")}
        epoch = int(values["epoch"]) if np.isfinite(values.get("epoch", np.nan)) else None
        found.append(Row(epoch, own | {STEP: step}) if by_step else Row(step, own))
    return found


def _scalars(path: Path) -> Iterator[tuple[float, int, str, float]]:
    events = optional.load("tensorboard.compat.proto.event_pb2", f"{path}: reading it")
    errors = optional.load("google.protobuf.message", f"{path}: reading it", "protobuf")
    with os_errors(str(path), "read it"), open(path, "rb") as file:
        size = path.stat().st_size
        # A live or killed writer's last record may be cut short.
        while len(head := file.read(_HEAD.size)) == _HEAD.size:
            if (length := _HEAD.unpack(head)[0]) + _CHECKSUM > size - file.tell():
                return
            try:
                event = events.Event.FromString(file.read(length + _CHECKSUM)[:length])
            except errors.DecodeError:
                raise FormatError(f"{path}: it is damaged before byte {file.tell():,}.") from None
            for value in event.summary.value:
                with contextlib.suppress(LookupError):  # an image, a histogram or a text
                    yield event.wall_time, event.step, value.tag, _number(value)


def _number(value: Any) -> float:
    if value.HasField("simple_value"):
        return float(value.simple_value)
    tensor = value.tensor
    if tensor.tensor_shape.dim:
        raise LookupError
    packed = np.frombuffer(tensor.tensor_content, _FLOATS[tensor.dtype])
    return float([*packed, *tensor.float_val, *tensor.double_val][0])
