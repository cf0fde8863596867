"""The room that all of an archive's files take."""

import contextlib

from trajstore._base import text
from trajstore._formats import opening
from trajstore._formats.sharded import places as part_places
from trajstore._formats.stretches import places
from trajstore._history.state_files import names
from trajstore._storage import files, objects, segments
from trajstore._storage.location import Location


def of_file(location: Location) -> int:
    with contextlib.closing(files.open_first(location)) as first:
        return first.size()


def of_all_files(location: Location) -> int:
    """Add up an archive's own file, its state files, and the folders that go by its name."""
    own = of_file(location)
    if location.is_url and not objects.has_neighbours(location):
        return own
    store = objects.at(location)
    states = [f"{one}/" for one in store.starting_with(names.START, folders=True)]
    own += sum(map(store.size_of_folder, (*states, *store.starting_with(names.START))))
    if segments.finished_name(location) != location:  # those folders have the old archive's too
        with contextlib.closing(files.open_source(location)) as whole:
            folder = places.Folder(location, opening.id_at(location) or "")
            return own + whole.size() + sum(folder.sizes().values())
    folders = (segments.FOLDER, part_places.SUFFIX, places.SUFFIX)
    return own + sum(store.size_of_folder(f"{one}/") for one in folders)


def in_words(used: int, max_size: int) -> str:
    return f"{text.size(used)} of {text.size(max_size)} used ({used / max_size:.0%})"
