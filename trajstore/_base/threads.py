"""One pool of threads for all encoding and decoding. NumPy and zstd release the GIL."""

import functools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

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


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, thread_name_prefix="trajstore")


# A forked child has the pool's records but none of its threads.
os.register_at_fork(after_in_child=_pool.cache_clear)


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
    if not worthwhile or (threads := thread_count()) < 2:
        yield from map(work, tasks)
        return

    def run(batch: list[T]) -> list[R]:
        return [work(task) for task in batch]

    running: deque[Future[list[R]]] = deque()
    for batch in _batches(tasks, sizes):
        try:
            running.append(_pool(threads).submit(run, batch))
        except RuntimeError:  # the interpreter is exiting, and the last frames must still land
            running.append(Future())
            running[-1].set_result(run(batch))
        if len(running) > 2 * threads:
            yield from running.popleft().result()
    while running:
        yield from running.popleft().result()
