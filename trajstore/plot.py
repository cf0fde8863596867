"""Matplotlib plots of training histories. Each function returns the axes that it drew into."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from trajstore._analysis import selection, stats
from trajstore._analysis.change_map import ChangeMap
from trajstore._analysis.losses import OwnLosses, is_loss
from trajstore._analysis.pca import Projection
from trajstore._analysis.plane import Plane
from trajstore._analysis.tensor_diff import real_values
from trajstore._base import optional, text
from trajstore._base import progress as progress_bar
from trajstore._history import axes as _run_axes
from trajstore._history import checks
from trajstore._history import metrics as _metrics
from trajstore._history.history import History
from trajstore._history.logs import Logged
from trajstore._history.stored import StoredFrame
from trajstore.errors import NotFoundError, UsageError, UsageTypeError
from trajstore.trajectory.compare import comparing, finding
from trajstore.trajectory.compare.finding import Run, Runs
from trajstore.trajectory.frame import Frame, unwrap
from trajstore.trajectory.frames import Frames, view_of
from trajstore.trajectory.two_frames import interpolate

__all__ = ["changes", "distribution", "interpolation", "landscape", "metrics", "pca"]

_BINS = 1000
_DISTRIBUTIONS = 200
_LINES = ("-", "--", ":", "-.")
_MARGIN = 0.25  # around a path, as a share of its extent
_BANDS = ((0, 100), (1, 99), (10, 90), (25, 75))


def metrics(
    run: Runs, names: str | Iterable[str] | None = None, *, x: str | None = None, ax: Any = None
) -> Any:
    """Plot a curve for each metric, through all that was logged.

    Frames within an epoch also show the loss of only their own batches. With several runs, each run
    has a colour and each metric a line style.

    Args:
        run: An open run or a slice of one, or several runs as `trajstore.compare` takes them.
        names: The metrics to plot. By default the losses, or all metrics if none is a loss.
        x: "step", "epoch", "time" or "frame". By default the frame for one run, and for several
            the step or the epoch, if all have it.
        ax: The Matplotlib axes to draw into. By default, those of a new figure.

    Example:
        trajstore.plot.metrics(run, ["loss", "val_loss"]).figure.savefig("loss.png")
    """
    with finding.opened(run) as found:
        runs = _with_frames(found)
        logged = [view_of(one.frames).logged() for one in runs]
        history = view_of(runs[0].frames).history
        title, columns = history.title, list(map(_metrics.columns, logged))
        known = list(dict.fromkeys(name for one in columns for name in one))
        wanted = [names] if isinstance(names, str) else list(names or ())
        wanted = wanted or [name for name in known if is_loss(name)] or known
        if missing := [name for name in wanted if name not in known]:
            raise NotFoundError(
                f"{title}: no frame has the metric {missing[0]!r}. Metrics: {text.listing(known)}."
            )
        if not wanted:
            raise NotFoundError(
                f"{title}: no frame has a metric. `append` takes them as `metrics`."
            )
        axes, ax = _shared_axis(runs, logged, x), _axes(ax)
        if len(runs) == 1 and "loss" in wanted:
            frames = {at: one.info for at, one in enumerate(logged[0]) if one.info}
            own = np.array(list(map(OwnLosses(history).read, frames.values())))
            if not np.array_equal(own, columns[0]["loss"][list(frames)], equal_nan=True):
                label = "loss of each frame's own batches"
                ax.plot(axes[0][0][list(frames)], own, color="0.7", linewidth=0.8, label=label)
    for one, color, (at, _), values in zip(runs, _colors(len(runs)), axes, columns, strict=True):
        for i, name in ((i, name) for i, name in enumerate(wanted) if name in values):
            has, label, style = ~np.isnan(values[name]), name, {}
            if len(found) > 1:
                label = one.name if len(wanted) == 1 else f"{one.name}: {name}"
                style = {"color": color, "linestyle": _LINES[i % len(_LINES)]}
            marker = "." if has.sum() < 50 else ""
            ax.plot(at[has], values[name][has], marker=marker, label=_plain(label), **style)
    ax.set_xlabel(" or ".join(sorted({what for _, what in axes})))
    if len(found) > 1 and len(wanted) == 1:
        ax.set_ylabel(_plain(wanted[0]))
    _legend(ax)
    return ax


def changes(run: Frames, names: str | Iterable[str] | None = None, *, ax: Any = None) -> Any:
    """Draw a heat map of each layer's update divided by its norm, frame by frame.

    Grey marks no change, and red a value that is not finite.

    Args:
        run: An open run, or a slice of one.
        names: Patterns such as `"*/kernel"` that choose the weights. By default, all.
        ax: The Matplotlib axes to draw into. By default, those of a new figure.

    Example:
        trajstore.plot.changes(run, "*/kernel")
    """
    (x, what), history = _axis(run), view_of(run).history
    chosen = selection.chosen(history.title, names, history.frames(view_of(run).positions))
    found = ChangeMap(stats.readings(history, view_of(run).positions, chosen, True))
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
    """Plot a tensor's median and percentiles over time, from up to 200 evenly spaced frames.

    Args:
        run: An open run, or a slice of one.
        name: The tensor's name.
        ax: The Matplotlib axes to draw into. By default, those of a new figure.

    Example:
        trajstore.plot.distribution(run, "dense/kernel")
    """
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


def pca(run: Runs, names: str | Iterable[str] | None = None, *, ax: Any = None) -> Any:
    """Plot the path of training on its two main components. Several runs share one plane.

    Args:
        run: An open run or a slice of one, or several runs as `trajstore.compare` takes them.
        names: Patterns such as `"*/kernel"` that choose the weights. By default, all floats.
        ax: The Matplotlib axes to draw into. By default, those of a new figure.

    Example:
        trajstore.plot.pca("sweep.tar")
    """
    with finding.opened(run) as found:
        runs = _with_frames(found)
        path = comparing.pca({one.name: one.frames for one in runs}, 2, names)
        ax = _axes(ax)
        if len(found) > 1:
            return _paths(ax, runs, path, _colors(len(runs)))
        x, what = _axis(runs[0].frames)
    ax.plot(*path.coordinates.T, color="0.7", linewidth=1, zorder=1)
    ax.figure.colorbar(ax.scatter(*path.coordinates.T, c=x, s=16), ax=ax, label=what)
    return _name_components(ax, path)


def interpolation(
    a: Frame,
    b: Frame,
    score: Callable[[Frame], Any],
    *,
    points: int | Iterable[float] = 21,
    ax: Any = None,
) -> Any:
    """Plot a score along the straight line from one frame's weights to another's.

    Args:
        a: The `Frame` at 0.
        b: The `Frame` at 1, which may be of another run.
        score: A function of a `Frame` that returns a number, or a dict of numbers for a curve each.
        points: How many points to score from 0 to 1, or the values of `t` to pass to
            `trajstore.interpolate`.
        ax: The Matplotlib axes to draw into. By default, those of a new figure.

    Example:
        def loss(frame):
            return run.restore(model, frame).evaluate(x, y, verbose=0)

        trajstore.plot.interpolation(run[0], run[-1], loss, points=5)
    """
    if not isinstance(points, Iterable):
        points = np.linspace(0, 1, checks.whole_number("interpolation", "points", points, 2))
    places = list(points)
    shown = progress_bar.if_slow(places, len(places), "interpolation", True, "point")
    found = [_scores(score, interpolate(a, b, t)) for t in shown]
    ax = _axes(ax)
    for name in (names := dict.fromkeys(name for one in found for name in one)):
        ax.plot(places, [one.get(name, np.nan) for one in found], marker=".", label=_plain(name))
    first, last = _ends(unwrap(a), unwrap(b))
    ax.set_xlabel(_plain(f"from {first} (0) to {last} (1)"))
    _legend(ax) if len(names) > 1 else ax.set_ylabel(_plain(next(iter(names), "")))
    return ax


def landscape(
    run: Runs,
    score: Callable[[Frame], Any],
    names: str | Iterable[str] | None = None,
    *,
    points: int = 15,
    ax: Any = None,
) -> Any:
    """Plot a score over the plane of the two main components, with the path of training on it.

    The plane passes through the last frame of the run, or of the first run if there are several.

    Args:
        run: An open run or a slice of one, or several runs as `trajstore.compare` takes them.
        score: A function of a `Frame` that returns a number.
        names: Patterns that choose the weights that move. The others keep the last frame's values.
        points: The number of points along each side of the grid.
        ax: The Matplotlib axes to draw into. By default, those of a new figure.

    Example:
        def loss(frame):
            return run.restore(model, frame).evaluate(x, y, verbose=0)

        trajstore.plot.landscape(run, loss, points=3)
    """
    with finding.opened(run) as found:
        runs, names = _with_frames(found), names if isinstance(names, str | None) else list(names)
        count = checks.whole_number(view_of(runs[0].frames).history.title, "points", points, 2)
        path = comparing.pca({one.name: one.frames for one in runs}, 2, names)
        plane = Plane(comparing.frame_list(runs), path.coordinates, names)
        low, high = np.nanmin(path.coordinates, 0), np.nanmax(path.coordinates, 0)
        xs, ys = np.linspace(low - _MARGIN * (high - low), high + _MARGIN * (high - low), count).T
        places = [(x, y) for y in ys.tolist() for x in xs.tolist()]
        shown = progress_bar.if_slow(places, len(places), "landscape", True, "point")
        scores = [_scores(score, Frame(plane.at(*one)), only_one=True) for one in shown]
        table = np.ma.masked_invalid([[*one.values()] for one in scores]).reshape(count, count)
        if broken := np.ma.count_masked(table):
            text.warn(
                f"the score is not finite at {broken} of {table.size} points; those stay blank."
            )
        ax = _axes(ax)
        if table.count():
            levels = _levels(table.compressed())
            spaced = optional.load("matplotlib.colors", "plotting").BoundaryNorm(levels, 256)
            filled = ax.contourf(xs, ys, table, levels, norm=spaced, cmap="bone", alpha=0.75)
            ax.figure.colorbar(filled, ax=ax, label=_plain(*scores[0]), format="%.3g")
        return _paths(ax, runs, path, _colors(len(runs)) if len(runs) > 1 else ["C1"])


def _ends(*frames: StoredFrame) -> list[str]:
    """Return a caption for each of two frames, which names its run if the runs differ."""
    origins, runs = [one.origin for one in frames], [one.origin.title for one in frames]
    stored = [(one.name, one.group_name) for one in origins if isinstance(one, History)]
    runs = finding.names_for(stored) if len(stored) == len(frames) else runs
    labels = [one.label if one.index < 0 else f"frame {one.label}" for one in frames]
    is_one = origins[0].title == origins[1].title
    return (
        labels if is_one else [f"{run}, {label}" for run, label in zip(runs, labels, strict=True)]
    )


def _levels(values: np.ndarray) -> np.ndarray:
    """Return contour levels, spaced geometrically if the values span decades.

    A loss can do that, and only its low end is of interest.
    """
    low, high = values.min(), values.max()
    if low > 0 and high > 20 * low:
        return np.geomspace(low, high, 16)
    margin = 0 if high - low > 1e-9 * abs(high) else abs(high) / 2 or 0.5
    return np.linspace(low - margin, high + margin, 16)


def _scores(score: Any, frame: Frame, *, only_one: bool = False) -> dict[str, float]:
    title = unwrap(frame).title
    if not callable(score):
        raise UsageTypeError(
            f"{title}: `score` is a function of a frame, found {text.brief(score)}."
        )
    found = score(frame)
    name = getattr(score, "__name__", "<lambda>").replace("<lambda>", "score")
    named = found if isinstance(found, Mapping) else {name: found}
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if len(named) == 1 or (named and not only_one):
            return {str(name): float(value) for name, value in named.items()}
    wanted = "a number" if only_one else "a number, or a dict of numbers"
    raise UsageTypeError(
        f"{title}: expected `score` to return {wanted}; found {text.brief(found)}."
    )


def _paths(ax: Any, runs: list[Run], path: Projection, colors: list[Any]) -> Any:
    """Draw each run's path, from a ring at its start to a star at its end."""
    ends = np.cumsum([len(one.frames) for one in runs])
    for one, color, own in zip(runs, colors, np.split(path.coordinates, ends[:-1]), strict=True):
        ax.plot(*own.T, color=color, marker=".", markersize=4, linewidth=1, label=_plain(one.name))
        own = own[np.isfinite(own).all(1)]
        ax.scatter(*own[:1].T, s=50, facecolors="none", edgecolors=[color], zorder=3)
        ax.scatter(*own[-1:].T, s=90, marker="*", color=[color], zorder=3)
    if len(runs) > 1:
        _legend(ax)
    return _name_components(ax, path)


def _name_components(ax: Any, path: Projection) -> Any:
    first, second = (f"component {i + 1} ({share:.1%})" for i, share in enumerate(path.explained))
    ax.set(xlabel=first, ylabel=second)
    return ax


def _colors(count: int) -> list[Any]:
    if count <= 10:
        return [f"C{i}" for i in range(count)]
    colors = optional.load("matplotlib", "plotting").colormaps["turbo"]
    return [colors(one) for one in np.linspace(0.05, 0.95, count)]


def _legend(ax: Any) -> None:
    count = len(ax.get_legend_handles_labels()[0])
    ax.legend(**{"fontsize": "x-small", "ncols": -(-count // 16)} if count > 6 else {})


def _with_frames(runs: list[Run]) -> list[Run]:
    if not (found := [one for one in runs if len(one.frames)]):
        raise UsageError(f"{view_of(runs[0].frames).history.title}: there are no frames to plot.")
    return found


def _axis(run: Frames) -> tuple[np.ndarray, str]:
    if not isinstance(run, Frames):
        raise UsageTypeError(f"expected a Trajectory or a slice of one, found {text.brief(run)}.")
    if not len(run):
        raise UsageError(f"{view_of(run).history.title}: there are no frames to plot.")
    return _metrics.axis(run.frames, view_of(run).positions)


def _shared_axis(
    runs: list[Run], logged: list[list[Logged]], name: str | None
) -> list[tuple[np.ndarray, str]]:
    offered = list(map(_run_axes.of_run, logged))
    name = _run_axes.usual(offered) if name is None else name
    for run, own, moments in zip(runs, offered, logged, strict=True):
        if name not in own:
            raise UsageError(
                f"{view_of(run.frames).history.title}: cannot plot by {name!r:.80}. This run has, "
                f"in rising order: {text.listing(own)}."
            )
        if len(moments) == len(run.frames) and own["frame"][1] == "position":
            own["frame"] = _axis(run.frames)  # a slice keeps its positions in the run
    return [own[name] for own in offered]


def _axes(ax: Any) -> Any:
    if ax is not None:
        return ax
    return optional.load("matplotlib.pyplot", "plotting").subplots(layout="constrained")[1]


def _plain(name: str) -> str:
    """Escape a label, as Matplotlib reads `$` as mathematics and hides one that starts with `_`."""
    return (" " * name.startswith("_") + text.printable(name)).replace("$", r"\$")
