"""Rank 0's part: the history, kept in step with the checkpoints that Ray restarts from.

A frame is synced before its checkpoint is reported, so the history is never behind. It can be
ahead, by reports that Ray had not yet taken when the worker died. Those epochs are run again, and
their new frames supersede the old.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trajstore._base import text
from trajstore._base.types import FrameInfo, Snapshot, snapshot_digest
from trajstore._history import memory
from trajstore._history.frame import Frame
from trajstore._recording.counts import counts_at
from trajstore.ray._restarts import owner
from trajstore.trajectory import Trajectory

# Ray holds a report or two in flight. With no checkpoint, a longer history has lost its own.
_MOST_AHEAD = 4


@dataclass
class Course:
    """Where the function has come to, over all its fits."""

    epochs: int = 0
    last: FrameInfo | None = None
    digest: int | None = None


class Scribe:
    def __init__(
        self, run: Trajectory, folder: str, course: Course, config: Mapping[str, Any]
    ) -> None:
        self._run, self._course = run, course
        self._owner = owner(folder)
        self._config = config

    def take_up(self, fit: int, resumed: Frame | None) -> None:
        """Call before the function's first frame. `fit` counts its fits, the skipped ones too."""
        infos, course = self._run._infos(), self._course
        ids = [info.id for info in infos]
        if resumed is not None and not infos:
            course.epochs = counts_at(resumed._info).epochs
        if not infos:
            return
        if resumed is None:
            kept = sum(info.fields.get("fit", 0) < fit for info in infos)
        else:
            kept = ids.index(resumed._info.id) + 1 if resumed._info.id in ids else len(infos)
        ahead = infos[kept:]
        too_far = resumed is None and len(ahead) > _MOST_AHEAD
        if too_far or any(e.fields.get("run") != self._owner for e in ahead):
            kept = len(infos)
        if kept:
            course.last = infos[kept - 1]
            course.digest = next(reversed(course.last.digests), None)
            course.epochs = max(counts_at(info).epochs for info in infos[:kept])

    def begin(self, snapshot: Snapshot, fields: Mapping[str, Any], resumed: Frame | None) -> None:
        course = self._course
        if course.last is None:
            self._append(snapshot, "", fields, {})
        elif snapshot_digest(snapshot) != course.digest:
            parent = None if resumed is None else {"id": resumed._info.id, "label": resumed.label}
            label = self._append(snapshot, ".start", {**fields, "parent": parent}, {}).label
            text.warn(
                f"{self._run._history.title}: the history jumps. This fit does not start from its "
                f"last frame; the weights are stored as {label!r}."
            )

    def count_epoch(self) -> None:
        self._course.epochs += 1

    def log(
        self,
        snapshot: Snapshot,
        fields: Mapping[str, Any],
        metrics: Mapping[str, float],
        exact: bool,
        checkpoint_file: str,
    ) -> None:
        info = self._append(snapshot, "", fields, metrics, exact=exact)
        with Trajectory(checkpoint_file, "x") as alone:
            alone._writing().copy(memory.frame_of(checkpoint_file, info, snapshot), snapshot)
        self._run.flush()

    def end(self, snapshot: Snapshot, fields: Mapping[str, Any]) -> None:
        if snapshot_digest(snapshot) != self._course.digest:
            self._append(snapshot, ".end", fields, {}, exact=True)

    def _append(
        self,
        snapshot: Snapshot,
        suffix: str,
        fields: Mapping[str, Any],
        metrics: Mapping[str, float],
        exact: bool = False,
    ) -> FrameInfo:
        course = self._course
        for array in snapshot.arrays:
            array.flags.writeable = False  # or a tolerance would change them, under the checkpoint
        label = f"{course.epochs}{suffix}"
        if course.last is not None and suffix and course.last.label.startswith(label):
            label = f"{course.last.label}.2"  # two fits in a row that ran no epoch
        noted = {**fields, "run": self._owner, "counts": {"epochs": course.epochs}}
        course.digest = snapshot_digest(snapshot)
        course.last = self._run._writing().append(
            lambda: memory.without_state(snapshot),
            label,
            metrics=metrics,
            metadata=self._config if suffix == ".start" or course.last is None else None,
            fields={name: value for name, value in noted.items() if value is not None},
            exact=exact,
            supersede=True,
        )
        return course.last
