"""Removing the files beside an archive that is replaced, even if a kill comes in between.

A note beside the archive says which id is going and which is coming. Whoever finds the note looks
which of the two the archive has, and removes the state files and the stretches of the other.
"""

import contextlib
import json
from collections.abc import Callable, Iterator

from trajstore._formats import opening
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
    if not (old_files or new_id or (old_id and places.may_have_any(location))):
        yield
        return
    note = {"old": old_id, "new": new_id, "spared": [f.name for f in old_files if is_spared(f)]}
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


def _carry_out(location: Location, old: str | None, new: str | None, spared: list[str]) -> None:
    present_id = opening.id_at(location)
    was_replaced = present_id != old and files.exists(location)
    for gone_id in (old if was_replaced else None, new if new != present_id else None):
        if gone_id:
            for file in Owners(location, gone_id, names.with_id(location, gone_id)).ours():
                if file.name not in spared:
                    files.remove(file.location)
            places.Folder(location, gone_id).remove_all()
    objects.at(location).remove(_NOTE)
