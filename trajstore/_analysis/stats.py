"""Summary figures of each tensor in each frame."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trajstore._analysis import selection
from trajstore._analysis.effective import effective_weights
from trajstore._analysis.stats_reader import Reading, StatsReader
from trajstore._base import moments, on_disk, optional, text
from trajstore._base import progress as progress_bar
from trajstore._base.on_disk import Values
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame
from trajstore.errors import NotFoundError

STORED = ("norm", "mean", "std", "min", "max", "zeros", "non_finite", "update", "update_ratio")
FIGURES = (*STORED, "distance")


def frames_of(history: History, positions: Sequence[int], effective: bool) -> Iterator[StoredFrame]:
    frames = history.frames(positions)
    return map(effective_weights, frames) if effective else frames


def readings(
    history: History,
    positions: Sequence[int],
    names: Collection[str] | None,
    progress: bool,
    effective: bool = False,
) -> Iterator[Reading]:
    frames = frames_of(history, positions, effective)
    return StatsReader(names).read(progress_bar.if_slow(frames, len(positions), "stats", progress))


def check_figures(title: str, figures: Iterable[str]) -> list[str]:
    wanted = [figures] if isinstance(figures, str) else list(figures)
    for figure in wanted:
        if figure not in FIGURES:
            raise NotFoundError(
                f"{title}: there is no figure {figure!r}.{text.suggestion(figure, FIGURES)} "
                f"Figures: {text.listing(FIGURES)}."
            )
    return wanted


class Rounding:
    """Finds the updates of which a tolerance's rounding may be a large part."""

    def __init__(self) -> None:
        self._before = 0.0

    def mask(self, reading: Reading) -> np.ndarray:
        own = np.array([self._before, *(frame.info.tolerance or 0 for frame in reading.frames)])
        self._before, bound = own[-1], (own[1:] + own[:-1])[:, None] * reading.norm
        with np.errstate(invalid="ignore"):
            return np.asarray(reading.moved & reading.weights.floats & (reading.update < bound))


def warn_of_rounding(title: str, count: int) -> None:
    if count:
        text.warn(
            f"{title}: {text.plural(count, 'update')} may be largely rounding, being below the "
            "tolerance that the frames were stored with. Compare frames that lie further apart, "
            "as with run[::10].stats()."
        )


class Distances:
    """Tracks each tensor's distance from its first values in its present shape."""

    def __init__(self) -> None:
        self._starts: dict[str, Values] = {}
        self._last = np.empty(0)

    def read(self, reading: Reading) -> np.ndarray:
        return np.array([self._read(reading, row) for row in range(len(reading.frames))])

    def _read(self, reading: Reading, row: int) -> np.ndarray:
        names, distances = reading.weights.names, np.zeros(len(reading.places))
        still, frame = reading.update[row] == 0, reading.frames[row]
        distances[still] = self._last[reading.places[still]]
        others = np.flatnonzero(~still)
        wanted = [names[i] for i in others]
        read: Iterable[Values] = map(frame.unread, wanted) if frame.is_large else frame.read(wanted)
        for i, values in zip(others, read, strict=True):
            if reading.places[i] < 0:
                self._starts[names[i]] = values
            else:
                pairs = on_disk.in_step(self._starts[names[i]], values)
                distances[i] = math.hypot(*itertools.starmap(moments.distance, pairs))
        self._last = distances
        return distances


class Stats(Mapping[str, np.ndarray]):
    """Maps a figure's name to an array with a row for each frame and a column for each tensor.

    "norm", "mean", "std", "min" and "max" are taken over a tensor's finite elements. "zeros" is the
    fraction of elements that are 0, and "non_finite" the number that are NaN or infinite. "update"
    is the norm of the change since the previous frame, and "update_ratio" is that divided by the
    tensor's previous norm. "distance" is the norm of the change since the first frame; asking for
    it reads every frame.

    A value is NaN where a frame lacks the tensor.

    Attributes:
        frames: The label of each row's frame.

    Example:
        stats = run.stats("*/kernel")
        print(dict(zip(stats.names, stats["norm"][-1])))
    """

    def __init__(
        self,
        history: History,
        positions: Sequence[int],
        names: selection.Patterns,
        progress: bool,
        effective: bool = False,
    ) -> None:
        self._effective = effective
        self._history, self._positions, self._progress = history, positions, progress
        self.frames: list[str] = []
        self._columns: dict[str, int] = {}
        self._figures = {figure: np.empty((len(positions), 0)) for figure in STORED}
        weights, rounding, rounded = None, Rounding(), 0
        chosen = selection.chosen(history.title, names, frames_of(history, positions, effective))
        for reading in readings(history, positions, chosen, progress, effective):
            if reading.weights is not weights:
                weights = reading.weights
                columns = self._columns_of(weights.names)
            start = len(self.frames)
            self.frames += [frame.label for frame in reading.frames]
            for figure, table in self._figures.items():
                table[start : len(self.frames), columns] = reading.figure(figure)
            rounded += int(rounding.mask(reading).sum())
        warn_of_rounding(history.title, rounded)

    def _columns_of(self, names: list[str]) -> np.ndarray:
        known = len(self._columns)
        columns = [self._columns.setdefault(name, len(self._columns)) for name in names]
        if more := len(self._columns) - known:
            for figure, table in self._figures.items():
                self._figures[figure] = np.pad(table, ((0, 0), (0, more)), constant_values=np.nan)
        return np.array(columns, np.intp)

    @property
    def names(self) -> list[str]:
        """The name of each column's tensor."""
        return list(self._columns)

    def __getitem__(self, figure: str) -> np.ndarray:
        check_figures(self._history.title, [figure])
        if figure not in self._figures:
            self._figures[figure] = self._distances()
        return self._figures[figure]

    def _distances(self) -> np.ndarray:
        table, distances = np.full_like(self["norm"], np.nan), Distances()
        history, row = self._history.independent_reader(), 0
        for reading in readings(
            history, self._positions, self._columns, self._progress, self._effective
        ):
            found = distances.read(reading)
            table[row : row + len(found), self._columns_of(reading.weights.names)] = found
            row += len(found)
        return table

    def __iter__(self) -> Iterator[str]:
        return iter(FIGURES)

    def __len__(self) -> int:
        return len(FIGURES)

    def __contains__(self, figure: object) -> bool:
        return figure in FIGURES

    def to_pandas(self, figures: Iterable[str] = FIGURES) -> Any:
        """Return a pandas DataFrame with a row for each tensor of each frame.

        Args:
            figures: The figures to give a column each. The default includes "distance", which reads
                every frame.
        """
        pandas = optional.load("pandas", "to_pandas")
        wanted = check_figures(self._history.title, figures)
        rows, columns = np.nonzero(~np.isnan(self["non_finite"]))
        return pandas.DataFrame(
            {
                "index": np.array(self._positions, np.int64)[rows],
                "frame": selection.in_order(self.frames)[rows],
                "tensor": np.array(self.names, object)[columns],
                **{figure: self[figure][rows, columns] for figure in wanted},
            }
        )

    def _table(self) -> tuple[str, Sequence[str], list[list[str]]]:
        title = f"{self._history.title}: {text.plural(len(self.frames), 'frame')}"
        title += f"; the last, {self.frames[-1]!r}" if self.frames else ""
        rows = [
            [name, *(f"{self[figure][-1, column]:.4g}" for figure in STORED)]
            for name, column in self._columns.items()
            if not np.isnan(self["non_finite"][-1, column])
        ]
        return title, ("tensor", *STORED), rows

    def __repr__(self) -> str:
        title, header, rows = self._table()
        return f"{text.printable(title)}\n{text.table(header, rows)}"

    def _repr_html_(self) -> str:
        return text.html_table(*self._table())
