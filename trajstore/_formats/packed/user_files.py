"""A user's own records in a packed archive."""

import re

from trajstore._base.paths import bad_path, stays_inside
from trajstore._formats import checked, tar
from trajstore._formats.packed.log import pages
from trajstore._formats.packed.log.commit_writer import Commit
from trajstore._formats.packed.log.commits import Log
from trajstore._formats.packed.log.index import FILES, Index
from trajstore.errors import UsageError

# Ours, and what would make keras_gtar see frames that are not there.
_RESERVED = re.compile(r"(trajstore|keras)(/|$)|.*/keras/(layer/|model\.json$|layer_classes\.pkl$)")


class UserFiles:
    def __init__(self, log: Log, index: Index) -> None:
        self._log = log
        self._index = index

    def _appended(self) -> dict[str, tar.Member]:
        """Return, by name, the members that another program appended after the last commit."""
        members = tar.members(self._log.source, self._log.last.end)
        return {one.name: one for one in members if one.regular and not one.ours}

    def paths(self) -> list[str]:
        with checked.parsing(self._log.source, "list of records", None):
            listed = [checked.expect(row["path"], str) for row in self._index.rows(FILES)]
        return list(dict.fromkeys([*listed, *self._appended()]))

    def read(self, path: str) -> bytes | None:
        source = self._log.source
        if member := self._appended().get(path):
            return source.read(member.offset, member.size)
        if (at := self._index.find(FILES, path)) is None:
            return None
        with checked.parsing(source, "list of records", None):
            row = checked.fields(self._index.rows(FILES, at, at + 1)[0])
            return pages.read_bytes(
                source, pages.ref(row["bytes"], source.size()), f"record {path!r}"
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

    def write(self, commit: Commit, path: str, data: bytes) -> None:
        plain = path.isascii() and len(path) <= tar.MAX_NAME
        plain = plain and stays_inside(path) and not _RESERVED.match(path)
        number = self._index.count(FILES) + len(commit.recent_rows(FILES, 0))
        member = path if plain else f"trajstore/records/{number}"
        commit.rows.append((FILES, {"path": path, "bytes": list(commit.member(member, data))}))
