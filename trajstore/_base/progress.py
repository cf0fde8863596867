"""Progress on standard error, for work that takes a while."""

import contextlib
import sys
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from trajstore._base import text

T = TypeVar("T")
# Work that yields the fraction done, often, so that its caller can show it or do other things.
Steps = Generator[float, None, T]
_SLOW_SECONDS = 2


def track(items: Collection[T], what: str, shown: bool, unit: str = "frame") -> Iterable[T]:
    return _bar(items, len(items), what, unit=unit) if shown else items


def if_slow(
    items: Iterable[T], total: int, what: str, shown: bool, unit: str = "frame"
) -> Iterable[T]:
    """Iterate over the items, with a progress bar that appears only if the work is slow."""
    return _bar(items, total, what, unit=unit, delay=_SLOW_SECONDS) if shown else items


def finish(steps: Steps[T], what: str, shown: bool) -> T:
    """Run a `Steps` generator to its end and return its result, with a progress bar if slow."""
    style = {"bar_format": "{l_bar}{bar}| {elapsed}<{remaining}", "delay": _SLOW_SECONDS}
    with _bar(None, 1000, what, disable=not shown, **style) as bar:
        while True:
            try:
                bar.update(int(1000 * next(steps)) - bar.n)
            except StopIteration as end:
                result: T = end.value
                return result


def part(steps: Steps[T], number: int, count: int) -> Steps[T]:
    """Run `steps` as part `number` of `count` equal parts, yielding the progress of the whole."""
    while True:
        try:
            yield (number + next(steps)) / count
        except StopIteration as end:
            result: T = end.value
            return result


def of_bytes(total: int, what: str, shown: bool) -> AbstractContextManager[Callable[[int], None]]:
    return counter(total, what, shown, "B")


@contextlib.contextmanager
def counter(
    total: int, what: str, shown: bool, unit: str = "frame"
) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a progress bar by a number of units."""
    if not shown:  # even a disabled bar starts a thread
        yield lambda count: None
        return
    with _bar(None, total, what, unit=unit, unit_scale=unit == "B") as bar:
        yield bar.update


def _bar(items: Any, total: int, what: str, **options: Any) -> Any:
    from tqdm import tqdm

    interval = 0.1 if sys.stderr.isatty() else 10  # a log file needs few lines
    return tqdm(items, text.printable(what), total, mininterval=interval, **options)
