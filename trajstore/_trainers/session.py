"""The engine under every recorder: it holds the archive open and stores the frames of one fit."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from trajstore._base import text
from trajstore._base.types import FrameInfo, Snapshot
from trajstore._frameworks import trials
from trajstore._frameworks.torch.distributed.ranks import Ranks
from trajstore._history import checks
from trajstore._history.history import title_of
from trajstore._storage import files
from trajstore._trainers import hyperparameters, runs
from trajstore._trainers.fit_writer import FitWriter, Position, Settings
from trajstore._trainers.loop import Loop
from trajstore._trainers.options import Options
from trajstore.errors import StorageError, UsageError
from trajstore.trajectory.open_run import OpenRun


class Session:
    """One fit, on one rank. Every rank makes the same calls, whether it writes or not.

    A recorder calls `open`, `choose_run` and `start_fit`; then `advance`, `store_if_due` and
    `step_ended` as training goes; and at last `end_fit` and `close`.
    """

    def __init__(
        self, options: Options, loop: Loop, settings: Settings, ranks: Ranks | None = None
    ) -> None:
        self.options, self.loop, self.settings = options, loop, settings
        self.ranks, self.location = ranks or Ranks(), options.locate()
        self.title = title_of(self.location.name, trials.group_name(options.group))
        self.run: OpenRun | None = None  # on each rank that writes, unless opening has failed
        self.fit: FitWriter | None = None  # on rank 0
        self.progress = 0  # the count at which the period was last tested

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        """Apply `on_error` to opening the archive and to reading what a fit resumes from."""
        options = self.options
        # Training without the state of an archive that is there would start its run again.
        must_work = options.resume and options.on_error == "warn" and files.exists(self.location)
        with contextlib.nullcontext() if must_work else self._tolerating():
            yield

    def open(self) -> OpenRun:
        options = replace(self.options, sharded=self.ranks.writing_together or False)
        self.run = OpenRun(self.location, "a" if options.append else "w", options.group, options)
        return self.run

    def choose_run(
        self, weights: Callable[[], Snapshot | None], *, is_under_way: bool = False, why: str = ""
    ) -> FrameInfo | None:
        """Return the frame that a fit's starting weights go on from, or make room for a new run.

        `weights` gives None for a model that has none yet. `why` may say what has changed.
        """
        assert self.run is not None
        history = self.run.history
        if not len(history):
            return None
        if (snapshot := weights()) is not None:
            start = runs.StartingWeights(self.run.writer, snapshot)
            if (earlier := runs.earlier_that_ends_with(history, start)) is not None:
                self.bring_back(earlier.group_name)
                return history.group.info(len(history) - 1)
            if origin := runs.origin_of(history, start, is_under_way=is_under_way):
                return origin
        elif is_under_way:
            return history.group.info(history.group.newest())
        frames, name = text.plural(len(history), "frame"), self.run.set_aside()
        text.tell(
            f"{self.title}: this is a new run{why and f', since {why}'}. The earlier one, with "
            f"{frames}, is kept as the group {name!r}."
        )
        return None

    def bring_back(self, name: str | None) -> None:
        """Let the group's name stand again for a run that was set aside."""
        assert self.run is not None
        text.tell(
            f"{self.title}: this is the run that was kept as {name!r}, so it gets the name back. "
            f"The later one is kept as the group {self.run.set_aside(name)!r}."
        )

    def start_fit(self, at: Position, found: Mapping[str, Any] | None = None) -> FitWriter:
        """Start a fit, whose metadata is the user's and what was `found`, such as a config."""
        assert self.run is not None
        given = dict(self.options.metadata or {})
        trial = trials.current() if self.options.group is trials.AUTO else None
        searched = hyperparameters.plain(trial.values) if trial else {}
        try:
            metadata = checks.metadata(self.title, {**(found or {}), **searched, **given})
        except UsageError as error:
            text.warn(f"not storing the model's config. {error}")
            metadata = given
        self.fit = FitWriter(self.run.writer, self.loop, self.settings, at, metadata)
        return self.fit

    def advance(self, *, epochs: int = 0, batches: int = 0) -> None:
        if self.fit:
            self.fit.advance(epochs=epochs, batches=batches)

    def is_due(self, progress: int, since: int | None = None) -> bool:
        """Whether the count has reached a multiple of the period. It may move several at once."""
        period = self.options.period
        return progress // period > (self.progress if since is None else since) // period

    def store_if_due(self, progress: int, *, is_last: bool = False) -> bool:
        """Store a frame if the period offers one and a rule wants it, and return whether it did."""
        is_due, self.progress = is_last or self.is_due(progress), progress
        if not is_due:
            return False
        self.loop.collect_metrics()
        if not (is_last or self._is_wanted()):
            return False
        self.store(is_last=is_last)
        return True

    def _is_wanted(self) -> bool:
        if not self.settings.schedule.has_rules:
            return True
        wanted = self.fit is not None and self.fit.is_wanted()
        return bool(self.ranks.share(f"wanted/{self.progress}", wanted))

    def store(self, *, is_last: bool = False) -> FrameInfo | None:
        """Store a frame now. Rank 0 gets its description, unless the count has a frame already."""
        stored: FrameInfo | None = None

        def log() -> None:
            nonlocal stored
            stored = self.fit.log(last=is_last) if self.fit else None

        with self.loop.collected_state(f"state/{self.progress}"):
            self.write(log)
        return stored

    def note(
        self,
        metrics: Mapping[str, float],
        epoch: int | None,
        step: int | None,
        *,
        is_within: bool = False,
    ) -> None:
        """Keep what was logged at a moment that may have no frame, as `FitWriter.note` does."""
        if self.fit:
            self.fit.note(metrics, epoch, step, is_within)
            # In a sharded run they wait for a frame, as a failure is raised on every rank there.
            if self.fit.has_logs_due and not self.ranks.writing_together:
                self.write(self.fit.write_logs)

    def step_ended(self) -> None:
        """Note how far the fit has come. Call this last, whether there was a frame or not."""
        if self.fit and self.ranks.writing_together:  # a failure would be raised on this rank alone
            self.fit.epoch_ended(may_write=False)
        elif self.fit:
            self.write(self.fit.epoch_ended)

    def end_fit(self) -> None:
        """Leave the final weights as the last frame."""
        self.write(self.fit.end if self.fit else lambda: None)

    def write(self, action: Callable[[], object]) -> None:
        """Have rank 0 do an `action` under `on_error`. In a sharded run the others serve it."""
        if (run := self.run) is None:
            return

        def act() -> None:
            # By itself, so that the report of an earlier frame's failure does not cost this one.
            with self._tolerating():
                run.writer.raise_failures()
            with self._tolerating():
                action()

        if run.rank_writer:
            run.rank_writer.run("record", act, self.loop.bind)
        else:
            act()

    @contextlib.contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            if self.options.on_error != "warn":
                raise
            text.warn(f"{error} Training goes on.")

    def close(self, error: BaseException | None = None, *, repeat: bool = True) -> None:
        """Finish writing and give up the file. `error` is what ended the loop, if anything did."""
        run, fit, self.fit = self.run, self.fit, None
        if run is None and self.ranks.writing_together:
            self.ranks.writing_together.end(error)
        try:
            if run is not None:
                with self._tolerating(), contextlib.ExitStack() as stack:
                    stack.push(lambda _, raised, __: run.close(raised or error, repeat=repeat))
                    if fit and not isinstance(error, StorageError):
                        fit.write_logs()
                        fit.note_progress()
        except BaseException:
            self.ranks.close(waits=False)
            raise
        finally:  # only now: a signal's handler may call this again, and must wait too
            self.run = None
        self.ranks.close(waits=error is None)
