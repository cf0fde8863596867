"""One history in a packed archive: its rows in the index."""

import contextlib
import copy
import functools
import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from trajstore._base.fields import Counts, GroupKey
from trajstore._base.types import Description, FrameInfo
from trajstore._formats import checked, frame_json, log_blocks
from trajstore._formats.checked import Fault
from trajstore._formats.log_blocks import Block
from trajstore._formats.packed import frame_rows, group_list
from trajstore._formats.packed.frame_rows import InStretch
from trajstore._formats.packed.frames import damage
from trajstore._formats.packed.frames.decoder import Decoder
from trajstore._formats.packed.frames.models import ModelStore
from trajstore._formats.packed.frames.plans import lineage
from trajstore._formats.packed.frames.reader import PackedFrame
from trajstore._formats.packed.frames.tables import Tables
from trajstore._formats.packed.log.index import LOGS, TAGS, Index
from trajstore._formats.packed.log.pages import Ref
from trajstore._formats.packed.supplements import Supplements, in_runs
from trajstore._formats.protocol import FrameReader, GroupReader, Joiner
from trajstore.errors import DamageError, StorageError

_ANY_SIZE = 2**63


class OtherFiles(Protocol):
    """The files that hold the frames of an index which is kept apart from them."""

    def tables_of(self, location: InStretch | Ref) -> Tables: ...

    def require(self, info: FrameInfo) -> None:
        """Raise `MovedError` if the file that held a frame is gone."""


class _File(NamedTuple):
    """What it takes to read a group's frames from one file."""

    tables: Tables
    decoder: Decoder
    models: ModelStore


class PackedGroup(GroupReader):
    def __init__(
        self,
        name: str | None,
        index: Index,
        tables: Tables,
        joiner: Joiner | None,
        others: OtherFiles | None = None,
    ) -> None:
        self.name, self._joiner, self._others = name, joiner, others
        self._index = index
        self._tables = tables
        self._source = tables.source
        self.decoder = Decoder(tables)
        self._opened_schema: Ref | None = None
        self._known = Supplements()
        self._kept_rows: dict[int, FrameInfo] = {}
        self._logs: dict[int | None, list[Block]] = {}  # by the group's number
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
        self._file = _File(self._tables, self.decoder, self.models)

    def __len__(self) -> int:
        return self.total() - self.dropped_count()

    def total(self) -> int:
        return self._index.count(self._frames)

    def dropped_count(self) -> int:
        # Damaged supplements are reported for each frame, and must not hide that there are any.
        with contextlib.suppress(DamageError):
            self._supplemented()
        return self._known.dropped_count

    def last_written(self) -> int:
        known, last = self._supplemented(), len(self) - 1
        # A frame that is stored anew, as a quota does, keeps its time.
        times = {serial: info.time or 0 for serial, info in known.superseded.items()}
        serial = max(times, key=times.__getitem__, default=None)
        if serial is None or times[serial] <= (self.info(last).time or math.inf):
            return last
        return last if (position := known.position_of(serial)) is None else position

    def serials(self) -> Sequence[int]:
        return self._supplemented().serials(0, len(self))

    def infos(self, start: int = 0, stop: int | None = None) -> list[FrameInfo]:
        known = self._supplemented()
        stop = len(self) if stop is None else stop
        return self._amended(known, self._parsed(known.serials(start, stop)))

    def with_dropped(self, start: int = 0, stop: int | None = None) -> list[FrameInfo]:
        stop = self.total() if stop is None else stop
        return self._amended(self._supplemented(), self._parsed(range(start, stop)))

    def kept(self) -> dict[int, FrameInfo]:
        """Return the frames by serial. Asking again reads only the rows that are new."""
        known, serials, old = self._supplemented(), self.serials(), self._kept_rows
        new = self._parsed([one for one in serials if one not in old])
        rows = self._kept_rows = {one: old.get(one) or new[one] for one in serials}
        return dict(zip(serials, self._amended(known, rows), strict=True))

    def _parsed(self, serials: Sequence[int]) -> dict[int, FrameInfo]:
        found, size = dict[int, FrameInfo](), self._most_offset()
        for run in in_runs(serials):
            try:
                rows = self._index.rows(self._frames, run.start, run.stop)
            except Fault:
                self._refuse_if_replaced()
                raise
            with checked.parsing(self._source, "index row", None):
                found |= {at: frame_rows.parse(row, size) for at, row in enumerate(rows, run.start)}
        return found

    def _amended(self, known: Supplements, rows: dict[int, FrameInfo]) -> list[FrameInfo]:
        return list(map(known.amend, rows, rows.values()) if known.count else rows.values())

    def _most_offset(self) -> int:
        return _ANY_SIZE if self._others else self._source.size()

    def _supplemented(self) -> Supplements:
        if (known := self._known).count < self._index.count(self._supplements):
            rows = self._index.rows(self._supplements, known.count)
            known = Supplements(*map(copy.copy, vars(known).values()))
            size, last = self._most_offset(), self.total() - 1
            with checked.parsing(self._source, "supplement", None):
                for row in rows:
                    known.add(row, last, size)
            known.count += len(rows)
            self._known = known
        return known

    def serial_of(self, label: str) -> int | None:
        return self._index.find(self._frames, label)

    def serial_at(self, position: int) -> int:
        return self._supplemented().serials(position, position + 1)[0]

    def labelled(self, label: str) -> int | None:
        serial = self.serial_of(label)
        return (
            self._known.position_of(serial)
            if serial is not None and self.dropped_count()
            else serial
        )

    def tagged(self, name: str) -> int | None:
        if (at := self._index.find(self._tags, name)) is None:
            return self._positions(self._supplemented().tags).get(name)
        return self._positions(self._tags_in(at, at + 1)).get(name)

    def tags(self) -> dict[str, int]:
        return self._positions(self._supplemented().tags | self._tags_in(0, None))

    def _positions(self, serials: dict[str, int]) -> dict[str, int]:
        found = zip(serials, map(self._supplemented().position_of, serials.values()), strict=True)
        return {name: position for name, position in found if position is not None}

    def _tags_in(self, start: int, stop: int | None) -> dict[str, int]:
        rows, last = self._index.rows(self._tags, start, stop), self.total() - 1
        with checked.parsing(self._source, "tag", None):
            return {
                checked.expect(row["name"], str): checked.natural(row["position"], last)
                for row in map(checked.fields, rows)
            }

    def amendments(self) -> int:
        return self._index.count(self._supplements)

    def stored_bytes(self, info: FrameInfo) -> int:
        if isinstance(info.location, InStretch):
            return info.location.size
        refs = (info.location, *self._supplemented().values.get(info.id, ()))
        tables = self._file_of(info).tables
        return sum(one.length + tables.table(one).chunks.total_length() for one in refs)

    def log_count(self) -> int:
        return self._index.count(f"{LOGS}/{self.number}")

    def log_blocks(self) -> Sequence[Block]:
        known = self._logs.get(self.number, [])
        rows = self._index.rows(f"{LOGS}/{self.number}", len(known))
        with checked.parsing(self._source, "block of logs", None):
            known = self._logs[self.number] = [*known, *map(log_blocks.parse, rows)]
        return known

    def progress(self) -> Counts:
        with checked.parsing(self._source, "index row", None):
            rows = self._index.last(f"progress/{self.number}", 1)
            return frame_json.parse_counts(checked.fields(rows[0])["counts"] if rows else {})

    def descriptions(self) -> list[Description]:
        return self.models.descriptions()

    def _file_of(self, info: FrameInfo) -> _File:
        file = self._file
        if self._others and (tables := self._others.tables_of(info.location)) is not file.tables:
            file = self._file = _File(
                tables, Decoder(tables), self.models.with_pages_in(tables.source)
            )
        return file

    def free_unused_memory(self) -> None:
        self._file.decoder.recent.buffers.close()

    def let_go_of_files(self) -> None:
        """Forget the file that was read last, since an open file keeps its room when deleted."""
        self._file = _File(self._tables, self.decoder, self.models)

    def open(self, info: FrameInfo, *, explain: bool = True) -> FrameReader:
        if info.is_dropped or (info.may_move and not self._others):
            raise Fault(self._source.name, f"the row of frame {info.label!r} leads to no values")
        known, (tables, decoder, models) = self._supplemented(), self._file_of(info)
        added = () if info.may_move else known.values.get(info.id, ())
        report = functools.partial(self._explain, info, tables, explain)
        try:
            own = [tables.table(at) for at in (frame_rows.table_of(info), *added)]
            contents = PackedFrame(tables, decoder, models, own, report)
        except Fault as fault:
            raise report(fault) from None
        if notes := known.metadata.get(info.id):
            contents.metadata = {**contents.metadata, **notes}
        if own[0].schema_ref != self._opened_schema:
            self._opened_schema = own[0].schema_ref
            decoder.recent.keep_only({lineage(spec) for spec in contents.schema.tensors})
        return self._joiner.join(contents, info) if self._joiner else contents

    def _refuse_if_replaced(self) -> None:
        """Keep another archive's bytes from being taken for damage."""
        if self._source.is_stale() and not self._others:
            raise StorageError(f"{self._source.name}: it was replaced. Call `refresh()` to see it.")

    def _explain(self, info: FrameInfo, tables: Tables, in_full: bool, fault: Fault) -> DamageError:
        if self._others:
            self._others.require(info)
        if not in_full:
            return fault
        self._refuse_if_replaced()
        nearby = [info]
        with contextlib.suppress(DamageError):
            if self._others:
                name = getattr(info.location, "name", None)
                nearby = [
                    one for one in self.infos() if getattr(one.location, "name", None) == name
                ]
            elif fault.place:
                after = bisect_left(range(len(self)), fault.place[0], key=self._offset)
                nearby = self.infos(start := max(0, after - 1), start + damage.MOST_FRAMES)
        nearby = [replace(one, location=frame_rows.table_of(one)) for one in nearby]
        return damage.explain(fault, info, nearby, tables)

    def _offset(self, position: int) -> int:
        return int(self.info(position).location.offset)
