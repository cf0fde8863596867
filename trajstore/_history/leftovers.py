"""Removing what killed writers and tools have left beside an archive."""

import contextlib

from trajstore._formats import opening
from trajstore._formats.stretches.places import Folder
from trajstore._history.state_files import names, replacing
from trajstore._storage import files, objects
from trajstore._storage.location import Location
from trajstore._storage.segments import UNFINISHED
from trajstore.errors import StorageError


def remove(location: Location, *, is_segmented: bool) -> None:
    """Clean up for a writer that has just got the archive. What fails is left to the next."""
    if UNFINISHED in location.file_name:
        return
    with contextlib.suppress(StorageError):
        replacing.finish(location)
        if location.is_url:
            objects.at(location).remove_broken_uploads()
            remove_unfinished_copy(location)
        if is_segmented:
            files.remove_empty_segment_folders(location)


def remove_unfinished_copy(location: Location) -> None:
    """Remove the copy that a tool was making, to put it in the archive's place in a bucket."""
    copy = location.with_suffix(UNFINISHED)
    with contextlib.suppress(StorageError):
        archive_id = opening.id_at(copy)
        if archive_id and archive_id != opening.id_at(location):
            Folder(copy, archive_id).remove_all()
        for file in (*(state.location for state in names.named_after(copy)), copy):
            files.remove(file)
        if archive_id:
            replacing.remove_segments_of_states(location, archive_id)
