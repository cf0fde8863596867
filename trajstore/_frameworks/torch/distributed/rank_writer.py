"""One rank of those that write a sharded history, from opening to closing."""

import atexit
import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, cast

from trajstore._base import text
from trajstore._base.types import Snapshot
from trajstore._formats.sharded import places
from trajstore._frameworks.capture import Capturer
from trajstore._frameworks.torch.distributed.capture import Bind
from trajstore._frameworks.torch.distributed.followers import Follower
from trajstore._frameworks.torch.distributed.leaders import Leader
from trajstore._frameworks.torch.distributed.part_writer import PartWriter
from trajstore._frameworks.torch.distributed.rank_groups import RankGroup
from trajstore._frameworks.torch.distributed.rank_work import RankWork
from trajstore._history.queue import WriteJob, WriteQueue
from trajstore._history.writer import Writer
from trajstore._storage.location import Location
from trajstore.errors import TrajstoreError, UsageError


class RankWriter:
    def __init__(
        self,
        ranks: RankGroup,
        capturer: Capturer,
        place: tuple[Location, str | None],
        open_writer: Callable[[Callable[..., Writer]], Writer],
        parity: bool,
    ) -> None:
        """Open the archive on every rank; rank 0 alone calls `open_writer`.

        `place` is the archive's location and the group.
        """
        self._ranks, self._place, self._parity = ranks, place, parity
        self.share, self._is_closed = RankWork(ranks, capturer, *place), False
        self._own: Leader | Follower | None = None
        try:
            ranks.run("open", functools.partial(self._open, open_writer), {"join": self._join})
        except BaseException as error:
            with contextlib.suppress(TrajstoreError):
                self.close(error)
            raise
        atexit.register(self._at_exit)

    @property
    def writer(self) -> Writer:
        """Rank 0's writer, or on another rank a stand-in that only notes what is written to it."""
        return cast(Writer, self._own)

    def _open(self, open_writer: Callable[[Callable[..., Writer]], Writer]) -> None:
        self._own = leader = cast(Leader, open_writer(functools.partial(Leader, self.share)))
        leader.flush()
        leader.remove_stray_states()
        self.open_parts()

    def open_parts(self) -> None:
        """Have every rank open its part of the group that rank 0 writes now."""
        archive, key = self.writer.history.archive, self.writer.history.group.key
        self._ranks.ask(
            "join", {"id": archive.id, "key": key, "segmented": archive.features.segmented}
        )

    def _join(self, archive: dict[str, Any]) -> None:
        (location, group), ranks = self._place, self._ranks
        if self._own is None:
            self.share.queue = WriteQueue()
            self._own = Follower(location, group, archive["id"], self.share.queue)
        how = {"parity": self._parity, "segmented": archive["segmented"]}
        folder = places.of_group(archive["id"], archive["key"])
        self.share.close()
        self.share.part = PartWriter(location, ranks.rank, folder, **how)

    def run(self, call: str, action: Callable[[], object], bind: Bind | None = None) -> None:
        """Run `action` on rank 0, while the other ranks serve it. Every rank must call this.

        The action may take frames of what `bind` gives.
        """
        if self._is_closed:
            raise UsageError(f"{self._ranks.title}: the archive is closed. Open it again.")
        handlers = {**self.share.handlers(bind), "close": self._close_own, "join": self._join}
        try:
            self._ranks.run(call, lambda: bool(action()), handlers)
        finally:
            self.share.shard_capturer.release()
            if isinstance(self._own, Follower):
                self._own.history.is_behind = True

    def take(self, request: Any = None) -> Snapshot:
        assert isinstance(self._own, Leader)
        return self._own.take(request)

    def close(self, error: BaseException | None = None) -> None:
        """Close the archive together with the other ranks.

        With an `error`, wait for none of them; they raise that error at their next call.
        """
        if self._is_closed or not self._ranks.is_ours:
            return
        error = error or sys.exc_info()[1]  # as in a `finally`
        try:
            if error is None and not self._ranks.is_broken:
                self.run("close", self._close_all)
        except BaseException as failure:
            error = failure
            raise
        finally:
            self._is_closed = True
            atexit.unregister(self._at_exit)
            self._leave(error)

    def _close_all(self) -> None:
        assert isinstance(self._own, Leader)
        first, *others = self._ranks.ask("close")
        self._own.close()
        if lost := sorted({one for own in others for one in own} - {*first}):
            text.warn(
                f"{self._ranks.title}: {text.listing(lost)} were given only to other ranks than 0, "
                "so they are not stored."
            )

    def _close_own(self, _: None = None) -> list[str]:
        self.share.close()
        return sorted(self._own.written) if self._own else []

    def _leave(self, error: BaseException | None) -> None:
        self._ranks.leave(error)
        try:
            with contextlib.suppress(OSError):  # each frame was synced before it counted
                self._close_own()
            if isinstance(self._own, Leader):
                self._own.close(repeat=False)
        finally:
            self._ranks.end(error)

    def abandon(self) -> None:
        """Close the archive without waiting, as the garbage collector must."""
        if not self._is_closed and self._ranks.is_ours and self.share.queue:
            self._ranks.leave(None)
            self.share.queue.submit(WriteJob(self._close_quietly))

    def _close_quietly(self) -> None:
        with contextlib.suppress(Exception):
            self.close(UsageError("it has dropped the archive without closing it."))

    def _at_exit(self) -> None:
        try:
            self.close(UsageError("it has ended without closing the archive."))
        except TrajstoreError as error:
            text.warn(str(error))
