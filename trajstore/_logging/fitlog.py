"""The frames of one `fit`: which are stored, and under what labels."""

import itertools
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from trajstore._adapters.keras import fitting
from trajstore._base import text
from trajstore._base.records import Entry, Snapshot, tensor_digests, weights_digest
from trajstore._logging.counts import stored_counts
from trajstore.trajectory import Trajectory

# Epochs without a frame are noted so that the count survives a kill, but a note takes a kilobyte.
_NOTE_SECONDS = 1.0


class FitLog:
    def __init__(
        self,
        run: Trajectory,
        unit: str,
        period: int,
        step_offset: int,
        extras: Callable[[Any], Mapping[str, Any]] | None,
    ) -> None:
        self._run = run
        self._writer = run._writing()
        self._unit = unit
        self._period = period
        self._extras = extras
        group = run._history.group
        self.counts = stored_counts(group, unit)
        setattr(self.counts, unit, max(self.count, step_offset) if len(group) else step_offset)
        self._fit = self.counts.fits
        self.counts.fits += 1
        self._checked = self._stored = self.count
        self._noted, self._noted_at = asdict(self.counts), time.monotonic()
        self.epoch: int | None = None
        self.logs: Mapping[str, Any] = {}
        self._probe: int | None = None

    @property
    def count(self) -> int:
        return int(getattr(self.counts, self._unit))

    @property
    def is_due(self) -> bool:
        """Whether the count has reached a multiple of the period; it may move several at once."""
        before, self._checked = self._checked, self.count
        return self.count // self._period > before // self._period

    def begin(self, model: Any) -> None:
        snapshot = self._snapshot(model)
        if not len(self._run):
            self._append(model, lambda: snapshot, "")
            return
        digest = _digest(snapshot)
        if self._is_last(digest):
            return
        parent = self._frame_with(digest)
        label = self._append(model, lambda: snapshot, ".start", parent=parent)
        source = f"those of frame {parent.label!r}" if parent else "new to it"
        text.warn(
            f"{self._run._history.title}: the history jumps. This fit starts from weights that are "
            f"{source}, not from its last frame; they are stored as {label!r}. To keep runs apart, "
            "give each a `group`."
        )

    def log(self, model: Any, *, exact: bool = False) -> None:
        """Store the model under its count, with the latest metrics."""
        if self._stored != self.count:
            metrics = self._metrics(model)
            self._append(model, lambda: self._snapshot(model), "", metrics=metrics, exact=exact)

    def log_last(self, model: Any) -> None:
        self.log(model, exact=True)

    def skip(self, model: Any) -> None:
        """An epoch has ended. Call last, whether it got a frame or not."""
        if self._stored != self.count:
            self._probe = fitting.probe(model)
        if time.monotonic() - self._noted_at >= _NOTE_SECONDS:
            self.note_progress()

    def end(self, model: Any) -> None:
        if self._stored != self.count and self._probe == fitting.probe(model):
            self.log_last(model)
        snapshot = self._snapshot(model)
        if not self._is_last(digest := _digest(snapshot)):
            self._append(
                model, lambda: snapshot, ".end", parent=self._frame_with(digest), exact=True
            )
        elif not self._run[-1].exact:
            self._writer.add_values(len(self._run) - 1, snapshot)

    def note_progress(self) -> None:
        counts, group = asdict(self.counts), self._writer.group
        if counts[self._unit] != self._noted[self._unit]:
            self._writer.submit("note the progress", lambda: group.write_progress(counts))
            self._noted, self._noted_at = counts, time.monotonic()

    def _snapshot(self, model: Any) -> Snapshot:
        return self._run._capturer.snapshot(model, self._extras(model) if self._extras else None)

    def _is_last(self, digest: int) -> bool:
        group = self._run._history.group
        if not len(group):
            return False
        entry = group.entry(group.newest())
        if entry.digests:
            return digest in entry.digests
        contents = group.open(entry)  # keras_gtar stored none
        specs = contents.schema.tensors
        return digest == weights_digest(specs, map(contents.digest, range(len(specs))))

    def _frame_with(self, digest: int) -> Entry | None:
        entries = reversed(self._run._history.group.entries())
        return next((entry for entry in entries if digest in entry.digests), None)

    def _metrics(self, model: Any) -> dict[str, float]:
        metrics = fitting.scalars(self.logs)
        # A scheduler logs the rate that the epoch ran with, and may have changed it since.
        if "learning_rate" not in metrics:
            rate = metrics["lr"] if "lr" in metrics else fitting.learning_rate(model)
            if rate is not None:
                metrics["learning_rate"] = rate
        return metrics

    def _append(
        self,
        model: Any,
        capture: Callable[[], Snapshot],
        suffix: str,
        metrics: Mapping[str, float] | None = None,
        parent: Entry | None = None,
        exact: bool = False,
    ) -> str:
        wanted = f"{self.count}{suffix}"
        labels = itertools.chain([wanted], (f"{wanted}.{n}" for n in itertools.count(2)))
        label = next(label for label in labels if not self._writer.is_used(label))
        counts = asdict(self.counts)
        fields = {
            "fit": self._fit,
            "epoch": self.epoch,
            "step": fitting.optimizer_step(model),
            "counts": counts,
            "parent": parent and {"id": parent.id, "label": parent.label},
        }
        fields = {name: value for name, value in fields.items() if value is not None}
        self._writer.append(capture, label, metrics=metrics, fields=fields, exact=exact)
        self._stored = self.count
        self._noted, self._noted_at = counts, time.monotonic()
        return label


def _digest(snapshot: Snapshot) -> int:
    return weights_digest(snapshot.schema.tensors, tensor_digests(snapshot))
