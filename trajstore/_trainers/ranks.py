"""The processes of a data-parallel run, of which the first writes.

They talk through `torch.distributed`'s key-value store. Unlike a collective call, that needs no
device, and a rank that stays away cannot hang the writer.
"""

import itertools
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from trajstore._base import text
from trajstore._frameworks.torch.distributed.rank_groups import RankGroup
from trajstore.errors import UsageError

PATIENCE = 120.0  # seconds that the writer waits for another rank
_CLOSED = "closed"
_sessions = itertools.count()


class Ranks:
    """By itself, one process alone."""

    rank, size = 0, 1

    def share(self, topic: str, value: Any = None) -> Any:
        """Rank 0's JSON value, on every rank. None if rank 0 has left without giving it."""
        return value

    def gather(self, topic: str, value: str) -> list[str | None]:
        """On rank 0 each rank's text, or None for one that is absent."""
        return [value]

    def close(self, *, waits: bool) -> None:
        """If it `waits`, the archive is complete on every rank when this returns."""


def join(title: str, group: str | None) -> Ranks:
    """With those that have named the same archive and group."""
    package = sys.modules.get("torch.distributed")
    if not (package and package.is_available() and package.is_initialized()):
        return Ranks()
    if package.get_world_size() == 1:
        return Ranks()
    ranks = _Several(title, package)
    is_member = ranks.share("archive", [title, group]) == [title, group]
    ranks.announce(is_member)
    return ranks if is_member else Ranks()


class OfTeam(Ranks):
    """Those of a sharded run, of which none may stay away."""

    def __init__(self, team: RankGroup) -> None:
        self._team, self.rank, self.size = team, team.rank, team.size

    def share(self, topic: str, value: Any = None) -> Any:
        return self._team.run(f"agree on {topic}", lambda: value)

    def gather(self, topic: str, value: str) -> list[str | None]:
        return self._team.gather(f"store {topic}", value)


class _Several(Ranks):
    def __init__(self, title: str, package: Any) -> None:
        self.rank, self.size = package.get_rank(), package.get_world_size()
        self._title, self._store = title, package.distributed_c10d._get_default_store()
        # An agent's store outlives the workers that it restarts.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._start = f"trajstore/{attempt}/{next(_sessions)}/"
        self._others: list[int] | None = None
        self._shared: list[str] = []

    def _has(self, *topics: str) -> bool:
        return bool(self._store.check([self._start + one for one in topics]))

    def _take(self, topic: str) -> str:
        found: bytes = self._store.get(self._start + topic)
        self._store.delete_key(self._start + topic)
        return found.decode()

    def announce(self, is_member: bool) -> None:
        if self.rank:
            self._store.set(f"{self._start}member/{self.rank}", json.dumps(is_member))

    def share(self, topic: str, value: Any = None) -> Any:
        if not self.rank:
            self._store.set(self._start + topic, json.dumps(value))
            self._shared += [topic] if "/" in topic else []
            return value
        most = self._store.timeout.total_seconds()
        if not _wait(lambda: self._has(topic) or self._has(_CLOSED), most):
            raise UsageError(
                f"{self._title}: rank {self.rank} has waited {most:.0f} s for rank 0, which writes "
                "the archive. Every rank must record, and at the same steps."
            )
        return json.loads(self._store.get(self._start + topic)) if self._has(topic) else None

    def gather(self, topic: str, value: str) -> list[str | None]:
        if self.rank:
            self._store.set(f"{self._start}{topic}/{self.rank}", value)
            return []
        if self._others is None:
            self._others = list(range(1, self.size))
            self._others = [
                rank for rank, said in self._collect("member").items() if said == "true"
            ]
        found = self._collect(topic)
        while self._shared:  # all have read them by now
            self._store.delete_key(self._start + self._shared.pop())
        return [value, *map(found.get, range(1, self.size))]

    def _collect(self, topic: str) -> dict[int, str]:
        topics = {rank: f"{topic}/{rank}" for rank in self._others or ()}
        if topics and not _wait(lambda: self._has(*topics.values()), PATIENCE):
            self._others = [rank for rank, one in topics.items() if self._has(one)]
            text.warn(
                f"{self._title}: ranks {text.listing(sorted(topics.keys() - {*self._others}))} do "
                "not record, so their random states are not stored. Record on every rank; only "
                "rank 0 writes."
            )
        return {rank: self._take(topics[rank]) for rank in self._others or ()}

    def close(self, *, waits: bool) -> None:
        if waits or not self.rank:
            self.share(_CLOSED)
        if waits:  # the store may live in rank 0, which must not end before the others have read
            self.gather("left", "")


def _wait(is_ready: Callable[[], bool], seconds: float) -> bool:
    start = time.monotonic()
    while not is_ready():
        if (waited := time.monotonic() - start) > seconds:
            return False
        time.sleep(min(0.1, max(waited / 10, 1e-4)))
    return True
