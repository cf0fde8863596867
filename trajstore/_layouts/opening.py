"""Opening a path in a mode: telling its layout, and creating or replacing it safely."""

import contextlib
import os

from trajstore._containers import file, tar
from trajstore._containers.file import LocalFile, Source
from trajstore._layouts.packed import commits
from trajstore._layouts.packed.archive import PackedArchive, empty_archive
from trajstore._layouts.protocol import Archive
from trajstore.errors import ExistingFileError, FormatError


def locate(name: str) -> str:
    """A path that still leads there after a change of directory."""
    return os.path.realpath(os.path.expanduser(name))


def open_for_reading(path: str, name: str) -> Archive:
    with contextlib.ExitStack() as undo:
        source = LocalFile(path, name)
        undo.callback(source.close)
        _require_archive(source)
        archive = PackedArchive(source)
        undo.pop_all()
    return archive


def open_for_writing(path: str, name: str, mode: str) -> Archive:
    """`mode` is "a", "w" or "x". Nothing is changed before the lock is held."""
    if mode == "x" and os.path.lexists(path):
        raise ExistingFileError(f"{name}: the file exists. Use mode 'a' to append, 'w' to replace.")
    with contextlib.ExitStack() as undo:
        locked = None if mode == "x" else file.lock_existing(path, name)
        if locked:
            undo.callback(locked.close)
        if locked and locked.size():
            _require_archive(locked)
            commits.read_header(locked)
        if not locked or not locked.size() or mode == "w":
            try:
                created = file.create(path, name, empty_archive(), replace=bool(locked))
            except ExistingFileError:
                if mode == "x" or not os.path.isfile(path):
                    raise
                return open_for_writing(path, name, mode)  # another writer was a moment faster
            undo.close()
            locked = created
            undo.callback(locked.close)
        # Reads have a descriptor of their own, which a forked child may keep.
        source = LocalFile(path, name)
        undo.callback(source.close)
        archive = PackedArchive(source, locked)
        undo.pop_all()
    return archive


def _require_archive(source: Source) -> None:
    head = source.read(0, 2 * tar.BLOCK)
    if not head:
        raise FormatError(f"{source.name}: expected an archive, but the file is empty.")
    if not commits.is_packed(head):
        raise FormatError(
            f"{source.name}: this is not a trajstore archive (it starts with {head[:8]!r}), and "
            "it was left untouched. Check the name."
        )
