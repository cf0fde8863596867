"""Matplotlib plots of a run or a slice of one. Each returns its axes: `ax`, or new ones."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from trajstore._analysis import metrics as _metrics
from trajstore._analysis import selection, stats
from trajstore._analysis.change_map import ChangeMap
from trajstore._analysis.losses import OwnLosses, is_loss
from trajstore._analysis.tensor_diff import real_values
from trajstore._base import optional, text
from trajstore._base import progress as progress_bar
from trajstore._frames import Frames
from trajstore._history.frame import unwrap
from trajstore.errors import NotFoundError, UsageError, UsageTypeError

__all__ = ["changes", "distribution", "metrics", "pca"]

_BINS = 1000
_DISTRIBUTIONS = 200
_BANDS = ((0, 100), (1, 99), (10, 90), (25, 75))


def metrics(run: Frames, names: str | Iterable[str] | None = None, *, ax: Any = None) -> Any:
    """A curve a metric; by default the losses. Frames within an epoch also show their own loss."""
    (x, what), known, title = _axis(run), run.metrics, run._history.title
    wanted = [names] if isinstance(names, str) else list(names or ())
    wanted = wanted or [name for name in known if is_loss(name)] or list(known)
    if missing := [name for name in wanted if name not in known]:
        raise NotFoundError(
            f"{title}: no frame has the metric {missing[0]!r}. Metrics: {text.listing(known)}."
        )
    if not wanted:
        raise NotFoundError(f"{title}: no frame has a metric. `append` takes them as `metrics`.")
    ax = _axes(ax)
    if "loss" in wanted:
        own = np.array(list(map(OwnLosses().read, run._infos())))
        if not np.array_equal(own, known["loss"], equal_nan=True):
            ax.plot(x, own, color="0.7", linewidth=0.8, label="loss of each frame's own batches")
    for name in wanted:
        has = ~np.isnan(known[name])
        ax.plot(x[has], known[name][has], marker="." if has.sum() < 50 else "", label=_plain(name))
    ax.set_xlabel(what)
    ax.legend()
    return ax


def changes(run: Frames, names: str | Iterable[str] | None = None, *, ax: Any = None) -> Any:
    """Each layer's update over its norm, in each frame. Grey is no change, and red not finite."""
    (x, what), history = _axis(run), run._history
    chosen = selection.chosen(history.title, names, history.frames(run._positions))
    found = ChangeMap(stats.readings(history, run._positions, chosen, True))
    edges, table = found.binned(_BINS)
    ax, colors = _axes(ax), optional.load("matplotlib.colors", "plotting")
    changed = (table > 0) & np.isfinite(table)
    low, high = (table[changed].min(), table[changed].max()) if changed.any() else (0.1, 1)
    grid = (_metrics.borders(x)[edges], np.arange(len(table) + 1) - 0.5)
    scale = colors.LogNorm(low, max(high, 2 * low))
    mesh = ax.pcolormesh(*grid, np.ma.array(table, mask=~changed), norm=scale)
    for mask, color in ((table == 0, "0.85"), (np.isinf(table), "crimson")):
        ax.pcolormesh(
            *grid, np.ma.array(mask * 1.0, mask=~mask), cmap=colors.ListedColormap([color])
        )
    ticks = selection.evenly(len(table), 30)
    ax.set_yticks(ticks, [_plain(found.layers[i]) for i in ticks])
    ax.set(xlabel=what, ylim=(max(1, len(table)) - 0.5, -0.5))
    ax.figure.colorbar(mesh, ax=ax, label="update / weights")
    return ax


def distribution(run: Frames, name: str, *, ax: Any = None) -> Any:
    """A tensor's median and percentiles over time, in up to 200 of the frames."""
    (x, what), rows = _axis(run), selection.evenly(len(run), _DISTRIBUTIONS)
    levels = [50, *(level for band in _BANDS for level in band)]
    table = np.full((len(rows), len(levels)), np.nan)
    frames = progress_bar.if_slow(run[rows], len(rows), "distribution", True)
    having = [row for row, frame in enumerate(run[rows]) if name in frame]
    for row, frame in enumerate(frames):
        if row in having or not having:
            values = real_values(unwrap(frame).title, name, frame[name])
            if (finite := values[np.isfinite(values)]).size:
                table[row] = np.percentile(finite, levels)
    ax = _axes(ax)
    (line,) = ax.plot(x[rows], table[:, 0], label="median")
    for i, (low, high) in enumerate(_BANDS):
        style = {"color": line.get_color(), "alpha": 0.08 * (i + 1), "linewidth": 0}
        ax.fill_between(
            x[rows], *table[:, 2 * i + 1 : 2 * i + 3].T, label=f"{low}-{high}%", **style
        )
    ax.set(xlabel=what, title=_plain(name))
    ax.legend(fontsize="small")
    return ax


def pca(run: Frames, names: str | Iterable[str] | None = None, *, ax: Any = None) -> Any:
    """The path of training on its two main components."""
    (x, what), found = _axis(run), run.pca(2, names)
    ax = _axes(ax)
    ax.plot(*found.coordinates.T, color="0.7", linewidth=1, zorder=1)
    ax.figure.colorbar(ax.scatter(*found.coordinates.T, c=x, s=16), ax=ax, label=what)
    first, second = (f"component {i + 1} ({share:.1%})" for i, share in enumerate(found.explained))
    ax.set(xlabel=first, ylabel=second)
    return ax


def _axis(run: Frames) -> tuple[np.ndarray, str]:
    if not isinstance(run, Frames):
        raise UsageTypeError(f"expected a Trajectory or a slice of one, found {run!r:.80}.")
    if not len(run):
        raise UsageError(f"{run._history.title}: there are no frames to plot.")
    return _metrics.axis(run.frames, run._positions)


def _axes(ax: Any) -> Any:
    if ax is not None:
        return ax
    return optional.load("matplotlib.pyplot", "plotting").subplots(layout="constrained")[1]


def _plain(name: str) -> str:
    """Matplotlib reads what stands between dollar signs as mathematics."""
    return text.printable(name).replace("$", r"\$")
