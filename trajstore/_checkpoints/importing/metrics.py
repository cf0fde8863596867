"""Which row of a metrics file belongs to which checkpoint."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from trajstore._base import text
from trajstore._checkpoints.formats.checkpoint import Progress
from trajstore._checkpoints.importing import csv_log
from trajstore._checkpoints.importing.csv_log import STEP, Row
from trajstore._checkpoints.importing.labelling import Labelled

Metrics = dict[str, float]
_OF_KERAS = ".keras", ".h5", ".hdf5"


def beside(checkpoints: Sequence[Labelled]) -> Path | None:
    """Return the metrics.csv that Lightning keeps beside its folder of checkpoints, or None."""
    folders = {one.found.path.absolute().parent for one in checkpoints}
    if len(folders) == 1 and all(one.progress.logged_step is not None for one in checkpoints):
        (folder,) = folders
        if folder.name == "checkpoints" and (path := folder.parent / "metrics.csv").is_file():
            return path
    return None


def by_label(
    path: Path, checkpoints: Sequence[Labelled], earlier: Iterable[str], quiet: bool = False
) -> dict[str, Metrics]:
    """Return each checkpoint's metrics by label. `earlier` has the archive's labels."""
    rows = csv_log.read(path)
    if all(one.progress.logged_step is not None for one in checkpoints):
        found = {one.label: _of_lightning(rows, one.progress) for one in checkpoints}
    else:
        found = _by_own_step(rows, checkpoints) or _by_epoch(
            path, rows, checkpoints, earlier, quiet
        )
    if (missing := [one for one in found if not found[one] and one != "0"]) and not quiet:
        epochs = [row.epoch for row in rows if row.epoch is not None] or [0]
        text.warn(
            f"{path}: its epochs, {min(epochs)} to {max(epochs)}, give no metrics for the frames "
            f"{text.listing(missing)}."
        )
    return found


def _merged(rows: Iterable[Row]) -> Metrics:
    return {name: value for row in rows for name, value in row.metrics.items() if name != STEP}


def _of_lightning(rows: list[Row], progress: Progress) -> Metrics:
    own = [row for row in rows if row.epoch == progress.epoch]
    steps = {progress.logged_step}
    # A module may log the epoch as its "step", for the rows of its epochs.
    if progress.ends_epoch and own and own[-1].metrics.get(STEP) == progress.epoch:
        steps.add(progress.epoch)
    return _merged(row for row in own if row.metrics.get(STEP) in steps)


def _by_own_step(rows: list[Row], checkpoints: Sequence[Labelled]) -> dict[str, Metrics]:
    if not all(STEP in row.metrics for row in rows):
        return {}
    found = {
        one.label: _merged(row for row in rows if row.metrics[STEP] == one.progress.step)
        for one in checkpoints
    }
    return found if all(found.values()) else {}


def _by_epoch(
    path: Path,
    rows: list[Row],
    checkpoints: Sequence[Labelled],
    earlier: Iterable[str],
    quiet: bool,
) -> dict[str, Metrics]:
    """Match rows to checkpoints by epoch, allowing for names that count from 1 and not from 0."""
    log, every = csv_log.by_epoch(path, rows), [one.label for one in checkpoints]
    knows = all(one.progress.epoch is not None for one in checkpoints)
    if knows:
        epochs = {one.label: one.progress.epoch or 0 for one in checkpoints}
    else:
        epochs = {one: int(one) for one in (*every, *earlier) if one.isascii() and one.isdigit()}
    shift = _shift_by_values(log, checkpoints, epochs)
    if shift is None and (shift := _shift_by_range(log, epochs.values())) is None:
        # ModelCheckpoint counts from 1 and CSVLogger from 0; but a hand-written loop may not.
        first = min(log, default=0)
        shift = 0 if knows or first == 1 else 1
        is_keras = any(one.found.path.name.endswith(_OF_KERAS) for one in checkpoints)
        if not quiet and (first == 0 if knows else first == 1 and is_keras):
            number = min(epochs.values())
            text.warn(
                f"{path}: nothing tells whether the checkpoint of epoch {number} belongs to its "
                f"row {number} or {number - 1}. It gets row {number - shift}; if that is wrong, "
                "renumber the rows and import anew."
            )
    return {one: log.get(epochs[one] - shift, {}) if one in epochs else {} for one in every}


def _shift_by_values(
    log: Mapping[int, Metrics], checkpoints: Sequence[Labelled], epochs: Mapping[str, int]
) -> int | None:
    """Return 0 or 1, the offset from a row's epoch to its checkpoint's, or None if unclear.

    It is told from the metrics that the checkpoints hold or have in their names.
    """

    def agreeing(one: Labelled, shift: int) -> int:
        row = log.get(epochs.get(one.label, -1) - shift, {})
        own = one.progress.metrics.items()
        typed = re.findall(r"[0-9]\.([0-9]{2,})(?![0-9])", one.found.name)
        shown = {f"{value:.{len(digits)}f}" for value in row.values() for digits in typed}
        same = (math.isclose(value, row.get(name, math.nan), rel_tol=1e-3) for name, value in own)
        return sum(same) + any(number in one.found.name for number in shown)

    plain, shifted = (sum(agreeing(one, shift) for one in checkpoints) for shift in (0, 1))
    return None if plain == shifted else int(shifted > plain)


def _shift_by_range(log: Mapping[int, Metrics], epochs: Collection[int]) -> int | None:
    if not (log and epochs):
        return 0
    if max(epochs) == max(log) + 1:
        return 1
    return 0 if min(epochs) == min(log) else None
