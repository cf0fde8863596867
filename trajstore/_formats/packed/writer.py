"""Appending to a packed archive: each call is one commit."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from trajstore._base import limits
from trajstore._base.fields import Counts
from trajstore._base.types import ModelPart, NewFrame, Snapshot
from trajstore._formats import frame_json
from trajstore._formats.packed import group_list
from trajstore._formats.packed.archive import PackedArchive
from trajstore._formats.packed.frames.encoder import FrameEncoder
from trajstore._formats.packed.frames.outline import Outline
from trajstore._formats.packed.group import PackedGroup
from trajstore._formats.packed.group_list import Entry
from trajstore._formats.packed.log.appender import NOTE_MEMBER, Appender
from trajstore._formats.packed.log.commit_writer import Commit
from trajstore._formats.packed.log.index import GROUPS, TAGS
from trajstore._formats.packed.log.mending import MendingSource
from trajstore._formats.packed.log.pages import Ref
from trajstore._formats.protocol import ArchiveWriter, GroupWriter, Joiner
from trajstore._storage.protocol import Appendable


class PackedWriter(ArchiveWriter):
    reader: PackedArchive

    def __init__(self, file: Appendable, joiner: Joiner | None = None) -> None:
        self.reader, self._file = PackedArchive(MendingSource(file), joiner=joiner), file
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

    def _encoder(self, base: Ref | None, frame: NewFrame) -> FrameEncoder:
        if not self._outline or self._outline.schema != frame.snapshot.schema:
            self._outline = Outline(frame.snapshot.schema)
        return FrameEncoder(self._archive.tables, self.reader.decoder, base, frame, self._outline)

    def write_frame(self, frame: NewFrame, superseding: int | None) -> None:
        info, snapshot, group = frame.info, frame.snapshot, self.reader
        before = group.info(len(group) - 1) if len(group) else frame.base
        base = before.location if before else None
        encoder = self._encoder(base, frame)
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
            row["table"] = list(table := encoder.write_table(commit, head))
            row["digests"] = list(dict.fromkeys(encoder.digests()))
            if snapshot.schema.has_state:
                row["state"] = True
            if superseding is None:
                commit.rows.append((f"frames/{group.number}", row))
            else:
                self._supplement(commit, "supersede", superseding, frame=row)
        encoder.committed(table)

    def write_values(self, position: int, snapshot: Snapshot) -> None:
        info = self.reader.info(position)
        frame = NewFrame(info, snapshot, {}, limits.KEYFRAME_INTERVAL)
        encoder = self._encoder(info.location, frame)
        with self._commit("trajstore/g#/frames/{}/supplement.u8.uni") as commit:
            encoder.write_values(commit)
            table = list(encoder.write_table(commit, {"id": info.id}))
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
