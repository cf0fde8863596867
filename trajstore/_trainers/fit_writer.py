"""The frames of one fit: which are stored, and under what labels."""

import itertools
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from trajstore._base import nesting, text
from trajstore._base.fields import Counts, Parent
from trajstore._base.types import FrameInfo, FrameKind, Snapshot
from trajstore._history import attachments
from trajstore._history.requests import About, Storing
from trajstore._history.stored import StoredFrame
from trajstore._history.writer import Writer
from trajstore._trainers import resume_points, run_metadata, runs
from trajstore._trainers.counts import counts_at, stored_counts
from trajstore._trainers.keras import stored_fits
from trajstore._trainers.loop import Loop
from trajstore._trainers.schedule import Schedule
from trajstore._trainers.waiting_logs import WaitingLogs

# Epochs without a frame are noted so that the count survives a kill, but a note takes a kilobyte.
_NOTE_SECONDS = 1.0


@dataclass(frozen=True)
class Settings:
    unit: str = "epochs"  # the count that labels go by
    schedule: Schedule = field(default_factory=Schedule)
    state: str | int | None = None
    keep_states: int = 0  # 0 unless the fit can be resumed
    restores_end: bool = False  # whether a rerun skips the fit, and restores its last frame


@dataclass
class Position:
    """Where a history goes on. A `FitWriter` moves it along."""

    counts: Counts = field(default_factory=Counts)
    fit: int = 0
    last: str | None = None  # the label of the frame before the next
    resumable: int | None = None  # the fit's number among those that can be resumed
    config: str | None = None  # and the digest of its setup
    undone: set[str] = field(default_factory=set)  # labels whose training is to be done again
    origin: FrameInfo | None = None  # the frame that the fit goes on from
    changed: Mapping[str, Any] = field(default_factory=dict)  # by resumes, for its frames to record


def next_fit(writer: Writer, unit: str, offset: int) -> Position:
    """Place a fit after the group's last frame or its parent, at a count of at least `offset`."""
    group, counts = writer.history.group, stored_counts(writer.history, unit)
    last = group.info(group.newest()).label if len(group) else None
    if last is None and writer.parent is not None:
        counts = Counts(*counts_at(writer.parent.info, unit)[:2])
    if last is not None or writer.parent is not None:
        offset = max(getattr(counts, unit), offset)
    return Position(counts._replace(**{unit: offset, "fits": counts.fits + 1}), counts.fits, last)


class FitWriter:
    def __init__(
        self,
        writer: Writer,
        loop: Loop,
        settings: Settings,
        at: Position,
        metadata: Mapping[str, Any],
    ) -> None:
        self._writer, self._history = writer, writer.history
        self._loop, self._settings, self._at = loop, settings, at
        self._stored = self.count
        self._noted = (self.count, time.monotonic())
        self._rules = settings.schedule.rules(self.count, self._history.group.infos)
        self._probe: object = None
        self._metadata = metadata
        self._frames_metadata: dict[str, Any] | None = None  # until the first frame
        self._logs = WaitingLogs(writer, at.fit)
        self._framed: Collection[str] = ()  # the metrics that the last frame is known to have
        writer.go_on_from(at.origin)

    @property
    def count(self) -> int:
        return int(getattr(self._at.counts, self._settings.unit))

    def advance(self, *, epochs: int = 0, batches: int = 0) -> None:
        old = self._at.counts
        self._at.counts = old._replace(epochs=old.epochs + epochs, batches=old.batches + batches)

    def begin(
        self, parent: Parent | None = None, metadata: Mapping[str, Any] | None = None
    ) -> None:
        """Store the starting weights, unless they are the last frame's."""
        start, title = runs.StartingWeights(self._writer, self._snapshot()), self._history.title
        if self._at.last is None:
            self._append(start.snapshot, FrameKind.TRAINED, About(metadata=metadata))
            branched = self._writer.parent
            if branched is not None and branched.info.digests and not start.are_in(branched.info):
                text.warn(
                    f"{title}: the model's weights are not those of its parent, frame "
                    f"{branched.label!r}. `load` or `restore` that frame before the fit."
                )
        elif (dropped := self._last_if_dropped()) and start.are_in(dropped):
            self._writer.go_on_from(self._at.origin or dropped)  # a checkpoint has outlived it
        elif len(self._history) and start.are_those_of(last := self._last()):
            self._writer.go_on_from(self._at.origin or last.info)
            if not runs.has_training(self._history):
                self._store_metadata()
        else:
            parent = parent or self._frame_with(start.are_in)
            about = About(metadata=metadata)
            label = self._append(start.snapshot, FrameKind.START, about, parent).label
            source = f"those of frame {parent.label!r}" if parent else "new to it"
            text.warn(
                f"{title}: the history jumps. This fit starts from weights that are {source}, not "
                f"from its last frame; they are stored as {label!r}."
            )

    def is_wanted(self) -> bool:
        # Every rule is asked, since each keeps track of something.
        wanted = [rule(self.count, self._loop.logs()) for rule in self._rules]
        return any(wanted)

    def log(self, *, last: bool = False) -> FrameInfo | None:
        """Store the model under its count, with the latest metrics."""
        if last:
            self._note_early_stop()
        if self._stored == self.count:
            return None
        return self._append(None, FrameKind.TRAINED, About(metrics=self._loop.metrics()), last=last)

    def note(
        self, metrics: Mapping[str, float], epoch: int | None, step: int | None, is_within: bool
    ) -> None:
        """Keep metrics. They go on the last frame, unless training has gone on from its weights.

        With `is_within`, it has gone on since the count last moved.
        """
        if is_within or self._stored != self.count or self._at.last is None:
            if metrics:
                self._logs.add(self.count, step, epoch, metrics)
        else:
            self._logs.add_to_the_frame({k: v for k, v in metrics.items() if k not in self._framed})

    @property
    def has_logs_due(self) -> bool:
        return self._logs.is_due

    def write_logs(self) -> None:
        self._logs.write(self._at.last)

    def epoch_ended(self, *, may_write: bool = True) -> None:
        """Note how far the fit has come. Call this last, whether there was a frame or not."""
        if self._stored != self.count:
            self._probe = self._loop.probe()
        if may_write and time.monotonic() - self._noted[1] >= _NOTE_SECONDS:
            self.note_progress()

    def end(self) -> None:
        """Leave the final weights as the last frame, and exact."""
        self.write_logs()
        if self._stored != self.count and self._probe == self._loop.probe():
            self.log(last=True)
        self._writer.wait()  # or there would be one more copy in memory
        if self._settings.keep_states and self._at.last and self._last_position() is None:
            # Its write failed. Without it the same weights would pass for swapped-in ones, and
            # their state, which no resume uses, would push out the one that it needs.
            resume_points.add_lost_frame(self._writer)
            self._writer.wait()
        snapshot, with_state = self._snapshot(last=True), self._stores_state(last=True)
        final = self._last() if len(self._history) else None
        digests = runs.digests_of(self._writer, snapshot, final)
        if final is None or not runs.has_weights(self._writer, final, digests):
            parent = self._frame_with(lambda info: any(one in info.digests for one in digests))
            self._append(snapshot, FrameKind.END, About(), parent, last=True)
        elif self._lacks_something(final, with_state):
            how = Storing(
                cast=not self._settings.restores_end, state_files=self._settings.keep_states
            )
            kept = snapshot if with_state else snapshot.without_state()
            self._writer.add_values(final.index, kept, how)
        if (outcome := self._loop.outcome()) is not None and len(self._history):
            stored_fits.write_outcome(self._writer, self._last(), outcome)
        if self._at.resumable is not None:
            self._at.counts = self._at.counts._replace(finished=self._at.resumable + 1)
            self._note_early_stop()
            self._writer.write_progress(self._at.counts)

    def _lacks_something(self, final: StoredFrame, with_state: bool) -> bool:
        """Whether a frame that was not known to be the last must be completed."""
        if final.info.tolerance or (with_state and not final.info.has_state):
            return True
        return self._settings.restores_end and any(one.original for one in final.schema.tensors)

    def _note_early_stop(self) -> None:
        if self._at.resumable is not None and self._loop.stopped_early():
            self._at.counts = self._at.counts._replace(stopped=self._at.resumable + 1)

    def note_progress(self) -> None:
        # A fit that is resumed goes back to its last frame, and does the epochs since again.
        if not self._settings.keep_states and self.count != self._noted[0]:
            self._writer.write_progress(self._at.counts)
            self._noted = (self.count, time.monotonic())

    def _stores_state(self, *, last: bool) -> bool:
        state = self._settings.state
        if isinstance(state, int):
            return self.count // self._settings.schedule.period % state == 0
        return state == "all" or (state == "last" and last)

    def _snapshot(self, *, last: bool = False) -> Snapshot:
        return self._loop.snapshot(
            bool(self._settings.keep_states) or self._stores_state(last=last)
        )

    def _last_position(self) -> int | None:
        return self._history.committed_position(self._at.last or "")

    def _last_if_dropped(self) -> FrameInfo | None:
        group = self._history.group
        serial = group.serial_of(self._at.last or "") if self._last_position() is None else None
        return None if serial is None else group.with_dropped(serial, serial + 1)[0]

    def _last(self) -> StoredFrame:
        group, found = self._history.group, self._last_position()
        return self._history.frame(group.newest() if found is None else found)  # a write may fail

    def _frame_with(self, has_weights: Callable[[FrameInfo], bool]) -> Parent | None:
        infos = filter(has_weights, reversed(self._history.group.infos()))
        return runs.as_parent(next((i for i in infos if i.label not in self._at.undone), None))

    def _store_metadata(self) -> dict[str, Any]:
        """Store the run's metadata once there is a frame for it, and return the frames' own."""
        if self._frames_metadata is None:
            changed = {attachments.CHANGED: self._at.changed} if self._at.changed else {}
            self._frames_metadata = run_metadata.store(self._writer, self._metadata) | changed
        return self._frames_metadata

    def _append(
        self,
        taken: Snapshot | None,
        kind: FrameKind,
        about: About,
        parent: Parent | None = None,
        last: bool = False,
    ) -> FrameInfo:
        self.write_logs()  # first, so that they are there if a resume starts from this frame
        at, wanted, keep = self._at, f"{self.count}{kind.value}", self._settings.keep_states
        labels = itertools.chain([wanted], (f"{wanted}.{n}" for n in itertools.count(2)))
        label = next(one for one in labels if one in at.undone or not self._writer.is_used(one))
        fields = self._loop.fields(bool(about.metrics))
        fields = replace(
            fields, fit=at.fit, resumable=at.resumable, counts=at.counts, parent=parent
        )
        fields = replace(fields, config=at.config or fields.config)
        # State files can leave out only those frozen weights that the archive has exactly.
        exact = last or bool(keep and taken and nesting.frozen_keys(taken.schema.tree))
        how = Storing(exact, label in at.undone, state=self._stores_state(last=last))
        how = replace(how, cast=not (last and self._settings.restores_end))
        if keep:
            files = keep + (kind is FrameKind.END)
            how = replace(how, state_files=files, fit_state=self._loop.fit_state())
        metadata = self._store_metadata() | dict(about.metadata or {})
        info = self._writer.append(
            lambda: taken or self._snapshot(last=last),
            replace(about, label=label, fields=fields, metadata=metadata),
            how,
        )
        at.undone.discard(label)
        self._framed = info.metrics
        at.last, self._stored, self._noted = label, self.count, (self.count, time.monotonic())
        return info
