"""The bounded queue behind which frames are encoded and written."""

import threading
from collections import deque
from collections.abc import Callable

MOST_FRAMES = 16
MOST_BYTES = 4 << 20


class WriteQueue:
    """Runs jobs in order, away from the caller's thread, where no Ctrl-C can cut one in half.

    The thread is no daemon and lives only while there is work, so that Python finishes the jobs
    before it exits. Jobs must not raise.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._jobs: deque[tuple[Callable[[], None], int]] = deque()
        self._bytes = 0
        self._running = threading.Lock()
        self._worker: threading.Thread | None = None

    def wait_for_room(self) -> None:
        """Called before a frame is copied, so that the copy counts against the bound."""
        self._wait(lambda: len(self._jobs) < MOST_FRAMES and self._bytes <= MOST_BYTES)

    def drain(self) -> None:
        if self._jobs and self._worker is not threading.current_thread():
            self._wait(lambda: not self._jobs)

    def _wait(self, ready: Callable[[], bool]) -> None:
        while not ready():
            self._start()  # a Ctrl-C may have come between a job and its thread
            with self._changed:
                self._changed.wait_for(ready, timeout=1)

    def submit(self, job: Callable[[], None], size: int = 0) -> None:
        with self._changed:
            self._jobs.append((job, size))
            self._bytes += size
        self._start()

    def _start(self) -> None:
        if self._jobs and not self._running.locked():
            try:
                threading.Thread(target=self._work, name="trajstore-writer", daemon=False).start()
            except RuntimeError:  # the interpreter is exiting
                self._work()

    def _work(self) -> None:
        while self._jobs and self._running.acquire(blocking=False):
            self._worker = threading.current_thread()
            try:
                while self._jobs:
                    self._run_first()
            finally:
                self._worker = None
                self._running.release()

    def _run_first(self) -> None:
        try:
            self._jobs[0][0]()
        finally:
            with self._changed:
                self._bytes -= self._jobs.popleft()[1]
                self._changed.notify_all()
