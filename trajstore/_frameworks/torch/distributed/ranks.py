"""The processes of a run as a recorder sees them: one, several that write, or one that writes.

In a data-parallel run only rank 0 writes, and a rank that stays away cannot hang it.
"""

from typing import Any

from trajstore._base import text
from trajstore._frameworks.torch.distributed import channels, rank_groups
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

    def gather(self, topic: str, value: str) -> list[str | None]:
        """Return each rank's text on rank 0, with None for a rank that is absent."""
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
    ranks = _FirstWrites(Peers.connect(title, package.group.WORLD, "data-parallel"))
    is_member = ranks.share("archive", [title, group]) == [title, group]
    ranks.announce(is_member)
    return ranks if is_member else Ranks()


class _AllWrite(Ranks):
    """The ranks of a sharded run, of which none may stay away."""

    def __init__(self, group: RankGroup) -> None:
        self._group = self.writing_together = group
        self.rank, self.size = group.rank, group.size

    def share(self, topic: str, value: Any = None) -> Any:
        return self._group.run(f"agree on {topic}", lambda: value)

    def gather(self, topic: str, value: str) -> list[str | None]:
        return self._group.gather(f"store {topic}", value)


class _FirstWrites(Ranks):
    def __init__(self, peers: Peers) -> None:
        self._peers, self._channel = peers, Channel(peers, "calls")
        self.rank, self.size = peers.rank, peers.size
        self._others: list[int] | None = None  # those that record
        self._shared: list[str] = []  # topics of single steps, which would pile up in the store

    def announce(self, is_member: bool) -> None:
        if self.rank:
            self._channel.send({f"member/{self.rank}": is_member})

    def share(self, topic: str, value: Any = None) -> Any:
        channel, most = self._channel, self._peers.timeout
        if not self.rank:
            channel.send({topic: value})
            self._shared += [topic] if "/" in topic else []
            return value
        if not channel.wait(lambda: channel.has(topic) or channel.has(_CLOSED), most):
            raise UsageError(
                f"{self._peers.title}: rank {self.rank} has waited {most:.0f} s for rank 0, which "
                "writes the archive. Every rank must record, and at the same steps."
            )
        return channel.receive([topic])[0] if channel.has(topic) else None

    def gather(self, topic: str, value: str) -> list[str | None]:
        if self.rank:
            self._channel.send({f"{topic}/{self.rank}": value})
            return []
        if self._others is None:
            self._others = list(range(1, self.size))
            self._others = [rank for rank, said in self._collect("member").items() if said]
        found = self._collect(topic)
        self._channel.remove(self._shared)  # all have read them by now
        self._shared = []
        return [value, *map(found.get, range(1, self.size))]

    def _collect(self, topic: str) -> dict[int, Any]:
        channel, topics = self._channel, {rank: f"{topic}/{rank}" for rank in self._others or ()}
        if topics and not channel.wait(lambda: channel.has(*topics.values()), PATIENCE):
            absent = [rank for rank, one in topics.items() if not channel.has(one)]
            topics = {rank: one for rank, one in topics.items() if rank not in absent}
            self._others = list(topics)
            text.warn(
                f"{self._peers.title}: ranks {text.listing(absent)} do not record, so their random "
                "states are not stored. Record on every rank; only rank 0 writes."
            )
        found = dict(zip(topics, channel.receive(topics.values()), strict=True))
        channel.remove(topics.values())
        return found

    def close(self, *, waits: bool) -> None:
        if waits or not self.rank:
            self.share(_CLOSED)
        if waits:  # the store may live in rank 0, which must not end before the others have read
            self.gather("left", "")
