"""Appending to an archive that lies in stretches, and moving its frames among them.

A file is synced before the catalogue names it, and deleted only once a synced catalogue no longer
does. So wherever the writer is stopped, each frame is there in its old form or its new one.
"""

import abc
import contextlib
import os
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trajstore._base.fields import Counts
from trajstore._base.types import FrameInfo, ModelPart, NewFrame
from trajstore._formats import checked
from trajstore._formats.log_blocks import Block
from trajstore._formats.packed.archive import Shared
from trajstore._formats.packed.frame_rows import InStretch
from trajstore._formats.packed.frames.base_tables import BaseTable
from trajstore._formats.packed.log import pages
from trajstore._formats.packed.log.appender import NOTE_MEMBER
from trajstore._formats.packed.log.index import STRETCHES
from trajstore._formats.packed.log.lists import Row
from trajstore._formats.packed.log.pages import Ref
from trajstore._formats.packed.supplements import COUNT
from trajstore._formats.packed.writer import PackedGroupWriter, PackedWriter
from trajstore._formats.protocol import ArchiveWriter, GroupWriter, Joiner
from trajstore._formats.sharded import places as part_places
from trajstore._formats.stretches import catalogues, places
from trajstore._formats.stretches.catalogues import COMPACT, FIRST
from trajstore._formats.stretches.places import Folder
from trajstore._formats.stretches.reading import (
    QUOTA,
    RULES,
    StretchedArchive,
    StretchedGroup,
    StretchFiles,
    has_stretches,
)
from trajstore._formats.stretches.stretch_writer import SPARED, StretchWriter
from trajstore._storage import scratch
from trajstore._storage.location import Location
from trajstore._storage.metering import Meter, Metered
from trajstore._storage.protocol import Appendable
from trajstore.errors import DamageError, StorageError


class StretchedWriter(ArchiveWriter):
    """Writes the files. A subclass decides which frames go where, and when room is made."""

    reader: StretchedArchive

    def __init__(
        self, file: Appendable, location: Location, shared: Shared, joiner: Joiner, meter: Meter
    ) -> None:
        """Take over an archive's locked file. One that has no stretches yet gets a catalogue."""
        self.meter, self.with_parity = meter, False
        self._file = Metered(file, meter, SPARED)
        self.main = main = PackedWriter(self._file, shared, joiner)
        self.folder = folder = Folder(location, main.reader.id)
        self.reader = StretchedArchive(StretchFiles(main.reader, folder, True), joiner)
        self.reader.is_written = True
        self._open: dict[str, StretchWriter] = {}
        self._groups: weakref.WeakSet[StretchedGroupWriter] = weakref.WeakSet()
        self._is_in_doubt = False  # about which catalogue is in force
        if has_stretches(main.reader):
            self.reader.require_catalogue(name := self.reader.current_name())
            self._adopt(name, catalogues.open_catalogue(self.reader, meter, name, is_new=False))
        else:
            folder.remove_all()  # what a kill has left of an earlier try
            self._adopt(*catalogues.write_anew(self.reader, meter, main.reader))
            main.use_parity()
            main.write_rows([(STRETCHES, {})])
            main.flush(final=True)

    @abc.abstractmethod
    def group(self, name: str | None) -> "StretchedGroupWriter": ...

    def _adopt(self, name: str, catalogue: PackedWriter) -> None:
        self.catalogue, index = catalogue, catalogue.reader.index
        with checked.parsing(self.reader, "index row", None):
            self.compact_size = checked.natural(index.last(COMPACT, 1)[0]["size"])
        self.reader.catalogue_name, self.reader.catalogue = name, catalogue.reader

    def is_wasteful(self, least_waste: int) -> bool:
        """Whether the catalogue has doubled since it was written, and grown by so many bytes."""
        waste = self.catalogue.reader.size() - self.compact_size
        return waste >= max(self.compact_size, least_waste)

    def compact(self) -> None:
        old, name = self.catalogue, self.reader.catalogue_name
        self.flush()
        self._is_in_doubt = True
        self._adopt(*catalogues.write_anew(self.reader, self.meter, old.reader))
        self._is_in_doubt = False
        old.unlock()  # another thread may still be reading it
        self.folder.remove(name)

    def checked_catalogue(self) -> PackedWriter:
        """Return the catalogue, once it is sure to be the one in force, of a file that is ours."""
        if why := self._file.lost():
            raise StorageError(f"{self.reader.name}: {why} while this writer had it open.")
        if self._is_in_doubt:
            self.folder.switch_to(self.reader.catalogue_name)
            self._is_in_doubt = False
        return self.catalogue

    def sizes(self) -> dict[str, int]:
        """Return the bytes of each stretch with its parts, and of each catalogue, by name."""
        found = self.folder.sizes()
        for name, size in part_places.sizes_by_stretch(self.folder.archive, self.reader.id).items():
            found[name] = found.get(name, 0) + size
        return found

    def new_stretch(self, owner: StretchedGroup, name: str | None = None) -> StretchWriter:
        """Start a stretch. A `name` is that of its parts, and what else had it is replaced."""
        self.main.flush(final=True)
        if name:
            self.discard([name])
        start, name = self.main.reader.log.last.end, name or places.new_name()
        try:
            return self._opened(name, start, places.inner_group(owner.name, owner.key))
        except BaseException:
            with contextlib.suppress(OSError):
                self.folder.remove(name)
            raise

    def stretch_at(self, place: InStretch) -> StretchWriter:
        return self._open.get(place.name) or self._opened(place.name, place.start, None)

    def _opened(self, name: str, start: int, group: str | None) -> StretchWriter:
        stored, parity = self.reader.stored, self.with_parity
        self._open[name] = StretchWriter(
            stored, self.meter, name, start, group=group, parity=parity
        )
        return self._open[name]

    def open_names(self) -> set[str]:
        return set(self._open)

    def held_bytes(self) -> int:
        return sum(one.held_bytes() for one in list(self._open.values()))

    def close_stretches(self, spared: Collection[str] = ()) -> None:
        for name in self._open.keys() - set(spared):
            # Its frames are synced already. Without room for their parity, they do without.
            with contextlib.closing(stretch := self._open.pop(name)), contextlib.suppress(OSError):
                stretch.flush(final=True)

    def remove(self, names: Iterable[str]) -> None:
        """Delete stretches that the catalogue does not name, with the parts that ranks wrote."""
        if not (doomed := list(names)):
            return
        self.flush()
        for group in list(self._groups):
            group.reader.listed.let_go_of_files()
        self.discard(doomed)
        archive = self.folder.archive
        for folder in part_places.folders(archive, self.reader.id):
            if part_places.stretch_of(folder) in doomed:
                part_places.remove(archive, folder)

    def discard(self, names: Iterable[str]) -> None:
        """Delete the files of stretches that no catalogue on the disk names."""
        for name in names:
            if stretch := self._open.pop(name, None):
                stretch.close()
            self.folder.remove(name)

    def remove_strays(self, wanted: Collection[str], spared: Collection[str]) -> None:
        """Delete what a kill has left: all but the catalogue, and these stretches.

        The catalogue names those that are `wanted`.
        """
        present, log = self.sizes().keys() - {""}, self.catalogue.reader.log
        # A catalogue that damage has set back does not know the files that hold its frames now.
        if set(wanted) <= present and not log.may_hide_frames(log.source.size()):
            self.remove(present - {*wanted, *spared, *self._open, self.reader.catalogue_name})
        if not self.folder.archive.is_url:
            for folder, _, _ in os.walk(self.folder.location.address):
                scratch.remove_abandoned(os.path.join(folder, ""))

    def note_quota(self, max_size: int) -> None:
        if self.reader.max_size() != max_size:
            self.checked_catalogue().write_rows([(QUOTA, {"max_size": max_size})])

    def restart_group(self, name: str | None) -> None:
        self.checked_catalogue().restart_group(name)

    def set_aside(
        self, name: str | None, new_name: str, successor: str | None, records: Mapping[str, bytes]
    ) -> None:
        self.checked_catalogue().set_aside(name, new_name, successor, records)

    def rename_groups(self, names: Sequence[tuple[str, str | None]]) -> None:
        self.checked_catalogue().rename_groups(names)

    def accept_record(self, path: str, *, copied: bool) -> None:
        self.catalogue.accept_record(path, copied=copied)

    def write_record(self, path: str, data: bytes) -> None:
        self.checked_catalogue().write_record(path, data)

    def use_parity(self) -> None:
        self.with_parity = True
        self.main.use_parity()

    def expose(self) -> None:
        self.catalogue.expose()

    def flush(self, *, final: bool = False) -> None:
        if final:
            self.close_stretches()
        self.checked_catalogue().flush(final=final)

    def unlock(self) -> None:
        self.close_stretches()
        self.catalogue.unlock()
        self.main.unlock()
        self.reader.is_written = False


class StretchedGroupWriter(GroupWriter):
    """Writes one group's rows. A subclass chooses the stretch for each frame."""

    reader: StretchedGroup

    def __init__(self, archive: StretchedWriter, name: str | None) -> None:
        self.archive, self.reader = archive, archive.reader.group(name)
        archive._groups.add(self)
        self._base: BaseTable | None = None

    @property
    def _listed(self) -> PackedGroupWriter:
        return self.archive.checked_catalogue().writer_of(self.reader.listed)

    def _last_row(self, kind: str) -> Row:
        rows = self.archive.reader.catalogue.index.last(f"{kind}/{self.reader.listed.number}", 1)
        return rows[0] if rows else {}

    def write_rules(self, rules: Row) -> None:
        if rules != self.reader.rules():
            with self._listed.commit(NOTE_MEMBER) as commit:
                commit.rows.append((f"{RULES}/{self.reader.listed.number}", rules))

    def first_table(self) -> Ref | None:
        """Return the table, in the archive's own file, that each of the stretches starts from."""
        with contextlib.suppress(DamageError), checked.parsing(self.archive.reader, "row", None):
            if row := self._last_row(FIRST):
                return pages.ref(row["table"], self.archive.main.reader.size())
            if len(self.reader) and not (first := self.reader.info(0)).may_move:
                table: Ref = first.location
                return table
        return None

    def write_first(self, frame: NewFrame, *, is_whole: bool) -> FrameInfo:
        """Write into the archive's own file the values that the group's stretches start from."""
        main, parent = self.archive.main, frame.base
        owner = self.reader.name, self.reader.key
        writer = main.group(places.inner_group(*owner) if is_whole else places.new_name())
        previous = parent.location if parent and not parent.may_move else None
        info = writer.write_after(
            previous, replace(frame, is_the_last=True, store_models=False), None
        )
        self._base = writer.base
        main.flush(final=True)
        return info

    def base_for(self, frame: NewFrame) -> BaseTable | None:
        """Put the table of a frame's base where all later stretches have it, and return it."""
        if frame.base_model is None:
            return None
        writer = self.archive.main.group(None)
        writer.base = self._base
        writer.prepare_base(frame)
        self._base = writer.base
        return self._base

    def add(self, info: FrameInfo, frame: NewFrame, first: Ref | None = None) -> None:
        """List a new frame, in the place of any that had its label."""
        listed, group = self._listed, self.reader.listed
        with listed.commit(NOTE_MEMBER) as commit:
            if frame.store_models:
                described = tuple(
                    replace(one, frozen={}, training=None) for one in frame.snapshot.models
                )
                group.models.write(commit, described, True)
            if first:
                commit.rows.append((f"{FIRST}/{group.number}", {"table": list(first)}))
            commit.rows.append(listed.row_of(info, group.serial_of(info.label)))

    def change(self, moved: Mapping[int, FrameInfo], dropped: Collection[int]) -> None:
        """Say in one step where frames are now, and which are gone. Both go by serial."""
        with (listed := self._listed).commit(NOTE_MEMBER) as commit:
            commit.rows += [listed.row_of(info, serial) for serial, info in moved.items()]
            for name, row in listed.rows_to_drop(sorted(dropped)):
                infos = listed.reader.with_dropped(row["position"], row["position"] + row[COUNT])
                commit.rows.append((name, row | {"ids": [info.id for info in infos]}))

    def held_bytes(self) -> int:
        return self.archive.held_bytes()

    def write_results(
        self, position: int, metrics: Mapping[str, float], metadata: Mapping[str, Any]
    ) -> None:
        self._listed.write_results(position, metrics, metadata)

    def write_dropped(self, infos: Sequence[FrameInfo]) -> None:
        self._listed.write_dropped(infos)

    def write_model(self, part: ModelPart) -> None:
        self._listed.write_model(part)

    def write_tag(self, name: str, position: int) -> None:
        self._listed.write_tag(name, position)

    def write_logs(self, blocks: Sequence[Block]) -> None:
        self._listed.write_logs(blocks)

    def write_progress(self, counts: Counts) -> None:
        self._listed.write_progress(counts)
