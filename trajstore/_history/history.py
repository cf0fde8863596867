"""One group's frames, found by position, label or tag."""

import contextlib
import operator
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from trajstore._base import system, text
from trajstore._base.fields import GroupKey
from trajstore._base.progress import Steps
from trajstore._base.types import FrameInfo
from trajstore._formats import opening
from trajstore._formats.protocol import ArchiveReader, FrameReader, GroupReader
from trajstore._formats.sharded import places
from trajstore._formats.stretches.reading import dropped_error
from trajstore._history import earlier_runs, open_files
from trajstore._history.stored import Origin, StoredFrame
from trajstore._storage import files
from trajstore._storage.location import Location
from trajstore.errors import NotFoundError, PositionError, UsageError, UsageTypeError

_ROWS_AT_ONCE = 256


def title_of(name: str, group: str | None) -> str:
    return name if group is None else f"{name}, group {group!r}"


class History(Origin):
    def __init__(
        self,
        location: Location,
        archive: ArchiveReader,
        group: GroupReader,
        drain: Callable[[], None] | None = None,
    ) -> None:
        """Wrap an open group. `drain` waits for a writer's queue, so it reads its own frames."""
        self.location = location
        self.name = archive.name
        self._attach(archive, group, drain)
        if drain:
            _of_writers[id(self)] = self

    def _attach(
        self, archive: ArchiveReader, group: GroupReader, drain: Callable[[], None] | None
    ) -> None:
        self._archive, self._group, self._drain = archive, group, drain
        self._pid = os.getpid()
        self._labels: tuple[int, list[str]] = 0, []  # after so many were dropped

    @classmethod
    def open(cls, location: Location, group: str | None, *, first: bool = False) -> "History":
        """Open a group for reading. With `first`, open whichever group comes first.

        `of_group` then leads to the others.
        """
        open_files.drain(location)
        archive = opening.open_for_reading(location)
        try:
            group = next(iter(archive.group_names()), None) if first else group
            return cls(location, archive, archive.group(_choose_group(archive, group)))
        except BaseException:
            archive.close()
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.location, self.group.name, self.group.key, self.archive.id)

    @property
    def group(self) -> GroupReader:
        if self.closed:
            raise UsageError(f"{self.name}: the archive is closed. Read inside the `with` block.")
        if self._pid != os.getpid():
            # A lock may have been held when the process forked, by a thread that is not here.
            archive = self._archive.reopen()
            self._attach(archive, _with_key(archive, self._group.name, self._group.key), None)
        if self._drain:
            self._drain()
        return self._group

    @property
    def archive(self) -> ArchiveReader:
        _ = self.group
        return self._archive

    @property
    def group_name(self) -> str | None:
        return self._group.name

    @property
    def title(self) -> str:
        return title_of(self.name, self.group_name)

    @property
    def locations(self) -> Sequence[Location]:
        return [self.location]

    def __len__(self) -> int:
        return len(self.group)

    def total(self) -> int:
        """Return the number of frames, with those that were dropped."""
        return self.group.total()

    def size(self) -> int:
        """Return the archive's size in bytes, including the parts that its ranks wrote."""
        return self.archive.size() + places.size(self.location, self.archive.id)

    def own_size(self) -> Steps[int | None]:
        """Add up the bytes that this group's frames take; None if the format cannot tell."""
        group, archive = self.group, self.archive
        if len(archive.group_names()) == 1:
            return self.size()
        total, folder = 0, places.of_group(archive.id, group.key)
        for frame in self.frames(range(count := len(self))):
            if (own := group.stored_bytes(frame.info)) is None:
                return None
            total += own
            yield frame.index / count
        return total + (
            places.size_of(self.location, folder) if places.may_have_parts(self.location) else 0
        )

    def frame(self, position: int, info: FrameInfo | None = None) -> StoredFrame:
        group = self.group
        return StoredFrame(self, self._archive.id, position, info or group.info(position))

    def frames(self, positions: Sequence[int]) -> Iterator[StoredFrame]:
        """Yield the frames at these positions, reading the index in bulk for consecutive ones."""
        for start in range(0, len(positions), _ROWS_AT_ONCE):
            some = positions[start : start + _ROWS_AT_ONCE]
            if some == range(some[0], some[-1] + 1):
                yield from map(self.frame, some, self.group.infos(some[0], some[-1] + 1))
            else:
                yield from map(self.frame, some)

    def independent_reader(self) -> "History":
        """Return a reader with its own cache of decoded values, even if this one is closed.

        The caller should drop it without closing it, since it may share this one's file.
        """
        if self.closed:
            return self.reopened()
        return History(
            self.location, self.archive, _with_key(self.archive, self.group_name, self._group.key)
        )

    def of_group(self, name: str | None) -> "History":
        """Return another group of the archive, as this reader sees it. Closing one closes both."""
        archive = self.archive
        return History(self.location, archive, archive.group(_choose_group(archive, name)))

    @contextlib.contextmanager
    def holding_files(self) -> Iterator[None]:
        """Keep a writer on this disk from taking frames away, for as long as some work takes."""
        held = self.group.hold_files()
        yield
        del held

    def reopened(self) -> "History":
        """Open the archive again, as a reader that stays open when this one is closed."""
        open_files.drain(self.location)
        return _reopen(self.location, self.group_name, self._group.key, self._archive.id)

    def expected(self, position: int, frame_id: str) -> StoredFrame:
        """Return the frame at a position, and raise unless it is the one another reader saw."""
        if position < len(self) and (frame := self.frame(position)).info.id == frame_id:
            return frame
        if self.group.dropped_count():  # so it may have moved up
            for info in (one for one in self.group.with_dropped() if one.id == frame_id):
                return self.frame(self.position_of(info.label))
        raise UsageError(f"{self.title}: the frame at position {position} is not what it was.")

    def open_frame(self, frame: StoredFrame) -> FrameReader:
        group = self.group
        if frame.archive_id != self._archive.id:
            raise UsageError(f"{self.name}: the file was replaced since frame {frame.label!r}.")
        return group.open(frame.info)

    def labels(self) -> list[str]:
        group, (dropped, known) = self.group, self._labels
        if (now := group.dropped_count()) != dropped or len(known) < len(group):
            known = known if self._archive.features.is_packed and now == dropped else []
            known = known + [info.label for info in group.infos(len(known))]
            self._labels = now, known
        return list(known)

    def committed_position(self, label: str) -> int | None:
        """Return the position of a label among the written frames, not waiting for the queue."""
        return self._group.labelled(label)

    def find(self, name: str) -> int | None:
        """Return the position of the frame with this label, or else this tag; None if neither."""
        group = self.group
        return group.tagged(name) if (position := group.labelled(name)) is None else position

    def position_of(self, label: str) -> int:
        if (position := self.find(label)) is None:
            group = self.group
            if group.serial_of(label) is not None:
                raise dropped_error(self.title, group, label)
            tags = f" Tags: {text.listing(group.tags())}." if group.tags() else ""
            raise NotFoundError(
                f"{self.title}: no frame is labelled {label!r}. "
                f"Labels: {text.listing(self.labels())}.{tags}"
            )
        return position

    def index_in(self, position: Any, count: int) -> int:
        """Check a position among `count` frames, and return it as a non-negative index."""
        try:
            index = operator.index(None if isinstance(position, bool) else position)  # type: ignore[arg-type]
        except TypeError:
            raise UsageTypeError(
                f"{self.title}: expected a position (int), a label (str) or a Frame, "
                f"found {text.brief(position)}."
            ) from None
        if not -count <= index < count:
            found = f"positions run from 0 to {count - 1}" if count else "there are no frames"
            if self.committed_position(str(index)) is not None:
                found += f". For the frame labelled {index}, pass the text '{index}'"
            raise PositionError(f"{self.title}: no frame at position {index}: {found}.")
        return index % count

    def refresh(self) -> None:
        name = self.group.name
        if self._drain:
            return
        open_files.drain(self.location)
        if not (self._is_as_opened() and self._archive.refresh()):
            archive = opening.open_for_reading(self.location)
            if name is None and len(names := _current_names(archive)) == 1:
                name = names[0]
            self._attach(archive, archive.group(name), None)

    def _is_as_opened(self) -> bool:
        """Whether the archive is the same file, and no writer has since gone on in segments."""
        location, features = self.location, self._archive.features
        if not self._archive.is_at(location.address):
            return False
        # At a URL, a reader looks for segments from the start.
        may_have_begun = features.is_packed and not (features.segmented or location.is_url)
        return not (may_have_begun and files.is_segmented(location))

    def turn_to(self, group: GroupReader) -> None:
        """Read another group from now on, since the writer has given this one's name to it."""
        self._attach(self._archive, group, self._drain)

    def close(self) -> None:
        self.closed = True
        self._group.free_unused_memory()
        # A writer's archive is shared, and can mostly be left to the garbage collector.
        if not self._drain or (system.OPEN_FILES_BLOCK and not _is_in_use(self._archive)):
            self._archive.close()


_of_writers: "weakref.WeakValueDictionary[int, History]" = weakref.WeakValueDictionary()


def _is_in_use(archive: ArchiveReader) -> bool:
    return open_files.is_written(archive) or any(
        (one := ref()) is not None and one._archive is archive and not one.closed
        for ref in _of_writers.valuerefs()
    )


def overview(location: Location) -> tuple[list[str | None], int]:
    """Return the names of an archive's groups, and its size in bytes."""
    with contextlib.closing(opening.open_for_reading(location)) as archive:
        return archive.group_names(), archive.size() + places.size(location, archive.id)


def _current_names(archive: ArchiveReader) -> list[str | None]:
    """List the groups' names, without those of the runs that one of the others has set aside."""
    names = dict.fromkeys(archive.group_names())
    return [
        name
        for name in names
        if not (earlier_runs.is_set_aside(name) and earlier_runs.former_name(name) in names)
    ]


def _with_key(archive: ArchiveReader, name: str | None, key: GroupKey) -> GroupReader:
    """Return the group that had this name, even if its run has been set aside since."""
    if (named := archive.group(name)).key == key:
        return named
    return next((one for one in map(archive.group, archive.group_names()) if one.key == key), named)


def _choose_group(archive: ArchiveReader, group: str | None) -> str | None:
    if archive.has_group(group):
        return group
    names = archive.group_names()
    if group is None and len(current := _current_names(archive)) <= 1:
        return next(iter(current), None)
    found = text.listing(name for name in names if name is not None)
    if group is None:
        raise NotFoundError(f"{archive.name}: choose a group, one of {found}.")
    unnamed = " There is also an unnamed one: leave the group out." if None in names else ""
    raise NotFoundError(f"{archive.name}: there is no group {group!r}. Groups: {found}.{unnamed}")


def _reopen(location: Location, group: str | None, key: GroupKey, archive_id: str) -> History:
    archive = opening.open_for_reading(location)
    if archive.id != archive_id:
        archive.close()
        raise UsageError(f"{location}: the file was replaced since this reader was opened.")
    return History(location, archive, _with_key(archive, group, key))
