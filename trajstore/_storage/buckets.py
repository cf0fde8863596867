"""Objects in a store that fsspec reaches."""

import contextlib
import errno
import os
import re
from functools import partial
from typing import Any

from trajstore._base import optional, threads
from trajstore._storage import fences
from trajstore._storage.connections import Connection, has_neighbours
from trajstore._storage.location import Location
from trajstore._storage.protocol import TELLING_BYTES, Objects
from trajstore.errors import MissingFileError, StorageError

_UPLOAD = ".trajstore-upload-"
_OF_AN_UPLOAD = re.compile(rf"{re.escape(_UPLOAD)}[0-9a-f]{{16}}$")
_REMOVALS_AT_ONCE = 16


class InBucket(Connection, Objects):
    def __init__(self, location: Location, archive: Location | None = None) -> None:
        """Connect to the objects at a location. They belong to an `archive`, if one is given."""
        super().__init__(location, skips_cache=True)
        self._archive, self._is_conditional, self._is_listing_refused = archive, True, False
        self._last_upload: str | None = None  # which may have broken off
        self._writes_in_place = _writes_in_place(self._system)

    def _get(self, suffix: str, start: int = 0, stop: int = TELLING_BYTES) -> bytes | None:
        if not start:  # some packages tell from a cached listing whether it exists, and its size
            self._system.invalidate_cache()
        try:
            return bytes(self._system.cat_file(self._key + suffix, start=start, end=stop))
        except FileNotFoundError:
            return None

    def get(self, suffix: str, start: int = 0, stop: int = TELLING_BYTES) -> bytes | None:
        try:
            return self._patiently("read it", lambda: self._get(suffix, start, stop))
        except StorageError as error:
            if error.errno == errno.EACCES and self._is_merely_absent(suffix):
                return None
            raise

    def _is_merely_absent(self, suffix: str) -> bool:
        """Tell what a refusal means. Without the right to list, S3 refuses what is not there."""
        if self._archive is None:
            return False
        if (names := self._list(self._key + suffix)) is not None:
            return self._key + suffix not in names
        # Unless the credentials have run out, which this raises.
        InBucket(self._archive).get("", 0, 1)
        return True

    def _put(self, suffix: str, data: bytes, **options: str) -> None:
        system, key = self._system, self._key + suffix
        if not getattr(system, "async_impl", False):  # which may have real folders
            system.invalidate_cache()
            system.makedirs(system._parent(key), exist_ok=True)
        try:
            if self._writes_in_place:
                self._put_by_renaming(key, data, may_replace=not options)
            else:
                system.pipe_file(key, data, **options)
        except FileNotFoundError:
            raise ValueError("there is no such bucket") from None

    def _put_by_renaming(self, key: str, data: bytes, *, may_replace: bool) -> None:
        """Upload under another name first, so that nobody meets an object that is cut short."""
        system, upload = self._system, key + _UPLOAD + os.urandom(8).hex()
        with contextlib.ExitStack() as undo:
            undo.callback(self._discard, upload)
            system.pipe_file(upload, data)
            system.invalidate_cache()
            if not may_replace and system.exists(key):
                raise FileExistsError(key)
            try:
                system.mv(upload, key)
            except Exception:
                if not (may_replace and system.exists(key)):
                    raise
                system.pipe_file(key, data)  # not every store renames onto a name that is taken
            else:
                undo.pop_all()

    def _discard(self, key: str) -> None:
        with contextlib.suppress(Exception):  # then a later writer does
            self._system.rm_file(key)

    def put(self, suffix: str, data: bytes) -> None:
        fences.check(self._location, suffix)
        self._patiently("write to it", lambda: self._put(suffix, data))

    def create(self, suffix: str, data: bytes) -> bool:
        def attempt() -> bool:
            # Looking first serves a store that ignores the condition, and a reply that was lost.
            if (there := self._get(suffix)) is None:
                try:
                    self._last_upload = suffix
                    self._put(suffix, data, **{"mode": "create"} if self._is_conditional else {})
                    return True
                except Exception as error:  # each store has its own way to say that it is taken
                    if self._is_conditional and getattr(error, "errno", None) == errno.ENOSYS:
                        self._is_conditional = False
                        return attempt()
                    if (there := self._get(suffix)) is None:
                        raise
            length = len(there) if suffix == self._last_upload else TELLING_BYTES
            if there != data[:length]:
                return False
            if self._system.size(self._key + suffix) != len(data):  # our upload broke off
                self._put(suffix, data)
            return True

        fences.check(self._location, suffix)
        return self._patiently("write to it", attempt)

    def _names(self, start: str) -> list[str]:
        system, (folder, _, prefix) = self._system, start.rpartition("/")
        system.invalidate_cache()
        with contextlib.suppress(FileNotFoundError):
            if prefix and {"s3", "gs"} & {*system.protocol}:  # the rest of the bucket may be large
                return list(system.find(folder, prefix=prefix))
            found = system.ls(folder, detail=True)
            return [one["name"].rstrip("/") + "/" * (one["type"] != "file") for one in found]
        return []

    def _list(self, start: str) -> list[str] | None:
        """Return the keys that begin with `start`, and maybe others in the same folder.

        Return None if the store cannot be listed, or not with these rights.
        """
        if self._is_listing_refused or not has_neighbours(self._location):
            return None
        try:
            return self._patiently("list it", lambda: self._names(start))
        except StorageError as error:
            if error.errno != errno.EACCES:
                raise
        self._is_listing_refused = True
        return None

    def can_list(self, start: str) -> bool:
        return self._list(self._key + start) is not None

    def neighbours(self) -> list[str]:
        keys = self._list(f"{self._key.rpartition('/')[0]}/") or ()
        return [key.rpartition("/")[2] for key in keys if key[-1] != "/"]

    def starting_with(self, start: str, *, folders: bool = False) -> list[str]:
        names = self._list(whole := self._key + start) or ()
        steps = (one[len(whole) :].partition("/") for one in names if one.startswith(whole))
        return sorted({start + step for step, slash, _ in steps if bool(slash) == folders})

    def _find(self, suffix: str, **options: bool) -> dict[str, Any]:
        def find() -> Any:
            self._system.invalidate_cache()
            return self._system.find(self._key + suffix, detail=True, **options)

        return dict(self._patiently("list it", find))

    def sizes(self, suffix: str) -> dict[str, int]:
        return {key[len(self._key) :]: one["size"] for key, one in self._find(suffix).items()}

    def _remove(self, key: str) -> None:
        # Not `rm`, which takes a name with brackets for a pattern.
        with contextlib.suppress(MissingFileError):
            self._patiently("delete from it", lambda: self._system.rm_file(key))

    def remove(self, suffix: str) -> None:
        fences.check(self._location, suffix)
        if not self._writes_in_place or self.get(suffix, 0, 1) is not None:  # FTP would raise
            self._remove(self._key + suffix)

    def remove_folder(self, suffix: str) -> None:
        fences.check(self._location, suffix)
        try:
            found = self._find(suffix, withdirs=self._writes_in_place)
        except MissingFileError:
            return
        files = [key for key, one in found.items() if one["type"] == "file"]
        threads.map_waiting(self._remove, files, _REMOVALS_AT_ONCE if self.is_parallel else 1)
        if found and self._writes_in_place:
            top = self._key + suffix
            # The folder above goes too, unless more is in it.
            for folder in (*sorted({top, *found} - {*files}, reverse=True), top.rpartition("/")[0]):
                with contextlib.suppress(StorageError):
                    self._patiently("delete from it", partial(self._system.rmdir, folder))

    def remove_broken_uploads(self) -> None:
        if not self._writes_in_place:
            return
        suffixes = self.starting_with(".")
        for folder in filter(fences.is_of_the_archive, self.starting_with(".", folders=True)):
            suffixes += self.sizes(folder)
        for suffix in filter(_OF_AN_UPLOAD.search, suffixes):
            if fences.is_of_the_archive(_OF_AN_UPLOAD.sub("", suffix)):
                self.remove(suffix)


def _writes_in_place(system: Any) -> bool:
    """Whether a store shows a file while it is written, as SFTP, FTP, SMB and HDFS do.

    Those are the ones with a way of their own to rename, which object stores lack.
    """
    generic = optional.load("fsspec", "a URL").AbstractFileSystem.mv
    return not getattr(system, "async_impl", False) and type(system).mv is not generic
