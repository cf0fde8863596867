"""From a name to the back end that serves it, and what is done alike in a folder and a bucket."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trajstore._storage import local, objects, scratch, segments, urls
from trajstore._storage.leases import Lease
from trajstore._storage.local import LocalFile
from trajstore._storage.protocol import Source
from trajstore._storage.remote import HEAD_BYTES, RemoteFile
from trajstore._storage.segment_writer import PART_BYTES, SegmentWriter
from trajstore._storage.segments import MARK, ZEROS, Segments
from trajstore.errors import ExistingFileError, MissingFileError


def locate(name: str, storage_options: Mapping[str, Any] | None = None) -> str:
    """A URL, or a path that still leads there after a change of directory."""
    return urls.parse(name, storage_options) or os.path.realpath(os.path.expanduser(name))


def open_first(path: str, name: str) -> Source:
    """Without any segments."""
    return RemoteFile(path) if isinstance(path, urls.Url) else LocalFile(path, name)


def open_source(path: str, name: str, losses: list[str] | None = None) -> Source:
    """`losses` is for salvage: see `Segments`."""
    with contextlib.ExitStack() as undo:
        undo.callback((first := open_first(path, name)).close)
        whole = Segments(first, path, losses) if segments.may_go_on(first, path) else first
        undo.pop_all()
    return whole


def exists(path: str, name: str) -> bool:
    is_url = isinstance(path, urls.Url)
    return objects.at(path, name).get("", 0, 1) is not None if is_url else os.path.lexists(path)


def size(path: str, name: str) -> int:
    with contextlib.closing(open_source(path, name)) as source:
        return source.size()


def is_segmented(path: str, name: str) -> bool:
    if isinstance(path, urls.Url) or not os.path.isfile(path):
        return isinstance(path, urls.Url)
    with contextlib.closing(LocalFile(path, name)) as first:
        return segments.may_go_on(first, path)


def starting_with(path: str, start: str) -> list[str]:
    """The files whose names add something that starts so."""
    return [urls.with_suffix(path, one) for one in objects.at(path, path).starting_with(start)]


def neighbours(path: str) -> list[str]:
    """List the paths of all files in the folder that `path` is in."""
    return [urls.beside(path, name) for name in objects.at(path, path).neighbours()]


def remove_abandoned(path: str) -> None:
    """Remove the temporary files that killed processes left beside an archive or its segments."""
    if not isinstance(path, urls.Url):
        scratch.remove_abandoned(path)
        for folder, _, _ in os.walk(segments.home_of(path)):
            scratch.remove_abandoned(os.path.join(folder, ""))


def remove_stray_segments(path: str, start: str, is_stray: Callable[[str], bool]) -> None:
    """Remove the segments of files that are gone, as a kill may come between the two.

    Only files whose names add `start` to the path count, and `is_stray` is asked about each.
    """
    store = objects.at(path, path)
    for suffix in store.starting_with(start, folders=True):
        file = urls.with_suffix(path, suffix.removesuffix(segments.FOLDER))
        if suffix.endswith(segments.FOLDER) and is_stray(file):
            store.remove_folder(suffix)


def take_lease(path: str, name: str) -> Lease:
    return Lease(objects.at(segments.home_of(path), name, like=path), name)


def begin_segments(
    path: str, name: str, head: bytes, *, replace: bool, like: str | None = None
) -> None:
    """Make a new archive, whose first object is just its `head`."""
    objects.at(segments.folder_of(path, head), name, like or path).put(segments.NEWEST, b"0")
    _put_first(path, name, head[:HEAD_BYTES] + bytes(ZEROS) + MARK, replace, like)


def _put_first(path: str, name: str, data: bytes, replace: bool, like: str | None) -> None:
    store = objects.at(path, name, like)
    if not replace:
        if not store.create("", data):
            raise ExistingFileError(f"{name}: it exists. Choose another name.")
        return
    with replacing(path):
        store.put("", data)


@contextlib.contextmanager
def replacing(path: str) -> Iterator[None]:
    """Afterwards the segments of the archive that was there are removed."""
    store, has_any = objects.at(path, path), isinstance(path, urls.Url)
    has_any = has_any or (os.path.isfile(path) and os.path.isdir(segments.home_of(path)))
    old = store.get("", 0, HEAD_BYTES) if has_any else None
    yield
    if old is not None and (os.path.isdir(path) or old != store.get("", 0, HEAD_BYTES)):
        _remove_segments(path, old)


def _remove_segments(path: str, head: bytes) -> None:
    objects.at(segments.folder_of(path, head), path).remove_folder("")


def remove(path: str) -> None:
    """With its segments."""
    if not isinstance(path, urls.Url) and not os.path.isdir(segments.home_of(path)):
        local.discard(path)
        return
    head = objects.at(path, path).get("", 0, HEAD_BYTES)
    objects.at(path, path).remove("")
    final = segments.finished_name(path)
    # A kill may have left an archive under both of its names.
    if head is not None and objects.at(final, path).get("", 0, HEAD_BYTES) != head:
        _remove_segments(path, head)


def publish(unfinished: str, path: str, name: str, *, replace: bool) -> None:
    """Give an archive in segments its name."""
    store = objects.at(unfinished, name)
    if (first := store.get("")) is None:
        raise MissingFileError(f"{name}: it was deleted while it was being written.")
    _put_first(path, name, first, replace, like=unfinished)
    store.remove("")


def upload(file: str, path: str, name: str) -> None:
    """A closed archive, as it is."""
    with contextlib.closing(LocalFile(file, name)) as source:
        begin_segments(path, name, source.read(0, HEAD_BYTES), replace=True, like=file)
        sink = SegmentWriter(Segments(open_first(path, name), path), None, lambda: None)
        for offset in range(HEAD_BYTES, source.size(), PART_BYTES):
            sink.finished(min(offset, source.size() - ZEROS))
            sink.write(offset, source.read(offset, PART_BYTES))
        sink.publish()
        sink.close()
