"""Taking in each checkpoint once it is complete, while a trainer writes and prunes its folder."""

import contextlib
import importlib.util
import itertools
import signal
import sys
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from trajstore._base import text
from trajstore._checkpoints.formats import distributed, orbax
from trajstore._checkpoints.importing import order
from trajstore._checkpoints.importing.adding import Adder, OtherWeightsError
from trajstore._checkpoints.importing.discovery import Listing
from trajstore._checkpoints.importing.found import TRAINER_STATE, CheckpointError, FoundCheckpoint
from trajstore._checkpoints.importing.job import ImportJob
from trajstore._checkpoints.importing.labelling import Labelled
from trajstore.errors import FormatError, StorageError, TrajstoreError
from trajstore.trajectory.frame import unwrap

_PAUSE = 0.05
# Seconds that a checkpoint must stay as it is: one whose last file is known, and any other.
_SETTLE, _SETTLE_UNMARKED = 0.05, 1.0
_MARKED = (distributed.read_folder, orbax.read_folder)
# What has not changed for so long, and then does without growing, was a whole checkpoint.
_WHOLE_AFTER = 0.2


@dataclass
class _Seen:
    stamps: list[tuple[int, float]]
    since: float
    is_whole: bool  # by its library's last file, or its last bytes
    is_done: bool = False
    problem: str | None = None  # why it could not be taken in as it is now


class FolderWatcher:
    def __init__(self, job: ImportJob, adder: Adder) -> None:
        self._job, self._adder, self._run = job, adder, adder.run
        self._seen: dict[Path, _Seen] = {}
        # A logger writes a checkpoint's metrics after it, maybe long after.
        self._without_metrics: list[Labelled] = []
        self._metrics_stamp: tuple[int, int] | None = None
        job.is_live = True
        for last in map(unwrap, self._run[-1:]):
            if last.info.fields.source:  # an earlier import, whose state the next one replaces
                self._adder.opened.writer.go_on_from(last.info)
        self._placed: list[Labelled] = []
        self._last: Labelled | None = None
        self._lost: list[int] = []  # the numbers of those that have been reported as missed

    def run(self, follow: bool | Callable[[], bool]) -> None:
        with _stopped_by_signals() as stopped:
            # It takes seconds, in which a trainer could prune its first checkpoints.
            if importlib.util.find_spec("torch") and not self._has_any():
                importlib.import_module("torch")
            while not stopped and (not callable(follow) or follow()):
                start = time.monotonic()
                self._look(is_final=False)
                self._add_late_metrics()
                time.sleep(max(_PAUSE, min(time.monotonic() - start, 1.0)))
            listing, others = self._look(is_final=True)
            self._add_late_metrics()
            self._finish(listing, others)

    def _has_any(self) -> bool:
        with contextlib.suppress(StorageError):
            return bool(self._job.discover().found)
        return False

    def _look(self, is_final: bool) -> tuple[Listing, list[Labelled]]:
        for _ in range(100 if is_final else 1):
            try:
                listing = self._job.discover()
                ready = [one for one in listing.found if self._is_ready(one, is_final)]
                has_work = any(not self._seen[one.path].is_done for one in ready)
                if not ready or not (has_work or is_final):
                    self._note_pruned(listing)
                    return listing, []
                placed, others = self._job.label(ready, self._adder)
            except StorageError:  # the folder is not there yet, or changed while it was read
                continue
            self._note_pruned(listing)
            self._add(placed)
            for one in others:
                self._seen[one.found.path].is_done = True
            return listing, others
        return Listing(), []

    def _is_ready(self, found: FoundCheckpoint, is_final: bool) -> bool:
        stamps, now = found.stamps(), time.monotonic()
        has_mark = TRAINER_STATE in found.others or found.reader in _MARKED
        if (seen := self._seen.get(found.path)) is None or seen.stamps != stamps:
            if seen and not seen.is_done and _was_whole(seen, stamps, now):
                self._miss(f"{found.path}: missed one, which was written over before it was read.")
            # A zip file's index comes last.
            is_zip = found.files == (found.path,) and zipfile.is_zipfile(found.path)
            seen = self._seen[found.path] = _Seen(stamps, now, has_mark or is_zip)
        # Trainer writes that file last, and its arguments with the weights.
        if "training_args.bin" in found.others and not has_mark:
            return False
        return is_final or now - seen.since >= (_SETTLE if seen.is_whole else _SETTLE_UNMARKED)

    def _metrics_of(self, some: list[Labelled]) -> dict[str, dict[str, float]]:
        with contextlib.suppress(FormatError, StorageError):  # its first rows are still to come
            return self._job.metrics_of(some, self._run.frames, quiet=True)
        return {}

    def _add(self, placed: list[Labelled]) -> None:
        self._placed, metrics = placed, self._metrics_of(placed)
        for one in (one for one in placed if not self._seen[one.found.path].is_done):
            seen = self._seen[one.found.path]
            try:
                self._add_one(one, metrics.get(one.label, {}))
            except CheckpointError as error:
                seen.problem = str(error)
            seen.is_done = True

    def _add_late_metrics(self) -> None:
        waiting = self._without_metrics
        if not (waiting and (path := self._job.metrics_file(waiting)) and path.is_file()):
            return
        stamp = path.stat().st_size, len(self._run)
        if stamp != self._metrics_stamp:
            self._metrics_stamp, found = stamp, self._metrics_of(waiting)
            for label, metrics in found.items():
                self._adder.add_metrics(label, metrics)
            # The newest may get more rows yet, such as its validation's.
            self._without_metrics = [o for o in waiting[:-1] if not found.get(o.label)] + waiting[
                -1:
            ]

    def _add_one(self, one: Labelled, metrics: dict[str, float]) -> None:
        state = self._job.state_of(one.found)
        labels = itertools.chain([one.label], (f"{one.label}.{n}" for n in itertools.count(2)))
        for label in labels:  # a trainer may write one name again, or go back to an earlier step
            with contextlib.suppress(OtherWeightsError):
                own = Labelled(one.found, one.progress, label)
                is_new = self._adder.add(own, metrics, state != "none", beside=state == "last")
                break
        self._run.flush()
        self._job.note(own, is_new)
        if is_new:
            self._without_metrics.append(own)
            self._note_gap(own)
            if self._job.shows_progress:
                print(f"{text.printable(one.found.path)}: frame {label!r}", file=sys.stderr)
        if is_new or self._last is None or self._run[label].index >= self._run[-1].index:
            self._last = own

    def _miss(self, message: str) -> None:
        self._job.report.left_out.append(message)
        text.warn(message)

    def _note_pruned(self, listing: Listing) -> None:
        there = {one.path for one in listing.found}
        for path in [path for path in self._seen if path not in there and not path.exists()]:
            seen = self._seen.pop(path)
            if not seen.is_done or seen.problem:
                self._miss(f"{path}: missed, as it was pruned before it could be read.")
                self._lost += order.numbers_of(path.name)

    def _note_gap(self, new: Labelled) -> None:
        """Report checkpoints that came and went unseen, as gaps in the numbering show."""
        numbers = [int(one) for one in self._run.frames if one.isascii() and one.isdigit()]
        if not numbers or str(numbers[-1]) != new.label:
            return
        gaps = [b - a for a, b in itertools.pairwise(numbers) if b > a]
        if every := new.progress.every:
            numbers = [0, *numbers] if len(numbers) == 1 else numbers
        elif len(gaps) > 1 and all(gap % min(gaps) == 0 for gap in gaps):
            every = min(gaps)
        else:
            return
        missing = [
            number
            for a, b in itertools.pairwise(numbers[-2:] if new.progress.every else numbers)
            for number in range(a + every, b, every)
            if number not in self._lost
        ]
        if missing:
            self._lost += missing
            self._miss(
                f"{new.found.path.parent}: missed the checkpoints {text.listing(missing)}, if they "
                "were written: they were pruned or written over before they could be read."
            )

    def _finish(self, listing: Listing, others: list[Labelled]) -> None:
        job, report = self._job, self._job.report
        taken = {one.found.path for one in (*self._placed, *others)}
        unfinished = [one.path for one in listing.found if one.path not in taken]
        report.left_out += [f"{path}: it was not completely written" for path in unfinished]
        report.left_out += [one.problem for one in self._seen.values() if one.problem]
        report.left_out += map(str, listing.broken)
        job.skip(listing.strays, others, self._placed)
        job.keep_metrics_file(self._placed, self._adder)
        if self._last and job.state_of(self._last.found) == "last":
            self._move_state_into_the_archive(self._last)

    def _move_state_into_the_archive(self, last: Labelled) -> None:
        with contextlib.suppress(TrajstoreError):  # if it has gone, its state file stays
            self._adder.add(last, {}, with_state=True, beside=False)
            self._run.flush()
            self._adder.opened.writer.remove_state_files()


def _was_whole(seen: _Seen, stamps: list[tuple[int, float]], now: float) -> bool:
    """Return whether a changed file is the next checkpoint, and not more of the last one."""
    if len(stamps) != len(seen.stamps) or stamps[0] == seen.stamps[0]:
        return False
    has_grown = stamps[0][0] > seen.stamps[0][0]
    return seen.is_whole or (now - seen.since > _WHOLE_AFTER and not has_grown)


@contextlib.contextmanager
def _stopped_by_signals() -> Iterator[list[int]]:
    """Yield a list that the first SIGINT or SIGTERM is added to. A second acts as usual."""
    stopped: list[int] = []
    numbers = signal.SIGINT, signal.SIGTERM
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in numbers if is_main}

    def put_back() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def stop(number: int, frame: object) -> None:
        stopped.append(number)
        put_back()

    for number in before:
        signal.signal(number, stop)
    try:
        yield stopped
    finally:
        put_back()
