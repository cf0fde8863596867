"""Opening a path in a mode: telling its format, and creating or replacing it safely."""

import contextlib
import errno
import os
from collections.abc import Callable, Collection, Iterator
from typing import Any

from trajstore._formats import tar
from trajstore._formats.base_models.finding import BaseFinder
from trajstore._formats.gtar import containers
from trajstore._formats.gtar import paths as gtar_paths
from trajstore._formats.gtar import refusals as gtar_refusals
from trajstore._formats.packed.archive import PackedArchive, Shared
from trajstore._formats.packed.frames.recent import Budget
from trajstore._formats.packed.log import commits
from trajstore._formats.packed.log.appender import empty_archive
from trajstore._formats.packed.log.mending import MendingSource
from trajstore._formats.packed.writer import PackedWriter
from trajstore._formats.protocol import GTAR, PACKED, ArchiveReader, ArchiveWriter, Features
from trajstore._formats.sharded import places
from trajstore._formats.sharded.parts import Parts
from trajstore._formats.stretches import places as stretch_places
from trajstore._formats.stretches.reading import StretchedArchive, has_stretches
from trajstore._storage import files, local, objects
from trajstore._storage.local import LockedFile
from trajstore._storage.location import Location
from trajstore._storage.owned import OwnedFile
from trajstore._storage.protocol import Appendable, Source
from trajstore._storage.segment_writer import SegmentWriter
from trajstore._storage.segments import UNFINISHED, Segments
from trajstore.errors import (
    DamageError,
    ExistingFileError,
    FormatError,
    MissingFileError,
    StorageError,
)

MakeWriter = Callable[[Appendable, Location], ArchiveWriter]


class NoArchiveError(FormatError):
    """The file is empty, or does not start like an archive."""


def features_by_name(location: Location) -> Features:
    """Return the features that a new archive of this name would have."""
    return GTAR if containers.by_name(location.name) else PACKED


def require_packed(features: Features, title: object, purpose: str) -> None:
    """Refuse keras_gtar's layout for a `purpose` that completes "it cannot ..."."""
    if not features.is_packed:
        raise gtar_refusals.cannot(title, purpose)


def is_packed(location: Location) -> bool:
    if os.path.isdir(location.address):
        return False
    with contextlib.closing(files.open_first(location)) as source:
        return _classic_kind(source) is None


def open_for_reading(
    location: Location, *, warn: bool = True, belongs_to: Location | None = None
) -> ArchiveReader:
    """Open an archive of any format.

    Without `warn`, nothing is said of damage that is mended or frames that are left out. A state
    file `belongs_to` an archive, beside which the parts of its ranks lie.
    """
    path, name = location.address, location.name
    if os.path.isdir(path):
        if not os.listdir(path):
            raise FormatError(f"{name}: expected an archive, but the directory is empty.")
        return _gtar().ClassicArchive(containers.DIRECTORY, path, name, warn=warn)
    with contextlib.ExitStack() as undo:
        source = files.open_source(location)
        undo.callback(source.close)
        if kind := _classic_kind(source):
            if location.is_url:
                raise gtar_refusals.not_at_a_url(name)
            return _gtar().ClassicArchive(kind, path, name, warn=warn)
        archive = PackedArchive(
            MendingSource(source, warn=warn),
            shared_by(location),
            warn=warn,
            joiner=(parts := parts_of(belongs_to or location, warn)),
        )
        whole = with_stretches(archive, location, parts, warn)
        undo.pop_all()
    return whole


def with_stretches(
    main: PackedArchive, location: Location, parts: Parts, warn: bool
) -> ArchiveReader:
    """Return the archive that a packed file is, or that it only begins."""
    if not has_stretches(main):
        return main
    return StretchedArchive.open(main, location, parts, warn)


def shared_by(location: Location, *, with_parts: bool = False) -> Shared:
    budget = Budget(location.max_memory, is_shared=with_parts)
    return Shared(BaseFinder(location, open_for_reading), budget)


def parts_of(location: Location, warn: bool = True) -> Parts:
    shared = shared_by(location, with_parts=True)

    def open_part(part: Location) -> ArchiveReader:
        """Open a rank's part without warning of a torn end; a frame that needs it reports it."""
        with contextlib.ExitStack() as undo:
            undo.callback((source := files.open_source(part)).close)
            archive = PackedArchive(MendingSource(source, warn=warn), shared, warn=False)
            undo.pop_all()
        return archive

    return Parts(location, open_part)


@contextlib.contextmanager
def replacing(location: Location) -> Iterator[None]:
    """Surround the replacing of an archive, and then remove the old one's parts and stretches."""
    has_folders = places.may_have_parts(location) or stretch_places.may_have_any(location)
    old = id_at(location) if has_folders else None
    yield
    if old and id_at(location) != old:
        places.remove(location, places.of_archive(old))
        stretch_places.Folder(location, old).remove_all()


def id_at(location: Location) -> str | None:
    """Return the id of the packed archive at `location`, or None if there is none."""
    if not (location.is_url or os.path.isfile(location.address)):
        return None
    with (
        contextlib.suppress(MissingFileError, DamageError, FormatError),
        contextlib.closing(files.open_first(location)) as first,
    ):
        if _classic_kind(first) is None:
            return commits.read_header(MendingSource(first, warn=False)).hex()
    return None


def id_in_header(location: Location) -> str | None:
    """Return the id in the first bytes of any file, without checking or mending them."""
    try:
        head = objects.at(location).get("", 0, 2 * tar.BLOCK) or b""
    except StorageError as error:
        if location.is_url and error.errno != errno.EACCES:
            raise
        return None
    return commits.id_in(head)


def packed_writer(file: Appendable, location: Location) -> PackedWriter:
    return PackedWriter(file, shared_by(location), parts_of(location))


def open_for_writing(
    location: Location,
    mode: str,
    *,
    segmented: bool = False,
    belongs_to: Location | None = None,
    make: MakeWriter = packed_writer,
) -> ArchiveWriter:
    """Lock and open an archive in mode "a", "w" or "x". Nothing changes before the lock is held.

    A state file or a rank's part `belongs_to` another archive. It gets that one's permissions, and
    that one's writer keeps others out. `make` is given the file if the archive is packed.
    """
    location.refuse_writing(is_archive=True)
    files.remove_abandoned(location)
    with replacing(location) if mode == "w" and not belongs_to else contextlib.nullcontext():
        if segmented or files.is_segmented(location):
            return _open_in_segments(location, mode, belongs_to, make)
        return _open_file(location, mode, belongs_to, make)


def _open_file(
    location: Location, mode: str, model: Location | None, make: MakeWriter
) -> ArchiveWriter:
    path, name, like = location.address, location.name, model.address if model else None
    if mode == "x" and os.path.lexists(path):
        raise _exists(name)
    with contextlib.ExitStack() as undo:
        is_folder = os.path.isdir(path)
        lock = local.lock_directory(path, name) if is_folder else local.lock_existing(path, name)
        if lock:
            undo.callback(lock.close)
        kind, keep = containers.by_name(name), False
        if lock and (is_folder or lock.size()):
            found = containers.DIRECTORY if is_folder else _classic_kind(lock)
            # Even a file that is to be replaced must be an archive, and of a format that we know.
            if found:
                _gtar().ClassicArchive(found, path, name).close()
            else:
                commits.read_header(MendingSource(lock, warn=False))
            if keep := mode == "a" or is_folder:
                kind = found
        if not keep:
            try:
                if kind:
                    lock = _gtar().create(kind, path, name, bool(lock))
                else:
                    lock = local.create(
                        path, name, [empty_archive()], replace=bool(lock), like=like
                    )
            except ExistingFileError:
                if mode == "x" or not os.path.exists(path):
                    raise
                # Another writer was a moment faster.
                return open_for_writing(location, mode, make=make)
            undo.close()
            undo.callback(lock.close)
        assert lock
        archive: ArchiveWriter
        if kind:
            archive = _gtar().open_locked(kind, path, lock, clear=is_folder and mode == "w")
        else:
            archive = make(OwnedFile(path, lock), location)
        undo.pop_all()
    return archive


def _exists(name: str) -> ExistingFileError:
    return ExistingFileError(f"{name}: the file exists. Use mode 'a' to append, 'w' to replace.")


def _open_in_segments(
    location: Location, mode: str, belongs_to: Location | None, make: MakeWriter
) -> ArchiveWriter:
    path, name = location.address, location.name
    only_ours = gtar_refusals.cannot(name, "be kept in segments")
    if containers.by_name(name) or os.path.isdir(path):
        raise only_ours
    with contextlib.ExitStack() as guards:
        if not location.is_url and (lock := local.lock_existing(path, name)):
            guards.callback(lock.close)
        needs_lease = not belongs_to and UNFINISHED not in path
        if needs_lease:
            guards.callback(files.take_lease(location).release)
        if is_there := files.exists(location):
            if mode == "x":
                raise _exists(name)
            with contextlib.closing(files.open_first(location)) as first:
                if _classic_kind(first):
                    raise only_ours
                commits.read_header(MendingSource(first, warn=False))
        if not is_there or mode == "w":
            files.begin_segments(location, empty_archive(), replace=is_there, like=belongs_to)
        stored = Segments(files.open_first(location), location)
        sink = SegmentWriter(stored, (held := contextlib.ExitStack()).close)
        archive = make(sink, location)
        held.push(guards.pop_all())
    return archive


def members_of_directory(files: Collection[str]) -> list[str]:
    """Pick from a folder's files those that make it an archive in keras_gtar's layout."""
    return gtar_paths.written_by_us(files)


def cut_back(path: str, size: int) -> None:
    """Truncate a packed archive to what it was at an earlier flush, when it had this size."""
    with contextlib.closing(LockedFile(path, path)) as locked:
        locked.write(size - len(tar.END_MARKER), tar.END_MARKER)
        locked.truncate(size)
        locked.sync()


def _gtar() -> Any:
    from trajstore._formats.gtar import archive  # most programs never meet one

    return archive


def _classic_kind(source: Source) -> str | None:
    """Return which classic container a file is, or None if it is packed. Raise if it is neither."""
    head = source.read(0, 2 * tar.BLOCK)
    if not head:
        raise NoArchiveError(f"{source.name}: expected an archive, but the file is empty.")
    if commits.is_packed(head):
        return None
    if kind := containers.by_content(head):
        return kind
    if commits.ends_like_an_archive(source):  # its start is damaged
        return None
    raise NoArchiveError(
        f"{source.name}: this is not a trajstore archive (it starts with {head[:8]!r}), and it was "
        "left untouched. If it is a checkpoint, 'trajstore import' makes an archive of it."
    )
