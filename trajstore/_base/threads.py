"""Threads, and one pool of them for all encoding and decoding. NumPy and zstd release the GIL.

A signal's handler, or Ctrl-C, can interrupt the main thread between any two steps. So that thread
only ever waits on a `SimpleQueue`: `threading`'s own helpers would be left holding their locks.
"""

import _thread
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from queue import SimpleQueue
from typing import Any, Generic, ParamSpec, TypeVar, cast

from trajstore._base import system

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")

# Less work than this is not worth a hand-over to another thread.
_BATCH_BYTES = 256 << 10


def thread_count() -> int:
    chosen = os.environ.get("TRAJSTORE_THREADS", "")
    if chosen.isdecimal() and int(chosen):
        return int(chosen)
    return min(core_count(), 8)


def core_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def start(work: Callable[[], None], *, daemon: bool) -> bool:
    """False if the interpreter is exiting, and starts no more threads."""
    started: SimpleQueue[bool] = SimpleQueue()

    def run() -> None:
        started.put(True)
        work()

    def spawn() -> None:
        try:
            threading.Thread(target=run, name="trajstore", daemon=daemon).start()
        except RuntimeError:
            started.put(False)

    try:
        _thread.start_new_thread(spawn, ())
    except RuntimeError:
        return False
    return started.get()


class _Call(Generic[R]):
    def __init__(self, work: Callable[[], R]) -> None:
        self._work = work
        self._outcome: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def __call__(self) -> None:
        try:
            self._outcome.put((self._work(), None))
        except BaseException as error:
            self._outcome.put((None, error))

    def result(self) -> R:
        value, error = self._outcome.get()
        if error:
            raise error
        return cast(R, value)


def off_the_main_thread(function: Callable[P, R]) -> Callable[P, R]:
    """For one that takes a lock which the background writer needs too."""

    @functools.wraps(function)
    def wrapper(*arguments: P.args, **options: P.kwargs) -> R:
        call = _Call(lambda: function(*arguments, **options))
        if threading.current_thread() is not threading.main_thread() or not start(
            call, daemon=False
        ):
            call()
        return call.result()

    return wrapper


@functools.cache
def _pool(threads: int) -> SimpleQueue[Callable[[], None]] | None:
    calls: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def serve() -> None:
        while True:
            calls.get()()

    return calls if sum(start(serve, daemon=True) for _ in range(threads)) else None


# A forked child has the pool's records but none of its threads.
system.after_fork(_pool.cache_clear)


def _batches(tasks: Sequence[T], sizes: Iterable[int]) -> list[list[T]]:
    batches: list[list[T]] = []
    filled = _BATCH_BYTES
    for task, size in zip(tasks, sizes, strict=True):
        if filled >= _BATCH_BYTES:
            batches.append([])
            filled = 0
        batches[-1].append(task)
        filled += size
    return batches


def ordered_map(work: Callable[[T], R], tasks: Sequence[T], sizes: Sequence[int]) -> Iterator[R]:
    """`map` on the pool, never more than a few results ahead of the consumer."""
    # On small arrays the threads would mostly wait for each other's GIL.
    worthwhile = sum(size for size in sizes if size >= _BATCH_BYTES) >= 4 * _BATCH_BYTES
    if not worthwhile or (threads := thread_count()) < 2 or not (pool := _pool(threads)):
        yield from map(work, tasks)
        return

    def run(batch: list[T]) -> list[R]:
        return [work(task) for task in batch]

    running: deque[_Call[list[R]]] = deque()
    for batch in _batches(tasks, sizes):
        running.append(_Call(functools.partial(run, batch)))
        pool.put(running[-1])
        if len(running) > 2 * threads:
            yield from running.popleft().result()
    while running:
        yield from running.popleft().result()
