"""Progress on standard error, for work that takes a while."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from trajstore._base import text

T = TypeVar("T")


def track(
    items: Iterable[T], total: int, what: str, shown: bool, unit: str = "frame"
) -> Iterable[T]:
    if not shown:
        return items
    from tqdm import tqdm

    interval = 0.1 if sys.stderr.isatty() else 10  # a log file needs few lines
    return tqdm(items, text.printable(what), total, unit=unit, mininterval=interval)
