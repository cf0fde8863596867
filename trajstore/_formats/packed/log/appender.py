"""Writing commits so that each is whole or absent, wherever the writer is stopped."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator

import xxhash

from trajstore._base.types import checksum
from trajstore._formats import tar
from trajstore._formats.checked import Fault
from trajstore._formats.packed.log import commits, parity
from trajstore._formats.packed.log.commit_writer import Commit
from trajstore._formats.packed.log.commits import Log, Trailer
from trajstore._formats.packed.log.index import FILES, Index
from trajstore._formats.packed.log.pages import NO_REF, Kind
from trajstore._storage.protocol import Appendable
from trajstore.errors import StorageError

NOTE_MEMBER = "trajstore/notes/{}/note.u8.uni"
_SEAL_MEMBER, _PARITY_MEMBER = (f"trajstore/notes/{{}}{end}" for end in commits.WITHOUT_ROWS)
ROOT_EVERY = 64
# Whoever opens an unsealed archive checks all that is unsynced, so these bound the cost of opening.
_SYNC_BYTES, _SYNC_COMMITS, _SYNC_SECONDS = 128 << 20, 256, 30.0
# On less than this, a stripe's fixed cost would weigh too much; so it waits, but for a close.
STRIPE_BYTES = 2 << 20
_ADOPTED_PER_COMMIT = 10_000
_PIECE = 1 << 20


def empty_archive() -> bytes:
    archive_id = os.urandom(16)
    header = tar.header(commits.FIRST_MEMBER, tar.BLOCK, int(time.time()))
    body = commits.pack_header(archive_id).ljust(tar.BLOCK - commits.TRAILER_SIZE, b"\0")
    offset, rest = tar.BLOCK + len(body), (True, checksum(body + header), False, commits.FIRST_END)
    trailer = Trailer(offset, 0, 0, 0, 0, NO_REF, NO_REF, *rest, archive_id)
    return header + body + trailer.pack() + tar.END_MARKER


class Appender:
    def __init__(self, file: Appendable, log: Log, index: Index) -> None:
        self._file, self._log, self._index = file, log, index
        self.with_parity = False
        last = log.last = self._without_torn_parity(log.last)
        # Whole members after the last commit stay where they are, whoever wrote them.
        members = list(tar.members(file, last.end))
        self._foreign = [member for member in members if not member.ours]
        self._end = members[-1].end if members else last.end
        self._owed_from = max(0, last.end - last.owed)
        self._synced = last.synced
        self._synced_at = (last.sequence, time.monotonic())
        self._tail_is_ours = False  # whether only our own writes can lie after `_end`
        self._tail_is_clean = False
        self._sync_failed = False
        self._wrote = False

    def _without_torn_parity(self, last: Trailer) -> Trailer:
        """Return the trailer to append after: `last`, or the one before if `last` is torn parity.

        Torn parity is written anew, unless what it protects is damaged too and needs it.
        """
        plain = Log(self._file, self._log.archive_id)
        if not last.parity or plain.is_whole(last):
            return last
        if (before := plain.trailer_at(last.previous)) is None:
            return last
        start = before.end - before.owed
        covered = itertools.takewhile(lambda one: one.start >= start, plain.back_from(before))
        return before if all(map(plain.is_whole, covered)) else last

    @contextlib.contextmanager
    def commit(self, name: str, *, root: bool = False) -> Iterator[Commit]:
        """Yield a commit to fill, and finish it after the block.

        `name` is that of its last member, with {} for the commit's number.
        """
        while self._foreign:
            self._adopt_foreign()
        self._file.finished(self._end)
        with self._commit(name, root=root) as commit:
            yield commit
        sequence, moment = self._synced_at
        if (
            self._end - self._synced > _SYNC_BYTES
            or self._log.last.sequence - sequence >= _SYNC_COMMITS
            or time.monotonic() - moment > _SYNC_SECONDS
        ):
            self.flush(final=False) if self._file.features.segmented else self._seal(STRIPE_BYTES)

    @contextlib.contextmanager
    def _commit(self, name: str, *, root: bool = False) -> Iterator[Commit]:
        self._make_ready()
        last = self._log.last
        commit = Commit(
            self._file, self._log.source, self._end, name.format(last.sequence + 1), self._index
        )
        is_parity, owed_from = name == _PARITY_MEMBER, self._owed_from
        self._tail_is_clean = False
        try:
            yield commit
            note = commit.page(Kind.NOTE, {"rows": commit.rows}) if commit.rows else NO_REF
            index, adopt = last.index, None
            if is_parity:
                owed_from = parity.plan(owed_from, self._end + tar.BLOCK).end
            elif root or self._index.commits_since_root >= ROOT_EVERY:
                with contextlib.suppress(Fault):  # damage in an old page must not stop new frames
                    index, adopt = self._index.write_root(commit.rows, commit.page)
            last = commit.finish(
                owed_from if self.with_parity else None,
                start=self._end,
                previous=last.offset,
                synced=self._synced,
                sequence=last.sequence + 1,
                note=note,
                index=index,
                seal=self._synced == self._end and not commit.rows,
                parity=is_parity,
                archive_id=self._log.archive_id,
            )
        except BaseException:
            with contextlib.suppress(OSError):
                self._make_ready()
            raise
        self._log.last, self._end, self._owed_from = last, last.end, last.end - last.owed
        self._tail_is_clean = self._wrote = True
        if adopt:
            adopt()
        else:
            self._index.add(commit.rows)

    def _make_ready(self) -> None:
        """Make sure that the file is our own, and that only the end marker follows its members."""
        if self._log.trailer_at(self._log.last.offset) != self._log.last:
            raise StorageError(f"{self._file.name}: another program overwrote it. Open it again.")
        if why := self._file.lost():
            self._file.go_on_in_a_copy(why, self._end)
            self._tail_is_clean = False
        if not self._tail_is_ours:
            # They are the only trace of the frames that may have been there.
            zeroed = self._log.zeroed_from(self._file.size()) == self._end
            self._end = tar.end_cleanly(self._file, self._file, self._end, keep_zeros=zeroed)
        elif not self._tail_is_clean:
            self._file.truncate(self._end)
            self._file.truncate(self._end + len(tar.END_MARKER))
            # Or a power cut could bring the failed commit back, behind newer ones.
            self._sync()
        self._tail_is_ours = self._tail_is_clean = True

    def _adopt_foreign(self) -> None:
        """Give other programs' members a place in the index, and a checksum."""
        with self._commit(NOTE_MEMBER) as commit:
            for member in (one for one in self._foreign[:_ADOPTED_PER_COMMIT] if one.regular):
                digest, stop = xxhash.xxh3_64(), member.offset + member.size
                for at in range(member.offset, stop, _PIECE):
                    digest.update(self._file.read(at, min(_PIECE, stop - at)))
                where = [member.offset, member.size, digest.intdigest()]
                commit.rows.append((FILES, {"path": member.name, "bytes": where}))
        del self._foreign[:_ADOPTED_PER_COMMIT]

    def _sync(self) -> None:
        if self._sync_failed:
            self._rewrite_unsynced()
        self._sync_failed = True
        self._file.sync()
        self._sync_failed = False
        self._synced, self._synced_at = self._end, (self._log.last.sequence, time.monotonic())

    def _rewrite_unsynced(self) -> None:
        """Write the unsynced bytes again after a failed sync, and raise if some were lost.

        Linux counts the lost pages as clean, so the next sync would succeed without them.
        """
        for offset in range(self._synced, self._end, _PIECE):
            self._file.write(offset, self._file.read(offset, min(_PIECE, self._end - offset)))
        unsynced = itertools.takewhile(
            lambda one: one.end > self._synced, self._log.back_from(self._log.last)
        )
        if self._log.last_commit(self._synced) != self._log.last or not all(
            map(self._log.is_whole, unsynced)
        ):
            raise Fault(
                self._file.name, "frames were lost in a failed sync; open the archive again"
            )

    def _seal(self, least_stripe: int) -> None:
        """Sync, and record that in the file, so a later fault in those bytes counts as damage."""
        self._make_ready()
        last, owed = self._log.last, self._end - self._owed_from
        if self.with_parity and owed >= least_stripe and not last.parity:
            self._sync()
            with self._commit(_PARITY_MEMBER) as commit:
                stripe = parity.plan(self._owed_from, self._end + tar.BLOCK)
                header = commit.last_header(stripe.member_size)
                commit.add(parity.member_content(stripe, self._log.source, header))
            self._sync()  # so that only the last commit can ever be torn parity
        elif not last.seal:
            self._sync()
            with self._commit(_SEAL_MEMBER):
                pass

    def _is_bare(self) -> bool:
        """Return whether the file is just a header that still needs its parity."""
        return (
            self.with_parity
            and self._owed_from == 0
            and self._end == commits.FIRST_END == self._file.size() - len(tar.END_MARKER)
            and not self._file.lost()
        )

    def flush(self, *, final: bool) -> None:
        """Make every commit durable. The `final` flush leaves an index root, and no parity owed."""
        if not self._wrote and not (final and self._is_bare()):
            return
        # So that a reader finds all of the index's news in the last segment.
        is_segmented = self._file.features.segmented
        if (final or is_segmented) and self._index.commits_since_root:
            if self.with_parity and self._end - self._owed_from >= STRIPE_BYTES:
                self._seal(STRIPE_BYTES)  # a short last stripe keeps the root near the end
            elif not self.with_parity or is_segmented:
                self._make_ready()
                self._sync()
            with self._commit(_SEAL_MEMBER, root=True):
                pass
        self._seal(0 if final else STRIPE_BYTES)
        if self._synced < self._end:
            self._sync()
        self._file.publish()
        self._wrote = not final  # or each further one would add a root, and parity for that
