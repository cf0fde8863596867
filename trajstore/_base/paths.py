"""Relative paths that come from users and archives, and temporary ones."""

import os
import re
import socket
import zlib
from collections.abc import Iterable

from trajstore.errors import UsageError

_LOCKED_TEMPORARY = re.compile(
    r"\.trajstore-([0-9a-f]{8})-([0-9a-f]{8})-[0-9a-f]{12}(\.[a-z]{3,6})?"
)


def stays_inside(path: str) -> bool:
    """Return whether a path is plain and relative, so no tool would unpack it outside a folder."""
    steps = path.split("/")
    plain = path.isprintable() and "\\" not in path and len(path) < 4096
    return plain and all(step not in ("", ".", "..") and len(step.encode()) < 256 for step in steps)


def temporary_beside(path: str) -> str:
    return os.path.join(os.path.dirname(path), f".trajstore-{os.urandom(6).hex()}")


def locked_temporary_beside(path: str) -> str:
    """Return a name for a file that is locked while it is needed, and may be removed when not."""
    machine, target = _marks(path)
    name = f".trajstore-{machine}-{target}-{os.urandom(6).hex()}"
    return os.path.join(os.path.dirname(path), name)


def temporaries_among(names: Iterable[str], path: str) -> list[str]:
    """Pick the locked temporaries that this machine made, or that were made for `path`.

    On some mounts a lock is not seen from other machines, so their other files may be in use.
    """
    machine, target = _marks(path)
    matches = filter(None, map(_LOCKED_TEMPORARY.fullmatch, names))
    return [match[0] for match in matches if match[1] == machine or match[2] == target]


def _marks(path: str) -> list[str]:
    names = socket.gethostname(), os.path.basename(path)
    return [f"{zlib.crc32(os.fsencode(name)):08x}" for name in names]


def bad_path(name: str, path: str) -> UsageError:
    return UsageError(
        f"{name}: expected a relative path for a record, such as 'notes/run.json', with no '..' "
        f"(and under 100 bytes in a keras_gtar .tar); found {path!r:.200}."
    )
