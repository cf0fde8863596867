"""A user's own records in a packed archive."""

import re
import threading

from trajstore._base.paths import bad_path, stays_inside
from trajstore._formats import checked, tar
from trajstore._formats.packed.log import pages
from trajstore._formats.packed.log.appender import FILES, NOTE_MEMBER, Appender, foreign_members
from trajstore._formats.packed.log.commits import Log
from trajstore._formats.packed.log.index import Index
from trajstore._formats.packed.log.pages import Ref
from trajstore.errors import UsageError

# Ours, and what would make keras_gtar see frames that are not there.
_RESERVED = re.compile(r"(trajstore|keras)(/|$)|.*/keras/(layer/|model\.json$|layer_classes\.pkl$)")


class UserFiles:
    def __init__(self, log: Log, index: Index) -> None:
        self._log = log
        self._index = index
        self._lock = threading.Lock()
        self._known: dict[str, Ref] = {}
        self._rows_read = 0

    def _listed(self) -> dict[str, Ref]:
        source = self._log.source
        with self._lock, checked.parsing(source, "list of records", None):
            for row in map(checked.fields, self._index.rows(FILES, self._rows_read)):
                self._known[checked.expect(row["path"], str)] = pages.ref(
                    row["bytes"], source.size()
                )
                self._rows_read += 1
        return self._known

    def _appended(self) -> dict[str, tar.Member]:
        return {one.name: one for one in foreign_members(self._log) if one.regular}

    def paths(self) -> list[str]:
        return list({**self._listed(), **self._appended()})

    def read(self, path: str) -> bytes | None:
        if member := self._appended().get(path):
            return self._log.source.read(member.offset, member.size)
        where = self._listed().get(path)
        return (
            None if where is None else pages.read_bytes(self._log.source, where, f"record {path!r}")
        )

    def accept(self, path: str) -> None:
        name = self._log.source.name
        if not stays_inside(path):
            raise bad_path(name, path)
        if _RESERVED.match(path):
            raise UsageError(
                f"{name}: {path!r} is one of trajstore's own paths. Keep your records outside "
                "'keras/' and 'trajstore/'."
            )

    def write(self, appender: Appender, path: str, data: bytes) -> None:
        with appender.commit(NOTE_MEMBER) as commit:
            plain = path.isascii() and len(path) <= tar.MAX_NAME
            plain = plain and stays_inside(path) and not _RESERVED.match(path)
            member = path if plain else f"trajstore/records/{self._index.count(FILES)}"
            commit.rows.append((FILES, {"path": path, "bytes": list(commit.member(member, data))}))
