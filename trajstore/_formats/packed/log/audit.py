"""Checking an archive's own structure, commit by commit. Frames are checked by reading them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from trajstore._formats import tar
from trajstore._formats.packed.log import commits
from trajstore._formats.packed.log.commits import Log, Trailer
from trajstore.errors import DamageError


@dataclass(frozen=True)
class Finding:
    message: str
    is_damage: bool = True


def audit(log: Log, advance: Callable[[int], None]) -> Iterator[Finding]:
    """`advance` is told of each stretch of bytes that is done."""
    end, last = 0, log.source.size()
    with contextlib.suppress(DamageError):
        last = log.last_commit().end
    for trailer in log.all_trailers():
        if trailer.end > last:
            break
        if trailer.start > end:
            yield from _between(log, end, trailer)
        if not log.is_whole(trailer):
            yield Finding(f"{_commit(trailer)}: its checksum does not match")
        advance(trailer.end - end)
        end = trailer.end
    yield from _tail(log, end)
    advance(log.source.size() - end)


def _commit(trailer: Trailer) -> str:
    kind = "seal" if trailer.seal and trailer.sequence else "commit"
    return f"bytes {trailer.start} to {trailer.end} ({kind} {trailer.sequence})"


def _between(log: Log, start: int, following: Trailer) -> Iterator[Finding]:
    """Only other programs' members, and a torn commit that they buried, belong here."""
    stop = following.start
    if following.previous + commits.TRAILER_SIZE != start:
        yield Finding(f"bytes {start} to {stop}: a commit whose trailer is damaged")
        return
    for member in tar.members(log.source, start):
        if member.end <= stop:
            start = member.end
        else:
            break
    if start < stop:
        yield Finding(f"byte {start}: the tar header of another program's member is damaged")


def _tail(log: Log, end: int) -> Iterator[Finding]:
    source, size = log.source, log.source.size()
    for member in tar.members(source, end):
        if not member.ours:
            yield Finding(
                f"{member.name!r} was added by another program: it has no checksum", False
            )
        elif member.name.endswith(
            ("tensors.u8.uni", "note.u8.uni", "seal.u8.uni", "supplement.u8.uni")
        ):
            # A live writer may have finished it since we looked.
            late = log.trailer_at(member.end - commits.TRAILER_SIZE)
            if not (late and log.is_whole(late)):
                yield Finding(f"bytes {end} to {member.end}: the last commit is torn or damaged")
        end = member.end
    block = source.read(end, tar.BLOCK)
    if any(block) and source.size() == size:
        cut = len(block) < tar.BLOCK or tar.parse(block, end)
        yield Finding(
            f"byte {end}: {'the file is cut short' if cut else 'a tar header is damaged'}"
        )
    elif any(any(source.read(at, 1 << 16)) for at in range(end, size, 1 << 16)):
        yield Finding(f"from byte {end}: an unfinished write, which the next writer trims", False)
