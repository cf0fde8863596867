"""Where a fit stands."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any


@dataclass
class FitPosition:
    first: int = 0  # Keras's number of the fit's first epoch
    epoch: int = 0  # the one that is running, or else the next
    batch: int | None = None  # the first of the last step; -1 before any; None between epochs
    batches: int = 0  # that are done of this epoch
    steps: int | None = None
    seconds: float = 0.0
    stopped: bool = False
    order: int | None = None  # what Keras shuffles this epoch's batches by
    logs: Mapping[str, Any] = field(default_factory=dict)  # the latest
    random: dict[str, Any] = field(default_factory=dict)  # at the start of "fit" and "epoch"
    input: Mapping[str, Any] | None = None  # where a tf.data pipeline stood as this epoch began
    inherited: int = 0  # in a branch: the epochs that its parent's input had been read for

    @property
    def epochs_read(self) -> int:
        return self.inherited + self.epoch - self.first

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> "FitPosition":
        return cls(**{one.name: stored[one.name] for one in fields(cls) if one.name in stored})
