"""Where the moments of runs lie on a plot's axis: by step, epoch, time or frame."""

import itertools
from collections.abc import Collection, Sequence

import numpy as np

from trajstore._history import metrics
from trajstore._history.logs import Logged

TITLES = {"time": "time, in seconds"}


def of_run(moments: Sequence[Logged]) -> dict[str, tuple[np.ndarray, str]]:
    """Return, for each axis that a run can be drawn on, its moments' places and the title."""
    known = {
        "step": np.array([one.step for one in moments], float),
        "epoch": _epochs(moments),
        "time": _times(moments),
    }
    by_frame, title = _by_frame(moments)
    found = {"frame": (by_frame, title)}
    is_frame = np.array([one.info is not None for one in moments], bool)
    for name, places in known.items():
        has = np.isfinite(places)
        if has.any() and has[is_frame][1:].all() and (np.diff(places[has]) >= 0).all():
            filled = _filled(places, has, by_frame)
            found[name] = filled - filled[0] * (name == "time"), TITLES.get(name, name)
    return found


def usual(offered: Sequence[Collection[str]]) -> str:
    """Choose an axis that means the same for all runs. One run is drawn by its frames' labels."""
    shared = (name for name in ("step", "epoch") if all(name in one for one in offered))
    return next(shared, "frame") if len(offered) > 1 else "frame"


def _filled(places: np.ndarray, has: np.ndarray, by_frame: np.ndarray) -> np.ndarray:
    """Estimate the places that are not known from the others, at the run's mean pace."""
    known, at = places[has], by_frame[has]
    pace = (known[-1] - known[0]) / (at[-1] - at[0] or np.inf)
    beyond = pace * (by_frame - by_frame.clip(at[0], at[-1]))
    return np.where(has, places, np.interp(by_frame, at, known) + beyond)


def _by_frame(moments: Sequence[Logged]) -> tuple[np.ndarray, str]:
    rows = [at for at, one in enumerate(moments) if one.info]
    infos = [one.info for one in moments if one.info]
    own, title = metrics.axis([info.label for info in infos], range(len(infos)))
    parent = infos[0].fields.parent if infos and not infos[0].fields.counts else None
    if parent and title == "frame":
        (fork,), kind = metrics.axis([parent.label], [0])
        if kind == "frame" and own[0] < fork + (infos[0].label == "0"):  # `append` counts anew
            own += fork + 1 - own[0]
    if len(rows) == len(moments) or not rows:
        return (own if rows else np.arange(len(moments), dtype=float)), title
    last = moments[-1]
    if not last.info:
        rows.append(len(moments) - 1)
        own = np.append(own, max(own[-1] + 0.5, last.progress or 0 if title == "frame" else 0))
    if rows[0]:
        rows, own = [0, *rows], np.insert(own, 0, own[0] - 1)
    return np.interp(np.arange(len(moments)), rows, own), title


def _times(moments: Sequence[Logged]) -> np.ndarray:
    """Return the times, without small steps back from rounding or a clock's correction."""
    times = np.array([one.time for one in moments], float)
    latest = np.fmax.accumulate(times)
    return np.where(latest - times < 1, latest, times)


def _epochs(moments: Sequence[Logged]) -> np.ndarray:
    """Return how many epochs were done, with the moments of one epoch spread over it."""
    places: list[float] = []
    counts_from_0 = any(one.fit is not None for one in moments)  # `append` takes it as given
    earlier: dict[int | None, int] = {}  # a branch or a later fit counts its own epochs anew
    for one in moments:
        if one.info and one.info.fields.counts and one.epoch is not None:
            earlier.setdefault(one.fit, max(0, one.info.fields.counts.epochs - one.epoch - 1))
    epochs = (None if one.epoch is None else one.epoch + earlier.get(one.fit, 0) for one in moments)
    start = earlier.get(moments[0].fit, 0) if moments else 0
    for epoch, same in itertools.groupby(epochs):
        count = len(list(same))
        if epoch is None:
            places += [start if counts_from_0 and not places else np.nan] * count
        else:
            places += (epoch + counts_from_0 - 1 + np.arange(1, count + 1) / count).tolist()
    return np.array(places, float)
