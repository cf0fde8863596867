"""The room that all of an archive's files take."""

import contextlib

from trajstore._base import text
from trajstore._formats import opening
from trajstore._formats.sharded import places as part_places
from trajstore._formats.stretches import places
from trajstore._history.state_files import names
from trajstore._storage import files, objects, segments
from trajstore._storage.location import Location
from trajstore.errors import MissingFileError, StorageError


def of_file(location: Location) -> int:
    with contextlib.closing(files.open_first(location)) as first:
        return first.size()


def of_all_files(location: Location) -> int:
    """Add up an archive's own file, its state files, and the folders that go by its name."""
    own = of_file(location)
    if not objects.at(location).can_list(names.START):
        with contextlib.closing(opening.open_for_reading(location, warn=False)) as archive:
            return archive.size()
    # Files that an earlier archive of this name has left are not its own.
    store, archive_id = objects.at(location), opening.id_at(location) or ""
    states = [f"{one}/" for one in store.starting_with(names.START, folders=True)]
    states += store.starting_with(names.START)
    own += sum(store.size_of_folder(one) for one in states if names.archive_mark(archive_id) in one)
    own += sum(places.Folder(location, archive_id).sizes().values())
    if segments.finished_name(location) != location:  # that folder has the old archive's too
        with contextlib.closing(files.open_source(location)) as whole:
            return own + whole.size()
    parts = f"{part_places.SUFFIX}/{part_places.of_archive(archive_id)}"
    return own + sum(store.size_of_folder(f"{one}/") for one in (segments.FOLDER, parts))


def by_kind(location: Location) -> dict[str, dict[str, int]]:
    """Count an archive's state files and its ranks' parts, each with their bytes."""
    store = objects.at(location)
    states: list[int] = []
    parts: list[int] = []
    if store.can_list(names.START):
        archive_id = opening.id_at(location) or ""
        for one in store.starting_with(names.START):
            if names.archive_mark(archive_id) in one:
                with contextlib.suppress(StorageError):  # a live writer has just replaced it
                    own = of_file(location.with_suffix(one))
                    folders = (f"{one}{end}/" for end in (segments.FOLDER, part_places.SUFFIX))
                    states.append(own + sum(map(store.size_of_folder, folders)))
        folder = f"{part_places.SUFFIX}/{part_places.of_archive(archive_id)}/"
        with contextlib.suppress(MissingFileError):
            parts += store.sizes(folder).values()
    found = {"state file": states, "part file": parts}
    return {kind: {"count": len(sizes), "bytes": sum(sizes)} for kind, sizes in found.items()}


def in_words(used: int, max_size: int) -> str:
    return f"{text.size(used)} of {text.size(max_size)} used ({used / max_size:.0%})"


def of_quota(location: Location, max_size: int | None) -> str:
    """Say how much of an archive's quota is used, or nothing if it has none."""
    return in_words(of_all_files(location), max_size) if max_size else ""
