"""Each batch's own loss, out of the running mean over the epoch that Keras logs."""

import contextlib
import math
import re

from trajstore._base.types import FrameInfo
from trajstore._history.history import History
from trajstore._history.metrics import HasMetrics
from trajstore.errors import TrajstoreError

_TRAINING_LOSS = re.compile(r"(train\w*\W?)?loss(_step)?")


def is_loss(metric: str) -> bool:
    return metric.lower().endswith("loss")


def logged_loss(info: HasMetrics) -> float:
    """Return a frame's training loss, under Keras's name or a custom loop's, or NaN."""
    if "loss" in info.metrics:
        return info.metrics["loss"]
    names = (name for name in info.metrics if _TRAINING_LOSS.fullmatch(name.lower()))
    return info.metrics.get(next(names, ""), math.nan)


class OwnLosses:
    """Takes frames in order, and gives the mean loss of the batches since the frame before.

    Where the frames do not allow that, it gives the loss as it was logged.
    """

    def __init__(self, history: History | None = None) -> None:
        """Only Keras logs running means, so a `history` without a Keras model keeps its losses."""
        self.are_means = history is None or _is_of_keras(history)
        self._epoch: object = None
        self._batches: float | None = None
        self._so_far: tuple[bool, float, float] | None = None  # in samples?, how many, their mean

    def read(self, info: FrameInfo) -> float:
        fields, mean = info.fields, logged_loss(info)
        if not self.are_means:
            return mean
        batches = _number(fields.counts.batches) if fields.counts else None
        gap = None if batches is None or self._batches is None else batches - self._batches
        epoch = (fields.fit, fields.epoch)
        before = self._so_far if epoch == self._epoch else None
        if samples := _number(fields.samples):
            now: tuple[bool, float, float] | None = (True, samples, mean)
        elif before and not before[0] and gap:  # no count was stored: take the batches as equal
            now = (False, before[1] + gap, mean)
        else:
            now = (False, 1.0, mean) if gap == 1 and epoch != self._epoch else None
        self._epoch, self._batches, self._so_far = epoch, batches, now
        if not (before and now and before[0] == now[0] and now[1] > before[1]):
            return mean
        return (now[1] * mean - before[1] * before[2]) / (now[1] - before[1])


def _is_of_keras(history: History) -> bool:
    with contextlib.suppress(TrajstoreError):
        return bool(len(history) and history.frame(len(history) - 1).reader.models())
    return False


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and 0 <= value < 2**63 else None
