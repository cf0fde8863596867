"""The way from one frame to the next, with what is known of how each tensor is trained."""

import math
import re
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from trajstore._analysis.stats_reader import NumericWeights, Reading, carried, ratio
from trajstore._base import nesting
from trajstore._base.keys import below
from trajstore._base.types import UNTRAINED
from trajstore._history.stored import StoredFrame


@dataclass(frozen=True)
class Roles:
    """Masks over the weights. Plain arrays are neither `trainable` nor `frozen`: nobody said."""

    trainable: np.ndarray
    frozen: np.ndarray
    learned: np.ndarray  # floats that an optimizer may be moving, unlike a running statistic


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
    """Whether what is frozen mirrors what is trained: a moving average, which is meant to move."""
    ours, theirs = (
        [(re.split("[./]", one.name)[-2:], one.shape) for one in compress(weights.specs, mask)]
        for mask in (frozen, trainable)
    )
    return ours == theirs


class Step:
    def __init__(self, before: "Step | None", now: Reading, roles: Roles, loss: float) -> None:
        self.now, self.roles, self.loss = now, roles, loss
        self.frame: StoredFrame = now.frame
        old = before.now if before else None
        self.previous = old.frame if old else None
        self.was_frozen = self.carry(before.roles.frozen if before else np.empty(0, bool), False)
        # The Logger's frames for weights that were swapped in, before a fit or after it.
        fields = self.frame.info.fields
        label = self.frame.label if fields.fit is not None else ""
        self.starts_elsewhere = ".start" in label
        self.is_swap = self.starts_elsewhere or ".end" in label
        self.is_resume, self.count = False, None  # of the optimizer's steps in it
        self.may_rest = False
        if self.previous is not None:
            first, last = self.previous.info.fields.step, fields.step
            self.is_resume = self.previous.info.fields.fit != fields.fit
            if first is not None and last is not None:
                self.is_resume |= last < first
                if min(first, last) >= 0 and max(first, last) < 2**63:
                    self.count = (last if last < first else last - first) or None
                    # Between batches, gradients may be accumulating; and a warm-up starts from 0.
                    per_batch = fields.samples is not None
                    self.may_rest = (per_batch and first == last) or (first, last) == (0, 1)
        self.is_sound = np.isfinite(now.update) & np.isfinite(now.norm_before)
        self.size = self._sizes()

    @property
    def is_training(self) -> bool:
        return self.previous is not None and not self.is_swap

    def carry(self, values: np.ndarray, missing: float) -> np.ndarray:
        """An array over the tensors of the frame before, as one over this frame's."""
        return carried(values, self.now.places, missing)

    def _sizes(self) -> np.ndarray:
        """Each update over its tensor; or over a typical weight, since a bias starts from 0."""
        now, usable = self.now, self.is_sound & self.roles.learned
        count = now.weights.sizes
        typical = math.hypot(*now.norm_before[usable]) / math.sqrt(count[usable].sum() or 1)
        scale = np.maximum(now.norm_before, typical * np.sqrt(count))
        return np.where(usable & (scale > 0), ratio(now.update, scale), 0.0)

    @property
    def has_learned(self) -> bool:
        """Whether anything moved but running statistics and counters."""
        learned = self.roles.learned
        return bool((self.now.moved & learned if learned.any() else self.now.moved).any())

    @property
    def most_moved(self) -> str | None:
        names = self.now.weights.names
        scores = self.size if self.size.any() else np.nan_to_num(self.now.update, nan=math.inf)
        return names[int(np.argmax(scores))] if names else None
