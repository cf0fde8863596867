"""Writing a new catalogue, which says in few bytes what an index has come to say in many."""

import contextlib
from collections.abc import Iterator

from trajstore._base.types import ModelPart
from trajstore._formats.packed import frame_rows, supplements
from trajstore._formats.packed.archive import PackedArchive
from trajstore._formats.packed.group import PackedGroup
from trajstore._formats.packed.log.appender import empty_archive
from trajstore._formats.packed.log.index import GROUPS, LOGS, TAGS, NewRow
from trajstore._formats.packed.writer import PackedWriter
from trajstore._formats.stretches import places
from trajstore._formats.stretches.reading import QUOTA, RULES, StretchedArchive, named
from trajstore._storage import files
from trajstore._storage.metering import Meter, Metered

FIRST, COMPACT = "first", "compact"
_ROWS_AT_ONCE = 4096
_SPARED = 4096  # for the file that names the catalogue, and its successor


def open_catalogue(
    archive: StretchedArchive, meter: Meter, name: str, *, is_new: bool
) -> PackedWriter:
    stored, head = archive.stored, empty_archive() if is_new else None
    meter.take(2 * len(head or b""), _SPARED)
    location, is_segmented = stored.folder.file(name), archive.features.segmented
    with contextlib.ExitStack() as undo:
        file = files.open_to_append(location, head, stored.folder.archive, is_segmented)
        undo.callback(file.close)
        named(file, archive.name)
        writer = PackedWriter(Metered(file, meter, _SPARED), stored.shared, archive.joiner, stored)
        undo.pop_all()
    writer.use_parity()
    return writer


def write_anew(
    archive: StretchedArchive, meter: Meter, old: PackedArchive
) -> tuple[str, PackedWriter]:
    """Write a catalogue with all that `old` says, put it in force, and return it with its name."""
    name, folder = places.CATALOGUE + places.new_name(), archive.stored.folder
    with contextlib.ExitStack() as undo:
        undo.callback(folder.remove, name)
        new = open_catalogue(archive, meter, name, is_new=True)
        undo.callback(new.close)
        waiting: list[NewRow] = []
        for row in _rows(old):
            waiting.append(row)
            if len(waiting) == _ROWS_AT_ONCE:
                new.write_rows(waiting, paged=True)
                waiting = []
        new.write_rows(waiting, paged=True)
        for group in old.group_names():
            for description in old.group(group).descriptions():
                new.group(group).write_model(ModelPart("", description, {}, None))
        for path in old.record_paths(own=False):
            new.write_record(path, old.read_record(path) or b"")
        new.write_rows([(COMPACT, {"size": new.reader.size()})])
        new.flush(final=True)
        undo.pop_all()
    # If this fails, either catalogue may be in force. Both stay, and the writer finds out which.
    folder.switch_to(name)
    return name, new


def _rows(old: PackedArchive) -> Iterator[NewRow]:
    index = old.index
    yield from ((GROUPS, row) for row in index.rows(GROUPS))
    yield from ((QUOTA, row) for row in index.last(QUOTA, 1))
    for group in map(old.group, old.group_names()):
        yield from _rows_of_frames(old, group)
        for name, position in group.tags().items():
            row = {"name": name, "position": group.serial_at(position)}
            yield f"{TAGS}/{group.number}", row | {"id": group.info(position).id}
        name = f"{LOGS}/{group.number}"
        yield from ((name, row) for row in index.rows(name))
        for kind in ("progress", FIRST, RULES):
            name = f"{kind}/{group.number}"
            yield from ((name, row) for row in index.last(name, 1))


def _rows_of_frames(old: PackedArchive, group: PackedGroup) -> Iterator[NewRow]:
    total, serials = group.total(), group.serials()
    for start in range(0, total, _ROWS_AT_ONCE):
        for info in group.with_dropped(start, min(start + _ROWS_AT_ONCE, total)):
            yield f"frames/{group.number}", frame_rows.as_row(info)
    name = f"supplements/{group.number}"
    for before, after in zip((-1, *serials), (*serials, total), strict=True):
        yield from ((name, row) for row in supplements.drop_rows(range(before + 1, after)))
    kept = {info.id: info for info in group.infos()}
    for row in old.index.rows(name):
        if frame := kept.get(row.get("id", "")):
            has_values = row["kind"] == "values" and not frame.may_move
            if has_values or (row["kind"] == "results" and row["metadata"]):
                yield name, row | ({} if has_values else {"metrics": {}})
