"""Appending to one group: checks and copies now, encoding and writing in the background."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from trajstore._base import text
from trajstore._base.types import FrameInfo, ModelPart, NewFrame, Snapshot
from trajstore._formats.gtar import containers
from trajstore._formats.protocol import Group
from trajstore._history import checks, memory, naming, open_files
from trajstore._history.failures import Failures
from trajstore._history.frame import Frame
from trajstore._history.history import History
from trajstore._history.state_files import StateFiles
from trajstore.errors import DamageError, UsageError, UsageTypeError

_NO_TOLERANCE = "{}: keras_gtar's layout cannot hold a tolerance. Write a new .tar instead."


class Writer:
    def __init__(
        self,
        path: str,
        name: str,
        mode: str,
        group: str | None,
        keyframe_interval: int,
        tolerance: float | None,
    ) -> None:
        self._name = name
        self._group_name = group
        self._keyframe_interval = keyframe_interval
        self._tolerance = tolerance
        self.parent: Frame | None = None  # what a new group branches from
        self._pid = os.getpid()
        self._calls = threading.RLock()
        self._queued_labels: list[str] = []
        self._failures = Failures(name)
        self._closing = False
        # Set by an owner that can outlive its use: says whether it has, and closes if so.
        self.owner: open_files.Holder | None = None
        if tolerance and containers.by_name(name) and (mode != "a" or not os.path.exists(path)):
            raise UsageError(_NO_TOLERANCE.format(name))
        self._file = open_files.claim(path, name, mode, group, self)
        self._queue, archive = self._file.queue, self._file.archive
        try:
            if mode == "w" and group is not None:
                self._submit("start the group anew", lambda: archive.restart_group(group))
                StateFiles(path, archive.id, group).prune(0)
                self.wait()
            self.group: Group = archive.group(group)
            if tolerance and not self.group.keeps_order:
                raise UsageError(_NO_TOLERANCE.format(name))
        except BaseException:
            self._file.release(group)
            raise
        self.history = History(path, archive, self.group, self.wait)

    def append(
        self,
        capture: Callable[[], Snapshot],
        label: str | None,
        *,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        fields: Mapping[str, Any] | None = None,
        when: float | None = None,
        exact: bool = False,
        store_state: bool = True,
        keep_states: int = 0,
        supersede: bool = False,
        store_models: bool = True,
        compress: bool = True,
    ) -> FrameInfo:
        """With `keep_states`, the snapshot also goes into one of so many state files."""
        with self._calls:
            self.check()
            title = self.history.title
            label = self._next_number() if label is None else label
            if not supersede and self.is_used(label):
                raise UsageError(
                    f"{title}: the label {label!r} is taken. Choose another, or use "
                    "`save_weights` to supersede that frame."
                )
            numbers, notes = checks.metrics(title, metrics), checks.metadata(title, metadata)
            checks.fits_in_row(title, "a frame's label and metrics", (label, numbers))
            self._queue.wait_for_room()
            fields, base = dict(fields or {}), None
            if self.parent is not None and not self._queued_labels and not len(self.group):
                fields["parent"], base = self._branch(self.parent)
            moment = round(when or time.time(), 6)
            info = FrameInfo(os.urandom(8).hex(), label, moment, numbers, fields)
            whole = NewFrame(
                info, capture(), notes, self._keyframe_interval, store_models, base=base
            )
            kept = whole.snapshot if store_state else memory.without_state(whole.snapshot)
            frame = replace(
                whole,
                snapshot=kept,
                tolerance=None if exact else self._tolerance_for(kept),
                compress=compress,
            )
            self._enqueue(frame, state=(whole, keep_states) if keep_states else None)
            return info

    def _branch(self, parent: Frame) -> tuple[dict[str, Any], FrameInfo | None]:
        """What to record of a parent, and its info if deltas can stand on it."""
        record: dict[str, Any] = {"id": parent._info.id, "label": parent.label}
        if parent._archive_id != self._file.archive.id:
            return record, None
        record["group"] = getattr(parent._origin, "group_name", None)
        return record, parent._info if self.group.keeps_order else None

    def _tolerance_for(self, snapshot: Snapshot) -> float | None:
        """A frame that training can resume from stays exact."""
        return None if snapshot.schema.has_state else self._tolerance

    def copy(self, frame: Frame, snapshot: Snapshot) -> None:
        """Add a frame of another archive, with its id, time, names and error."""
        self.check()
        self._queue.wait_for_room()
        bounds = tuple(map(frame._contents.bound, range(len(snapshot.arrays))))
        tolerance = self._tolerance_for(snapshot)
        new = NewFrame(
            frame._info, snapshot, frame.metadata, self._keyframe_interval, True, tolerance, bounds
        )
        self._enqueue(new, rename=False)

    def add_values(self, position: int, snapshot: Snapshot) -> None:
        def write() -> None:
            named = naming.carry_names(snapshot, self.group.open(self.group.info(position)))
            self.group.write_values(position, named)

        self.submit("add to a frame", write, snapshot.nbytes)

    def _enqueue(
        self, frame: NewFrame, *, rename: bool = True, state: tuple[NewFrame, int] | None = None
    ) -> None:
        self.group.accept(frame)
        label, size = frame.info.label, (state[0] if state else frame).snapshot.nbytes
        self._queued_labels.append(label)
        self._submit(f"write frame {label!r}", lambda: self._write(frame, rename, state), size)

    def write_model(self, part: ModelPart) -> None:
        self.group.accept_model(part)
        self.submit("write the model", lambda: self.group.write_model(part))

    def write_record(self, path: str, data: bytes, *, copied: bool = False) -> None:
        archive = self._file.archive
        # A record that another archive held comes along, even under a path that is ours here.
        if not (copied and self.group.keeps_order):
            archive.accept_record(path)
        self.submit(f"write {path!r}", lambda: archive.write_record(path, data), len(data))

    def is_used(self, label: str) -> bool:
        return (
            label in self._queued_labels
            or self.history.committed_position(label) is not None
            or label in self.group.tags()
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
            files = StateFiles(self.history.path, archive.id, self._group_name)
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
        group = self.group
        if group.keeps_order and frame.snapshot.models:
            with contextlib.suppress(DamageError):
                if before := group.info(len(group) - 1) if len(group) else frame.base:
                    return replace(
                        frame, snapshot=naming.carry_names(frame.snapshot, group.open(before))
                    )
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
        self._submit("sync", self._file.archive.finish)
        self._submit("close", lambda: self._file.release(self._group_name))
        if report:
            self._queue.submit(self._warn_of_failures)

    def _warn_of_failures(self) -> None:
        if self._failures:
            with contextlib.suppress(Warning):  # a filter may have made it an error
                text.warn(str(self._failures.take()))

    def close_if_idle(self) -> None:
        if self.owner:
            self.owner.close_if_idle()

    def close_at_exit(self) -> None:
        if self.owner:
            self.owner.close_at_exit()
        self.abandon()
        self._queue.drain()
