"""Appending to one group: checks and copies now, encoding and writing in the background."""

import contextlib
import errno
import itertools
import os
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from trajstore._base import memory_use, text
from trajstore._base.base_models import BaseChoice
from trajstore._base.fields import Counts, Parent
from trajstore._base.memory_use import Allowance
from trajstore._base.types import (
    FrameInfo,
    ModelPart,
    NewFrame,
    Snapshot,
    new_info,
    weights_digest,
)
from trajstore._formats import opening
from trajstore._formats.codec import native
from trajstore._formats.log_blocks import Block
from trajstore._formats.sharded.joined import JoinedFrame
from trajstore._formats.sharded.stubs import is_stub
from trajstore._formats.stretches.reading import dropped_error
from trajstore._history import casting, checks, frozen, naming, open_files, pauses
from trajstore._history.base_choices import WritersBase
from trajstore._history.failures import Failures
from trajstore._history.history import History
from trajstore._history.labels import Labels, taken
from trajstore._history.queue import WriteJob
from trajstore._history.quota import writers
from trajstore._history.quota.kept_group import KeptGroup
from trajstore._history.quota.rules import NO_QUOTA, Quota
from trajstore._history.requests import PLAINLY, About, Storing
from trajstore._history.state_files.reading import StateFiles
from trajstore._history.state_files.writing import StateWriter
from trajstore._history.stored import StoredFrame
from trajstore._storage.location import Location
from trajstore.errors import (
    DamageError,
    LockedError,
    StorageError,
    TrajstoreError,
    UsageError,
    UsageTypeError,
)

WRITE_STATE = "write the training state of frame {!r}"
_LAZY_INTERVAL = 8
_BYTES_A_VALUE = 12  # the most that a logged metric takes
_KEEP_A_QUOTA = "take `max_size` or `keep`"
_CLOSED = "{}: the archive is closed. Open it again with mode 'a'."


class Writer:
    def __init__(
        self,
        location: Location,
        mode: str,
        group: str | None,
        interval: int | None,
        tolerance: float | None = None,
        parity: bool = True,
        segmented: bool = False,
        quota: Quota = NO_QUOTA,
    ) -> None:
        self._name = name = location.name
        self._group_name, self._quota = group, quota
        self._interval, self._tolerance, self._parity = interval, tolerance, parity
        self.parent: StoredFrame | None = None  # what a new group branches from
        self.base = WritersBase(location)
        self._max_memory = memory_use.without_uploads(location.max_memory, location.is_url)
        self._in_place = pauses.StoredInPlace()
        self.caster = casting.Caster()
        self._pid = os.getpid()
        self._calls = threading.RLock()
        self._failures = Failures(name)
        # `close` was called; its job has run; it has returned.
        self._closing = self._released = self._closed = False
        self._told_of_notice = False
        # Set by an owner that can outlive its use, and then closes this writer.
        self.owner: open_files.Holder | None = None
        is_new = mode != "a" or not os.path.exists(location.address)
        if tolerance and is_new:
            opening.require_packed(opening.features_by_name(location), name, "hold a tolerance")
        if quota.is_set and is_new:
            opening.require_packed(opening.features_by_name(location), name, _KEEP_A_QUOTA)
        make = partial(writers.writer_of, quota)
        self._file = open_files.claim(location, mode, group, self._close_if_idle, segmented, make)
        self._queue, archive = self._file.queue, self._file.archive
        try:
            if quota.is_set:
                opening.require_packed(archive.reader.features, name, _KEEP_A_QUOTA)
                self._queue.submit(WriteJob(partial(writers.shared_with(archive).join, quota)))
            if parity:
                self._queue.submit(WriteJob(archive.use_parity))
            if mode == "w" and group is not None:
                self._submit("start the group anew", lambda: self._restart_group(location))
                self.wait()
            self._take_group(location)
            if tolerance:
                opening.require_packed(archive.reader.features, name, "hold a tolerance")
        except BaseException:
            self._queue.submit(WriteJob(lambda: self._file.release(group)))
            self._queue.drain()
            raise
        self.history = History(location, archive.reader, self.group.reader, self.wait)

    def _take_group(self, location: Location) -> None:
        archive = self._file.archive
        self.group = archive.group(self._group_name)
        self._kept = self.group if isinstance(self.group, KeptGroup) else None
        if self._kept:
            self._kept.quota = self._quota
        self._labels = Labels(self.group.reader, self._queue)
        self._states = StateWriter(location, archive.reader, self.group.reader)

    def set_aside(self, new_name: str, successor: str | None, records: Mapping[str, bytes]) -> None:
        """Give the group a new name, and write on in a new one or in `successor`, under the old."""
        archive = self._file.archive

        def rename() -> None:
            if not self._file.holders.keys().isdisjoint({new_name, successor} - {None}):
                raise LockedError("another writer in this process has an earlier run open.")
            try:
                archive.set_aside(self._group_name, new_name, successor, records)
            finally:  # also if only the sync after it failed
                self._take_group(self.history.location)
                self._in_place.forget()
                self.history.turn_to(self.group.reader)
            archive.flush()  # before any state file has the new group's key

        self.submit("set the earlier run aside", rename)
        self.wait()

    def rename_groups(self, names: Sequence[tuple[str, str | None]]) -> None:
        """Give groups new names, or with None drop them. After that, only close this writer."""
        self._queue.drain()
        self._submit("rename the group", lambda: self._file.archive.rename_groups(names))
        self.wait()

    def _restart_group(self, location: Location) -> None:
        archive, group = self._file.archive, self._group_name
        # The states go first, or after a kill one would be taken for the new run's lost frame.
        if archive.reader.features.is_packed:
            StateWriter(location, archive.reader, archive.reader.group(group)).remove_all()
        archive.restart_group(group)

    def go_on_from(self, origin: FrameInfo | None) -> None:
        """Say which frame's run the next frames continue, so that its states may be replaced."""
        self._queue.submit(WriteJob(lambda: self._states.go_on_from(origin)))

    def remove_state_files(self) -> None:
        """Delete this run's state files, once the archive itself holds its latest state."""
        self.submit("remove the state files", lambda: self._states.prune(0))
        self.wait()

    def append(
        self, capture: Callable[[], Snapshot], about: About, how: Storing = PLAINLY
    ) -> FrameInfo:
        with self._calls:
            self.check()
            title = self.history.title
            label = self._labels.next_number() if about.label is None else about.label
            if about.label is not None:
                self._labels.check_new(title, label, how.supersede)
            metrics = checks.metrics(title, about.metrics)
            metadata = checks.metadata(title, about.metadata)
            checks.fits_in_row(title, "a frame's label and metrics", (label, metrics))
            self._queue.wait_for_room()
            fields, base, parent = about.fields, None, self.parent
            if parent is not None and not self._labels.any():
                link = Parent(parent.info.id, parent.label)
                if parent.archive_id == self._file.archive.reader.id:
                    assert isinstance(parent.origin, History)
                    link = link._replace(is_branch=True, group=parent.origin.group_name)
                    base = parent.info
                fields = replace(fields, parent=link)
            moment = round(about.time or time.time(), 6)
            info = new_info(label, time=moment, metrics=metrics, fields=fields)
            with casting.capturing(with_originals=bool(how.state_files) or not how.cast):
                whole = NewFrame(info, capture(), metadata, self._interval, how.models, base=base)
            whole = self._with_settings(whole, self.base.for_model(whole.snapshot.own_base))
            is_bounded = whole.snapshot.is_lazy or whole.max_memory is not None
            if is_bounded and pauses.reads_bases_back(whole, self.group.held_bytes()):
                # Each frame then decodes its whole chain.
                interval = min(self._interval or _LAZY_INTERVAL, _LAZY_INTERVAL)
                whole = replace(whole, keyframe_interval=interval)
            frame = self._for_the_archive(whole, how)
            self._add(frame, whole, how, about.label is None)
            read = whole if _needs_file(whole, how) else frame
            self._wait_while_it_is_read(read.snapshot, frame.tolerance)
            return info

    def _for_the_archive(self, whole: NewFrame, how: Storing) -> NewFrame:
        """Return what the archive keeps of a frame. A state file may keep the rest."""
        uncast = whole.snapshot if how.state else whole.snapshot.without_state()
        kept = self.caster.for_frame(uncast, how)
        tolerance = None if how.exact else self._tolerance_for(kept)
        frame = replace(whole, snapshot=kept, tolerance=tolerance, compress=how.compress)
        if kept is whole.snapshot:
            return frame
        shared = kept.held_bytes if kept is uncast else 0
        return replace(frame, other_bytes=whole.snapshot.held_bytes - shared)

    def _with_settings(self, frame: NewFrame, base: BaseChoice | None) -> NewFrame:
        most, alone = self._max_memory, self.base.is_refused
        if most is None and frame.snapshot.is_lazy and not frame.snapshot.live():
            most = memory_use.FOR_TOOLS
        if base is None and most is None and not alone:
            return frame
        return replace(frame, max_memory=most, base_model=base, is_self_contained=alone)

    def room_for_a_copy(self, at_hand: int) -> int:
        """Return how many bytes a snapshot may take, with those that are `at_hand` for it."""
        held = self.group.held_bytes()
        return Allowance.of(self._max_memory, held + at_hand).for_values - held

    def _wait_while_it_is_read(self, snapshot: Snapshot, tolerance: float | None) -> None:
        """Keep training from changing the tensors that were left in the model, if any is needed."""
        if self._in_place.must_read(snapshot, tolerance):
            try:
                self._queue.drain()
            finally:
                snapshot.release()

    def _add(self, frame: NewFrame, whole: NewFrame, how: Storing, numbered: bool) -> None:
        taken = whole.snapshot
        size = taken.held_bytes if taken.live() else taken.nbytes
        size += sum(one.nbytes for one in how.fit_state.values())

        def write() -> None:
            self._expect(frame, whole, how)
            self._write(frame, whole, how, numbered)

        self._enqueue(frame, size, write)

    def _expect(self, frame: NewFrame, whole: NewFrame, how: Storing) -> None:
        if self._kept:
            self._states.clear_leftovers()
            state = (
                whole.snapshot.with_fit_state(how.fit_state) if _needs_file(whole, how) else None
            )
            self._kept.expect_snapshots(frame.snapshot, state, how.state_files)

    def _tolerance_for(self, snapshot: Snapshot) -> float | None:
        """Return the tolerance to store with: None if the snapshot has training state."""
        return None if snapshot.schema.has_state else self._tolerance

    def copy(
        self,
        frame: StoredFrame,
        snapshot: Snapshot,
        *,
        exact: bool = False,
        exact_keys: Collection[str] = (),
        base: BaseChoice | None = None,
    ) -> None:
        """Append another archive's frame, keeping its id, time, names and error bounds.

        With `exact`, this writer's tolerance adds no further error; nor does it to `exact_keys`.
        """
        self.check()
        self._queue.wait_for_room()
        bounds = tuple(map(frame.reader.bound, range(len(snapshot.arrays))))
        tolerance = None if exact else self._tolerance_for(snapshot)
        metadata = frame.metadata
        info = replace(frame.current_info, may_move=False)
        new = NewFrame(info, snapshot, metadata, self._interval, True, tolerance, bounds)
        new = self._with_settings(new, base or self.base.for_model(None))
        if tolerance and exact_keys:
            scales = (float(one.key not in exact_keys) for one in snapshot.schema.tensors)
            new = replace(new, scales=tuple(scales))

        def write() -> None:
            snapshot.wait()
            self._expect(new, new, PLAINLY)
            self._write_frame(new)

        self._enqueue(new, snapshot.nbytes, write)
        if snapshot.is_lazy:  # its source may be closed next
            self.wait()

    def add_lost(self, twin: StoredFrame) -> None:
        """Append the frame that a kill lost, rebuilt from its state file."""
        if isinstance(twin.reader, JoinedFrame):
            stub = twin.reader.for_the_history(self._interval)
            self._enqueue(stub, 0, lambda: self._write_frame(stub))
        else:
            snapshot, count = twin.snapshot_to_copy().without_state(), len(self.history)
            with contextlib.suppress(DamageError):
                if count:
                    snapshot = casting.as_in(self.history.frame(count - 1).schema, snapshot)
            self.copy(twin, self.caster.cast(snapshot))

    def has_weights_in_other_pieces(self, frame: StoredFrame, digest: int) -> bool:
        """Return whether a sharded frame's weights have this digest once they are joined.

        Its index row cannot tell, since the digests there are of the pieces.
        """
        digests = map(frame.reader.digest, range(len(specs := frame.schema.tensors)))
        return frame.reader.is_sharded and weights_digest(specs, digests) == digest

    def _superseding(self, position: int, snapshot: Snapshot) -> NewFrame:
        """Return a frame with these values, to supersede the one at `position`."""
        frame = self.history.frame(position)
        info = replace(frame.info, tolerance=None)
        new = NewFrame(info, snapshot, frame.reader.metadata, self._interval)
        return self._with_settings(new, None)

    def add_values(self, position: int, snapshot: Snapshot, how: Storing = PLAINLY) -> None:
        label = self.group.reader.info(position).label

        def write() -> None:
            snapshot.wait()
            position = self._position_now(label)
            stored = self.group.reader.open(self.group.reader.info(position))
            if stored.is_sharded or any(one.original for one in stored.schema.tensors):
                (kept := self.caster.for_frame(snapshot, how)).wait()
                self._write_frame(self._renamed(self._superseding(position, kept)))
                return
            self.group.write_values(
                position, naming.carry_names(snapshot, stored), self._max_memory
            )

        self.submit("add to a frame", write, snapshot.nbytes)
        self._in_place.forget()  # so that all of them are waited for
        self._wait_while_it_is_read(snapshot, None)

    def _position_now(self, label: str) -> int:
        """Find a frame again in the queue's thread, since making room may have dropped others."""
        if (position := self.group.reader.labelled(label)) is None:
            raise dropped_error(self._name, self.group.reader, label)
        return position

    def _enqueue(self, frame: NewFrame, size: int, write: Callable[[], None]) -> None:
        self.group.accept(frame)
        self._submit(f"write frame {frame.info.label!r}", write, size, frame.info.label)
        if self._kept and self._quota.is_set:
            # A job of its own, which holds no frame, so that `append` need not wait for it.
            self._submit("make room", self._make_room)
        if frame.compress and self._file.archive.reader.features.is_packed:
            native.warn_if_slow(self._name, size)

    def _make_room(self) -> None:
        assert self._kept
        self._kept.drop_unchosen()
        if not self._closing:
            self._kept.prepare_for_the_next()

    def write_dropped(self, infos: Sequence[FrameInfo]) -> None:
        self.submit("note the dropped frames", lambda: self.group.write_dropped(infos))

    def write_model(self, part: ModelPart) -> None:
        self.group.accept(part)
        self.submit("write the model", lambda: self.group.write_model(part))

    def write_record(self, path: str, data: bytes, *, copied: bool = False) -> None:
        archive = self._file.archive
        archive.accept_record(path, copied=copied)
        write = partial(archive.write_record, path, data)
        if self._kept:
            write = partial(self._kept.write_record, write, len(data))
        self.submit(f"write {path!r}", write, len(data))

    def write_logs(self, blocks: Callable[[], Sequence[Block]], values: int) -> None:
        """Queue metrics that have no frame. `blocks` is called once earlier frames are stored."""

        def write() -> None:
            self.group.write_logs(blocks())

        size = _BYTES_A_VALUE * values
        job = partial(self._kept.write_record, write, size) if self._kept else write
        self.submit("store the logged metrics", job, size)

    def add_missing_metrics(self, label: str, metrics: Mapping[str, float]) -> None:
        """Queue the addition to a frame of those metrics that it does not have yet."""

        def write() -> None:
            if (at := self.group.reader.labelled(label)) is not None:
                own = self.group.reader.info(at).metrics
                if new := {name: value for name, value in metrics.items() if name not in own}:
                    self.group.write_results(at, new, {})

        self.submit("add to a frame", write)

    def write_progress(self, counts: Counts) -> None:
        self.submit("note the progress", lambda: self.group.write_progress(counts))

    def is_used(self, label: str) -> bool:
        return self._labels.is_used(label)

    def _write(self, frame: NewFrame, whole: NewFrame, how: Storing, numbered: bool) -> None:
        frame.snapshot.wait()
        # A signal's handler may have appended between the choice of this label and its job.
        if not how.supersede and self._labels.is_stored(frame.info.label):
            if not numbered:
                raise taken(self._name, frame.info.label)
            number = next(
                n for n in itertools.count(self.group.reader.total()) if not self.is_used(str(n))
            )
            frame = replace(frame, info=replace(frame.info, label=str(number)))
        frame, has_file = self._renamed(frame), False
        needs_file = _needs_file(whole, how)
        write = partial(self._write_state_file, replace(whole, info=frame.info), how)
        # The state file goes first, since the frame can be made again from it. If it cannot be
        # written, the frame still may be. But it leaves out frozen weights, once a frame has them.
        is_after = (
            needs_file and not frame.tolerance and frozen.are_new(whole.snapshot, self.group.reader)
        )
        if needs_file and not is_after:
            has_file = self._failures.run(WRITE_STATE.format(frame.info.label), write)
        if (
            has_file
            and self._kept
            and self._kept.archive.max_size
            and not is_stub(frame.snapshot.schema)
        ):
            self._prune(frame, how)  # so that the frame and two states never need room at once
        try:
            self._write_frame(frame)
        except OSError as error:
            # Older states go even so. On a full disk, that may make room for the frame.
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            if not (has_file and self._prune(frame, how) and is_full):
                raise
            self._write_frame(self._as_it_was_given(frame))
        if is_after:
            has_file = self._failures.run(WRITE_STATE.format(frame.info.label), write)
        # Frames that come faster than the store takes them share a segment.
        archive = self._file.archive
        if archive.reader.features.segmented and (has_file or self._queue.is_at_its_last()):
            archive.flush()
        if has_file:
            self._states.prune(how.state_files)
            if self._kept and not how.exact:
                self._kept.require_room_for_the_next_state()

    def _write_state_file(self, whole: NewFrame, how: Storing) -> None:
        self._file.archive.flush()  # the frames before it cannot be made again from it
        snapshot = self._renamed(whole).snapshot.with_fit_state(how.fit_state)
        snapshot = frozen.leave_out(snapshot, self.group.reader)
        write = partial(self._states.write, replace(whole, snapshot=snapshot), self._parity)
        self._kept.write_beside(write) if self._kept else write()

    def _prune(self, frame: NewFrame, how: Storing) -> bool:
        """Delete older states although this frame is not stored. Return whether any went."""
        # Where its label is taken, resuming will pass its state over, and need the one before.
        is_usable = self.group.reader.labelled(frame.info.label) is None
        return self._states.prune(how.state_files + (not is_usable))

    def _as_it_was_given(self, frame: NewFrame) -> NewFrame:
        """Undo what a tolerance did to a frame's arrays in a write that failed."""
        if not frame.tolerance:
            return frame
        history = History(self.history.location, self._file.archive.reader, self.group.reader)
        twin = StateFiles(history).read(frame.info.id)
        assert twin is not None
        snapshot = casting.as_in(frame.snapshot.schema, twin.snapshot_to_copy().without_state())
        (snapshot := self.caster.cast(snapshot)).wait()
        return replace(frame, snapshot=snapshot)

    def _write_frame(self, frame: NewFrame) -> None:
        try:
            self.group.write_frame(frame, self.group.reader.labelled(frame.info.label))
        except BaseException:
            self._in_place.forget()
            raise
        self._in_place.note(frame)
        self._failures.writing_works()

    def _renamed(self, frame: NewFrame) -> NewFrame:
        group = self.group.reader
        if self._file.archive.reader.features.is_packed and frame.snapshot.models:
            with contextlib.suppress(DamageError):
                if before := group.info(len(group) - 1) if len(group) else frame.base:
                    named = naming.carry_names(frame.snapshot, group.open(before))
                    return replace(frame, snapshot=named)
        return frame

    def tag(self, name: str, position: int) -> None:
        title = self.history.title
        if not isinstance(name, str):
            raise UsageTypeError(f"{title}: a tag is a str, found {text.brief(name)}.")
        checks.fits_in_row(title, "a tag", name)
        if self.history.group.serial_of(name) is not None:
            raise UsageError(f"{title}: {name!r} is a frame's label. Choose another tag.")
        self.write_tag(name, position)

    def annotate(self, position: int, metrics: Any, metadata: Any) -> None:
        frame = self.history.frame(position)
        numbers, notes = (
            checks.metrics(frame.title, metrics),
            checks.metadata(frame.title, metadata),
        )
        opening.require_packed(self.history.archive.features, frame.title, "add to a frame")
        # A copy has them in the frame's own row and table.
        every = frame.label, {**frame.info.metrics, **numbers}
        checks.fits_in_row(frame.title, "a frame's label and metrics", every)
        checks.metadata(frame.title, {**frame.reader.metadata, **notes})
        checks.fits_in_row(frame.title, "what is added at once", (numbers, notes))
        if numbers or notes:
            now = partial(self._position_now, frame.label)
            self.submit("add to a frame", lambda: self.group.write_results(now(), numbers, notes))
            self.wait()

    def write_tag(self, name: str, position: int) -> None:
        now = partial(self._position_now, self.history.group.info(position).label)
        self.submit(f"write the tag {name!r}", lambda: self.group.write_tag(name, now()))
        self.wait()

    def submit(self, action: str, job: Callable[[], object], size: int = 0) -> None:
        """Queue a write other than a new frame. If it fails, `action` completes "cannot ..."."""
        self.check()
        self._queue.wait_for_room()
        self._submit(action, job, size)

    def _submit(
        self, action: str, job: Callable[[], object], size: int = 0, label: str | None = None
    ) -> None:
        def run() -> None:
            if self._released:
                raise UsageError(_CLOSED.format(self._name))
            job()

        frame = None if label is None else (self._group_name, label)
        self._queue.submit(WriteJob(lambda: self._failures.run(action, run), size, frame))
        if self._closing:  # by a signal's handler, since the check
            self.wait()

    def check(self) -> None:
        if self._closing:
            raise UsageError(_CLOSED.format(self._name))
        if self._pid != os.getpid():
            raise UsageError(
                f"{self._name}: a forked process may read, but only its parent writes."
            )
        self.raise_failures()

    def raise_failures(self) -> None:
        if self._pid != os.getpid():
            return
        if self._failures:
            self._queue.drain()  # what is queued behind a failure is likely to share it
            raise self._failures.take()
        if not self._told_of_notice:
            self._raise_notice()

    def _raise_notice(self) -> None:
        if notice := self._file.archive.notice():
            self._told_of_notice = True
            raise StorageError(notice)

    def wait(self) -> None:
        self._queue.drain()
        self.raise_failures()

    def flush(self) -> None:
        self.submit("sync", self._file.archive.flush)
        self.wait()
        self._raise_notice()

    def close(self, *, repeat: bool = True) -> None:
        """Finish the queued writes, close the archive, and raise any unreported failure.

        With `repeat`, also raise a failure that was reported, if no frame has been written since.
        """
        if self._closed or self._pid != os.getpid():
            return
        self.abandon(report=False)
        self._queue.drain()
        self._closed = True
        self.raise_failures()
        if repeat:
            if standing := self._failures.standing():
                raise standing
            self._raise_notice()

    def abandon(self, report: bool = True) -> None:
        """Close without waiting, since the garbage collector may call this from anywhere."""
        if not self._closed and self._pid == os.getpid():
            self._closing = True
            self._queue.submit(WriteJob(lambda: self._finish(report)))

    def _finish(self, report: bool) -> None:
        """Flush and release the file. A second call does nothing: a close can be interrupted."""
        if self._released:
            return
        self._failures.run("sync", lambda: self._file.archive.flush(final=True))
        self._released = True
        self._failures.run("close", lambda: self._file.release(self._group_name))
        if report:
            try:
                self.raise_failures()
            except TrajstoreError as error:
                with contextlib.suppress(Warning):  # a filter may have made it an error
                    text.warn(str(error))

    def _close_if_idle(self, exiting: bool) -> None:
        if self.owner:
            self.owner(exiting)
        if exiting:
            self.abandon()
            self._queue.drain()


def _needs_file(whole: NewFrame, how: Storing) -> bool:
    return bool(how.state_files and (whole.snapshot.schema.has_state or how.fit_state))
