"""The names of the groups that hold runs which were set aside, such as "earlier-1"."""

import itertools
import re
from collections.abc import Collection

_NAME = re.compile(r"(?:(?P<group>.*)\.)?earlier-[1-9][0-9]{0,8}", re.DOTALL)


def is_set_aside(name: str | None) -> bool:
    return name is not None and _NAME.fullmatch(name) is not None


def former_name(name: str | None) -> str | None:
    """Return the name that a group had before it was set aside; for any other, its own."""
    return match["group"] if name and (match := _NAME.fullmatch(name)) else name


def of_group(group: str | None, names: Collection[str | None]) -> list[str]:
    """Pick the names of the runs that were set aside from this group."""
    return [name for name in names if name and name != group and former_name(name) == group]


def next_name(group: str | None, names: Collection[str | None]) -> str:
    start = "" if group is None else f"{group}."
    numbered = (f"{start}earlier-{number}" for number in itertools.count(1))
    return next(name for name in numbered if name not in names)
