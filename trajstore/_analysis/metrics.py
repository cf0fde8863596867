"""Metrics across frames, read from the index alone."""

import re
from collections.abc import Sequence

import numpy as np

from trajstore._base import text
from trajstore._base.types import FrameInfo
from trajstore.errors import NotFoundError, UsageError

_LOWER_IS_BETTER = {
    *("loss", "error", "err", "mae", "mse", "rmse", "mape", "msle", "crossentropy", "nll", "hinge"),
    *("divergence", "kld", "poisson", "logcosh", "perplexity", "ppl", "false", "wer", "cer", "fid"),
}
_HIGHER_IS_BETTER = {
    *("accuracy", "acc", "auc", "precision", "recall", "sensitivity", "specificity", "f1", "fbeta"),
    *("iou", "miou", "dice", "r2", "similarity", "correlation", "psnr", "ssim", "bleu", "reward"),
}


def columns(infos: Sequence[FrameInfo]) -> dict[str, np.ndarray]:
    found: dict[str, np.ndarray] = {}
    for row, info in enumerate(infos):
        for name, value in info.metrics.items():
            if name not in found:
                found[name] = np.full(len(infos), np.nan)
            found[name][row] = value
    return found


def direction(metric: str) -> str | None:
    """ "min" or "max", if the metric's name tells which is better."""
    words = re.findall(r"[a-z0-9]+", metric.lower().replace("io_u", "iou"))
    lower, higher = _LOWER_IS_BETTER.intersection(words), _HIGHER_IS_BETTER.intersection(words)
    if words[-1:] == ["loss"] or (lower and not higher):
        return "min"
    return "max" if higher and not lower else None


def ranking(title: str, infos: Sequence[FrameInfo], metric: str, mode: str) -> list[int]:
    """The rows that have a value for the metric, best first; the earlier wins a tie."""
    if mode not in ("auto", "min", "max"):
        raise UsageError(f"{title}: `mode` must be 'auto', 'min' or 'max', found {mode!r}.")
    known = columns(infos)
    if metric not in known:
        raise NotFoundError(
            f"{title}: no frame has the metric {metric!r}. Metrics: {text.listing(known)}."
        )
    chosen = direction(metric) if mode == "auto" else mode
    if chosen is None:
        raise UsageError(
            f"{title}: cannot tell whether {metric!r} should be low or high. "
            "Pass mode='min' or mode='max'."
        )
    values = known[metric] if chosen == "min" else -known[metric]
    usable = np.count_nonzero(~np.isnan(values))
    if not usable:
        raise NotFoundError(f"{title}: {metric!r} is NaN in every frame.")
    return list(np.argsort(values, kind="stable")[:usable].tolist())


def axis(labels: Sequence[str], positions: Sequence[int]) -> tuple[np.ndarray, str]:
    """Where to draw each frame, and what to call that: labels if they count up, else positions."""
    numbers = [re.match(r"-?[0-9]{1,15}(?=$|\.(start|end))", label) for label in labels]
    if all(numbers):
        places = np.array([float(number[0]) for number in numbers if number])
        if (np.diff(places) >= 0).all():
            for i in np.flatnonzero(np.diff(places) == 0):  # "20.end" comes just after "20"
                places[i + 1] = (places[i] + np.floor(places[i]) + 1) / 2
            return places, "frame"
    return np.array(positions, np.float64), "position"


def borders(places: np.ndarray) -> np.ndarray:
    """The edges of cells around places on an axis."""
    if len(places) < 2:
        return np.concatenate([places - 0.5, places + 0.5])
    middles = (places[1:] + places[:-1]) / 2
    return np.array([2 * places[0] - middles[0], *middles, 2 * places[-1] - middles[-1]])
