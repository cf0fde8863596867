"""Reading an archive through its catalogue, while a writer may be storing its frames anew."""

import contextlib
import errno
import weakref
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from trajstore._base.fields import Counts, GroupKey
from trajstore._base.types import Description, FrameInfo
from trajstore._formats import checked
from trajstore._formats.checked import Fault
from trajstore._formats.log_blocks import Block
from trajstore._formats.packed.archive import PackedArchive
from trajstore._formats.packed.frame_rows import InStretch
from trajstore._formats.packed.frames.tables import Tables
from trajstore._formats.packed.group import OtherFiles, PackedGroup
from trajstore._formats.packed.log.index import STRETCHES
from trajstore._formats.packed.log.mending import MendingSource
from trajstore._formats.packed.log.pages import Ref
from trajstore._formats.protocol import ArchiveReader, FrameReader, GroupReader, Joiner, MovedError
from trajstore._formats.stretches import places
from trajstore._formats.stretches.places import Folder
from trajstore._storage import files
from trajstore._storage.continued import Continued
from trajstore._storage.held import Held
from trajstore._storage.location import Location
from trajstore._storage.protocol import Source
from trajstore.errors import NotFoundError, StorageError, TrajstoreError

QUOTA, RULES = "quota", "rules"
_MOST_HELD = 256  # files; a process may have only about a thousand open
_TRIES = 20  # a writer would have to replace a file each time just as it is opened


def has_stretches(main: PackedArchive) -> bool:
    return main.index.count(STRETCHES) > 0


class DroppedError(NotFoundError):
    """A frame was dropped to make room."""


def dropped_error(title: str, group: GroupReader, label: str, advice: str = "") -> DroppedError:
    at = bisect_left(group.serials(), group.serial_of(label) or 0)
    nearest = " and ".join(
        repr(one.label) for one in group.infos(max(at - 1, 0), min(at + 1, len(group)))
    )
    return DroppedError(
        f"{title}: frame {label!r} was dropped to make room, and only its metrics are left, in "
        f"`run.logs`. The nearest that stayed: {nearest or 'none'}.{advice}"
    )


class StretchFiles(OtherFiles):
    """The archive's own file, and the stretches that go on from it."""

    def __init__(self, main: PackedArchive, folder: Folder, warn: bool) -> None:
        self.main, self.folder, self.shared, self.warn = main, folder, main.shared, warn
        self._open: weakref.WeakValueDictionary[str, Tables] = weakref.WeakValueDictionary()

    def tables_of(self, location: InStretch | Ref) -> Tables:
        if (location.start if isinstance(location, InStretch) else location.end) > self.main.size():
            self.main.source.update()
        if not isinstance(location, InStretch):
            return self.main.tables
        tables = self._open.get(location.name)
        if tables is None or tables.source.size() < location.table.end:
            tables = self._open[location.name] = Tables(self.source_of(location), *self.shared)
            tables.stretch = location.name, location.start
        return tables

    def source_of(self, place: InStretch) -> MendingSource:
        file = self.folder.file(place.name)
        try:
            own = files.open_source(file)
        except StorageError:
            if files.exists(file):
                raise
            raise MovedError(f"{file}: it is missing") from None
        return MendingSource(Continued(self.main.source, place.start, own), warn=self.warn)

    def require(self, info: FrameInfo) -> None:
        if info.may_move and not files.exists(self.folder.file(info.location.name)):
            self._open.pop(info.location.name, None)  # so that opening it again tells of the move
            raise MovedError(
                f"{self.main.name}: frame {info.label!r} was stored anew or dropped while it was "
                "being read, to make room. Take it from the run again."
            )

    def close(self) -> None:
        for tables in list(self._open.values()):
            tables.source.close()
        self.main.close()


class StretchedArchive(ArchiveReader):
    def __init__(self, stored: StretchFiles, joiner: Joiner | None) -> None:
        self.stored, self.joiner, main = stored, joiner, stored.main
        self.name, self.id, self.features = main.name, main.id, main.features
        self.catalogue_name = ""
        self.catalogue: PackedArchive  # replaced whole, so that readers need no lock
        self.is_written = False  # by this very object's writer, so that it is never behind

    @classmethod
    def open(
        cls,
        main: PackedArchive,
        location: Location,
        joiner: Joiner | None,
        warn: bool,
    ) -> "StretchedArchive":
        return cls(StretchFiles(main, Folder(location, main.id), warn), joiner)._loaded()

    def _loaded(self) -> "StretchedArchive":
        folder, stored = self.stored.folder, self.stored
        for tries in reversed(range(_TRIES)):
            self.catalogue_name = name = self.current_name()
            try:
                with contextlib.ExitStack() as undo:
                    undo.callback((source := files.open_source(folder.file(name))).close)
                    if source.features.segmented:  # an open file would keep its bytes by itself
                        source = Held(source)
                        if tries and folder.catalogue() != name:
                            continue
                    mending = MendingSource(named(source, self.name), warn=stored.warn)
                    self.catalogue = PackedArchive(
                        mending, stored.shared, warn=stored.warn, joiner=self.joiner, others=stored
                    )
                    undo.pop_all()
                break
            except TrajstoreError:
                if not tries or folder.catalogue() == name:
                    self.require_catalogue(name)
                    raise
        return self

    def current_name(self) -> str:
        if (name := self.stored.folder.catalogue()) is None:
            raise self._not_whole()
        return name

    def require_catalogue(self, name: str) -> None:
        if not files.exists(self.stored.folder.file(name)):
            raise self._not_whole()

    def _not_whole(self) -> StorageError:
        error = StorageError(
            f"{self.name}: its frames are in the folder {self.name}{places.SUFFIX}, which is "
            "missing or not whole. Copy or rename that with it; 'trajstore convert' makes one "
            f"file of both. If some of it is lost, 'trajstore recover {self.name} OUT.tar' saves "
            "the rest."
        )
        error.errno = errno.ENOENT
        return error

    def as_it_is_now(self) -> "StretchedArchive":
        return self if self.is_written else StretchedArchive(self.stored, self.joiner)._loaded()

    def size(self) -> int:
        if self.stored.folder.can_be_listed():
            return self.stored.main.size() + sum(self.stored.folder.sizes().values())
        infos = (info for name in self.group_names() for info in self.group(name).infos())
        frames = sum(info.location.size for info in infos if info.may_move)
        return self.stored.main.size() + self.catalogue.size() + frames

    def max_size(self) -> int | None:
        with checked.parsing(self, "index row", None):
            rows = self.catalogue.index.last(QUOTA, 1)
            return checked.natural(rows[0]["max_size"]) if rows else None

    def group_names(self) -> list[str | None]:
        return self.catalogue.group_names()

    def has_group(self, name: str | None) -> bool:
        return self.catalogue.has_group(name)

    def group(self, name: str | None) -> "StretchedGroup":
        return StretchedGroup(self, name)

    def record_paths(self, *, own: bool) -> list[str]:
        return self.catalogue.record_paths(own=own)

    def read_record(self, path: str) -> bytes | None:
        return self.catalogue.read_record(path)

    def is_at(self, path: str) -> bool:
        return self.stored.main.is_at(path)

    def reopen(self) -> "StretchedArchive":
        main, old = self.stored.main.reopen(), self.stored
        stored = StretchFiles(main, old.folder, False)
        return StretchedArchive(stored, self.joiner and self.joiner.reopen())._loaded()

    def refresh(self) -> bool:
        def is_in_force() -> bool:
            return self.stored.folder.catalogue() == self.catalogue_name

        # It may be replaced, and so deleted, while it is read.
        return is_in_force() and self.catalogue.refresh() and is_in_force()

    def close(self) -> None:
        self.stored.close()
        self.catalogue.close()


def named(source: Source, name: str) -> Source:
    """Have errors name the archive, since that is the file to give to any command."""
    source.name = name
    return source


class StretchedGroup(GroupReader):
    """A group, in whichever catalogue its archive has now."""

    def __init__(self, archive: StretchedArchive, name: str | None) -> None:
        self._archive, self.name = archive, name
        self._bound = (catalogue := archive.catalogue), catalogue.group(name)
        self._later: PackedGroup | None = None  # from when a frame was last found to have moved

    @property
    def listed(self) -> PackedGroup:
        catalogue, group = self._bound
        if catalogue is not (now := self._archive.catalogue):
            self._bound = now, (group := self._in(now, group.key))
        return group

    def _in(self, catalogue: PackedArchive, key: GroupKey) -> PackedGroup:
        """Find this group even if its run has been set aside under another name."""
        if (named := catalogue.group(self.name)).key == key:
            return named
        others = map(catalogue.group, catalogue.group_names())
        return next((one for one in others if one.key == key), named)

    @property
    def key(self) -> GroupKey:
        return self.listed.key

    def __len__(self) -> int:
        return len(self.listed)

    def infos(self, start: int = 0, stop: int | None = None) -> list[FrameInfo]:
        return self.listed.infos(start, stop)

    def last_written(self) -> int:
        return self.listed.last_written()

    def free_unused_memory(self) -> None:
        self._bound[1].free_unused_memory()

    def dropped_count(self) -> int:
        return self.listed.dropped_count()

    def total(self) -> int:
        return self.listed.total()

    def serials(self) -> Sequence[int]:
        return self.listed.serials()

    def with_dropped(self, start: int = 0, stop: int | None = None) -> list[FrameInfo]:
        return self.listed.with_dropped(start, stop)

    def rules(self) -> dict[str, Any]:
        rows = self._archive.catalogue.index.last(f"{RULES}/{self.listed.number}", 1)
        return rows[0] if rows else {}

    def hold_files(self) -> object:
        held, archive = [], self._archive
        if not (archive.is_written or archive.features.segmented):
            # The newest are the first to go.
            newest = {one.location.name: one for one in self.infos()[::-1] if one.may_move}
            for info in list(newest.values())[:_MOST_HELD]:
                with contextlib.suppress(TrajstoreError):  # it is reported when the frame is read
                    held.append(archive.stored.tables_of(info.location))
        return held

    def serial_of(self, label: str) -> int | None:
        return self.listed.serial_of(label)

    def descriptions(self) -> list[Description]:
        return self.listed.descriptions()

    def labelled(self, label: str) -> int | None:
        return self.listed.labelled(label)

    def tagged(self, name: str) -> int | None:
        return self.listed.tagged(name)

    def tags(self) -> dict[str, int]:
        return self.listed.tags()

    def amendments(self) -> int:
        # A new catalogue has fewer rows, but comes after more frames.
        return self.listed.amendments() + (self.listed.dropped_count() << 32)

    def stored_bytes(self, info: FrameInfo) -> int:
        return self.listed.stored_bytes(info)

    def log_count(self) -> int:
        return self.listed.log_count()

    def log_blocks(self) -> Sequence[Block]:
        return self.listed.log_blocks()

    def progress(self) -> Counts:
        return self.listed.progress()

    def open(self, info: FrameInfo, *, explain: bool = True) -> FrameReader:
        """Open a frame where this reader saw it, or else where a writer has moved it since."""
        group, tried = self.listed, info
        for _ in range(_TRIES):
            try:
                frame = group.open(tried, explain=explain)
            except MovedError as error:
                group, found = self._after_a_move(tried)
                if found.location == tried.location:
                    lost = f"frame {info.label!r} needs {str(error).partition(': it is')[0]}"
                    raise Fault(self._archive.name, f"{lost}, which is missing") from None
                tried = found
            else:
                frame.newer_info = None if tried is info else tried
                return frame
        raise MovedError(f"{self._archive.name}: frame {info.label!r} keeps being stored anew.")

    def _after_a_move(self, info: FrameInfo) -> tuple[PackedGroup, FrameInfo]:
        if (later := self._later) and (at := later.labelled(info.label)) is not None:
            found = later.info(at)
            if found.id == info.id and found.location != info.location and self._is_there(found):
                return later, found
        now = self._later = self._in(self._archive.as_it_is_now().catalogue, self.key)
        if (position := now.labelled(info.label)) is None and now.serial_of(info.label) is not None:
            advice = " That happened after the run was opened: call `refresh()`, and try again."
            raise dropped_error(self._archive.name, now, info.label, advice)
        if position is None or (found := now.info(position)).id != info.id:
            raise DroppedError(
                f"{self._archive.name}: frame {info.label!r} has been replaced by another. Call "
                "`refresh()` to see that."
            )
        return now, found

    def _is_there(self, info: FrameInfo) -> bool:
        return not info.may_move or files.exists(
            self._archive.stored.folder.file(info.location.name)
        )
