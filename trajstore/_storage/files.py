"""Operations on an archive's files that work alike in a folder and in a bucket."""

import contextlib
import os
from collections.abc import Callable, Iterator

from trajstore._storage import local, objects, scratch, segments
from trajstore._storage.leases import Lease
from trajstore._storage.local import LocalFile
from trajstore._storage.location import Location
from trajstore._storage.owned import OwnedFile
from trajstore._storage.protocol import Appendable, Source
from trajstore._storage.remote import HEAD_BYTES, RemoteFile
from trajstore._storage.segment_writer import PART_BYTES, SegmentWriter
from trajstore._storage.segments import MARK, ZEROS, Segments
from trajstore.errors import ExistingFileError, MissingFileError


def open_first(location: Location) -> Source:
    """Open the file itself, without the segments in which it may go on."""
    return RemoteFile(location) if location.is_url else LocalFile(location.address, location.name)


def open_source(location: Location, losses: list[str] | None = None) -> Source:
    """Open a file with its segments. Given `losses`, missing ones are noted there, not raised."""
    with contextlib.ExitStack() as undo:
        undo.callback((first := open_first(location)).close)
        goes_on = segments.may_go_on(first, location)
        whole = Segments(first, location, losses) if goes_on else first
        undo.pop_all()
    return whole


def exists(location: Location) -> bool:
    if location.is_url:
        return objects.at(location).get("", 0, 1) is not None
    return os.path.lexists(location.address)


def size(location: Location) -> int:
    with contextlib.closing(open_source(location)) as source:
        return source.size()


def is_segmented(location: Location) -> bool:
    if location.is_url or not os.path.isfile(location.address):
        return location.is_url
    with contextlib.closing(open_first(location)) as first:
        return segments.may_go_on(first, location)


def starting_with(location: Location, start: str) -> list[Location]:
    """List the files that have this one's name, followed by `start` and anything more."""
    suffixes = objects.at(location).starting_with(start)
    return [location.beside(location.file_name + suffix) for suffix in suffixes]


def neighbours(location: Location, containing: str = "") -> list[Location]:
    """List the files in the same folder, or those whose names contain a text."""
    names = objects.at(location).neighbours()
    return [location.beside(name) for name in names if containing in name]


def remove_abandoned(location: Location) -> None:
    """Remove the temporary files that killed processes left beside an archive or its segments."""
    if not location.is_url:
        scratch.remove_abandoned(location.address)
        for folder, _, _ in os.walk(segments.home_of(location).address):
            scratch.remove_abandoned(os.path.join(folder, ""))


def remove_stray_segments(
    location: Location, start: str, is_stray: Callable[[Location], bool]
) -> None:
    """Remove segments whose file is gone, which a kill between the two removals leaves behind.

    Only files whose names add `start` to this one's count, and `is_stray` is asked about each.
    """
    store = objects.at(location)
    for suffix in store.starting_with(start, folders=True):
        file = location.with_suffix(suffix.removesuffix(segments.FOLDER))
        if suffix.endswith(segments.FOLDER) and is_stray(file):
            store.remove_folder(suffix)


def take_lease(location: Location) -> Lease:
    return Lease(objects.at(segments.home_of(location), like=location), location)


def begin_segments(
    location: Location, head: bytes, *, replace: bool, like: Location | None = None
) -> None:
    """Make a new archive, whose first object is just its `head`."""
    objects.at(segments.folder_of(location, head), like or location).put(segments.NEWEST, b"0")
    _put_first(location, head[:HEAD_BYTES] + bytes(ZEROS) + MARK, replace, like)


def _put_first(location: Location, data: bytes, replace: bool, like: Location | None) -> None:
    store = objects.at(location, like)
    if not replace:
        if not store.create("", data):
            raise ExistingFileError(f"{location}: it exists. Choose another name.")
        return
    with replacing(location):
        store.put("", data)


def _may_have_segments(location: Location) -> bool:
    return location.is_url or os.path.isdir(segments.home_of(location).address)


@contextlib.contextmanager
def replacing(location: Location) -> Iterator[None]:
    """Surround the replacing of an archive, and then remove the old one's segments."""
    old = segments_folder_name(location)
    yield
    if old is not None and old != segments_folder_name(location):
        remove_segments(location, old)


def remove_segments(location: Location, folder_name: str) -> None:
    objects.at(segments.home_of(location)).remove_folder(f"/{folder_name}")


def remove(location: Location) -> None:
    """Remove a file with its segments."""
    if not _may_have_segments(location):
        local.discard(location.address)
        return
    store, finished = objects.at(location), segments.finished_name(location)
    if (head := store.get("", 0, HEAD_BYTES)) is None:
        return
    if finished == location:  # so that a reader finds it missing, and never damaged
        store.remove("")
    # A kill may have left an archive under both of its names.
    if objects.at(finished).get("", 0, HEAD_BYTES) != head:
        remove_segments(location, segments.folder_name(head))
    if finished != location:  # so that it leads a later writer to what a kill leaves
        store.remove("")


def segments_folder_name(location: Location) -> str | None:
    """Return the name of the folder that a file's segments have, if it may have any."""
    has_any = _may_have_segments(location) and not os.path.isdir(location.address)
    head = objects.at(location).get("", 0, HEAD_BYTES) if has_any else None
    return None if head is None else segments.folder_name(head)


def remove_empty_segment_folders(location: Location) -> None:
    """Remove what is left of archives whose writers were killed before their first object.

    A folder with segments in it stays: it may be all there is of an archive that was renamed.
    """
    home, own = objects.at(segments.home_of(location)), segments_folder_name(location)
    for folder in home.starting_with("/", folders=True):
        if folder != f"/{own}" and home.starting_with(f"{folder}/") == [folder + segments.NEWEST]:
            home.remove_folder(folder)


def publish(unfinished: Location, location: Location, *, replace: bool) -> None:
    """Give an unfinished archive in segments its final name."""
    store = objects.at(unfinished)
    if (first := store.get("")) is None:
        raise MissingFileError(f"{location}: it was deleted while it was being written.")
    _put_first(location, first, replace, like=unfinished)
    store.remove("")


def upload(file: Location, location: Location) -> None:
    """Copy a closed, local archive byte for byte into segments."""
    with contextlib.closing(open_first(file)) as source:
        begin_segments(location, source.read(0, HEAD_BYTES), replace=True, like=file)
        sink = SegmentWriter(Segments(open_first(location), location))
        for offset in range(HEAD_BYTES, source.size(), PART_BYTES):
            sink.finished(min(offset, source.size() - ZEROS))
            sink.write(offset, source.read(offset, PART_BYTES))
        sink.publish()
        sink.close()


def open_to_append(
    location: Location, head: bytes | None, like: Location, segmented: bool
) -> Appendable:
    """Open a file that the writer of the archive `like` alone writes. Given a `head`, create it."""
    if segmented:
        if head:
            begin_segments(location, head, replace=False, like=like)
        return SegmentWriter(Segments(open_first(location), location))
    path, name = location.address, location.name
    if head:
        return OwnedFile(path, local.create(path, name, [head], replace=False, like=like.address))
    return OwnedFile(path, local.LockedFile(path, name))
