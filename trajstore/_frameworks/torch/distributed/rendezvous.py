"""Finding the other ranks when an archive is opened, and agreeing on a fresh name for the keys.

The store outlives workers that torchrun restarts, and a rank may have opened archives alone, so no
count is the same on all ranks. Instead rank 0 offers a random name. Another rank asks to join under
that name with a random token, and trusts the name once the token is answered. Only a live opening
answers, so the keys of an earlier one mislead nobody.
"""

import contextlib
import functools
import os
import socket
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from trajstore._base import cores, threads
from trajstore._frameworks.torch.distributed import channels
from trajstore._frameworks.torch.distributed.channels import Channel, Peers
from trajstore.errors import StorageError

_OFFER = "offer"
_LATE_SECONDS = 0.2  # between two looks for a rank that has not come in time


def peers_of(title: str, group: Any, purpose: str) -> Peers:
    """Return a process group's ranks, with the keys under which they meet for a `purpose`."""
    package = channels.started_package()
    store = _own_connection(package.distributed_c10d._get_process_group_store(group), os.getpid())
    prefixed = package.PrefixStore(f"trajstore-{purpose}/{group.group_name}", store)
    return Peers(prefixed, group.rank(), group.size(), title)


@functools.lru_cache(maxsize=4)
def _own_connection(store: Any, process: int) -> Any:
    """Connect to a store anew. A client serves one call at a time, and training may wait in one."""
    package, inner = channels.started_package(), store
    while isinstance(inner, package.PrefixStore):
        inner = inner.underlying_store
    if not isinstance(inner, package.TCPStore):
        return store
    if hasattr(store, "clone"):  # since PyTorch 2.8; it keeps the prefixes
        return store.clone()
    return package.TCPStore(inner.host, inner.port, timeout=inner.timeout, wait_for_workers=False)


def _under(peers: Peers, name: str) -> Peers:
    return replace(peers, store=channels.started_package().PrefixStore(name, peers.store))


class Host:
    """Rank 0's side. The ranks that name the same `subject` become members."""

    def __init__(self, peers: Peers, subject: Any) -> None:
        name = os.urandom(8).hex()
        self.peers, self._subject = _under(peers, name), subject
        self._channel, self._closed = Channel(self.peers, "meeting"), threading.Event()
        self.members: list[int] = []
        self.absent = list(range(1, peers.size))
        Channel(peers, "meeting").send({_OFFER: name})

    def wait(self, seconds: float, look: Callable[[float], None] | None = None) -> None:
        """Wait for all other ranks, but at most so long. `admit` then answers them."""
        topics = [f"request/{rank}" for rank in self.absent]
        self._channel.wait(lambda: self._channel.has(*topics), seconds, look)

    def not_here(self) -> list[int]:
        return [rank for rank in self.absent if not self._channel.has(f"request/{rank}")]

    def admit(self, *, are_late: bool = False) -> None:
        """Answer the ranks that have asked. A late one for another subject may mean a later one."""
        here = sorted({*self.absent} - {*self.not_here()})
        asked = dict(zip(here, self._channel.receive(f"request/{r}" for r in here), strict=True))
        members = [rank for rank, request in asked.items() if request["subject"] == self._subject]
        answered = members if are_late else here
        machines = Counter([socket.gethostname(), *(one["machine"] for one in asked.values())])
        cores.note_ranks_here(machines[socket.gethostname()])
        self.members = self.members + members
        self.absent = [rank for rank in self.absent if rank not in answered]
        answers = {
            f"answer/{asked[rank]['token']}": [rank in members, machines[asked[rank]["machine"]]]
            for rank in answered
        }
        self._channel.remove(f"request/{rank}" for rank in answered)
        self._channel.send(answers)

    def admit_late_ones(self) -> None:
        """Go on answering in the background, since training may wait for a rank that waits here."""

        def serve() -> None:
            with contextlib.suppress(StorageError):  # training reports a store that is gone
                while self.absent and not self._closed.wait(_LATE_SECONDS):
                    self.admit(are_late=True)

        threads.start(serve, daemon=True)

    def close(self) -> None:
        self._closed.set()


def ask_to_join(peers: Peers, subject: Any, look: Callable[[float], None]) -> Peers | None:
    """Return the peers of rank 0's opening, or None if that is of another `subject`.

    `look` is told how long this rank has waited, and must raise if that is too long.
    """
    lobby, token = Channel(peers, "meeting"), os.urandom(8).hex()
    request = {"token": token, "subject": subject, "machine": socket.gethostname()}
    name: str | None = None
    offered, channel = peers, lobby

    def is_answered() -> bool:
        nonlocal name, offered, channel
        # The offer is read first: rank 0 may answer and make its next offer at any moment.
        newest = lobby.receive([_OFFER])[0] if lobby.has(_OFFER) else None
        if name is not None and channel.has(f"answer/{token}"):
            return True
        if newest != name:
            name, offered = newest, _under(peers, str(newest))
            channel = Channel(offered, "meeting")
            channel.send({f"request/{peers.rank}": request})
        return False

    lobby.wait(is_answered, look=look)
    is_member, ranks_here = channel.receive([f"answer/{token}"])[0]
    channel.remove([f"answer/{token}"])
    cores.note_ranks_here(ranks_here)
    return offered if is_member else None


def meet_all(title: str, group: Any) -> Peers:
    """Meet every rank of a group, of which none may stay away."""
    peers = peers_of(title, group, "sharded")
    patience = channels.Patience(peers)
    if peers.rank:
        joined = ask_to_join(peers, None, patience.look)
        assert joined is not None
        return joined
    host = Host(peers, None)
    host.wait(float("inf"), patience.look)
    host.admit()
    return host.peers
