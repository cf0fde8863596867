"""Which row of a metrics file belongs to which checkpoint."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from trajstore._base import text
from trajstore._import import csv_log
from trajstore._import.csv_log import STEP, Row
from trajstore._import.labelling import Labelled
from trajstore._import.readers.checkpoint import Progress

Metrics = dict[str, float]


def beside(checkpoints: Sequence[Labelled]) -> Path | None:
    """The metrics.csv that Lightning's logger keeps beside its folder of checkpoints."""
    folders = {one.found.path.absolute().parent for one in checkpoints}
    if len(folders) == 1 and all(one.progress.logged_step is not None for one in checkpoints):
        (folder,) = folders
        if folder.name == "checkpoints" and (path := folder.parent / "metrics.csv").is_file():
            return path
    return None


def by_label(
    path: Path, checkpoints: Sequence[Labelled], earlier: Iterable[str], quiet: bool = False
) -> dict[str, Metrics]:
    """`earlier` are the labels that the archive has."""
    rows = csv_log.read(path)
    if all(one.progress.logged_step is not None for one in checkpoints):
        found = {one.label: _of_lightning(rows, one.progress) for one in checkpoints}
    else:
        found = _by_own_step(rows, checkpoints) or _by_epoch(path, rows, checkpoints, earlier)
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
    path: Path, rows: list[Row], checkpoints: Sequence[Labelled], earlier: Iterable[str]
) -> dict[str, Metrics]:
    log = csv_log.by_epoch(path, rows)
    if all(one.progress.epoch is not None for one in checkpoints):
        shift = _shift_of_own_epochs(log, [one.progress for one in checkpoints])
        return {one.label: log.get((one.progress.epoch or 0) - shift, {}) for one in checkpoints}
    labels = [one.label for one in checkpoints]
    numbers = {one: int(one) for one in (*labels, *earlier) if one.isascii() and one.isdigit()}
    # ModelCheckpoint counts epochs from 1 and CSVLogger from 0; but a hand-written loop may not.
    from_zero = 0 in numbers.values() and max(numbers.values()) <= max(log, default=0)
    shift = 0 if from_zero or min(log, default=0) == 1 else 1
    return {one: log.get(numbers[one] - shift, {}) if one in numbers else {} for one in labels}


def _shift_of_own_epochs(log: Mapping[int, Metrics], progresses: list[Progress]) -> int:
    """Many loops save `epoch + 1`. A metric that both have tells; else the last epoch does."""

    def agreeing(shift: int) -> int:
        return sum(
            math.isclose(
                value, log.get((one.epoch or 0) - shift, {}).get(name, math.nan), rel_tol=1e-3
            )
            for one in progresses
            for name, value in one.metrics.items()
        )

    if agreeing(0) != agreeing(1):
        return int(agreeing(1) > agreeing(0))
    epochs = [one.epoch or 0 for one in progresses]
    return int(min(log, default=1) == 0 and min(epochs) > 0 and max(epochs) == max(log) + 1)
