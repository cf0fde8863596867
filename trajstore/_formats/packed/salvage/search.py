"""Going through the commits for their rows, and noting where some may be missing.

Notes and tables are zstd frames with a checksum of their own, so they can be found and trusted
where a trailer is gone. What they point to is checked when it is read.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import zstandard

from trajstore._base import limits
from trajstore._base.types import checksum
from trajstore._formats import tar
from trajstore._formats.packed.frames.tables import Table
from trajstore._formats.packed.log import commits, pages
from trajstore._formats.packed.log.commits import Log, Trailer
from trajstore._formats.packed.log.index import NewRow, note_rows
from trajstore._formats.packed.log.pages import Kind, Ref
from trajstore._storage.protocol import Source
from trajstore.errors import DamageError

_PAGE = re.compile(rb"[\x01\x04]\x01\x00\x00....\x28\xb5\x2f\xfd", re.DOTALL)
_WINDOW = 4 << 20


class Hole(NamedTuple):
    """A range of bytes with commits whose rows cannot be read."""

    start: int
    end: int
    only_frames: bool  # so they moved no tag and replaced no record


@dataclass
class Traces:
    rows: list[tuple[int, NewRow]] = field(default_factory=list)  # each with its note's offset
    tables: list[Table] = field(default_factory=list)  # of frames, where notes may be missing
    holes: list[Hole] = field(default_factory=list)
    chain: list[Trailer] = field(default_factory=list)  # oldest first
    on_chain: set[int] = field(default_factory=set)  # their offsets
    set_aside: list[Trailer] = field(default_factory=list)  # not on the chain
    passed_over: list[tar.Member] = field(default_factory=list)  # set aside, and with no trailer
    cut_at: int | None = None


def search(log: Log, advance: Callable[[int], None]) -> Traces:
    source, size = log.source, log.source.size()
    traces = Traces(chain=list(log.back_from(log.search_back(size)))[::-1])
    traces.on_chain = {trailer.offset for trailer in traces.chain}
    end, sequence = 0, -1
    for trailer in traces.chain:
        if trailer.start > end:
            missing = trailer.sequence - sequence - 1
            _Gap(log, traces, end, trailer.start).search(missing)
        try:
            rows = note_rows(source, trailer.note) if trailer.note.length else []
            traces.rows += [(trailer.note.offset, row) for row in rows]
        except DamageError:
            _Gap(log, traces, trailer.start, trailer.end).search(1)
        advance(trailer.end - end)
        end, sequence = trailer.end, trailer.sequence
    log.last = traces.chain[-1] if traces.chain else log.last
    _search_tail(log, traces, end)
    advance(size - end)
    return traces


def _search_tail(log: Log, traces: Traces, start: int) -> None:
    source, size = log.source, log.source.size()
    members = list(tar.members(source, start))
    end = members[-1].end if members else start
    head = source.read(end, 2 * tar.BLOCK)
    first, second = head[: tar.BLOCK], head[tar.BLOCK :]
    zeroed = log.zeroed_from(size) == end
    is_padded = _is_padded(source, end, bool(members) and not members[-1].ours)
    if len(head) < 2 * tar.BLOCK or tar.parse(first, end):
        traces.cut_at = size
    elif size > end + len(head) and (any(first) or zeroed or not (any(second) or is_padded)):
        end = size
    # Otherwise it ends as it should, or in an unfinished write, whose header is still blank.
    if end == size or any(one.ours and one.name.endswith(commits.WITH_ROWS) for one in members):
        _Gap(log, traces, start, end).search(None)


def _is_padded(source: Source, end: int, after_foreign: bool) -> bool:
    """Return whether the zeros after `end` are a tar program's padding.

    Other programs leave more zeros than the end marker. Format 1 could end at any size, so there
    padding counts only after another program's member.
    """
    return (
        (after_foreign or not commits.began_as_format_1(source))
        and tar.is_padding(end, source.size(), after_foreign=after_foreign)
        and tar.is_blank(source, end, source.size())
    )


class _Gap:
    """A range of bytes whose trailers, or whose note, cannot be read."""

    def __init__(self, log: Log, traces: Traces, start: int, end: int) -> None:
        self._source, self._traces, self._start, self._end = log.source, traces, start, end
        self._others: list[range] = []  # bytes that look like our pages, and are not

    def search(self, commits_lost: int | None) -> None:
        """Collect the notes and tables in the gap, and record a hole if some are missing.

        `commits_lost` is how many commits the gap held, or None if that is unknown.
        """
        members = list(_until(tar.members(self._source, self._start), self._end))
        is_mapped = bool(members) and members[-1].end == self._end
        if commits_lost == 0 and is_mapped and not any(one.ours for one in members):
            return
        self._find_others(members)
        self._traces.passed_over += [
            one for one in members if commits.holds_zeroed_end(self._source, one)
        ]
        if commits_lost == 0:
            known = {trailer.end for trailer in self._traces.set_aside}
            self._traces.passed_over += [
                one
                for one in members
                if one.ours and one.name.endswith(commits.WITH_ROWS) and one.end not in known
            ]
            return
        found = list(self._pages())
        notes = [where for kind, where in found if kind == Kind.NOTE and self._read_note(where)]
        tables = [self._read_table(where) for kind, where in found if kind == Kind.TABLE]
        names = [one.name for one in members if one.ours and not self._is_others(one.end - 1)]
        with_rows = [name for name in names if name.endswith(commits.WITH_ROWS)]
        if is_mapped:
            complete = len(notes) >= len(with_rows)
            only_frames = all(name.endswith("/tensors.u8.uni") for name in with_rows)
        else:
            expected = (commits_lost or 0) - (self._start == 0)  # the first has no note
            complete = commits_lost is not None and len(notes) >= expected
            only_frames = commits_lost is not None and sum(tables) >= expected
        if not complete:
            self._traces.holes.append(Hole(self._start, self._end, only_frames))

    def _find_others(self, members: list[tar.Member]) -> None:
        for at, trailer in commits.find_trailers(self._source, self._start, self._end):
            if at != trailer.offset:  # of an archive that was attached
                self._others.append(range(at - trailer.offset, at + commits.TRAILER_SIZE))
            elif trailer.offset not in self._traces.on_chain:
                self._others.append(range(trailer.start, trailer.end))
                self._traces.set_aside.append(trailer)
        for one in members:
            if not (one.ours and one.name.endswith(commits.WITH_ROWS)):
                self._others.append(range(one.offset, one.end))

    def _is_others(self, offset: int) -> bool:
        return any(offset in one for one in self._others)

    def _pages(self) -> Iterator[tuple[int, Ref]]:
        resume = 0
        for start in range(self._start, self._end, _WINDOW):
            for match in _PAGE.finditer(
                self._source.read(start, min(_WINDOW + 11, self._end - start))
            ):
                at = start + match.start()
                if (
                    at >= resume
                    and not self._is_others(at)
                    and (where := _measure(self._source, at))
                ):
                    resume = where.end
                    yield match[0][0], where

    def _read_note(self, where: Ref) -> bool:
        with contextlib.suppress(DamageError):
            self._traces.rows += [(where.offset, row) for row in note_rows(self._source, where)]
            return True
        return False

    def _read_table(self, where: Ref) -> bool:
        with contextlib.suppress(DamageError):
            if "label" in (table := Table(self._source, where)).head:
                self._traces.tables.append(table)
                return True
        return False


def _until(members: Iterator[tar.Member], end: int) -> Iterator[tar.Member]:
    return itertools.takewhile(lambda one: one.end <= end, members)


def _measure(source: Source, offset: int) -> Ref | None:
    claimed = int.from_bytes(source.read(offset + 4, 4), "little")
    if claimed > limits.PAGE_BYTES:
        return None
    stream, length, produced = zstandard.ZstdDecompressor().decompressobj(), pages.HEAD_SIZE, 0
    try:
        # In small pieces, because each may unpack to thousands of times its size.
        while (
            not stream.eof and produced <= claimed and (piece := source.read(offset + length, 512))
        ):
            produced += len(stream.decompress(piece))
            length += len(piece)
    except zstandard.ZstdError:
        return None
    if not stream.eof or produced != claimed:
        return None
    length = max(length - len(stream.unused_data), pages.least_length(claimed))
    return Ref(offset, length, checksum(source.read(offset, length)))
