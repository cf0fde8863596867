"""Splitting frames into tasks, and putting the results back in order."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from trajstore._base import limits
from trajstore._base import progress as progress_bar
from trajstore._history.history import History
from trajstore.trajectory.map import pools
from trajstore.trajectory.map.jobs import MapJob, Task


def map_frames(
    job: MapJob,
    positions: Sequence[int],
    executor: Any,
    ray_options: Mapping[str, Any] | None,
    progress: bool,
) -> list[Any]:
    """Return the job's result for each position. A repeated position is evaluated once."""
    unique = sorted(set(positions))
    chains = _chains(job.history, unique)
    with pools.opened(executor, job, ray_options) as pool:
        # Too few keyframes would leave workers idle; and a model needs every tensor anyway.
        if executor is None or (job.options is not None and len(chains) < pool.workers):
            tasks = _frame_by_frame(
                job.history.independent_reader(), chains, decode=executor is not None
            )
        else:
            tasks = map(Task, chains)
        results = dict(progress_bar.if_slow(_results(pool, tasks), len(unique), "map", progress))
    return [results[position] for position in positions]


def _chains(history: History, positions: Sequence[int]) -> list[list[tuple[int, str]]]:
    """Group the frames by the keyframe that they are decoded from, as `(position, id)` pairs.

    A long chain is cut up, so that several workers can share it.
    """
    chains = defaultdict(list)
    for frame in history.frames(positions):
        distance = frame.reader.since_keyframe()
        piece = distance // limits.USUAL_KEYFRAME_INTERVAL
        chains[frame.index - distance, piece].append((frame.index, frame.info.id))
    return list(chains.values())


def _frame_by_frame(
    history: History, chains: list[list[tuple[int, str]]], decode: bool
) -> Iterator[Task]:
    for one in (one for chain in chains for one in chain):
        yield Task([one], history.expected(*one).snapshot().arrays if decode else None)


def _results(pool: pools.Pool, tasks: Iterator[Task]) -> Iterator[tuple[int, Any]]:
    running: dict[Future[list[Any]], list[int]] = {}

    def finished() -> Iterator[tuple[int, Any]]:
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            yield from zip(running.pop(future), future.result(), strict=True)

    try:
        for task in tasks:
            running[pool.submit(task)] = [position for position, _ in task.frames]
            if len(running) >= 2 * pool.workers:
                yield from finished()
        while running:
            yield from finished()
    finally:
        for future in running:
            future.cancel()
