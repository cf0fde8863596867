"""The index's list of groups: which frames each name stands for."""

from typing import Any, NamedTuple

from trajstore._base.fields import GroupKey
from trajstore._formats import checked
from trajstore._formats.packed.log.index import GROUPS, Index
from trajstore._formats.packed.log.lists import Row

# In a row that gives a name to a group that exists: that group's number, or null for none.
STANDS_FOR = "!group"


class Entry(NamedTuple):
    name: str | None
    number: int | None  # None while the name stands for no group
    key: GroupKey


def parse(row: Row, position: int) -> Entry:
    rest = dict(row)
    number = rest.pop(STANDS_FOR, position)
    name = checked.fields(rest)["name"]
    return Entry(
        name if name is None else checked.expect(name, str),
        number if number is None else checked.natural(number, position),
        parse_key(rest.get("key", name)),
    )


def parse_key(key: Any) -> GroupKey:
    return key if isinstance(key, str | None) else checked.natural(key)


def as_row(entry: Entry, position: int) -> Row:
    row: Row = {"name": entry.name, "number": position}
    if entry.number != position:
        row[STANDS_FOR] = entry.number
    return row if entry.key == entry.name else row | {"key": entry.key}


def find(index: Index, name: str | None) -> Entry:
    if (at := index.find(GROUPS, name)) is None:
        return Entry(name, None, name)
    with checked.parsing(index.log.source, "list of groups", None):
        return parse(index.rows(GROUPS, at, at + 1)[0], at)


def names(index: Index) -> list[str | None]:
    """List the names that stand for a group, in the order in which they were first given."""
    with checked.parsing(index.log.source, "list of groups", None):
        entries = [parse(row, at) for at, row in enumerate(index.rows(GROUPS))]
    latest = {entry.name: entry for entry in entries}
    return [name for name, entry in latest.items() if entry.number is not None]


def latest_names(index: Index, most: int) -> list[str | None]:
    """List the names in the last so many rows, some of which may stand for no group."""
    with checked.parsing(index.log.source, "list of groups", None):
        first = max(index.count(GROUPS) - most, 0)
        rows = enumerate(index.rows(GROUPS, first), first)
        return list(dict.fromkeys(parse(row, at).name for at, row in rows))
