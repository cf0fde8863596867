"""The Keras callbacks. Importing this module imports Keras."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from trajstore._adapters.keras import fitting
from trajstore._history import checks
from trajstore._logging.callback import ArchiveCallback, Logs
from trajstore._logging.fitlog import FitLog
from trajstore.errors import UsageError, UsageTypeError
from trajstore.trajectory import KEYFRAME_INTERVAL, Trajectory

__all__ = ["GTARLogger", "Logger"]


class Logger(ArchiveCallback):
    """Stores the initial weights, then a frame every `period` epochs or batches.

    A label counts the epochs (or batches) completed in the group, over all its fits, and starts no
    lower than `step_offset`. `when` is "post_epoch", "pre_epoch", "post_batch" or "pre_batch".
    `append=False` replaces the archive (or the `group`), once. `extras(model)` returns a dict of
    arrays to store with each frame. With `on_error="warn"`, training outlives a full disk. With a
    `tolerance`, only the last frame of each fit is exact.

    Put it last among the callbacks, so that it sees what the others did.
    """

    def __init__(
        self,
        filename: str | os.PathLike[str],
        period: int = 1,
        when: str = "post_epoch",
        append: bool = True,
        step_offset: int = 0,
        group: str | None = None,
        *,
        tolerance: float | None = None,
        extras: Callable[[Any], Mapping[str, Any]] | None = None,
        keyframe_interval: int = KEYFRAME_INTERVAL,
        on_error: str = "raise",
    ) -> None:
        super().__init__(filename, period, when, append, step_offset, group)
        if extras is not None and not callable(extras):
            raise UsageTypeError(
                f"{filename}: expected a function of the model for `extras`, found {extras!r:.80}."
            )
        if on_error not in ("raise", "warn"):
            raise UsageError(
                f"{filename}: `on_error` must be 'raise' or 'warn', found {on_error!r}."
            )
        self._extras = extras
        self._options = {
            "keyframe_interval": keyframe_interval,
            "tolerance": checks.tolerance(str(filename), tolerance),
        }
        self._warns = on_error == "warn"
        self._mode = "a" if append else "w"
        self._log: FitLog | None = None
        self._epoch = self._batches_before = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        with self._tolerating():
            run = self._open(self._mode, **self._options)
            self._mode = "a"
            unit = "batches" if self.when.endswith("batch") else "epochs"
            log = self._log = FitLog(run, unit, self.period, self.step_offset, self._extras)
            fitting.when_built(self.model, lambda: self._do(log, log.begin))

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if log := self._log:
            self._epoch, self._batches_before = epoch, log.counts.batches
            if self.when == "pre_epoch" and log.is_due:
                self._do(log, log.log)

    def _batch_begin(self, batch: int) -> None:
        if (log := self._log) and self.when == "pre_batch" and log.is_due:
            self._do(log, log.log)

    def _batch_end(self, batch: int, logs: Logs) -> None:
        if log := self._log:
            # With steps_per_execution, `batch` moves several at once and can overshoot the epoch.
            done = min(batch + 1, self._param("steps") or batch + 1)
            log.counts.batches, log.epoch, log.logs = (
                self._batches_before + done,
                self._epoch,
                logs or {},
            )
            if self.when == "post_batch" and log.is_due:
                self._do(log, log.log)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if log := self._log:
            log.counts.epochs += 1
            if self.when.endswith("epoch"):
                log.counts.batches += self._param("steps") or 0
            log.epoch, log.logs = epoch, dict(logs or {})
            # The last epoch is stored now: by the end of the fit its weights may have been swapped.
            last = epoch + 1 == self._param("epochs") or self.model.stop_training
            if last:
                self._do(log, log.log_last)
            elif self.when == "post_epoch" and log.is_due:
                self._do(log, log.log)
            self._do(log, log.skip)

    def on_train_end(self, logs: Logs = None) -> None:
        try:
            if log := self._log:
                self._do(log, log.end)
        finally:
            self.close()

    def _param(self, name: str) -> int | None:
        return (getattr(self, "params", None) or {}).get(name)

    def _do(self, log: FitLog, action: Callable[[Any], None]) -> None:
        if log is self._log and self._run is not None:
            # By itself, so that the report of an earlier frame's failure does not cost this one.
            with self._tolerating():
                self._run._writing().raise_failures()
            with self._tolerating():
                action(self.model)

    def _before_close(self) -> None:
        log, self._log = self._log, None
        if log:
            log.note_progress()


class GTARLogger(ArchiveCallback):
    """keras_gtar's callback, with its labels: Keras's epoch, or a running count of batches.

    As there, "0" is the model after one epoch, a second fit supersedes the first one's frames, and
    `append=False` starts anew at every fit. `Logger` does none of that.
    """

    def __init__(
        self,
        filename: str | os.PathLike[str],
        period: int = 1,
        when: str = "post_epoch",
        append: bool = True,
        step_offset: int = 0,
        group: str | None = None,
    ) -> None:
        super().__init__(filename, period, when, append, step_offset, group)
        self.batches = 0
        self._built = False
        self._waiting: list[str] = []

    def on_train_begin(self, logs: Logs = None) -> None:
        run = self.trajectory = self._open("a" if self.append else "w")
        self._built, self._waiting = False, []
        fitting.when_built(self.model, lambda: self._begin(run))

    def _begin(self, run: Trajectory) -> None:
        if run is self._run:
            self._built = True
            run.save_model(self.model)
            for label in self._waiting:
                run.save(self.model, label)

    def _save(self, index: int, when: str, logs: Logs = None) -> None:
        index += self.step_offset
        if when != self.when or index % self.period:
            return
        if not self._built:
            self._waiting.append(str(index))
            return
        run, metrics = self.trajectory, fitting.scalars(logs)
        run._writing().append(
            lambda: run._capturer.snapshot(self.model), str(index), metrics=metrics, supersede=True
        )

    def _batch_begin(self, batch: int) -> None:
        self._save(self.batches, "pre_batch")

    def _batch_end(self, batch: int, logs: Logs) -> None:
        self._save(self.batches, "post_batch", logs)
        self.batches += 1

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._save(epoch, "pre_epoch")

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._save(epoch, "post_epoch", logs)

    def on_train_end(self, logs: Logs = None) -> None:
        self.close()
