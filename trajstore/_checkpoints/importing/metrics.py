"""Which row of a metrics file belongs to which checkpoint."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from trajstore._base import text
from trajstore._checkpoints.formats.checkpoint import Progress
from trajstore._checkpoints.importing import csv_log, events
from trajstore._checkpoints.importing.csv_log import STEP, Row
from trajstore._checkpoints.importing.labelling import Labelled

Metrics = dict[str, float]
_FURTHER = 1.5  # a tag that goes more than so much beyond the last epoch counts steps
_OF_KERAS = ".keras", ".h5", ".hdf5"


def beside(checkpoints: Sequence[Labelled]) -> Path | None:
    """Return Lightning's metrics.csv for these checkpoints, or else TensorBoard's events."""
    folders = {one.found.path.absolute().parent for one in checkpoints}
    if len(folders) != 1 or any(one.progress.history for one in checkpoints):  # Trainer has its own
        return None
    (folder,) = folders
    run = folder.parent if folder.name == "checkpoints" else folder
    is_lightnings = all(one.progress.logged_step is not None for one in checkpoints)
    if is_lightnings and run != folder and (path := run / "metrics.csv").is_file():
        return path
    # Around a single file, or above a folder, anything may lie.
    is_series = len(checkpoints) > 1 or (is_lightnings and run != folder)
    return events.beside(run) if is_series else None


def _with_named_step(one: Labelled) -> Labelled:
    """Give a checkpoint such as step_100.pt the step that only its name tells."""
    number = rf"0*{one.label}(?![0-9])"
    pattern = rf"(?i)(step|iter)[a-z]*[-_=]?{number}|(?<![0-9]){number}[-_]?steps"
    if one.progress.step is None and one.label.isdecimal() and re.search(pattern, one.found.name):
        return replace(one, progress=replace(one.progress, step=int(one.label)))
    return one


def _of_events(
    path: Path, checkpoints: Sequence[Labelled], earlier: Iterable[str], quiet: bool
) -> tuple[list[Row], dict[str, Metrics]]:
    """Match events to checkpoints. Each tag counts either epochs or steps, told by its reach."""
    scalars, own = events.read(path), [one.progress for one in checkpoints]
    if all(one.logged_step is not None for one in own):
        rows = events.rows(scalars, by_step=True)
        return rows, {one.label: _of_lightning(rows, one.progress) for one in checkpoints}
    epochs = [one.epoch for one in own if one.epoch is not None]
    if not epochs and all(one.step is None for one in own):
        epochs = [int(one.label) for one in checkpoints if one.label.isdecimal()]
    reach = {tag: step for step, values in sorted(scalars.items()) for tag in values}
    is_of_keras = all(values.get("epoch") == step for step, values in scalars.items())
    most = math.inf if is_of_keras else _FURTHER * max(epochs, default=0) + 1
    of_epochs = {tag for tag, step in reach.items() if epochs and step <= most}

    def rows_of(tags: Collection[str], *, by_step: bool) -> list[Row]:
        some = {at: {k: v for k, v in one.items() if k in tags} for at, one in scalars.items()}
        return events.rows({at: one for at, one in some.items() if one}, by_step=by_step)

    rows, by_step = (
        rows_of(of_epochs, by_step=False),
        rows_of(reach.keys() - of_epochs, by_step=True),
    )
    found = _by_epoch(path, rows, checkpoints, earlier, quiet) if rows else {}
    return rows, {
        one.label: found.get(one.label, {})
        | _merged(row for row in by_step if row.metrics[STEP] == one.progress.step)
        for one in checkpoints
    }


def by_label(
    path: Path, checkpoints: Sequence[Labelled], earlier: Iterable[str], quiet: bool = False
) -> dict[str, Metrics]:
    """Return each checkpoint's metrics by label. `earlier` has the archive's labels."""
    checkpoints = list(map(_with_named_step, checkpoints))
    if path.is_dir() or events.is_file(path):
        rows, found = _of_events(path, checkpoints, earlier, quiet)
    elif all(one.progress.logged_step is not None for one in checkpoints):
        rows = csv_log.read(path)
        found = {one.label: _of_lightning(rows, one.progress) for one in checkpoints}
    else:
        rows = csv_log.read(path)
        found = _by_own_step(rows, checkpoints) or _by_epoch(
            path, rows, checkpoints, earlier, quiet
        )
    disagreeing = {
        one.label: why for one in checkpoints if (why := _conflict(one, found[one.label]))
    }
    if disagreeing and not quiet:
        text.warn(
            f"{path}: the frames {text.listing(disagreeing)} get no metrics, since their rows are "
            f"not theirs: {next(iter(disagreeing.values()))}. Is the file of another run?"
        )
    if (missing := [one for one in found if not found[one] and one != "0"]) and not quiet:
        epochs = [row.epoch for row in rows if row.epoch is not None]
        what = f"epochs, {min(epochs)} to {max(epochs)}," if epochs else "steps"
        text.warn(f"{path}: its {what} give no metrics for the frames {text.listing(missing)}.")
    return {label: {} if label in disagreeing else own for label, own in found.items()}


def _conflict(one: Labelled, row: Metrics) -> str | None:
    """Say where a checkpoint's own values, or those in its name, differ from a row's."""
    own = [
        (name, value, max(_rounding(value), _rounding(row.get(name, value))))
        for name, value in one.progress.metrics.items()
    ]
    typed = re.findall(r"([A-Za-z][\w/]*)=(-?[0-9]+\.([0-9]+))(?![0-9e])", one.found.name)
    own += [(name, float(value), 10.0 ** -len(digits)) for name, value, digits in typed]
    if one.progress.step is not None:
        own.append((STEP, one.progress.step, 1))
    for name, value, room in own:
        theirs = row.get(name, value)
        is_close = math.isclose(value, theirs, rel_tol=1e-3 * (name != STEP), abs_tol=room)
        if not (is_close or (math.isnan(value) and math.isnan(theirs))):
            return f"{name!r} is {value:.6g} in {one.found.name!r}, and {theirs:.6g} there"
    return None


def _rounding(value: float) -> float:
    """Return how much a number may have lost in being written with the digits that it has."""
    digits = len(f"{value:.15f}".rstrip("0").partition(".")[2])
    return 0.51 * 10.0 ** -max(digits, 2)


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

    def is_of(row: Row, own: Progress) -> bool:
        is_of_its_epoch = row.epoch is None or own.epoch is None or abs(row.epoch - own.epoch) <= 1
        return row.metrics[STEP] == own.step and is_of_its_epoch

    found = {
        one.label: _merged(row for row in rows if is_of(row, one.progress)) for one in checkpoints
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
        is_keras = any(one.found.path.name.endswith(_OF_KERAS) for one in checkpoints)
        shift = 0 if knows or first == 1 or (first > 1 and not is_keras) else 1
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
