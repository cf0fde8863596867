"""Appending to a packed archive: each call is one commit."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trajstore._base import limits
from trajstore._base.fields import Counts
from trajstore._base.types import FrameInfo, ModelPart, NewFrame, Snapshot
from trajstore._formats import log_blocks
from trajstore._formats.log_blocks import Block
from trajstore._formats.packed import frame_rows, group_list, supplements
from trajstore._formats.packed.archive import PackedArchive, Shared
from trajstore._formats.packed.frames import base_tables
from trajstore._formats.packed.frames.base_tables import BaseTable
from trajstore._formats.packed.frames.choices import Earlier
from trajstore._formats.packed.frames.encoder import FrameEncoder
from trajstore._formats.packed.frames.equal_tensors import EqualTensors
from trajstore._formats.packed.frames.outline import Outline
from trajstore._formats.packed.frames.tables import BASE_MODELS, Table
from trajstore._formats.packed.group import OtherFiles, PackedGroup
from trajstore._formats.packed.group_list import Entry
from trajstore._formats.packed.log.appender import NOTE_MEMBER, Appender
from trajstore._formats.packed.log.commit_writer import Commit
from trajstore._formats.packed.log.index import GROUPS, LOGS, TAGS, NewRow
from trajstore._formats.packed.log.mending import MendingSource
from trajstore._formats.packed.log.pages import Ref
from trajstore._formats.protocol import ArchiveWriter, GroupWriter, Joiner
from trajstore._storage.protocol import Appendable
from trajstore.errors import DamageError

# Of the latest groups, so many are searched for equal tensors. Each costs a few reads, once a run.
_MOST_GROUPS = 32
FRAME_MEMBER = "trajstore/g#/frames/{}/tensors.u8.uni"


class PackedWriter(ArchiveWriter):
    reader: PackedArchive

    def __init__(
        self,
        file: Appendable,
        shared: Shared,
        joiner: Joiner | None = None,
        others: OtherFiles | None = None,
    ) -> None:
        self.reader = PackedArchive(MendingSource(file), shared, joiner=joiner, others=others)
        self._file, self._appender = file, Appender(file, self.reader.log, self.reader.index)

    def write_rows(self, rows: Iterable[NewRow], *, paged: bool = False) -> None:
        """Add rows in one commit. With `paged`, they go into pages, and out of memory, at once."""
        with self._appender.commit(NOTE_MEMBER, root=paged) as commit:
            commit.rows.extend(rows)

    def close(self) -> None:
        """Close the file, and nothing that its reader shares with others."""
        self._file.close()

    def use_parity(self) -> None:
        self._appender.with_parity = True

    def notice(self) -> str | None:
        return self._file.notice

    def group(self, name: str | None) -> "PackedGroupWriter":
        return self.writer_of(self.reader.group(name))

    def writer_of(self, group: PackedGroup) -> "PackedGroupWriter":
        return PackedGroupWriter(self.reader, group, self._appender)

    def restart_group(self, name: str | None) -> None:
        if (group := self.group(name)).reader.number is not None:
            group.start()

    def set_aside(
        self, name: str | None, new_name: str, successor: str | None, records: Mapping[str, bytes]
    ) -> None:
        index = self.reader.index
        first = index.count(GROUPS)
        entries = [group_list.find(index, name)._replace(name=new_name)]
        # A row's position is a key that no group has had.
        if successor is None:
            entries.append(Entry(name, first + 1, first + 1))
        else:
            entries.append(group_list.find(index, successor)._replace(name=name))
            entries.append(Entry(successor, None, first + 2))
        with self._appender.commit(NOTE_MEMBER) as commit:
            for path, data in records.items():
                self.reader.files.write(commit, path, data)
            for position, entry in enumerate(entries, first):
                commit.rows.append((GROUPS, group_list.as_row(entry, position)))

    def rename_groups(self, names: Sequence[tuple[str, str | None]]) -> None:
        index, entries = self.reader.index, []
        first = index.count(GROUPS)
        for old, new in names:
            entries += [] if new is None else [group_list.find(index, old)._replace(name=new)]
            entries.append(Entry(old, None, first + len(entries)))
        with self._appender.commit(NOTE_MEMBER) as commit:
            for position, entry in enumerate(entries, first):
                commit.rows.append((GROUPS, group_list.as_row(entry, position)))

    def accept_record(self, path: str, *, copied: bool) -> None:
        if not copied:
            self.reader.files.accept(path)

    def write_record(self, path: str, data: bytes) -> None:
        with self._appender.commit(NOTE_MEMBER) as commit:
            self.reader.files.write(commit, path, data)

    def expose(self) -> None:
        if self.reader.features.segmented:
            with contextlib.suppress(Exception):  # the next flush reports it
                self.flush()

    def flush(self, *, final: bool = False) -> None:
        self._appender.flush(final=final)

    def unlock(self) -> None:
        self._file.unlock()


class PackedGroupWriter(GroupWriter):
    reader: PackedGroup

    def __init__(self, archive: PackedArchive, group: PackedGroup, appender: Appender) -> None:
        self._archive, self._appender, self.reader = archive, appender, group
        self._outline: Outline | None = None  # of the last frame
        self._written: tuple[Ref | None, object] = None, None  # its table, and its tolerances
        self.base: BaseTable | None = None  # the last that a frame stood on
        self._alike: set[str | None] = set()  # the groups that had tensors of the last frame

    @contextlib.contextmanager
    def commit(self, member: str) -> Iterator[Commit]:
        if self.reader.number is None:
            self.start()
        with self._appender.commit(member.replace("#", str(self.reader.number))) as commit:
            yield commit

    def start(self) -> None:
        """Start the group anew: give its name a new number, and so an empty history."""
        number = self._archive.index.count(GROUPS)
        try:
            with self._appender.commit(NOTE_MEMBER) as commit:
                entry = Entry(self.reader.name, number, self.reader.key)
                commit.rows.append((GROUPS, group_list.as_row(entry, number)))
        finally:
            if self._archive.index.count(GROUPS) > number:  # also if only the sync after it failed
                self.reader.bind(number)

    def _encoder(self, earlier: Earlier, frame: NewFrame) -> FrameEncoder:
        if not self._outline or self._outline.schema != frame.snapshot.schema:
            self._outline = Outline(frame.snapshot.schema)
        tables, decoder = self._archive.tables, self.reader.decoder
        return FrameEncoder(tables, decoder, earlier, frame, self._outline)

    def prepare_base(self, frame: NewFrame) -> None:
        archive, choice, schema = self._archive, frame.base_model, frame.snapshot.schema
        if choice and not (self.base and (self.base.choice, self.base.schema) == (choice, schema)):
            self.base = base_tables.prepare(
                choice, schema, archive.tables, archive.index, self._appender
            )

    def _earlier(self, previous: Ref | None, frame: NewFrame, is_checked: bool) -> Earlier:
        archive, choice, schema = self._archive, frame.base_model, frame.snapshot.schema
        self.prepare_base(frame)
        is_own = previous is not None and previous == self._written[0]
        is_as_before = is_own and self._written[1] == (frame.tolerance, frame.scales)
        is_new = not (is_own and self._outline and self._outline.schema.tensors == schema.tensors)
        equal = None
        if (is_new or self._alike) and archive.index.count(GROUPS) > (
            self.reader.number is not None
        ):
            equal = EqualTensors(archive.tables, self._frames_of_others(frame, is_new))
        base = self.base if choice else None
        return Earlier(previous, is_own or is_checked, is_as_before, base, equal)

    def _frames_of_others(
        self, frame: NewFrame, is_new: bool
    ) -> Iterator[tuple[str | None, Table]]:
        """Yield the tables in which other groups are likely to have a frame's tensors.

        Those are of the same label and, for new tensors, where the groups begin and end.
        """
        archive, parent = self._archive, frame.info.fields.parent
        labels = [frame.info.label, *([parent.label] if parent else [])]
        with contextlib.suppress(DamageError):
            names = group_list.latest_names(archive.index, _MOST_GROUPS) if is_new else self._alike
            for group in map(archive.group, names):
                if group.number != self.reader.number and len(group):
                    ends = (0, len(group) - 1) if is_new else ()
                    named = (at for at in map(group.labelled, labels) if at is not None)
                    for at in sorted({*named, *ends}):
                        yield group.name, archive.tables.table(group.info(at).location)

    def _write_table(self, encoder: FrameEncoder, commit: Commit, head: dict[str, Any]) -> Ref:
        return encoder.write_table(commit, head, self._archive.index.count(BASE_MODELS) > 0)

    def held_bytes(self) -> int:
        return self.reader.decoder.recent.size()

    def write_frame(self, frame: NewFrame, superseding: int | None) -> None:
        group = self.reader
        before = group.info(len(group) - 1) if len(group) else frame.base
        serial = None if superseding is None else group.serial_at(superseding)
        if serial is None and group.dropped_count():
            serial = group.serial_of(frame.info.label)
        self.write_after(before.location if before else None, frame, serial)

    def write_after(
        self, previous: Ref | None, frame: NewFrame, serial: int | None, is_checked: bool = False
    ) -> FrameInfo:
        """Write a frame as a difference from any other, perhaps in the place of an earlier one.

        If `previous` `is_checked`, its tensors are not decoded just to see that they can be.
        """
        info, snapshot, group = frame.info, frame.snapshot, self.reader
        earlier = self._earlier(previous, frame, is_checked)
        encoder, self._written = self._encoder(earlier, frame), (None, None)
        with self.commit(FRAME_MEMBER) as commit:
            head: dict[str, Any] = {"id": info.id, "label": info.label, "group": group.number}
            head["group_name"] = group.name
            if group.key != group.name:
                head["group_key"] = group.key
            if frame.metadata:
                head["metadata"] = frame.metadata
            if snapshot.models:
                head["models"] = group.models.write(commit, snapshot.models, frame.store_models)
            encoder.write_values(commit)
            if encoder.has_error:
                # Each error is relative to the values that it was made on.
                first, second = info.tolerance or 0, frame.tolerance or 0
                head["tolerance"] = first + second + first * second
            table = self._write_table(encoder, commit, head)
            info = replace(
                info,
                digests=tuple(dict.fromkeys(encoder.digests())),
                tolerance=head.get("tolerance"),
                has_state=snapshot.schema.has_state,
                location=table,
            )
            commit.rows.append(self.row_of(info, serial))
        encoder.committed(table)
        self._written = table, (frame.tolerance, frame.scales)
        self._alike = set(sorted(earlier.equal.groups, key=str)[:4]) if earlier.equal else set()
        return info

    def row_of(self, info: FrameInfo, serial: int | None) -> NewRow:
        """Return the row that adds a frame, or that puts it in the place of the one at `serial`."""
        row, number = frame_rows.as_row(info), self.reader.number
        if serial is None:
            return f"frames/{number}", row
        return f"supplements/{number}", {"kind": "supersede", "position": serial, "frame": row}

    def rows_to_drop(self, serials: Sequence[int]) -> list[NewRow]:
        return [
            (f"supplements/{self.reader.number}", one) for one in supplements.drop_rows(serials)
        ]

    def write_dropped(self, infos: Sequence[FrameInfo]) -> None:
        first = self.reader.total()
        with self.commit(NOTE_MEMBER) as commit:
            commit.rows += [self.row_of(replace(one, is_dropped=True), None) for one in infos]
            commit.rows += self.rows_to_drop(range(first, first + len(infos)))

    def write_values(self, position: int, snapshot: Snapshot, max_memory: int | None) -> None:
        info = self.reader.info(position)
        frame = NewFrame(info, snapshot, {}, limits.KEYFRAME_INTERVAL)
        frame = replace(frame, max_memory=max_memory, is_the_last=True)
        encoder = self._encoder(Earlier(info.location), frame)
        with self.commit("trajstore/g#/frames/{}/supplement.u8.uni") as commit:
            encoder.write_values(commit)
            table = list(self._write_table(encoder, commit, {"id": info.id}))
            digest, _ = encoder.digests()
            flags = {"exact": digest in info.digests, "state": snapshot.schema.has_state}
            self._supplement(commit, "values", position, id=info.id, table=table, **flags)

    def write_results(
        self, position: int, metrics: Mapping[str, float], metadata: Mapping[str, Any]
    ) -> None:
        own = {"id": self.reader.info(position).id, "metrics": metrics, "metadata": metadata}
        with self.commit(NOTE_MEMBER) as commit:
            self._supplement(commit, "results", position, **own)

    def write_tag(self, name: str, position: int) -> None:
        with self.commit(NOTE_MEMBER) as commit:
            row = {"name": name, "position": self.reader.serial_at(position)}
            row["id"] = self.reader.info(position).id
            commit.rows.append((f"{TAGS}/{self.reader.number}", row))

    def _supplement(self, commit: Commit, kind: str, position: int, **rest: Any) -> None:
        row = {"kind": kind, "position": self.reader.serial_at(position), **rest}
        commit.rows.append((f"supplements/{self.reader.number}", row))

    def write_model(self, part: ModelPart) -> None:
        with self.commit(NOTE_MEMBER) as commit:
            self.reader.models.write(commit, (part,), True)

    def write_logs(self, blocks: Sequence[Block]) -> None:
        with self.commit(NOTE_MEMBER) as commit:
            name = f"{LOGS}/{self.reader.number}"
            commit.rows += [(name, row) for one in blocks for row in log_blocks.rows_of(one)]

    def write_progress(self, counts: Counts) -> None:
        with self.commit(NOTE_MEMBER) as commit:
            commit.rows.append((f"progress/{self.reader.number}", {"counts": counts._asdict()}))
