"""The processes of a run as a recorder sees them: one, several that write, or one that writes.

In a data-parallel run only rank 0 writes, and a rank that stays away cannot hang it.
"""

from functools import partial
from typing import Any

from trajstore._base import text
from trajstore._frameworks.torch.distributed import channels, rank_groups, rendezvous
from trajstore._frameworks.torch.distributed.channels import Channel, Peers
from trajstore._frameworks.torch.distributed.rank_groups import RankGroup
from trajstore.errors import UsageError

PATIENCE = 120.0  # seconds that the writer waits for another rank
_CLOSED = "closed"


class Ranks:
    """One process alone. The subclasses are for several."""

    rank, size = 0, 1
    writing_together: RankGroup | None = None

    def share(self, topic: str, value: Any = None) -> Any:
        """Return rank 0's JSON value on every rank, or None if it has left without giving one."""
        return value

    def gather(self, topic: str, value: Any) -> list[Any]:
        """Return each rank's value on rank 0, with None for a rank that is absent."""
        return [value]

    def close(self, *, waits: bool) -> None:
        """Leave the others. If it `waits`, the archive is complete on every rank afterwards."""


def join(title: str, group: str | None, sharded: Any) -> Ranks:
    """Join the ranks that have named the same archive and group."""
    if rank_groups.is_wanted(title, sharded):
        return _AllWrite(rank_groups.join(title, sharded))
    package = channels.started_package()
    if package is None or package.get_world_size() == 1:
        return Ranks()
    peers = rendezvous.peers_of(title, package.group.WORLD, "data-parallel")
    if peers.rank:
        joined = rendezvous.ask_to_join(peers, [title, group], partial(_limit_waiting, peers))
        return Ranks() if joined is None else _Follows(joined)
    host = rendezvous.Host(peers, [title, group])
    host.wait(PATIENCE)
    host.admit()
    if host.absent:
        _warn_of_absent(title, host.absent)
        host.admit_late_ones()
    return _Writes(host)


def _limit_waiting(peers: Peers, waited: float) -> None:
    if waited > peers.timeout:
        raise UsageError(
            f"{peers.title}: rank {peers.rank} has waited {waited:.0f} s for rank 0, which writes "
            "the archive. Every rank must record, and at the same steps."
        )


def _warn_of_absent(title: str, absent: list[int]) -> None:
    text.warn(
        f"{title}: ranks {text.listing(absent)} do not record, so their random states are not "
        "stored. Record on every rank; only rank 0 writes."
    )


class _AllWrite(Ranks):
    """The ranks of a sharded run, of which none may stay away."""

    def __init__(self, group: RankGroup) -> None:
        self._group = self.writing_together = group
        self.rank, self.size = group.rank, group.size

    def share(self, topic: str, value: Any = None) -> Any:
        return self._group.run(f"agree on {topic}", lambda: value)

    def gather(self, topic: str, value: Any) -> list[Any]:
        return self._group.gather(f"store {topic}", value)


class _Writes(Ranks):
    """Rank 0 of a data-parallel run."""

    def __init__(self, host: rendezvous.Host) -> None:
        self._host, self._channel = host, Channel(host.peers, "calls")
        self.size = host.peers.size
        self._gone: set[int] = set()  # members that have stopped recording
        self._shared: list[str] = []  # topics of single steps, which would pile up in the store

    def share(self, topic: str, value: Any = None) -> Any:
        self._channel.send({topic: value})
        self._shared += [topic] if "/" in topic else []
        return value

    def gather(self, topic: str, value: Any) -> list[Any]:
        channel = self._channel
        topics = {rank: f"{topic}/{rank}" for rank in self._host.members if rank not in self._gone}
        if topics and not channel.wait(lambda: channel.has(*topics.values()), PATIENCE):
            absent = [rank for rank, one in topics.items() if not channel.has(one)]
            topics = {rank: one for rank, one in topics.items() if rank not in absent}
            self._gone.update(absent)
            _warn_of_absent(self._host.peers.title, absent)
        found = dict(zip(topics, channel.receive(topics.values()), strict=True))
        channel.remove([*topics.values(), *self._shared])  # all have read those by now
        self._shared = []
        return [value, *map(found.get, range(1, self.size))]

    def close(self, *, waits: bool) -> None:
        self._host.close()
        self.share(_CLOSED)
        if waits:  # the store may live in this rank, which must not end before the others have read
            self.gather("left", "")


class _Follows(Ranks):
    """Another rank of a data-parallel run."""

    def __init__(self, peers: Peers) -> None:
        self._peers, self._channel = peers, Channel(peers, "calls")
        self.rank, self.size = peers.rank, peers.size

    def share(self, topic: str, value: Any = None) -> Any:
        channel, look = self._channel, partial(_limit_waiting, self._peers)
        channel.wait(lambda: channel.has(topic) or channel.has(_CLOSED), look=look)
        return channel.receive([topic])[0] if channel.has(topic) else None

    def gather(self, topic: str, value: Any) -> list[Any]:
        self._channel.send({f"{topic}/{self.rank}": value})
        return []

    def close(self, *, waits: bool) -> None:
        if waits:
            self.share(_CLOSED)
            self.gather("left", "")
