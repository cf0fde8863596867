"""The frames of one `fit`: which are stored, and under what labels."""

import itertools
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from trajstore._adapters.keras import fitting
from trajstore._base import text
from trajstore._base.types import FrameInfo, Snapshot, snapshot_digest, weights_digest
from trajstore._history import memory
from trajstore._recording.counts import counts_at, stored_counts
from trajstore._recording.resume import Plan
from trajstore._recording.schedule import Schedule
from trajstore.trajectory import Trajectory

# Epochs without a frame are noted so that the count survives a kill, but a note takes a kilobyte.
_NOTE_SECONDS = 1.0


@dataclass(frozen=True)
class Settings:
    unit: str
    period: int
    step_offset: int
    policy: Schedule
    extras: Callable[[Any], Mapping[str, Any]] | None
    state: str | int | None
    keep_states: int  # 0 unless the fit can be resumed


class Recorder:
    def __init__(self, run: Trajectory, settings: Settings, plan: Plan | None) -> None:
        self._run = run
        self._writer = run._writing()
        self._settings = settings
        group = run._history.group
        self.counts = stored_counts(group, settings.unit)
        start = max(self.count, settings.step_offset) if len(group) else settings.step_offset
        if (parent := self._writer.parent) is not None and not len(group):
            self.counts = counts_at(parent._info, settings.unit)
            self.counts.fits = self.counts.finished = self.counts.stopped = 0
            start = max(self.count, settings.step_offset)
        self.epoch: int | None = None
        if plan and plan.counts:
            self.counts, self.epoch = plan.counts, plan.epoch and plan.epoch - 1
        else:
            setattr(self.counts, settings.unit, start)
            self.counts.fits += 1
        self._fit = self.counts.fits - 1
        self._resumable = plan.number if plan else None
        self._checked = self._stored = self.count
        self._noted, self._noted_at = asdict(self.counts), time.monotonic()
        self._rules = settings.policy.rules(self.count, group.infos)
        self.logs: Mapping[str, Any] = {}
        self.samples: float | None = None  # those that a batch's `logs` are the mean of
        self._probe: int | None = None

    @property
    def count(self) -> int:
        return int(getattr(self.counts, self._settings.unit))

    def is_due(self) -> bool:
        """Whether the count has reached a multiple of the period; it may move several at once."""
        before, self._checked, period = self._checked, self.count, self._settings.period
        if self.count // period <= before // period:
            return False
        # Every rule is asked, since each keeps track of something.
        wanted = [rule(self.count, fitting.scalars(self.logs)) for rule in self._rules]
        return any(wanted) or not wanted

    def begin(self, model: Any) -> None:
        snapshot, title = self._snapshot(model), self._run._history.title
        digest = snapshot_digest(snapshot)
        if not len(self._run):
            self._append(model, snapshot, "")
            parent = self._writer.parent
            if parent is not None and parent._info.digests and digest not in parent._info.digests:
                text.warn(
                    f"{title}: the model's weights are not those of its parent, frame "
                    f"{parent.label!r}. `load` or `restore` that frame before the fit."
                )
        elif not self._is_last(digest):
            match = self._frame_with(digest)
            label = self._append(model, snapshot, ".start", parent=match)
            source = f"those of frame {match.label!r}" if match else "new to it"
            text.warn(
                f"{title}: the history jumps. This fit starts from weights that are {source}, not "
                f"from its last frame; they are stored as {label!r}. To keep runs apart, give each "
                "a `group`."
            )

    def log(self, model: Any, *, last: bool = False) -> None:
        """Store the model under its count, with the latest metrics."""
        if self._stored != self.count:
            self._append(model, None, "", metrics=fitting.metrics(model, self.logs), last=last)

    def log_last(self, model: Any) -> None:
        self._note_early_stop(model)
        self.log(model, last=True)

    def skip(self, model: Any) -> None:
        """An epoch has ended. Call last, whether it got a frame or not."""
        if self._stored != self.count:
            self._probe = fitting.probe(model)
        if time.monotonic() - self._noted_at >= _NOTE_SECONDS:
            self.note_progress()

    def end(self, model: Any) -> None:
        if self._stored != self.count and self._probe == fitting.probe(model):
            self.log_last(model)
        snapshot = self._snapshot(model, last=True)
        if not self._is_last(digest := snapshot_digest(snapshot)):
            self._append(model, snapshot, ".end", parent=self._frame_with(digest), last=True)
        else:
            stored, with_state = self._run[-1], self._stores_state(last=True)
            if not stored.exact or (with_state and not stored._info.has_state):
                kept = snapshot if with_state else memory.without_state(snapshot)
                self._writer.add_values(stored.index, kept)
        if self._resumable is not None:
            self.counts.finished = self._resumable + 1
            self._note_early_stop(model)
            self._write_progress()

    def _note_early_stop(self, model: Any) -> None:
        if self._resumable is not None and model.stop_training:
            self.counts.stopped = self._resumable + 1

    def note_progress(self) -> None:
        # A fit that is resumed goes back to its last frame, and does the epochs since again.
        if not self._settings.keep_states and self.count != self._noted[self._settings.unit]:
            self._write_progress()

    def _write_progress(self) -> None:
        counts, group = asdict(self.counts), self._writer.group
        self._writer.submit("note the progress", lambda: group.write_progress(counts))
        self._noted, self._noted_at = counts, time.monotonic()

    def _stores_state(self, *, last: bool) -> bool:
        state = self._settings.state
        if isinstance(state, int):
            return self.count // self._settings.period % state == 0
        return state == "all" or (state == "last" and last)

    def _snapshot(self, model: Any, *, last: bool = False) -> Snapshot:
        extras = self._settings.extras
        with_state = bool(self._settings.keep_states) or self._stores_state(last=last)
        return self._run._capturer.snapshot(model, extras(model) if extras else None, with_state)

    def _is_last(self, digest: int) -> bool:
        group = self._run._history.group
        if not len(group):
            return False
        info = group.info(group.newest())
        if info.digests:
            return digest in info.digests
        contents = group.open(info)  # keras_gtar stored none
        specs = contents.schema.tensors
        return digest == weights_digest(specs, map(contents.digest, range(len(specs))))

    def _frame_with(self, digest: int) -> FrameInfo | None:
        infos = reversed(self._run._history.group.infos())
        return next((info for info in infos if digest in info.digests), None)

    def _append(
        self,
        model: Any,
        taken: Snapshot | None,
        suffix: str,
        *,
        metrics: Mapping[str, float] | None = None,
        parent: FrameInfo | None = None,
        last: bool = False,
    ) -> str:
        wanted = f"{self.count}{suffix}"
        labels = itertools.chain([wanted], (f"{wanted}.{n}" for n in itertools.count(2)))
        label = next(label for label in labels if not self._writer.is_used(label))
        counts, keep = asdict(self.counts), self._settings.keep_states
        fields = {
            "fit": self._fit,
            "resumable": self._resumable,
            "epoch": self.epoch,
            "step": fitting.optimizer_step(model),
            "samples": self.samples if metrics else None,
            "counts": {name: count for name, count in counts.items() if count},
            "parent": parent and {"id": parent.id, "label": parent.label},
        }
        self._writer.append(
            lambda: taken or self._snapshot(model, last=last),
            label,
            metrics=metrics,
            fields={name: value for name, value in fields.items() if value is not None},
            exact=last,
            store_state=self._stores_state(last=last),
            keep_states=keep + (suffix == ".end") if keep else 0,
        )
        self._stored = self.count
        self._noted, self._noted_at = counts, time.monotonic()
        return label
