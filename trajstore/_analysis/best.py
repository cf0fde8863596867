"""The best frames by a metric, passing over those whose weights have become NaN."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from trajstore._analysis.stats_reader import StatsReader
from trajstore._analysis.tensor_diff import widen
from trajstore._base import text
from trajstore._base.types import FrameInfo
from trajstore._history import logs, metrics
from trajstore._history.history import History
from trajstore.errors import NotFoundError, TrajstoreError


def ranked(
    history: History, positions: Sequence[int], infos: Sequence[FrameInfo], metric: str, mode: str
) -> Iterator[int]:
    """Yield the rows of `positions` that can be chosen, best first. Raise if there is none."""
    is_framed = any(metric in info.metrics for info in infos)
    if not is_framed and metric in logs.names_between_frames(history.group):
        raise NotFoundError(
            f"{history.title}: {metric!r} was logged only at moments that have no frame. It is in "
            "`run.logs`. Evaluate at a multiple of `period`, so that frames get it."
        )
    rows = without_nan(history, positions, metrics.ranking(history.title, infos, metric, mode))
    if (first := next(rows, None)) is None:
        raise NotFoundError(f"{history.title}: every frame with {metric!r} has NaN weights.")
    yield first
    yield from rows


def usual_metric(history: History, infos: Sequence[FrameInfo], given: str | None) -> str:
    """Return the metric to judge frames by, and say so if a better one has no frame."""
    if given:
        return given
    names = dict.fromkeys(name for info in infos for name in info.metrics)
    if (found := metrics.usual([names])) is None:
        raise NotFoundError(
            f"{history.title}: no frame has a loss or a score to tell the best by. Name the "
            f"metric. Metrics: {text.listing(names)}."
        )
    if given is None:
        other = metrics.usual([[found, *logs.names_between_frames(history.group)]])
        if other != found:
            text.tell(f"{history.title}: judging by {found!r}, since no frame has {other!r}.")
    return found


def without_nan(history: History, positions: Sequence[int], rows: Iterable[int]) -> Iterator[int]:
    """Yield the rows whose frames have no NaN, but for tensors that began and ended with one."""
    always: set[str] | None = None
    for row in rows:
        if (own := _with_nan(history, positions[row])) and always is None:
            always = _with_nan(history, 0) & _with_nan(history, len(history) - 1)
        if not own - (always or set()):
            yield row


def _with_nan(history: History, position: int) -> set[str]:
    with contextlib.suppress(TrajstoreError):  # that is raised when its values are asked for
        frame = history.frame(position)
        (reading,) = StatsReader().read([frame])
        odd = (reading.weights.names[i] for i in np.flatnonzero(reading.non_finite[0]))
        return {name for name in odd if np.isnan(widen(frame[name])).any()}
    return set()


def tell_of_a_better_value(history: History, chosen: FrameInfo, metric: str, mode: str) -> None:
    """Say so if the metric was better at a moment that has no frame."""
    group = history.group
    if not (group.log_count() or group.dropped_count()):
        return
    others = [one for one in logs.of_group(group) if not one.has_values and metric in one.metrics]
    values = np.array([chosen.metrics[metric], *(one.metrics[metric] for one in others)])
    if at := metrics.best_first(values, metrics.better(history.title, metric, mode))[0]:
        counts = ((name, getattr(others[at - 1], name)) for name in ("epoch", "step"))
        where = "".join(f", {name} {count}" for name, count in counts if count is not None)
        text.tell(
            f"{history.title}: {metric!r} is {values[0]:.5g} at the best frame, {chosen.label!r}. "
            f"It was {values[at]:.5g} at a moment that has no frame{where}."
        )
