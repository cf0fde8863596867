"""Checking an archive's own structure, commit by commit. Frames are checked by reading them."""

import contextlib
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import NamedTuple

from trajstore._formats import tar
from trajstore._formats.packed.log import commits
from trajstore._formats.packed.log.commits import Log, Trailer
from trajstore._formats.packed.log.mending import MendingSource
from trajstore.errors import DamageError


class AuditResult(NamedTuple):
    message: str
    is_damage: bool = True
    mendable: bool = False
    inside: bool = False  # it hides no later commit, so reading everything shows what it costs


def mended_blocks(source: MendingSource, last: Trailer) -> Iterator[AuditResult]:
    blocks = source.mended
    # A tar header is written last. If a kill came before that of the parity, the parity gives it.
    if last.parity and not any(source.read_unmended(last.start, tar.BLOCK)):
        blocks = [(at, one) for at, one in blocks if not at <= last.start < at + len(one)]
    runs: list[tuple[int, int]] = []
    for start, block in blocks:
        runs.append((runs.pop()[0] if runs and runs[-1][1] == start else start, start + len(block)))
    return (AuditResult(f"bytes {a} to {b}: the parity mends them", True, True) for a, b in runs)


def audit(log: Log, advance: Callable[[int], None], start: int = 0) -> Iterator[AuditResult]:
    """Check every commit from `start` on, and yield the findings.

    `advance` gets each count of bytes done.
    """
    end, last, closed = start, log.search_back(log.source.size()), False
    with contextlib.suppress(DamageError):
        last = log.last = log.last_commit()
    for trailer in reversed(list(takewhile(lambda one: one.end > start, log.back_from(last)))):
        if trailer.start > end:
            yield from _between(log, end, trailer)
        if not log.is_whole(trailer):
            kind = "parity" if trailer.parity else "seal" if trailer.seal and end else "commit"
            where = f"bytes {trailer.start} to {trailer.end} ({kind} {trailer.sequence})"
            message = f"{where}: its checksum does not match"
            yield AuditResult(message, mendable=trailer.parity, inside=True)
        advance(trailer.end - end)
        end, closed = trailer.end, trailer.seal
    yield from _tail(log, end, closed)
    advance(log.source.size() - end)


def _between(log: Log, start: int, following: Trailer) -> Iterator[AuditResult]:
    """Check the gap before a commit, which may hold only foreign members and set-aside bytes."""
    stop, first, set_aside = following.start, start, False
    if following.previous + commits.TRAILER_SIZE != start:
        yield AuditResult(
            f"bytes {start} to {stop}: a commit whose trailer is damaged", inside=True
        )
        return
    for member in tar.members(log.source, start):
        if member.end > stop:
            break
        if commits.holds_zeroed_end(log.source, member):
            zeros = commits.about_zeros(start, member.end - tar.BLOCK)
            yield AuditResult(f"before a writer went on, {zeros}", False)
        else:
            set_aside = set_aside or member.ours
        start = member.end
    if start < stop:
        message = f"byte {start}: the tar header of another program's member is damaged"
        yield AuditResult(message, inside=True)
    elif set_aside:
        yield AuditResult(f"bytes {first} to {stop}: a torn write, which a writer set aside", False)


def _tail(log: Log, end: int, closed: bool) -> Iterator[AuditResult]:
    source, size = log.source, log.source.size()
    for member in tar.members(source, end):
        if not member.ours:
            yield AuditResult(
                f"{member.name!r} was added by another program: it has no checksum", False
            )
        elif member.name.endswith(commits.WITH_ROWS + commits.WITHOUT_ROWS):
            # A live writer may have finished it since we looked.
            late = log.trailer_at(member.end - commits.TRAILER_SIZE)
            if not (late and log.is_whole(late)):
                harmless = member.name.endswith(commits.WITHOUT_ROWS)
                message = f"bytes {end} to {member.end}: the last commit is torn or damaged"
                yield AuditResult(message, mendable=harmless)
        end = member.end
    block = source.read(end, tar.BLOCK)
    if log.last.end and log.zeroed_from(size) == end and source.size() == size:
        yield AuditResult(commits.about_zeros(end, size))
    elif any(block) and source.size() == size:
        cut = len(block) < tar.BLOCK or tar.parse(block, end)
        only_the_marker = closed and not cut and size == end + len(tar.END_MARKER)
        what = "the file is cut short" if cut else "a tar header is damaged"
        yield AuditResult(f"byte {end}: {what}", mendable=only_the_marker)
    elif log.last.end and log.may_hide_frames(size) and source.size() == size:
        if log.last_commit(log.last.end) == log.last:  # else a live writer has gone on
            yield AuditResult(
                f"byte {end}: a commit is torn or damaged, which hides all that follow it"
            )
    elif not tar.is_blank(source, end, size):
        yield AuditResult(f"from byte {end}: an unfinished write, which holds no frame", False)
    elif size > end + len(tar.END_MARKER) and end == log.last.end:
        doubt = ", or else by damage" if commits.began_as_format_1(source) else ""
        yield AuditResult(f"from byte {end}: padded with zeros by a tar program{doubt}", False)
