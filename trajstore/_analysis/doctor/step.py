"""What the doctor's checks are given: consecutive frames, and how each tensor is trained."""

import re
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from trajstore._analysis.stats_reader import NumericWeights, Reading, carried, ratio
from trajstore._base import nesting
from trajstore._base.keys import below
from trajstore._base.types import UNTRAINED, FrameKind
from trajstore._history.stored import StoredFrame

_SPACING = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}


@dataclass(frozen=True)
class Roles:
    """Masks over the weights. A plain array is neither `trainable` nor `frozen`."""

    trainable: np.ndarray
    frozen: np.ndarray
    learned: np.ndarray  # floats that an optimizer may be moving, unlike a running statistic


def spacing_of(weights: NumericWeights) -> np.ndarray:
    """Return how far each tensor's neighbouring values lie apart, relative to their size."""
    return np.array([_SPACING.get(one.dtype, 0) for one in weights.specs])


def roles_of(weights: NumericWeights, frozen_by_model: list[tuple[str, Any]]) -> Roles:
    trainable, frozen = np.zeros((2, len(weights.specs)), bool)
    learned = np.array([not UNTRAINED.search(name) for name in weights.names], bool)
    for key, record in frozen_by_model:
        if record.get("as_configured"):
            continue
        layers, variables = set(record.get("layers", ())), set(record.get("variables", ()))
        prefix = f"{key}/" if key else ""
        for i, spec in enumerate(weights.specs):
            if spec.key.startswith(prefix):
                own = spec.key[len(prefix) :]
                frozen[i] = own.rpartition("/")[0] in layers
                trainable[i] = learned[i] = not frozen[i] and own not in variables
    for module in nesting.modules(weights.schema.tree):
        for i, spec in enumerate(weights.specs):
            if below(spec.key, module.key):
                frozen[i] = spec.key in module.frozen
                trainable[i] = learned[i] = not frozen[i] and spec.key not in module.buffers
    if nesting.frozen_keys(weights.schema.tree) and _is_a_copy(weights, frozen, trainable):
        frozen[:] = False
    floats = weights.floats & (weights.sizes > 0)
    return Roles(trainable & floats, frozen & floats, learned & floats)


def _is_a_copy(weights: NumericWeights, frozen: np.ndarray, trainable: np.ndarray) -> bool:
    """Return whether the frozen weights mirror the trained ones, as a moving average does."""
    ours, theirs = (
        [(re.split("[./]", one.name)[-2:], one.shape) for one in compress(weights.specs, mask)]
        for mask in (frozen, trainable)
    )
    return ours == theirs


class Move(NamedTuple):
    """What is known of the training between one frame and the next."""

    frame: StoredFrame
    previous: StoredFrame | None
    loss: float
    is_resume: bool
    steps: int | None  # of the optimizer
    may_rest: bool


def move_to(frame: StoredFrame, previous: StoredFrame | None, loss: float) -> Move:
    is_resume, steps, may_rest = False, None, False
    if previous is not None:
        fields = frame.info.fields
        first, last = previous.info.fields.step, fields.step
        is_resume = previous.info.fields.fit != fields.fit
        if first is not None and last is not None:
            is_resume |= last < first
            if min(first, last) >= 0 and max(first, last) < 2**63:
                steps = (last if last < first else last - first) or None
                # Between batches, gradients may be accumulating; and a warm-up starts from 0.
                per_batch = fields.samples is not None
                may_rest = (per_batch and first == last) or (first, last) == (0, 1)
    return Move(frame, previous, loss, is_resume, steps, may_rest)


def is_swap(frame: StoredFrame) -> bool:
    """Return whether a Logger made this frame for weights swapped in before or after a fit."""
    return frame.info.kind is not FrameKind.TRAINED


class Step:
    """Consecutive moves that are checked together. Each array has a row for each of `moves`.

    A swap, or a frame whose weights have new roles, gets a step of its own.
    """

    def __init__(self, now: Reading, roles: Roles, before: Roles | None, moves: list[Move]) -> None:
        self.now, self.roles, self.moves = now, roles, moves
        self.was_frozen = self.carry(before.frozen if before else np.empty(0, bool), False)
        first = moves[0].frame
        self.starts_elsewhere = first.info.kind is FrameKind.START
        self.is_training = moves[0].previous is not None and not is_swap(first)
        self.is_sound = np.isfinite(now.update) & np.isfinite(now.norm_before)
        self.usable = self.is_sound & roles.learned
        self.size = self._sizes()
        # Whether anything moved but running statistics and counters.
        self.has_learned = (now.moved & roles.learned if roles.learned.any() else now.moved).any(1)

    def carry(self, values: np.ndarray, missing: float) -> np.ndarray:
        """Reorder an array over the previous frame's tensors to match these frames' tensors."""
        return carried(values, self.now.places, missing)

    def total(self, norms: np.ndarray) -> np.ndarray:
        """Return, for each frame, the norm over its `usable` tensors."""
        return np.hypot.reduce(np.where(self.usable, norms, 0), 1, initial=0)

    def _sizes(self) -> np.ndarray:
        """Return each update divided by its tensor's norm, or by a typical norm if larger.

        A bias starts from 0, so its own norm would make any update look huge.
        """
        now, count = self.now, self.now.weights.sizes
        typical = self.total(now.norm_before) / np.sqrt(np.maximum((self.usable * count).sum(1), 1))
        scale = np.maximum(now.norm_before, typical[:, None] * np.sqrt(count))
        return np.where(self.usable & (scale > 0), ratio(now.update, scale), 0.0)
