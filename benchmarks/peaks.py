"""The most memory that a piece of work takes, as Linux counts it, in a process of its own."""

import multiprocessing
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple


class Use(NamedTuple):
    peak: int
    added: int  # since the work began, or since it called `start_now`
    seconds: float


_start = [0, 0.0]


def _status(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


def start_now() -> None:
    """Leave out of the count all that the work has set up so far."""
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    _start[:] = _status("VmRSS"), time.perf_counter()


def _measured(work: Callable[..., object], *arguments: Any) -> Use:
    start_now()
    work(*arguments)
    peak = _status("VmHWM")
    return Use(peak, peak - int(_start[0]), time.perf_counter() - _start[1])


def in_a_new_process(work: Callable[..., object], *arguments: Any) -> Use:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, work, *arguments).result()
