"""Rebuilding the index's lists from the rows that are left in notes and in its pages.

A tag or a record is taken only if nothing lost can have replaced it. All that is left out is
reported as a loss.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from trajstore._formats import checked
from trajstore._formats.packed import group_list
from trajstore._formats.packed.frame_rows import STRETCH
from trajstore._formats.packed.frames.tables import Table
from trajstore._formats.packed.group_list import Entry
from trajstore._formats.packed.log import commits, pages
from trajstore._formats.packed.log.index import (
    FILES,
    GROUPS,
    LOGS,
    STRETCHES,
    TAGS,
    Index,
    NewRow,
    note_rows,
)
from trajstore._formats.packed.log.lists import Row
from trajstore._formats.packed.salvage.search import Hole, Traces, search
from trajstore._formats.packed.supplements import drop_rows
from trajstore._storage.protocol import Source
from trajstore.errors import DamageError

_MALFORMED = (LookupError, TypeError, ValueError, AttributeError)
_ROOTS_TRIED = 8


class Loss(NamedTuple):
    message: str
    group: str | None = None


class _Placed(NamedTuple):
    offset: int  # it was written at or after this
    row: Row
    certain: bool = True  # that no lost row of its list follows it


def rebuild_index(source: Source, advance: Callable[[int], None]) -> tuple[Index, list[Loss]]:
    log = commits.Log(source, b"")
    with contextlib.suppress(DamageError):
        log.archive_id = commits.read_header(source)  # a newer format is still refused
    traces = search(log, advance)
    if traces.chain:
        log.archive_id = log.last.archive_id
    rebuilt = _Rebuilder(log, traces)
    (index := Index(log)).add(rebuilt.rows())
    return index, list(dict.fromkeys(rebuilt.losses))


class _Rebuilder:
    def __init__(self, log: commits.Log, traces: Traces) -> None:
        self._log, self._traces = log, traces
        self.losses: list[Loss] = []
        self._noted: dict[str, list[_Placed]] = defaultdict(list)
        for offset, (name, row) in sorted(traces.rows, key=lambda one: one[0]):
            self._noted[name].append(_Placed(offset, row))
        self._root, self._paged = self._read_root() if traces.holes else (0, {})
        self._unexplained = {hole for hole in traces.holes if hole.end > self._root}

    def _read_root(self) -> tuple[int, dict[str, list[Row | None]]]:
        """Return the end of the commit with the newest readable root, and that root's lists."""
        roots = {
            # If its own commit's trailer is lost, it still covers no later one.
            one.index: one.end if one.index.offset >= one.start else one.index.end
            for one in reversed(self._traces.chain)
            if one.index.length
        }
        for where in list(roots)[:_ROOTS_TRIED]:
            with contextlib.suppress(DamageError):
                (index := Index(self._log)).read_root(where)
                return roots[where], index.what_is_left()
        return 0, {}

    def _list(self, name: str) -> list[_Placed]:
        paged, noted = self._paged.get(name, []), self._noted[name]
        before = [one for one in noted if one.offset < self._root]
        holes = [hole for hole in self._traces.holes if hole.end > self._root]
        if len(before) < len(paged):
            # The rows after the last damaged page are the newest that the root has.
            start = max((i + 1 for i, row in enumerate(paged) if row is None), default=0)
            known = {checked.dump(one.row) for one in before}
            more = [row for row in paged[:start] if row and checked.dump(row) not in known]
            before = sorted([*before, *(_Placed(_offset_of(r), r) for r in more)], key=_first)
            before = (before if start else []) + [
                _Placed(self._root, r) for r in paged[start:] if r
            ]
            if start:
                holes = self._traces.holes
                if len({checked.dump(one.row) for one in before}) < len(paged):
                    self._unexplained.update(holes)
        last_hole = max((hole.end for hole in holes if not hole.only_frames), default=0)
        rows = before + [one for one in noted if one.offset >= self._root]
        return [one._replace(certain=one.offset >= last_hole) for one in rows]

    def rows(self) -> Iterator[NewRow]:
        groups = self._groups()
        latest = {entry.name: number for number, entry in groups.items()}  # some were started anew
        labels = set()
        for new, (name, old) in enumerate(latest.items()):
            yield GROUPS, group_list.as_row(groups[old]._replace(number=new), new)
            for row in self._group(name, old, new):
                labels.add((old, row[1].get("label")))
                yield row
        yield from self._records()
        yield from ((STRETCHES, one.row) for one in self._list(STRETCHES))
        self._tell_the_rest({number: entry.name for number, entry in groups.items()}, labels)

    def _groups(self) -> dict[int, Entry]:
        """Return every group by its number, in the order in which they got their last names."""
        named: dict[int, Entry] = {}  # by the position of the row
        for one in self._list(GROUPS):
            with self._skipping():
                position = checked.natural(one.row["number"])
                named[position] = group_list.parse(one.row, position)
        used = {name.partition("/")[2] for name in (*self._noted, *self._paged)}
        used |= {str(table.head.get("group")) for table in self._traces.tables}
        numbers = {int(one) for one in used if one.isdecimal() and len(one) < 19}
        for number in numbers - {entry.number for entry in named.values()}:
            named |= self._entry_in_frames(number)
        self._tell_of_restarts(named, max((*numbers, *named), default=0))
        groups: dict[int, Entry] = {}
        for _, entry in sorted(named.items()):
            if entry.number is not None:
                groups.pop(entry.number, None)
                groups[entry.number] = entry
        keys = {entry.name: entry.key for entry in groups.values()}
        # A group that is started anew keeps its key. So one with another key was set aside.
        aside = {number for number, entry in groups.items() if entry.key != keys[entry.name]}
        for number in sorted((numbers - groups.keys()) | aside):
            name = f"recovered-{number}"
            groups[number] = Entry(name, number, groups[number].key if number in aside else name)
            self.losses.append(Loss("its name is lost", name))
        return groups

    def _entry_in_frames(self, number: int) -> dict[int, Entry]:
        """Return {number: entry} for a group, as its frames' tables give it.

        The result is empty if none of those tables can be read, or they are of format 1.
        """
        source = self._log.source
        found = [one.ref for one in self._traces.tables if one.head.get("group") == number]
        for where in (*found, *(one.row.get("table") for one in self._list(f"frames/{number}"))):
            with contextlib.suppress(DamageError, *_MALFORMED):
                head = Table(source, pages.ref(list(where or ()), source.size())).head
                row = {"name": head["group_name"], "key": head.get("group_key", head["group_name"])}
                return {number: group_list.parse(row, number)}
        return {}

    def _tell_of_restarts(self, named: dict[int, Entry], newest: int) -> None:
        """Report each named group that may have been started anew in the bytes that are lost."""
        holes = [hole.end for hole in self._traces.holes if not hole.only_frames]
        if not holes:
            return
        seen: dict[str, int] = defaultdict(int)  # by number: where it was last written to
        for kind, rows in self._noted.items():
            for one in rows:
                group = str(one.row.get("number")) if kind == GROUPS else kind.partition("/")[2]
                seen[group] = max(seen[group], one.offset)
        nameless = newest
        while nameless in named:
            nameless -= 1
        # Up to here, no group was started but those that are counted.
        counted = max((one.offset for one in self._noted[GROUPS]), default=0)
        if None not in self._paged.get(GROUPS, []):
            counted = max(counted, self._root)
        for name, at in {entry.name: at for at, entry in sorted(named.items())}.items():
            written = max(seen[str(at)], seen[str(named[at].number)])
            safe_until = max(written, counted if at > nameless else 0)
            if name is not None and named[at].number is not None and max(holes) > safe_until:
                message = (
                    "it was possibly restarted with mode 'w' in bytes that are lost. If so, the "
                    "frames saved under this name are those that the restart discarded"
                )
                self.losses.append(Loss(message, name))

    def _group(self, name: str | None, old: int, new: int) -> Iterator[NewRow]:
        supplements = self._list(f"supplements/{old}")
        in_order = self._frames(name, old, supplements)
        frames = {row["label"]: row for row in in_order}
        yield from ((f"frames/{new}", row) for row in frames.values())
        dropped = [at for at, row in enumerate(frames.values()) if "table" not in row]
        yield from ((f"supplements/{new}", row) for row in drop_rows(dropped))
        by_label = {label: position for position, label in enumerate(frames)}
        by_id: dict[Any, int] = {row["id"]: by_label[row["label"]] for row in in_order}
        tags = {}
        for one in (*supplements, *self._list(f"{TAGS}/{old}")):
            with self._skipping():
                if (kind := one.row.get("kind", "tag")) == "tag":
                    tags[checked.expect(one.row["name"], str)] = one, by_id.get(one.row["id"])
                elif kind in ("values", "results") and one.row["id"] in by_id:
                    yield f"supplements/{new}", {**one.row, "position": by_id[one.row["id"]]}
        for tag, (one, position) in tags.items():
            if position is None:
                self.losses.append(Loss(f"the tag {tag!r}, whose frame is lost", name))
            elif not one.certain:
                was = f"Before those bytes it stood for frame {list(frames)[position]!r}"
                self.losses.append(Loss(f"the tag {tag!r}, which lost bytes may move. {was}", name))
            else:
                yield f"{TAGS}/{new}", {"name": tag, "position": position}
        for kind in ("descriptions", "progress", LOGS):
            yield from ((f"{kind}/{new}", one.row) for one in self._list(f"{kind}/{old}"))

    def _frames(self, name: str | None, number: int, supplements: list[_Placed]) -> list[Row]:
        """Return the row of every frame that was ever written to a group, oldest first."""
        found: dict[str, Row] = {}
        listed = [one.row for one in self._list(f"frames/{number}")]
        changes = [one.row for one in supplements if one.row.get("kind") in ("supersede", "drop")]
        for change in (*({"frame": row} for row in listed), *changes):
            with self._skipping():
                # Rows that drop name their frames, since lost rows would put the serials off.
                for frame_id in change.get("ids", ()):
                    found.get(frame_id, {}).pop("table", None)
                if "frame" in change:
                    row = dict(change["frame"])
                    checked.natural(row.get("table", [0])[0])
                    checked.expect(row["label"], str)
                    found[checked.expect(row["id"], str)] = row
        for table in (one for one in self._traces.tables if one.head.get("group") == number):
            with self._skipping():
                own = {key: checked.expect(table.head[key], str) for key in ("id", "label")}
                if own["id"] not in found:
                    row = {**own, "time": None, "digests": [], "table": list(table.ref)}
                    found[own["id"]] = row | {
                        k: v for k, v in table.head.items() if k == "tolerance"
                    }
                    what = f"the metrics, time and step of frame {own['label']!r}"
                    self.losses.append(Loss(f"{what}, but not its weights", name))
        if any(STRETCH in row for row in found.values()):  # their offsets are in other files
            return list(found.values())
        # A dropped frame stays behind the frame that it was listed after.
        placed, offset = [], 0
        for row in found.values():
            placed.append(_Placed(offset := row["table"][0] if "table" in row else offset, row))
        return [one.row for one in sorted(placed, key=_first)]

    def _records(self) -> Iterator[NewRow]:
        for path, one in {str(one.row.get("path")): one for one in self._list(FILES)}.items():
            if one.certain:
                yield FILES, one.row
            else:
                with self._skipping():
                    start, length, _ = one.row["bytes"]
                    was = f"An earlier version is the {length} bytes at {start}"
                    self.losses.append(Loss(f"{path!r}, which lost bytes may replace. {was}"))

    def _tell_the_rest(self, names: dict[int, str | None], labels: set[Any]) -> None:
        for hole in sorted(self._unexplained):
            self.losses.append(Loss(_about(hole)))
        if self._traces.cut_at is not None:
            self.losses.append(Loss(f"all after byte {self._traces.cut_at}, where it is cut short"))
        for member in self._traces.passed_over:
            where = f"bytes {member.offset} to {member.end}"
            self.losses.append(Loss(f"any frames in {where}: a writer found them zeroed or torn"))
        for trailer in self._traces.set_aside:
            with contextlib.suppress(*_MALFORMED):
                for name, row in note_rows(self._log.source, trailer.note):
                    kind, _, number = name.partition("/")
                    if kind == "frames" and (int(number), row["label"]) not in labels:
                        how = f"To get it, recover a copy of the first {trailer.end} bytes"
                        message = f"frame {row['label']!r}, which a writer set aside. {how}"
                        self.losses.append(Loss(message, names.get(int(number))))

    @contextlib.contextmanager
    def _skipping(self) -> Iterator[None]:
        try:
            yield
        except _MALFORMED:
            self.losses.append(Loss("a malformed row of the index"))


def _first(one: _Placed) -> int:
    return one.offset


def _offset_of(row: Row) -> int:
    """Return the offset of the bytes that a row points to, in its own commit; 0 if it has none."""
    with contextlib.suppress(*_MALFORMED):
        own = row.get("frame", row)
        return checked.natural((own.get("table") or own.get("bytes") or own["page"])[0])
    return 0


def _about(hole: Hole) -> str:
    what = "frames" if hole.only_frames else "frames, tags or records"
    return (
        f"bytes {hole.start} to {hole.end} cannot be read. They may have added {what}, or "
        "superseded earlier frames"
    )
