"""Appending to one group: checks and copies now, encoding and writing in the background."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from trajstore._base import text
from trajstore._base.fields import Counts, Parent
from trajstore._base.types import FrameInfo, ModelPart, NewFrame, Snapshot, new_info
from trajstore._formats import opening
from trajstore._history import checks, naming, open_files
from trajstore._history.failures import Failures
from trajstore._history.history import History
from trajstore._history.requests import PLAINLY, About, Storing
from trajstore._history.state_files import StateFiles
from trajstore._history.stored import StoredFrame
from trajstore._storage import locations
from trajstore.errors import DamageError, UsageError, UsageTypeError

_NO_TOLERANCE = "{}: keras_gtar's layout cannot hold a tolerance. Write a new .tar instead."


class Writer:
    def __init__(
        self, name: str, mode: str, group: str | None, interval: int, tolerance: float | None = None
    ) -> None:
        self._name, self._group_name, path = name, group, locations.locate(name)
        self._interval, self._tolerance = interval, tolerance
        self.parent: StoredFrame | None = None  # what a new group branches from
        self._pid = os.getpid()
        self._calls = threading.RLock()
        self._queued_labels: list[str] = []
        self._failures = Failures(name)
        self._closing = False
        # Set by an owner that can outlive its use, and then closes this writer.
        self.owner: open_files.Holder | None = None
        is_new = mode != "a" or not os.path.exists(path)
        if tolerance and is_new and not opening.features_by_name(name).tolerance:
            raise UsageError(_NO_TOLERANCE.format(name))
        self._file = open_files.claim(path, name, mode, group, self._close_if_idle)
        self._queue, archive = self._file.queue, self._file.archive
        try:
            if mode == "w" and group is not None:
                self._submit("start the group anew", lambda: archive.restart_group(group))
                StateFiles(path, archive.reader.id, group).prune(0)
                self.wait()
            self.group = archive.group(group)
            if tolerance and not archive.reader.features.tolerance:
                raise UsageError(_NO_TOLERANCE.format(name))
        except BaseException:
            self._file.release(group)
            raise
        self.history = History(path, archive.reader, self.group.reader, self.wait)

    def append(
        self, capture: Callable[[], Snapshot], about: About, how: Storing = PLAINLY
    ) -> FrameInfo:
        with self._calls:
            self.check()
            title = self.history.title
            label = self._next_number() if about.label is None else about.label
            if not how.supersede and self.is_used(label):
                raise UsageError(
                    f"{title}: the label {label!r} is taken. Choose another, or use "
                    "`save_weights` to supersede that frame."
                )
            metrics = checks.metrics(title, about.metrics)
            metadata = checks.metadata(title, about.metadata)
            checks.fits_in_row(title, "a frame's label and metrics", (label, metrics))
            self._queue.wait_for_room()
            fields, base, parent = about.fields, None, self.parent
            if parent is not None and not self._queued_labels and not len(self.group.reader):
                link = Parent(parent.info.id, parent.label)
                if parent.archive_id == self._file.archive.reader.id:
                    assert isinstance(parent.origin, History)
                    link = link._replace(is_branch=True, group=parent.origin.group_name)
                    base = parent.info
                fields = replace(fields, parent=link)
            moment = round(about.time or time.time(), 6)
            info = new_info(label, time=moment, metrics=metrics, fields=fields)
            whole = NewFrame(info, capture(), metadata, self._interval, how.models, base=base)
            kept = whole.snapshot if how.state else whole.snapshot.without_state()
            tolerance = None if how.exact else self._tolerance_for(kept)
            frame = replace(whole, snapshot=kept, tolerance=tolerance, compress=how.compress)
            self._enqueue(frame, state=(whole, how.state_files) if how.state_files else None)
            return info

    def _tolerance_for(self, snapshot: Snapshot) -> float | None:
        """A frame that training can resume from stays exact."""
        return None if snapshot.schema.has_state else self._tolerance

    def copy(self, frame: StoredFrame, snapshot: Snapshot) -> None:
        """Add a frame of another archive, with its id, time, names and error."""
        self.check()
        self._queue.wait_for_room()
        bounds = tuple(map(frame.reader.bound, range(len(snapshot.arrays))))
        tolerance = self._tolerance_for(snapshot)
        metadata = frame.reader.metadata
        new = NewFrame(frame.info, snapshot, metadata, self._interval, True, tolerance, bounds)
        self._enqueue(new, rename=False)

    def add_values(self, position: int, snapshot: Snapshot) -> None:
        def write() -> None:
            stored = self.group.reader.open(self.group.reader.info(position))
            self.group.write_values(position, naming.carry_names(snapshot, stored))

        self.submit("add to a frame", write, snapshot.nbytes)

    def _enqueue(
        self, frame: NewFrame, *, rename: bool = True, state: tuple[NewFrame, int] | None = None
    ) -> None:
        self.group.accept(frame)
        label, size = frame.info.label, (state[0] if state else frame).snapshot.nbytes
        self._queued_labels.append(label)
        self._submit(f"write frame {label!r}", lambda: self._write(frame, rename, state), size)

    def write_model(self, part: ModelPart) -> None:
        self.group.accept(part)
        self.submit("write the model", lambda: self.group.write_model(part))

    def write_record(self, path: str, data: bytes, *, copied: bool = False) -> None:
        archive = self._file.archive
        archive.accept_record(path, copied=copied)
        self.submit(f"write {path!r}", lambda: archive.write_record(path, data), len(data))

    def write_progress(self, counts: Counts) -> None:
        self.submit("note the progress", lambda: self.group.write_progress(counts))

    def is_used(self, label: str) -> bool:
        return (
            label in self._queued_labels
            or self.history.committed_position(label) is not None
            or label in self.group.reader.tags()
        )

    def _next_number(self) -> str:
        while True:
            count = self.history.committed_count()
            queued = [
                label
                for label in list(self._queued_labels)
                if self.history.committed_position(label) is None
            ]
            if count == self.history.committed_count():  # or one landed while we counted
                break
        number = count + len(set(queued))
        while self.is_used(str(number)):
            number += 1
        return str(number)

    def _write(self, frame: NewFrame, rename: bool, state: tuple[NewFrame, int] | None) -> None:
        label, archive = frame.info.label, self._file.archive
        try:
            files = StateFiles(self.history.path, archive.reader.id, self._group_name)
            if state:
                # The state file goes first, since the frame can be made again from it. The frames
                # before it cannot, so they must be on disk.
                archive.flush()
                files.write(self._renamed(state[0]))
            frame = self._renamed(frame) if rename else frame
            self.group.write_frame(frame, self.history.committed_position(label))
            if state:
                files.prune(state[1])
            self._failures.writing_works()
        finally:
            self._queued_labels.remove(label)

    def _renamed(self, frame: NewFrame) -> NewFrame:
        group = self.group.reader
        if self._file.archive.reader.features.own_schemas and frame.snapshot.models:
            with contextlib.suppress(DamageError):
                if before := group.info(len(group) - 1) if len(group) else frame.base:
                    named = naming.carry_names(frame.snapshot, group.open(before))
                    return replace(frame, snapshot=named)
        return frame

    def tag(self, name: str, position: int) -> None:
        title = self.history.title
        if not isinstance(name, str):
            raise UsageTypeError(f"{title}: a tag is a str, found {name!r}.")
        checks.fits_in_row(title, "a tag", name)
        if self.history.committed_position(name) is not None:
            raise UsageError(f"{title}: {name!r} is a frame's label. Choose another tag.")
        self.submit(f"write the tag {name!r}", lambda: self.group.write_tag(name, position))
        self.wait()

    def submit(self, action: str, job: Callable[[], None], size: int = 0) -> None:
        """Queue any other write. `action` completes "cannot ..." if it fails."""
        self.check()
        self._queue.wait_for_room()
        self._submit(action, job, size)

    def _submit(self, action: str, job: Callable[[], None], size: int = 0) -> None:
        self._queue.submit(lambda: self._failures.run(action, job), size)

    def check(self) -> None:
        if self._closing:
            raise UsageError(f"{self._name}: the archive is closed. Open it again with mode 'a'.")
        if self._pid != os.getpid():
            raise UsageError(
                f"{self._name}: a forked process may read, but only its parent writes."
            )
        self.raise_failures()

    def raise_failures(self) -> None:
        if self._failures and self._pid == os.getpid():
            self._queue.drain()  # what is queued behind a failure is likely to share it
            raise self._failures.take()

    def wait(self) -> None:
        self._queue.drain()
        self.raise_failures()

    def flush(self) -> None:
        self.submit("sync", self._file.archive.flush)
        self.wait()

    def close(self, *, repeat: bool = True) -> None:
        """With `repeat`, raises also for a reported failure that no frame has followed since."""
        if self._closing or self._pid != os.getpid():
            return
        self.abandon(report=False)
        self.wait()
        if repeat and (standing := self._failures.standing()):
            raise standing

    def abandon(self, report: bool = True) -> None:
        """Close without waiting: the garbage collector calls this, from who knows where."""
        if self._closing or self._pid != os.getpid():
            return
        self._closing = True
        self._submit("sync", lambda: self._file.archive.flush(final=True))
        self._submit("close", lambda: self._file.release(self._group_name))
        if report:
            self._queue.submit(self._warn_of_failures)

    def _warn_of_failures(self) -> None:
        if self._failures:
            with contextlib.suppress(Warning):  # a filter may have made it an error
                text.warn(str(self._failures.take()))

    def _close_if_idle(self, exiting: bool) -> None:
        if self.owner:
            self.owner(exiting)
        if exiting:
            self.abandon()
            self._queue.drain()
