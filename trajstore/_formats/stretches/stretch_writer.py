"""Writing frames into one stretch: coded anew, or copied as they are from another."""

import contextlib
from dataclasses import replace
from typing import Any

import numpy as np

from trajstore._base.types import FrameInfo, NewFrame
from trajstore._formats.packed.frame_rows import InStretch
from trajstore._formats.packed.frames import tables
from trajstore._formats.packed.frames.base_tables import BaseTable
from trajstore._formats.packed.frames.tables import BASE_MODELS, Table, Tables
from trajstore._formats.packed.log import pages
from trajstore._formats.packed.log.appender import empty_archive
from trajstore._formats.packed.log.commit_writer import Commit
from trajstore._formats.packed.log.pages import Kind, Ref
from trajstore._formats.packed.writer import FRAME_MEMBER, PackedWriter
from trajstore._formats.protocol import FrameReader
from trajstore._formats.stretches.reading import StretchFiles
from trajstore._storage import files
from trajstore._storage.continued import Continued
from trajstore._storage.metering import Meter, Metered

# Frames leave this much of a quota free, so that the catalogue can always say what has become of
# them, and every open file can get its parity.
SPARED = 48 << 10
_WORTH_PARITY = 512 << 10


class StretchWriter:
    """A stretch that is open. To all the code below, it is the archive's own file, written on."""

    def __init__(
        self,
        stored: StretchFiles,
        meter: Meter,
        name: str,
        start: int,
        *,
        group: str | None,
        parity: bool,
    ) -> None:
        """Start a stretch whose frames go into this inner `group`, or with None open one."""
        self.name, self.start, folder, main = name, start, stored.folder, stored.main
        head = empty_archive() if group else None
        meter.take(2 * len(head or b""), SPARED)
        with contextlib.ExitStack() as undo:
            own = files.open_to_append(
                folder.file(name), head, folder.archive, main.features.segmented
            )
            undo.callback(own.close)
            self._file = Metered(own, meter, SPARED)
            self._archive = PackedWriter(Continued(main.source, start, self._file), stored.shared)
            undo.pop_all()
        if parity:
            self._archive.use_parity()
        self._group = self._archive.group(group or self._archive.reader.group_names()[-1])
        self._size_with_parity = self.size()
        self._copies: dict[tuple[str, Ref], Ref] = {}

    def size(self) -> int:
        return self._file.size()

    def held_bytes(self) -> int:
        return self._group.held_bytes()

    def write(
        self, frame: NewFrame, previous: Ref | None, base: BaseTable | None, is_checked: bool
    ) -> FrameInfo:
        """Code a frame as a difference from `previous`, and return it with its place."""
        if base and base.table.ref.offset < self.start:
            self._group.base = base
        # The catalogue has the models' descriptions.
        frame, before = replace(frame, store_models=False), self.size()
        info = self._group.write_after(previous, frame, None, is_checked)
        return self._placed(info, info.location, before)

    def _placed(self, info: FrameInfo, table: Ref, size_before: int) -> FrameInfo:
        place = InStretch(table, self.name, self.start, self.size() - size_before)
        return replace(info, location=place, may_move=True)

    def copy(self, info: FrameInfo, frame: FrameReader, source: Tables) -> FrameInfo:
        """Copy a frame's coded bytes, with those of the frames that it stands on.

        No value changes, and a frame with an error stays as small as it was.
        """
        before, known = self.size(), dict(self._copies)
        try:
            with self._group.commit(FRAME_MEMBER) as commit:
                inner = self._group.reader
                own: dict[str, Any] = {"group": inner.number, "group_name": inner.name}
                if models := frame.models():
                    own["models"] = self._group.reader.models.write(commit, models, False)
                table = self._copy_table(commit, source, info.location, info.location.table, own)
                commit.rows.append(self._group.row_of(replace(info, location=table), None))
        except BaseException:
            self._copies = known
            raise
        return self._placed(info, table, before)

    def _copy_table(
        self, commit: Commit, source: Tables, place: InStretch, where: Ref, own: dict[str, Any]
    ) -> Ref:
        if where.offset < place.start:  # every later stretch has these bytes at the same offset
            return where
        if not own and (place.name, where) in self._copies:
            return self._copies[place.name, where]
        table = source.table(where)
        head = {k: v for k, v in table.head.items() if k not in ("models", "group")} | own
        head["bases"] = [self._copy_table(commit, source, place, one, {}) for one in table.bases]
        if BASE_MODELS in head:
            head[BASE_MODELS] = [
                self._copy_table(commit, source, place, one, {}) for one in table.base_models
            ]
        if head.get("measured", 0) >= place.start:
            copied = self._copies.items()
            wanted = place.name, head["measured"]
            found = (new.offset for (name, old), new in copied if (name, old.offset) == wanted)
            head["measured"] = next(found, 0)
        if table.schema_ref.offset >= place.start:
            with pages.json_page(source.source, table.schema_ref, Kind.SCHEMA) as schema:
                head["schema"] = commit.shared_page(Kind.SCHEMA, schema)
        chunks, measured = _copy_chunks(commit, source, table), table.moments()
        page = tables.pack_table(
            head, table.records, chunks, np.zeros(0) if measured is None else measured
        )
        self._copies[place.name, where] = found_at = commit.add(page)
        return found_at

    def flush(self, *, final: bool) -> None:
        """Make its frames durable. A few small ones wait for their parity, unless it is `final`."""
        final = final or self.size() - self._size_with_parity >= _WORTH_PARITY
        self._file.spared = SPARED // 4
        try:
            self._archive.flush(final=final)
            self._size_with_parity = self.size() if final else self._size_with_parity
        finally:
            self._file.spared = SPARED

    def close(self) -> None:
        self._file.close()


def _copy_chunks(commit: Commit, source: Tables, table: Table) -> np.ndarray:
    old = (table.chunks[number] for number in range(table.chunk_count))
    new = (commit.add(pages.read_bytes(source.source, one, "chunk")) for one in old)
    return np.array(list(map(tuple, new)), tables.CHUNK)
