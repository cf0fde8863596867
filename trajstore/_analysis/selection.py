"""Choosing tensors by name, frames from a long run, and parts of large tensors."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from trajstore._base import optional, text
from trajstore._base.types import TensorSpec
from trajstore._history import checks
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame
from trajstore.errors import NotFoundError

Patterns = str | Iterable[str] | None


def matching(title: str, patterns: Iterable[str], names: Sequence[str]) -> list[str]:
    """Return the names that match any pattern, in their order. Each pattern must match one."""
    found: set[str] = set()
    for pattern in patterns:
        matches = [name for name in names if text.matches(name, pattern)]
        if not matches:
            raise NotFoundError(
                f"{title} has no tensor {pattern!r}.{text.suggestion(pattern, names)} "
                f"It has: {text.listing(names)}."
            )
        found.update(matches)
    return [name for name in names if name in found]


def chosen(title: str, patterns: Patterns, frames: Iterable[StoredFrame]) -> list[str] | None:
    """Return the names of these frames' weights that match, or None if there are no patterns."""
    if patterns is None:
        return None
    names: dict[str, None] = {}
    schema = None
    for frame in frames:
        if frame.schema is not schema:
            schema = frame.schema
            names.update(dict.fromkeys(frame))
    return matching(title, checks.patterns(title, "names", patterns), list(names))


def evenly(count: int, most: int) -> list[int]:
    """Pick at most `most` evenly spaced numbers of `range(count)`, from the first to the last."""
    return list(np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist())


def spread(history: History, positions: Sequence[int], most: int) -> list[int]:
    """Pick about evenly spaced positions. In a long run, prefer keyframes, which read faster."""
    picked = [positions[i] for i in evenly(len(positions), most)]
    if len(positions) <= 8 * most:
        return picked
    for i in range(1, len(picked) - 1):
        keyframe = picked[i] - history.frame(picked[i]).reader.since_keyframe()
        if keyframe > picked[i - 1] and keyframe in positions:
            picked[i] = keyframe
    return picked


class Span(NamedTuple):
    """A range of the elements of a flattened tensor."""

    name: str
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def read(self, frame: StoredFrame) -> np.ndarray:
        return frame.reader.read_elements(frame.slot(self.name), self.start, self.stop)


def spans(spec: TensorSpec, most: int) -> list[Span]:
    size = math.prod(spec.shape)
    return [Span(spec.name, at, min(at + most, size)) for at in range(0, size, most)]


def in_order(labels: Sequence[str]) -> Any:
    """Return frames' labels as a pandas column that sorts as they are given, and not as text."""
    pandas = optional.load("pandas", "to_pandas")
    return pandas.Categorical(labels, list(dict.fromkeys(labels)), ordered=True)


def log_spaced(length: int, count: int) -> list[int]:
    """Return `count` positions from first to last, with gaps that grow by a steady factor."""
    count = min(count, length)
    if count == 1:
        return [length - 1]
    ideal = np.rint(np.geomspace(1, length, count)).astype(int) - 1
    steps = np.arange(count)
    return list((np.maximum.accumulate(np.maximum(ideal - steps, 0)) + steps).tolist())
