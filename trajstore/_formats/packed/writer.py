"""Appending to a packed archive: each call is one commit."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trajstore._base import limits
from trajstore._base.fields import Counts
from trajstore._base.types import ModelPart, NewFrame, Snapshot
from trajstore._formats import frame_json
from trajstore._formats.packed import group_list
from trajstore._formats.packed.archive import PackedArchive, Shared
from trajstore._formats.packed.frames import base_tables
from trajstore._formats.packed.frames.base_tables import BaseTable
from trajstore._formats.packed.frames.choices import Earlier
from trajstore._formats.packed.frames.encoder import FrameEncoder
from trajstore._formats.packed.frames.equal_tensors import EqualTensors
from trajstore._formats.packed.frames.outline import Outline
from trajstore._formats.packed.frames.tables import BASE_MODELS, Table
from trajstore._formats.packed.group import PackedGroup
from trajstore._formats.packed.group_list import Entry
from trajstore._formats.packed.log.appender import NOTE_MEMBER, Appender
from trajstore._formats.packed.log.commit_writer import Commit
from trajstore._formats.packed.log.index import GROUPS, TAGS
from trajstore._formats.packed.log.mending import MendingSource
from trajstore._formats.packed.log.pages import Ref
from trajstore._formats.protocol import ArchiveWriter, GroupWriter, Joiner
from trajstore._storage.protocol import Appendable
from trajstore.errors import DamageError

# Of the latest groups, so many are searched for equal tensors. Each costs a few reads, once a run.
_MOST_GROUPS = 32


class PackedWriter(ArchiveWriter):
    reader: PackedArchive

    def __init__(self, file: Appendable, shared: Shared, joiner: Joiner | None = None) -> None:
        self.reader, self._file = PackedArchive(MendingSource(file), shared, joiner=joiner), file
        self._appender = Appender(file, self.reader.log, self.reader.index)

    def use_parity(self) -> None:
        self._appender.with_parity = True

    def notice(self) -> str | None:
        return self._file.notice

    def group(self, name: str | None) -> "PackedGroupWriter":
        return PackedGroupWriter(self.reader, name, self._appender)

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

    def __init__(self, archive: PackedArchive, name: str | None, appender: Appender) -> None:
        self._archive, self._appender, self.reader = archive, appender, archive.group(name)
        self._outline: Outline | None = None  # of the last frame
        self._written: tuple[Ref | None, object] = None, None  # its table, and its tolerances
        self._base: BaseTable | None = None
        self._alike: set[str | None] = set()  # the groups that had tensors of the last frame

    @contextlib.contextmanager
    def _commit(self, member: str) -> Iterator[Commit]:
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

    def _earlier(self, previous: Ref | None, frame: NewFrame) -> Earlier:
        archive, choice, schema = self._archive, frame.base_model, frame.snapshot.schema
        if choice and not (
            self._base and (self._base.choice, self._base.schema) == (choice, schema)
        ):
            self._base = base_tables.prepare(
                choice, schema, archive.tables, archive.index, self._appender
            )
        is_own = previous is not None and previous == self._written[0]
        is_as_before = is_own and self._written[1] == (frame.tolerance, frame.scales)
        is_new = not (is_own and self._outline and self._outline.schema.tensors == schema.tensors)
        equal = None
        if (is_new or self._alike) and archive.index.count(GROUPS) > (
            self.reader.number is not None
        ):
            equal = EqualTensors(archive.tables, self._frames_of_others(frame, is_new))
        return Earlier(previous, is_own, is_as_before, self._base if choice else None, equal)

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
        info, snapshot, group = frame.info, frame.snapshot, self.reader
        before = group.info(len(group) - 1) if len(group) else frame.base
        earlier = self._earlier(before.location if before else None, frame)
        encoder, self._written = self._encoder(earlier, frame), (None, None)
        with self._commit("trajstore/g#/frames/{}/tensors.u8.uni") as commit:
            head: dict[str, Any] = {"id": info.id, "label": info.label, "group": group.number}
            head["group_name"] = group.name
            if group.key != group.name:
                head["group_key"] = group.key
            row = frame_json.info_row(info)
            if frame.metadata:
                head["metadata"] = frame.metadata
            if snapshot.models:
                head["models"] = group.models.write(commit, snapshot.models, frame.store_models)
            encoder.write_values(commit)
            if encoder.has_error:
                # Each error is relative to the values that it was made on.
                first, second = info.tolerance or 0, frame.tolerance or 0
                row["tolerance"] = head["tolerance"] = first + second + first * second
            row["table"] = list(table := self._write_table(encoder, commit, head))
            row["digests"] = list(dict.fromkeys(encoder.digests()))
            if snapshot.schema.has_state:
                row["state"] = True
            if superseding is None:
                commit.rows.append((f"frames/{group.number}", row))
            else:
                self._supplement(commit, "supersede", superseding, frame=row)
        encoder.committed(table)
        self._written = table, (frame.tolerance, frame.scales)
        self._alike = set(sorted(earlier.equal.groups, key=str)[:4]) if earlier.equal else set()

    def write_values(self, position: int, snapshot: Snapshot, max_memory: int | None) -> None:
        info = self.reader.info(position)
        frame = NewFrame(info, snapshot, {}, limits.KEYFRAME_INTERVAL)
        frame = replace(frame, max_memory=max_memory, is_the_last=True)
        encoder = self._encoder(Earlier(info.location), frame)
        with self._commit("trajstore/g#/frames/{}/supplement.u8.uni") as commit:
            encoder.write_values(commit)
            table = list(self._write_table(encoder, commit, {"id": info.id}))
            digest, _ = encoder.digests()
            flags = {"exact": digest in info.digests, "state": snapshot.schema.has_state}
            self._supplement(commit, "values", position, id=info.id, table=table, **flags)

    def write_results(
        self, position: int, metrics: Mapping[str, float], metadata: Mapping[str, Any]
    ) -> None:
        own = {"id": self.reader.info(position).id, "metrics": metrics, "metadata": metadata}
        with self._commit(NOTE_MEMBER) as commit:
            self._supplement(commit, "results", position, **own)

    def write_tag(self, name: str, position: int) -> None:
        with self._commit(NOTE_MEMBER) as commit:
            row = {"name": name, "position": position, "id": self.reader.info(position).id}
            commit.rows.append((f"{TAGS}/{self.reader.number}", row))

    def _supplement(self, commit: Commit, kind: str, position: int, **rest: Any) -> None:
        row = {"kind": kind, "position": position, **rest}
        commit.rows.append((f"supplements/{self.reader.number}", row))

    def write_model(self, part: ModelPart) -> None:
        with self._commit(NOTE_MEMBER) as commit:
            self.reader.models.write(commit, (part,), True)

    def write_progress(self, counts: Counts) -> None:
        with self._commit(NOTE_MEMBER) as commit:
            commit.rows.append((f"progress/{self.reader.number}", {"counts": counts._asdict()}))
