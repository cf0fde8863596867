"""Checking that a trainer still has the private names on which resuming rests.

Each trainer's folder lists its names in an `internals.py`, and checks them when a fit starts.
"""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from trajstore._base import text
from trajstore.errors import UsageError

_WAY_OUT = "Upgrade trajstore, or install an earlier release of the trainer."


def lacking(owner: Any, paths: Iterable[str]) -> list[str]:
    """Return those dotted paths of attributes that lead nowhere from `owner`."""
    return [path for path in paths if not _has(owner, path)]


def _has(owner: Any, path: str) -> bool:
    name, _, rest = path.partition(".")
    if rest:
        return hasattr(owner, name) and _has(getattr(owner, name), rest)
    # Where no instance exists yet, a class's `__init__` tells which attributes one will have.
    bases = owner.__mro__ if isinstance(owner, type) else ()
    made = (getattr(vars(base).get("__init__"), "__code__", None) for base in bases)
    return hasattr(owner, name) or any(code and name in code.co_names for code in made)


def problem(package: str, missing: Sequence[str]) -> str:
    """Say what a release lacks, as a clause for a message."""
    release = f"{package} {getattr(sys.modules.get(package), '__version__', '')}".strip()
    return f"{release} lacks {text.listing(missing)}, which resuming relies on"


def warn_of_no_resuming(title: str, reason: str) -> None:
    text.warn(f"{title}: frames are stored, but this run cannot be resumed: {reason}. {_WAY_OUT}")


def cannot_resume(title: str, reason: str) -> UsageError:
    return UsageError(f"{title}: cannot resume: {reason}. Nothing stored is lost. {_WAY_OUT}")
