"""A classic container that is read and written at once."""

import contextlib
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from trajstore._base.threads import off_the_main_thread
from trajstore._formats.gtar import containers, paths
from trajstore._formats.gtar.members import Item, Members
from trajstore._storage import local, permissions
from trajstore._storage.local import LockedFile
from trajstore.errors import StorageError

# Each name's members, numbered in the order of writing.
Versions = dict[str, list[tuple[int, Item]]]


class Store:
    """A classic container's members, read and written under one lock.

    That lock is never held on the main thread, where a signal's handler may wait for a write.
    """

    def __init__(self, kind: str, path: str, name: str, lock: LockedFile | None) -> None:
        self.kind, self.path, self.name, self.lock = kind, path, name, lock
        self._guard = threading.RLock()
        self._writer: containers.MemberWriter | None = None
        self._members: Members | None = None
        self._versions: Versions = {}

    def members(self) -> Members:
        return self._members or self._list()

    @off_the_main_thread
    def _list(self) -> Members:
        with self._guard:
            if self._members is None:
                self.flush()  # gtar's zip cannot be read while it is open
                members = containers.open_members(self.kind, self.path, self.name)
                versions = defaultdict(list)
                for number, item in enumerate(members.items):
                    versions[item.name].append((number, item))
                self._versions, self._members = dict(versions), members
            return self._members

    def versions(self) -> Versions:
        self.members()
        return self._versions

    @off_the_main_thread
    def read(self, name: str, before: float = float("inf")) -> bytes | None:
        """Read the last member of this name, among those numbered up to `before`; None if none."""
        with self._guard:
            found = [item for number, item in self.versions().get(name, ()) if number <= before]
            return self.members().read(found[-1]) if found else None

    def write(self, members: Sequence[tuple[str, bytes]]) -> None:
        self._check_owned()
        assert self.lock
        with self._guard:
            self.forget()
            self._writer = self._writer or containers.open_writer(self.kind, self.path, self.lock)
            self._writer.write(members)

    def flush(self) -> None:
        with self._guard:
            writer, self._writer = self._writer, None
            if writer:
                writer.close()
                self._check_owned()

    def _check_owned(self) -> None:
        if self.lock and not self.lock.is_at(self.path):
            raise StorageError(f"{self.name}: it was replaced, moved or deleted under its writer.")

    def forget(self) -> None:
        """List the members anew at the next read."""
        with self._guard:
            if self._members:
                self._members.close()
            self._members = None

    def rename(self, new_name: Callable[[str], str | None]) -> None:
        """Give each member the name that `new_name` returns for it, or drop it for None.

        Only a directory can drop one, so any other container is written anew and put in place.
        """
        with self._guard:
            names = {name: new_name(name) for name in self.versions()}
            if self.kind == containers.DIRECTORY:
                changed = {name: new for name, new in names.items() if new != name}
                # All copies come first, so that a kill loses nothing.
                for name, new in changed.items():
                    if new is not None:
                        with open(os.path.join(self.path, name), "rb") as file:
                            self.write([(new, file.read())])
                self.flush()
                for name in changed:
                    os.unlink(os.path.join(self.path, name))
            else:
                kept = ((new, self.read(name) or b"") for name, new in names.items() if new)
                old, self.lock = self.lock, create(self.kind, self.path, self.name, True, kept)
                assert old
                old.close()
            self.forget()


def create(
    kind: str, path: str, name: str, replace: bool, members: Iterable[tuple[str, bytes]] = ()
) -> LockedFile:
    """Create a container that appears whole or not at all, and return its lock."""
    with local.os_errors(name, "create it"), contextlib.ExitStack() as undo:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if kind == containers.DIRECTORY:
            os.makedirs(path, exist_ok=replace)
            return local.lock_directory(path, name)
        temporary, lock = local.locked_temporary(path, name, like=path, suffix=kind)
        undo.callback(lock.close)
        undo.callback(local.discard, temporary)
        with contextlib.closing(containers.open_writer(kind, temporary, lock)) as writer:
            writer.write([(paths.MARKER, b"A GETAR archive in keras_gtar's layout.\n")])
            writer.write(members)
        if not lock.is_at(temporary):  # gtar makes an empty SQLite file anew
            lock.close()
            lock = LockedFile(temporary, name)
            permissions.copy(path, temporary)
            undo.callback(lock.close)
        local.publish(temporary, path, replace=replace)
        undo.pop_all()
    return lock
