"""Where in training a frame stands, and where it came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# What the files beside an archive know a group by. Unlike its name, it stays with the frames.
GroupKey = str | int | None


class Counts(NamedTuple):
    """How far training has come in a group, over all its fits."""

    epochs: int = 0
    batches: int = 0
    fits: int = 0
    # Kept by fits that can be resumed: how many have ended, and the last that was stopped early.
    finished: int = 0
    stopped: int = 0

    def at_least(self, other: "Counts | None") -> "Counts":
        return Counts(*map(max, self, other or self))


class Parent(NamedTuple):
    id: str
    label: str
    is_branch: bool = False  # whether it is in `group` of the same archive
    group: str | None = None


@dataclass(frozen=True)
class FrameFields:
    fit: int | None = None
    resumable: int | None = None  # its fit's number among those that can be resumed
    epoch: int | None = None
    step: int | None = None
    samples: float | None = None  # how many a batch's metrics are the mean of
    counts: Counts | None = None
    parent: Parent | None = None
    source: Mapping[str, Any] | None = None  # the checkpoint that it was imported from
    run: str | None = None  # under Ray: a digest of the run's folder
    config: str | None = None  # and one of its hyperparameters; elsewhere, of a fit's setup
    stopped_early: bool | None = None
    exact: bool | None = None  # it was appended with `exact=True`, so no quota makes it coarser
    unknown: Mapping[str, Any] = field(default_factory=dict)  # a later version's, kept in a copy
