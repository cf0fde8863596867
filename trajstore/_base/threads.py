"""Threads, and one pool of them for all encoding and decoding. NumPy and zstd release the GIL.

A signal's handler, or Ctrl-C, can interrupt the main thread between any two steps. So that thread
only ever waits on a `SimpleQueue`: `threading`'s own helpers would be left holding their locks.
"""

import _thread
import contextlib
import functools
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, Generic, ParamSpec, TypeVar, cast

from trajstore._base import cores, system

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")

# Less work than this is not worth a hand-over to another thread.
_BATCH_BYTES = 256 << 10
# What each of the kernel's threads gets at a time.
_WAVE_BYTES = 4 << 20
# More would only wait for each other's GIL.
_MOST_PYTHON_THREADS = 8


def thread_count() -> int:
    chosen = os.environ.get("TRAJSTORE_THREADS", "")
    if chosen.isdecimal() and int(chosen):
        return int(chosen)
    return cores.share()


def start(work: Callable[[], None], *, daemon: bool) -> bool:
    """Run `work` on a new thread. Return False if Python is exiting and starts no more threads."""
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
    """Wrap a function so that a call from the main thread runs on another, while main waits.

    Use it on a function that takes a lock which the background writer needs too.
    """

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
    """Map `work` over the tasks on the pool, in order and only a few results ahead."""
    # On small arrays the threads would mostly wait for each other's GIL.
    worthwhile = sum(size for size in sizes if size >= _BATCH_BYTES) >= 4 * _BATCH_BYTES
    threads = min(thread_count(), _MOST_PYTHON_THREADS) if worthwhile else 1
    if threads < 2 or not (pool := _pool(threads)):
        yield from map(work, tasks)
        return

    def run(batch: list[T]) -> list[R]:
        return [work(task) for task in batch]

    for results in _ahead(pool, run, _batches(tasks, sizes), 2 * threads):
        yield from results


def wave_bytes() -> int:
    return _WAVE_BYTES * -(-thread_count() // 2)


def in_waves(work: Callable[[T, int], R], waves: Iterable[T]) -> Iterator[R]:
    """Yield `work(wave, threads)` for each wave, where `work` starts that many threads itself.

    Two waves run at once, on half each, so that reading or writing one leaves no core idle.
    """
    threads, waves = thread_count(), iter(waves)
    first = deque(itertools.islice(waves, 2 if threads > 1 else 0))
    is_several = len(first) > 1
    # Emptied on the way, so that a wave's arrays are freed once it is done.
    waves = itertools.chain((first.popleft() for _ in range(len(first))), waves)
    if not is_several or not (pool := _pool(2)):
        return (work(wave, threads) for wave in waves)
    return _ahead(pool, lambda wave: work(wave, -(-threads // 2)), waves, 2)


def _ahead(
    pool: SimpleQueue[Callable[[], None]], work: Callable[[T], R], tasks: Iterable[T], most: int
) -> Iterator[R]:
    running: deque[_Call[R]] = deque()
    for task in tasks:
        running.append(_Call(functools.partial(work, task)))
        pool.put(running[-1])
        if len(running) > most:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


class LastingExecutor(ThreadPoolExecutor):
    """An executor that does the work in the caller's thread once Python has begun to exit.

    An ordinary one refuses work from then on, while frames are still being uploaded.
    """

    def submit(self, work: Callable[P, R], /, *arguments: P.args, **options: P.kwargs) -> Future[R]:
        with contextlib.suppress(RuntimeError):
            return super().submit(work, *arguments, **options)
        future: Future[R] = Future()
        try:
            future.set_result(work(*arguments, **options))
        except Exception as error:
            future.set_exception(error)
        return future


def map_waiting(work: Callable[[T], R], tasks: Sequence[T], at_once: int) -> list[R]:
    """Map work that mostly waits for a server over the tasks, with up to `at_once` under way."""
    if at_once < 2 or len(tasks) < 2:
        return list(map(work, tasks))
    with LastingExecutor(at_once) as pool:
        return list(pool.map(work, tasks))
