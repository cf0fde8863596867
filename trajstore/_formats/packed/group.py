"""One history in a packed archive: its rows in the index."""

import contextlib
import copy
import functools
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from typing import Any

from trajstore._base.fields import Counts, GroupKey
from trajstore._base.types import Description, FrameInfo
from trajstore._formats import checked, frame_json
from trajstore._formats.checked import Fault
from trajstore._formats.packed import group_list
from trajstore._formats.packed.frames import damage
from trajstore._formats.packed.frames.decoder import Decoder
from trajstore._formats.packed.frames.models import ModelStore
from trajstore._formats.packed.frames.plans import lineage
from trajstore._formats.packed.frames.reader import PackedFrame
from trajstore._formats.packed.frames.tables import Tables
from trajstore._formats.packed.log import pages
from trajstore._formats.packed.log.index import TAGS, Index
from trajstore._formats.packed.log.pages import Ref
from trajstore._formats.protocol import FrameReader, GroupReader, Joiner
from trajstore.errors import DamageError, StorageError


@dataclass
class _Supplements:
    """The changes to a group's frames that its first `count` supplement rows make.

    The object is replaced whole, so readers need no lock.
    """

    count: int = 0
    superseded: dict[int, FrameInfo] = field(default_factory=dict)
    values: dict[str, tuple[Ref, ...]] = field(default_factory=dict)  # by a frame's id
    amended: dict[str, dict[str, Any]] = field(default_factory=dict)
    tags: dict[str, int] = field(default_factory=dict)  # format 1 kept them here
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)  # added later, by id
    metadata: dict[str, dict[str, Any]] = field(default_factory=dict)

    def add(self, row: dict[str, Any], last: int, size: int) -> None:
        position = checked.natural(row["position"], last)
        if row["kind"] == "supersede":
            self.superseded[position] = parse_info(row["frame"], size)
        elif row["kind"] == "values":
            frame = row["id"]
            self.values[frame] = (*self.values.get(frame, ()), pages.ref(row["table"], size))
            changes: dict[str, Any] = {"tolerance": None} if row.get("exact") else {}
            changes |= {"has_state": True} if row.get("state") else {}
            self.amended[frame] = self.amended.get(frame, {}) | changes
        elif row["kind"] == "results":
            frame, numbers = row["id"], {k: float(v) for k, v in row["metrics"].items()}
            self.metrics[frame] = self.metrics.get(frame, {}) | numbers
            notes = checked.json_value(checked.expect(row["metadata"], dict))
            self.metadata[frame] = self.metadata.get(frame, {}) | notes
        elif row["kind"] == "tag":
            self.tags[checked.expect(row["name"], str)] = position

    def amend(self, info: FrameInfo) -> FrameInfo:
        if info.id in self.metrics:
            info = replace(info, metrics={**info.metrics, **self.metrics[info.id]})
        return replace(info, **self.amended[info.id]) if info.id in self.amended else info


class PackedGroup(GroupReader):
    def __init__(
        self, name: str | None, index: Index, tables: Tables, joiner: Joiner | None
    ) -> None:
        self.name, self._joiner = name, joiner
        self._index = index
        self._tables = tables
        self._source = tables.source
        self.decoder = Decoder(tables)
        self._opened_schema: Ref | None = None
        self._known = _Supplements()
        _, number, self._key = group_list.find(index, name)
        self.bind(number)

    @property
    def key(self) -> GroupKey:
        return self._key

    def bind(self, number: int | None) -> None:
        self.number = number
        self._frames, self._supplements = f"frames/{number}", f"supplements/{number}"
        self._tags = f"{TAGS}/{number}"
        self.models = ModelStore(self._source, self._index, number or 0, self.name is not None)

    def __len__(self) -> int:
        return self._index.count(self._frames)

    def infos(self, start: int = 0, stop: int | None = None) -> list[FrameInfo]:
        known, rows = self._supplemented(), self._index.rows(self._frames, start, stop)
        size = self._source.size()
        with checked.parsing(self._source, "index row", None):
            infos = [
                known.superseded.get(position) or parse_info(row, size)
                for position, row in enumerate(rows, start)
            ]
        return list(map(known.amend, infos)) if known.count else infos

    def _supplemented(self) -> _Supplements:
        if (known := self._known).count < self._index.count(self._supplements):
            rows = self._index.rows(self._supplements, known.count)
            known = _Supplements(*map(copy.copy, vars(known).values()))
            size, last = self._source.size(), len(self) - 1
            with checked.parsing(self._source, "supplement", None):
                for row in rows:
                    known.add(checked.fields(row), last, size)
            known.count += len(rows)
            self._known = known
        return known

    def labelled(self, label: str) -> int | None:
        return self._index.find(self._frames, label)

    def tagged(self, name: str) -> int | None:
        if (at := self._index.find(self._tags, name)) is None:
            return self._supplemented().tags.get(name)
        return self._tags_in(at, at + 1).get(name)

    def tags(self) -> dict[str, int]:
        return self._supplemented().tags | self._tags_in(0, None)

    def _tags_in(self, start: int, stop: int | None) -> dict[str, int]:
        rows = self._index.rows(self._tags, start, stop)
        with checked.parsing(self._source, "tag", None):
            return {
                checked.expect(row["name"], str): checked.natural(row["position"], len(self) - 1)
                for row in map(checked.fields, rows)
            }

    def amendments(self) -> int:
        return self._index.count(self._supplements)

    def stored_bytes(self, info: FrameInfo) -> int:
        refs = (info.location, *self._supplemented().values.get(info.id, ()))
        return sum(one.length + self._tables.table(one).chunks.total_length() for one in refs)

    def progress(self) -> Counts:
        with checked.parsing(self._source, "index row", None):
            rows = self._index.last(f"progress/{self.number}", 1)
            return frame_json.parse_counts(checked.fields(rows[0])["counts"] if rows else {})

    def descriptions(self) -> list[Description]:
        return self.models.descriptions()

    def open(self, info: FrameInfo, *, explain: bool = True) -> FrameReader:
        added = (known := self._supplemented()).values.get(info.id, ())
        report = functools.partial(self._explain, info) if explain else _as_it_is
        try:
            own = [self._tables.table(at) for at in (info.location, *added)]
            contents = PackedFrame(self._tables, self.decoder, self.models, own, report)
        except Fault as fault:
            raise report(fault) from None
        if notes := known.metadata.get(info.id):
            contents.metadata = {**contents.metadata, **notes}
        if own[0].schema_ref != self._opened_schema:
            self._opened_schema = own[0].schema_ref
            self.decoder.recent.keep_only({lineage(spec) for spec in contents.schema.tensors})
        return self._joiner.join(contents, info) if self._joiner else contents

    def _explain(self, info: FrameInfo, fault: Fault) -> DamageError:
        if self._source.is_stale():
            raise StorageError(f"{self._source.name}: it was replaced. Call `refresh()` to see it.")
        nearby = [info]
        with contextlib.suppress(DamageError):
            if fault.place:
                after = bisect_left(range(len(self)), fault.place[0], key=self._offset)
                nearby = self.infos(start := max(0, after - 1), start + damage.MOST_FRAMES)
        return damage.explain(fault, info, nearby, self._tables)

    def _offset(self, position: int) -> int:
        return int(self.info(position).location.offset)


def parse_info(row: Any, size: int) -> FrameInfo:
    return frame_json.parse_info(row, pages.ref(checked.fields(row)["table"], size))


def _as_it_is(fault: Fault) -> DamageError:
    return fault
