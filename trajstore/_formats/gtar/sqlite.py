"""Reading gtar's SQLite container without ever writing to it."""

import contextlib
import os
import re
import shutil
import sqlite3
import threading
from pathlib import Path
from typing import Any

from trajstore._formats.gtar.members import Item, Members, checked
from trajstore._storage import scratch
from trajstore._storage.local import os_errors
from trajstore.errors import DamageError, FormatError

_LZ4_EXPANSION = 255


def _uri(path: Path) -> str:
    """Return a file URI for SQLite, which refuses a host: a Windows share's goes into the path."""
    return re.sub("^file://(?!/)", "file:////", path.as_uri())


class SqliteMembers(Members):
    def __init__(self, path: str, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._cleanup = contextlib.ExitStack()
        try:
            try:
                rows = self._connect(f"{_uri(Path(path))}?mode=ro")
            except sqlite3.OperationalError:
                if not os.path.exists(f"{path}-journal"):
                    raise
                self._database.close()
                rows = self._connect(self._copy_to_roll_back(path))
            self.items = [Item(str(path), int(size), level) for path, size, level in rows]
        except FormatError:
            raise
        except (sqlite3.Error, TypeError, ValueError) as error:
            raise DamageError(f"{name}: SQLite cannot read it: {error}.") from None

    def _copy_to_roll_back(self, path: str) -> str:
        """Copy a killed writer's database and journal, and return the copy's URI.

        Undoing its last transaction takes a write, which must not touch the original.
        """
        with os_errors(self._name, "copy it to roll back its journal"):
            folder = self._cleanup.enter_context(scratch.folder(self._name))
            for suffix in ("", "-journal"):
                shutil.copyfile(path + suffix, f"{folder}/copy{suffix}")
        return _uri(Path(folder, "copy"))

    def _connect(self, uri: str) -> list[Any]:
        self._database = database = sqlite3.connect(uri, uri=True, check_same_thread=False)
        database.execute("PRAGMA trusted_schema = OFF")
        # Tables only: a view could compute for ever.
        tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        if not {("file_list",), ("file_contents",)} <= set(tables):
            raise FormatError(
                f"{self._name}: this SQLite database is not an archive, and it was left untouched."
            )
        query = "SELECT path, uncompressed_size, compress_level FROM file_list ORDER BY rowid"
        return database.execute(query).fetchall()

    def read(self, item: Item) -> bytes:
        import lz4.block

        query = "SELECT contents FROM file_contents WHERE path = ? ORDER BY chunk_idx"
        data = b""
        try:
            with self._lock:
                chunks = self._database.execute(query, (item.name,)).fetchall()
            for (chunk,) in chunks:
                if len(data) >= item.size:  # left from a longer member of this name
                    break
                if item.where:
                    most = min(item.size - len(data), _LZ4_EXPANSION * len(chunk), 2**31 - 1)
                    chunk = lz4.block.decompress(chunk, uncompressed_size=most)
                data += chunk
        except (sqlite3.Error, lz4.block.LZ4BlockError, TypeError, ValueError) as error:
            raise DamageError(f"{self._name}: cannot read {item.name!r}: {error}.") from None
        return checked(self._name, item, data)

    def close(self) -> None:
        with contextlib.suppress(sqlite3.Error):
            self._database.close()
        self._cleanup.close()
