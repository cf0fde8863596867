"""Metrics across frames, read from the index alone."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, TypeVar

import numpy as np

from trajstore._base import text
from trajstore._base.types import FrameInfo
from trajstore.errors import NotFoundError, UsageError

T = TypeVar("T")
PASS_A_MODE = "Pass mode='min' or mode='max'."
_LOWER_IS_BETTER = {
    *("loss", "error", "err", "mae", "mse", "rmse", "mape", "msle", "crossentropy", "nll", "hinge"),
    *("divergence", "kld", "poisson", "logcosh", "perplexity", "ppl", "false", "wer", "cer", "fid"),
}
_HIGHER_IS_BETTER = {
    *("accuracy", "acc", "auc", "precision", "recall", "sensitivity", "specificity", "f1", "fbeta"),
    *("iou", "miou", "dice", "r2", "similarity", "correlation", "psnr", "ssim", "bleu", "reward"),
}
_SPLITS = dict.fromkeys(("train", "training"), "train")
_SPLITS |= dict.fromkeys(("val", "valid", "validation", "eval", "dev"), "validation")
_SPLITS |= {"test": "test"}
_SPLIT = re.compile(rf"(?i)^({'|'.join(_SPLITS)})[\W_](?=.)|(?<=.)[\W_]({'|'.join(_SPLITS)})$")


class HasMetrics(Protocol):
    @property
    def metrics(self) -> Mapping[str, float]: ...


def columns(infos: Sequence[HasMetrics]) -> dict[str, np.ndarray]:
    found: dict[str, np.ndarray] = {}
    for row, info in enumerate(infos):
        for name, value in info.metrics.items():
            if name not in found:
                found[name] = np.full(len(infos), np.nan)
            found[name][row] = value
    return found


def columns_after(own: Mapping[str, T], infos: Sequence[HasMetrics]) -> dict[str, T | np.ndarray]:
    """Return some columns and then the metrics', with "metrics/" before a name that is taken."""
    found = columns(infos)
    names = text.columns(list(own), list(found), "metrics/", str)
    return dict(zip(names, [*own.values(), *found.values()], strict=True))


def direction(metric: str) -> str | None:
    """Return "min" or "max" if the metric's name tells which is better, and otherwise None."""
    words = re.findall(r"[a-z0-9]+", metric.lower().replace("io_u", "iou"))
    lower, higher = _LOWER_IS_BETTER.intersection(words), _HIGHER_IS_BETTER.intersection(words)
    if words[-1:] == ["loss"] or (lower and not higher):
        return "min"
    return "max" if higher and not lower else None


def family(metric: str) -> tuple[str, str]:
    """Return what a metric measures and on which data: ("loss", "validation") for "val_loss"."""
    name = re.sub(r"(?<=.)_(epoch|step)$", "", metric)  # Lightning's
    if found := _SPLIT.search(name):
        return _SPLIT.sub("", name, 1).lower(), _SPLITS[(found[1] or found[2]).lower()]
    return name.lower(), "train"


def usual(runs: Iterable[Iterable[str]]) -> str | None:
    """Choose the metric to judge runs by: the most common, preferring a validation loss.

    A validation metric that at least half as many runs have wins over any other.
    """
    counts = Counter(name for names in runs for name in names if direction(name))

    def rank(name: str) -> tuple[bool, ...]:
        kind, split = family(name)
        return split == "validation", split == "train", kind == "loss", not name.endswith("_step")

    most = max(counts.values(), default=0)
    validated = [name for name in counts if rank(name)[0] and 2 * counts[name] >= most]
    return max(validated or counts, key=lambda name: (counts[name], rank(name)), default=None)


def better(title: str, metric: str, mode: str) -> str:
    """Resolve `mode` to "min" or "max", or raise if the metric's name does not tell."""
    if mode not in ("auto", "min", "max"):
        raise UsageError(f"{title}: `mode` must be 'auto', 'min' or 'max', found {mode!r}.")
    if (chosen := direction(metric) if mode == "auto" else mode) is None:
        raise UsageError(
            f"{title}: cannot tell whether {metric!r} should be low or high. {PASS_A_MODE}"
        )
    return chosen


def best_first(values: np.ndarray, way: str | None) -> list[int]:
    """Return the rows that are not NaN, best first. The earlier row wins a tie."""
    order = np.argsort(values if way == "min" else -values, kind="stable")
    return list(order[: np.count_nonzero(~np.isnan(values))].tolist())


def ranking(title: str, infos: Sequence[FrameInfo], metric: str, mode: str) -> list[int]:
    """Return the rows that have a value for the metric, best first."""
    known = columns(infos)
    if metric not in known:
        raise NotFoundError(
            f"{title}: no frame has the metric {metric!r}. Metrics: {text.listing(known)}."
        )
    if not (order := best_first(known[metric], better(title, metric, mode))):
        raise NotFoundError(f"{title}: {metric!r} is NaN in every frame.")
    return order


def axis(labels: Sequence[str], positions: Sequence[int]) -> tuple[np.ndarray, str]:
    """Return each frame's place on a plot's axis, and the axis's title.

    The places are the labels if those count up, and otherwise the positions.
    """
    numbers = [re.match(r"-?[0-9]{1,15}(?=$|\.(start|end))", label) for label in labels]
    if all(numbers):
        places = np.array([float(number[0]) for number in numbers if number])
        if (np.diff(places) >= 0).all():
            for i in np.flatnonzero(np.diff(places) == 0):  # "20.end" comes just after "20"
                places[i + 1] = (places[i] + np.floor(places[i]) + 1) / 2
            return places, "frame"
    return np.array(positions, np.float64), "position"


def borders(places: np.ndarray) -> np.ndarray:
    """Return the edges of the cells around some places on an axis."""
    if len(places) < 2:
        return np.concatenate([places - 0.5, places + 0.5])
    middles = (places[1:] + places[:-1]) / 2
    return np.array([2 * places[0] - middles[0], *middles, 2 * places[-1] - middles[-1]])
