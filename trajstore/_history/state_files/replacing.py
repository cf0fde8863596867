"""Removing the files beside an archive that is replaced, even if a kill comes in between.

A note beside the archive says which id is going and which is coming. Whoever finds the note looks
which of the two the archive has, and removes all files of the other.
"""

import contextlib
import json
from collections.abc import Callable, Iterator

from trajstore._formats import opening
from trajstore._formats.sharded import places as part_places
from trajstore._formats.stretches import places
from trajstore._history.state_files import names
from trajstore._history.state_files.names import StateFile
from trajstore._history.state_files.owners import Owners
from trajstore._storage import files, objects
from trajstore._storage.location import Location
from trajstore.errors import StorageError

_NOTE = f"{names.START}replacing.trajstore"
_NOTE_BYTES = 1 << 20


@contextlib.contextmanager
def replacing(
    location: Location,
    new_id: str | None = None,
    is_spared: Callable[[StateFile], bool] = lambda file: False,
) -> Iterator[None]:
    """Surround the replacing of an archive, then remove the state files of the one that is gone.

    `new_id` is given if the new archive's state files or stretches are put in place before it is.
    """
    location.refuse_writing(is_archive=True)
    finish(location)
    old_id = opening.id_at(location)
    old_files = names.with_id(location, old_id) if old_id else []
    folder = files.segments_folder_name(location) if old_id else None
    has_folders = places.may_have_any(location) or part_places.may_have_parts(location)
    if not (old_files or new_id or folder or (old_id and has_folders)):
        yield
        return
    note = {"old": old_id, "new": new_id, "spared": [f.name for f in old_files if is_spared(f)]}
    note["segments"] = folder
    with contextlib.suppress(StorageError):  # replacing may be what makes room on a full disk
        objects.at(location, like=location).put(_NOTE, json.dumps(note).encode())
    try:
        yield
    finally:
        with contextlib.suppress(StorageError):  # the note stays, for the next writer
            _carry_out(location, **note)  # type: ignore[arg-type]


def finish(location: Location) -> None:
    """Do what a process that was killed while it replaced this archive has left undone."""
    if (stored := objects.at(location).get(_NOTE, 0, _NOTE_BYTES)) is not None:
        with contextlib.suppress(ValueError, TypeError):  # it is not our note
            _carry_out(location, **json.loads(stored))


def _carry_out(
    location: Location,
    old: str | None,
    new: str | None,
    spared: list[str],
    segments: str | None = None,
) -> None:
    present_id = opening.id_at(location)
    was_replaced = present_id != old and files.exists(location)
    for gone_id in (old if was_replaced else None, new if new != present_id else None):
        if gone_id:
            for file in Owners(location, gone_id, names.with_id(location, gone_id)).ours():
                if file.name not in spared:
                    files.remove(file.location)
            remove_segments_of_states(location, gone_id)
            places.Folder(location, gone_id).remove_all()
    if was_replaced and old:
        part_places.remove(location, part_places.of_archive(old))
        if segments and segments.isalnum() and segments != files.segments_folder_name(location):
            files.remove_segments(location, segments)
    objects.at(location).remove(_NOTE)


def remove_segments_of_states(location: Location, archive_id: str) -> None:
    """Remove the segments of an archive's state files that a kill has left without those."""

    def is_stray(file: Location) -> bool:
        state = names.parse(file)
        is_its_own = state is not None and state.archive_mark == names.archive_mark(archive_id)
        return is_its_own and not files.exists(file)

    files.remove_stray_segments(location, names.START, is_stray)
