"""Keeping a writer that has lost an archive from changing any of that archive's objects.

Its state files, stretches and parts are written by code that knows nothing of leases. So the check
is made where objects change, and finds the lease by the object's name.
"""

import re
from collections.abc import Callable

from trajstore._base import system
from trajstore._storage.location import Location

LEASE = "/writer"
# What the name of anything that belongs to an archive adds to the archive's own.
_OWN = re.compile(r"(\.trajstore-unfinished)?($|\.state-|\.(segments|stretches|ranks)($|/))")
_checks: dict[Callable[[], None], Location] = {}
system.after_fork(_checks.clear)


def is_of_the_archive(suffix: str) -> bool:
    return bool(_OWN.match(suffix))


def add(archive: Location, require_lease: Callable[[], None]) -> None:
    _checks[require_lease] = archive


def remove(require_lease: Callable[[], None]) -> None:
    _checks.pop(require_lease, None)


def check(location: Location, suffix: str) -> None:
    """Raise if an object belongs to an archive whose lease this process has held, and lost."""
    address = location.address + suffix
    for require_lease, archive in _checks.copy().items():
        is_beside = address.startswith(archive.address) and archive.options == location.options
        if is_beside and suffix != LEASE and is_of_the_archive(address[len(archive.address) :]):
            require_lease()
