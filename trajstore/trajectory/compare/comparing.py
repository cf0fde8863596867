"""Comparing several runs: a table of their results, and their paths on shared components."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from trajstore._analysis import selection
from trajstore._analysis.best import without_nan
from trajstore._analysis.frame_list import FrameList
from trajstore._base import optional, tables, text
from trajstore._base import progress as progress_bar
from trajstore._base.progress import Steps
from trajstore._history import checks, metrics
from trajstore._history.history import History
from trajstore.errors import NotFoundError
from trajstore.trajectory.compare import finding, hyperparameters
from trajstore.trajectory.compare.finding import Options, Run, Runs
from trajstore.trajectory.frame import unwrap
from trajstore.trajectory.frames import view_of

if TYPE_CHECKING:
    from trajstore._analysis.pca import Projection

_NONE = np.empty(0)
WIDEST_TABLE = 200
_WIDEST = 40  # characters of a value in a printed table


@dataclass(frozen=True)
class RunSummary:
    """One run's row in a `Comparison`.

    Attributes:
        name: As much of the run's path and group as tells it from the others, or the name that you
            gave it.
        archive: The archive's path or URL.
        group: The group's name, or None for the unnamed group.
        hyperparameters: The run's metadata, with nested names joined by dots.
        best: The best value of the metric, or None if the run has no value of it.
        frame: The label of the frame with that value, or None.
        frames: The number of frames.
        bytes: The run's size, or None for one of several groups in keras_gtar's layout.
        step: The best frame's step, or None.
        epoch: Its epoch, or None.

    Example:
        winner = trajstore.compare("sweep.tar").ranked()[0]
        print(winner.group, winner.best, winner.hyperparameters)
    """

    name: str
    archive: str
    group: str | None
    hyperparameters: dict[str, Any]
    best: float | None
    frame: str | None
    frames: int
    bytes: int | None
    step: int | None = None
    epoch: int | None = None


class Comparison(Sequence[RunSummary]):
    """The result of `compare`: a sequence with a `RunSummary` for each run. Prints as a table.

    Attributes:
        metric: The metric that the runs are judged by, or None if there is none.
        mode: "min" or "max", whichever is better for that metric.
        differing: The names of the hyperparameters that differ between the runs.

    Example:
        table = trajstore.compare("sweep.tar")
        print(table.differing, table.ranked()[0].name)
    """

    def __init__(self, rows: list[RunSummary], metric: str | None, mode: str | None) -> None:
        self._rows, self.metric, self.mode = rows, metric, mode
        self.differing = hyperparameters.differing([one.hyperparameters for one in rows])

    def __getitem__(self, which: Any) -> Any:
        return self._rows[which]

    def __len__(self) -> int:
        return len(self._rows)

    def ranked(self) -> "Comparison":
        """Return a `Comparison` of the same runs, sorted with the best first."""
        sign = -1 if self.mode == "max" else 1
        rows = sorted(self._rows, key=lambda one: (one.best is None, sign * (one.best or 0)))
        return Comparison(rows, self.metric, self.mode)

    def _header(self, *escape: Callable[[str], str]) -> list[str]:
        own = ["run", "best frame", "frames", "bytes" if escape else "size"]
        judged = [] if self.metric is None else [self.metric]
        fields = text.columns(own, judged, "metrics/", *escape)
        names = text.columns(fields, self.differing, "metadata/", *escape)[len(fields) :]
        return [own[0], *names, *fields[len(own) :], *own[2 - len(judged) :]]

    def _cells(self, missing: Any = None) -> Iterator[list[Any]]:
        for one in self._rows:
            values = (one.hyperparameters.get(name, missing) for name in self.differing)
            judged = [] if self.metric is None else [one.best, one.frame]
            yield [one.name, *values, *judged, one.frames, one.bytes]

    def to_pandas(self) -> Any:
        """Return a pandas DataFrame with a row for each run."""
        pandas = optional.load("pandas", "to_pandas")
        return pandas.DataFrame(self._cells(math.nan), columns=self._header(str))

    def _table(self) -> tuple[str, list[str], list[list[str]]]:
        title = text.plural(len(self), "run")
        if self.metric is not None:
            title += f", each at its {'lowest' if self.mode == 'min' else 'highest'} {self.metric}"
        rows = []
        for one in self._rows:
            own = one.hyperparameters
            row = [one.name, *(shown(own[n], _WIDEST) if n in own else "" for n in self.differing)]
            if self.metric is not None:
                row += ["" if one.best is None else f"{one.best:.5g}", one.frame or ""]
            rows.append(
                [*row, f"{one.frames:,}", "" if one.bytes is None else text.size(one.bytes)]
            )
        header = self._header()
        if axis := self._shared_count():  # labels mean something else for each run
            header.insert(-2, f"at {axis}")
            for row, one in zip(rows, self._rows, strict=True):
                row.insert(-2, "" if one.best is None else f"{getattr(one, axis):,}")
        return title, header, rows

    def _shared_count(self) -> str | None:
        judged = [one for one in self._rows if one.best is not None]
        for name in ("step", "epoch") if judged else ():
            if all(getattr(one, name) is not None for one in judged):
                return name
        return None

    def _text(self, width: int | None) -> str:
        """Print the table within a width, without the hyperparameters that tell the least."""
        title, header, rows = self._table()

        def worth(column: int) -> tuple[bool, bool]:
            name = self.differing[column - 1]
            is_in_all = all(name in one.hyperparameters for one in self._rows)
            return is_in_all, "." not in name

        spare = sorted(range(len(self.differing), 0, -1), key=worth)
        table, left_out = tables.fitted(header, rows, width, spare=spare)
        if left_out:
            table += (
                f"\n\n{text.plural(len(left_out), 'more hyperparameter')} did not fit. "
                "For all of them, use --all, --csv or `to_pandas`."
            )
        return f"{text.printable(title)}\n{table}"

    def __repr__(self) -> str:
        return self._text(WIDEST_TABLE)

    def _repr_html_(self) -> str:
        return text.html_table(*self._table())


def shown(value: Any, most: int | None = None) -> str:
    if most and isinstance(value, float):  # one that was sampled has 17 digits
        value = float(f"{value:.6g}")
    found = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if most is None or len(found) <= most:
        return found
    return f"{found[: most // 2 - 3]}...{found[-most // 2 :]}"


def compare(
    runs: Runs,
    metric: str | None = None,
    *,
    mode: str = "auto",
    storage_options: Options = None,
    progress: bool = True,
) -> Comparison:
    """Return a `Comparison` of several runs: their hyperparameters, best frames and sizes.

    Args:
        runs: An archive, a pattern such as `"runs/*.tar"` or an open run; or a list of those, or a
            dict of them by name. An archive stands for all its groups, and `"sweep.tar::fold*"` for
            those that match.
        metric: The metric to judge by. By default a validation loss or score, if at least half of
            the runs have one; else the most common loss or score.
        mode: "min" if lower values are better, "max" if higher ones are, or "auto" to tell from the
            metric's name.
        storage_options: Options for fsspec, such as credentials, if a path is a URL.
        progress: Whether to show a progress bar if the work takes over two seconds.

    Example:
        print(trajstore.compare("sweep.tar", "val_loss").ranked())
    """
    with finding.opened(runs, storage_options) as found:
        return progress_bar.finish(summarize(found, metric, mode), "compare", progress)


def summarize(
    runs: Sequence[Run],
    metric: str | None,
    mode: str,
    size_of: Callable[[History], Steps[int | None]] = History.own_size,
) -> Steps[Comparison]:
    title, histories = (
        view_of(runs[0].frames).history.name,
        [view_of(one.frames).history for one in runs],
    )
    columns = []
    for run in runs:
        columns.append(run.frames.metrics)
        yield 0.0
    known = list(dict.fromkeys(name for one in columns for name in one))
    if metric is not None and metric not in known:
        raise NotFoundError(
            f"{title}: no run has the metric {metric!r}.{text.suggestion(metric, known)} "
            f"Metrics: {text.listing(known)}."
        )
    metric = metrics.usual(columns) if metric is None else metric
    way = None if metric is None else metrics.better(title, metric, mode)
    rows = []
    for i, (run, history, own) in enumerate(zip(runs, histories, columns, strict=True)):
        best = label = None
        counts: tuple[int | None, int | None] = None, None
        judged = run.frames[-1] if len(run.frames) else None
        order = [] if metric is None else metrics.best_first(own.get(metric, _NONE), way)
        row = next(without_nan(history, view_of(run.frames).positions, order), None)
        if metric is not None and row is not None:
            judged = run.frames[row]
            best, label = float(own[metric][row]), judged.label
            counts = judged.step, judged.epoch
        size = yield from progress_bar.part(size_of(history), i, len(runs))
        where = run.name, history.name, history.group_name
        settings = hyperparameters.of_run(history, None if judged is None else unwrap(judged))
        rows.append(RunSummary(*where, settings, best, label, len(run.frames), size, *counts))
    return Comparison(rows, metric, way)


def frame_list(runs: Sequence[Run]) -> FrameList:
    return FrameList([view_of(one.frames) for one in runs])


def pca(
    runs: Runs,
    components: int = 2,
    names: selection.Patterns = None,
    *,
    storage_options: Options = None,
    progress: bool = True,
) -> "Projection":
    """Project several runs of one architecture on the same principal components.

    Args:
        runs: The runs, as `compare` takes them.
        components: How many components to find, from 1 to 128.
        names: Patterns such as `"*/kernel"` that choose the weights. By default, all floats.
        storage_options: Options for fsspec, such as credentials, if a path is a URL.
        progress: Whether to show a progress bar if the work takes over two seconds.

    Returns:
        A `Projection`, whose `runs` names the run of each row.

    Example:
        paths = trajstore.pca("sweep.tar")
        print(paths.runs, paths.coordinates)
    """
    from trajstore._analysis import pca

    with finding.opened(runs, storage_options) as found:
        frames = frame_list(found)
        count = checks.whole_number(frames.title, "components", components, 1, pca.LANDMARKS)
        path = progress_bar.finish(pca.pca(frames, count, names), "pca", progress)
        return replace(path, runs=[one.name for one in found for _ in range(len(one.frames))])
