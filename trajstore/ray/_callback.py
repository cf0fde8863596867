"""The Keras callback for Ray's workers. Importing this module imports Keras."""

import os
import shutil
import time
from collections.abc import Mapping
from typing import Any

from trajstore._adapters.capture import Capturer
from trajstore._adapters.keras import fitting
from trajstore._base import text
from trajstore._base.types import Snapshot
from trajstore._formats.gtar import containers
from trajstore._history import checks
from trajstore._history.frame import Frame
from trajstore._keras_fit.callback import ArchiveCallback, Logs
from trajstore._recording import resume
from trajstore.errors import LockedError, UsageError
from trajstore.ray import _checkpoints, _restarts, _worker
from trajstore.ray._scribe import Course, Scribe
from trajstore.trajectory import KEYFRAME_INTERVAL

# How long a worker that Ray has given up may go on holding the history.
_LOCK_SECONDS = 60


class Logger(ArchiveCallback):
    """For every worker of a Ray Train run, or a Tune trial. Put it last among the callbacks.

    Every `period` epochs rank 0 appends a frame to `filename`, in the run's storage, and all ranks
    report the metrics, with a checkpoint of that frame and its training state. When Ray restarts
    the function, the fit goes on from the last checkpoint. A trial's hyperparameters, and
    `metadata`, become the archive's.
    """

    def __init__(
        self,
        filename: str | os.PathLike[str] = "history.tar",
        period: int = 1,
        *,
        tolerance: float | None = None,
        keyframe_interval: int = KEYFRAME_INTERVAL,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(filename, period, "post_epoch", True, 0, None)
        name = self._name = checks.file_name(filename)
        if containers.by_name(name):
            raise UsageError(f"{name}: resuming needs a .tar, not keras_gtar's layout.")
        self._options = {
            "tolerance": checks.tolerance(name, tolerance),
            "keyframe_interval": keyframe_interval,
        }
        self._metadata = checks.metadata(name, metadata)
        self._capturer = Capturer(name)
        self._scribe: Scribe | None = None
        self._fit = 0
        self._config: dict[str, Any] = {}
        self._earlier: list[Frame] = []  # this fit's, from before a restart
        self._skipped = self._was_over = False
        self._epoch: int | None = None

    def on_train_begin(self, logs: Logs = None) -> None:
        worker, model = _worker.current(self._name), self.model
        self.filename, self._config = worker.path_of(self._name), worker.config | self._metadata
        self._fit, worker.fits = worker.fits, worker.fits + 1
        self._earlier = _restarts.earlier_frames(self.filename, worker.folder, self._fit)
        with _restarts.frame_in(worker.restarted_from) as resumed:
            self._skipped = resumed is not None and resumed.fit != self._fit
            if not self._skipped:
                worker.restarted_from = None  # Ray may prune it from now on
            self._epoch, self._was_over = None, False
            if resumed is not None:
                self._resume(resumed)
            if self._skipped:
                return
            self._scribe = self._open_history(worker, resumed) if worker.rank == 0 else None

        def begin() -> None:
            snapshot = self._snapshot()
            if self._scribe:
                self._scribe.begin(snapshot, self._fields(), resumed)

        fitting.when_built(model, begin)

    def _resume(self, frame: Frame) -> None:
        """`frame` is the checkpoint's: of this fit, or of a later one."""
        epochs = self._param("epochs") or 0
        following = epochs if self._skipped else (frame.epoch or 0) + 1
        if not self._skipped:
            self._epoch = frame.epoch
            _restarts.restore(frame, self.model, self._config)
        self._was_over = following >= epochs or "stopped_early" in frame._info.fields
        done = [one for one in self._earlier if one.metrics and (one.epoch or 0) < following]
        resume.fill_history(resume.Plan(0, logs=[one.metrics for one in done]), self.model)
        fitting.start_at(self.model, epochs if self._was_over else following)

    def _open_history(self, worker: _worker.Worker, resumed: Frame | None) -> Scribe:
        deadline = time.monotonic() + _LOCK_SECONDS
        while True:
            try:
                run = self._open("a", **self._options)
                break
            except LockedError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.5)
        run.update_metadata(self._config)
        is_first = self._name not in worker.courses
        scribe = Scribe(
            run, worker.folder, worker.courses.setdefault(self._name, Course()), self._config
        )
        if is_first:
            scribe.take_up(self._fit, resumed)
        return scribe

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        fitting.start_at(self.model, None)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._epoch, model = epoch, self.model
        if self._scribe:
            self._scribe.count_epoch()
        last = epoch + 1 == self._param("epochs") or model.stop_training
        # A frame whose report was lost is superseded, even if it would not be due this time.
        if (epoch + 1) % self.period and not last and all(f.epoch != epoch for f in self._earlier):
            return
        # On every rank: reading a variable that is synced on read is a collective operation.
        snapshot, metrics = self._snapshot(with_state=True), fitting.metrics(model, logs)
        fields = self._fields() | {"stopped_early": model.stop_training or None}
        fields["config"] = _restarts.config_digest(self._config)
        folder = None
        if scribe := self._scribe:
            name = _checkpoints.FRAME_FILE
            folder = _checkpoints.create(
                lambda to: scribe.log(snapshot, fields, metrics, last, os.path.join(to, name)),
                name,
                None,
                None,
            ).path
        try:
            _worker.current(self._name).report({**metrics, "epoch": epoch + 1}, folder)
        except BaseException:  # Tune ends a trial from in there
            self._close_quietly()
            raise
        finally:
            if folder:
                shutil.rmtree(folder, ignore_errors=True)

    def on_train_end(self, logs: Logs = None) -> None:
        try:
            fitting.start_at(self.model, None)
            if self._was_over:
                self._restore_outcome()
            if not self._skipped:
                snapshot = self._snapshot()
                if self._scribe:
                    self._scribe.end(snapshot, self._fields())
        finally:
            self.close()

    def _restore_outcome(self) -> None:
        """Only the history has what a fit ended with, and the rest of the function may need it."""
        if self._earlier and (self._skipped or self._earlier[-1].epoch == self._epoch):
            resume.restore(resume.Plan(0, self._earlier[-1]), self.model)
        elif self._skipped:
            text.warn(
                f"{self.filename}: fit {self._fit} is skipped, as the checkpoint is of a later "
                "one, but its weights are not in this history. Its model stays as it was."
            )

    def _before_close(self) -> None:
        self._scribe = None

    def _snapshot(self, *, with_state: bool = False) -> Snapshot:
        return self._capturer.snapshot(self.model, None, with_state)

    def _fields(self) -> dict[str, Any]:
        return {"fit": self._fit, "epoch": self._epoch, "step": fitting.optimizer_step(self.model)}
