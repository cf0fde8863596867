"""The bounded queue behind which frames are encoded and written."""

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from trajstore._base import threads

MOST_FRAMES = 16
MOST_BYTES = 4 << 20


@dataclass(eq=False)
class WriteJob:
    run: Callable[[], object]  # must not raise
    size: int = 0
    frame: tuple[str | None, str] | None = None  # the group and the label that it takes


class WriteQueue:
    """Runs jobs in order, away from the caller's thread, where no Ctrl-C can cut one in half.

    A job is queued in one step, and callers hold no lock, so a signal's handler may call in at any
    moment. The thread is no daemon and lives only while there is work, so that Python finishes the
    jobs before it exits.
    """

    def __init__(self) -> None:
        self._jobs: deque[WriteJob] = deque()  # the first may be running
        self._waiting: deque[SimpleQueue[None]] = deque()
        self._running = threading.Lock()
        self._worker: int | None = None

    def labels(self, group: str | None) -> set[str]:
        return {job.frame[1] for job in self._jobs.copy() if job.frame and job.frame[0] == group}

    def is_at_its_last(self) -> bool:
        return len(self._jobs) <= 1

    def wait_for_room(self) -> None:
        """Wait until the queue has room. Call it before copying a frame, to bound that too."""
        self._wait(lambda jobs: len(jobs) < MOST_FRAMES and sum(j.size for j in jobs) <= MOST_BYTES)

    def drain(self) -> None:
        """Wait until the jobs that are queued now have run."""
        if self._jobs and self._worker != threading.get_ident():
            there = weakref.WeakSet(self._jobs.copy())  # not to keep their frames in memory
            self._wait(lambda jobs: not jobs or jobs[0] not in there)

    def _wait(self, ready: Callable[[deque[WriteJob]], bool]) -> None:
        while not ready(self._jobs.copy()):
            self._waiting.append(woken := SimpleQueue[None]())
            self._start()  # a Ctrl-C may have come between a job and its thread
            if not ready(self._jobs.copy()):
                with contextlib.suppress(Empty):
                    woken.get(timeout=1)

    def submit(self, job: WriteJob) -> None:
        self._jobs.append(job)
        self._start()

    def _start(self) -> None:
        if (
            self._jobs
            and not self._running.locked()
            and not threads.start(self._work, daemon=False)
        ):
            self._work()

    def _work(self) -> None:
        while self._jobs and self._running.acquire(blocking=False):
            self._worker = threading.get_ident()
            try:
                while self._jobs:
                    self._run_first()
            finally:
                self._worker = None
                self._running.release()

    def _run_first(self) -> None:
        try:
            self._jobs[0].run()
        finally:
            self._jobs.popleft()
            while self._waiting:
                self._waiting.popleft().put(None)
