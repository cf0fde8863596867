"""Progress on standard error, for work that takes a while."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from trajstore._base import text

T = TypeVar("T")


def track(
    items: Iterable[T], total: int, what: str, shown: bool, unit: str = "frame"
) -> Iterable[T]:
    return _bar(items, total, what, unit=unit) if shown else items


@contextlib.contextmanager
def of_bytes(total: int, what: str, shown: bool) -> Iterator[Callable[[int], None]]:
    """Yields what to call with each number of bytes done."""
    if not shown:
        yield lambda count: None
        return
    with _bar(None, total, what, unit="B", unit_scale=True) as bar:
        yield bar.update


def _bar(items: Any, total: int, what: str, **options: Any) -> Any:
    from tqdm import tqdm

    interval = 0.1 if sys.stderr.isatty() else 10  # a log file needs few lines
    return tqdm(items, text.printable(what), total, mininterval=interval, **options)
