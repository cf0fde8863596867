"""The Keras callback for Ray's workers. Importing this module imports Keras.

A frame is synced before its checkpoint is reported, so the history is never behind the checkpoint
that Ray restarts from.
"""

import os
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from trajstore._base import text
from trajstore._base.fields import FrameFields, Parent
from trajstore._base.types import Schema, Snapshot
from trajstore._formats import opening
from trajstore._frameworks.capture import Capturer
from trajstore._frameworks.keras import training
from trajstore._history import checks, memory
from trajstore._history.stored import StoredFrame
from trajstore._history.writer import Writer
from trajstore._storage import locations
from trajstore._trainers.fit_writer import FitWriter, Settings
from trajstore._trainers.keras import fitting, loop, stored_fits
from trajstore._trainers.keras.callback import ArchiveCallback, Logs
from trajstore._trainers.keras.progress import FitProgress
from trajstore._trainers.ray import checkpoints, restarts
from trajstore._trainers.ray import worker as _worker
from trajstore.errors import LockedError, UsageError
from trajstore.trajectory.trajectory import KEYFRAME_INTERVAL, Trajectory

# How long a worker that Ray has given up may go on holding the history.
_LOCK_SECONDS = 60


class _RankLoop(loop.KerasLoop):
    """Every rank reads every variable, since that can be a collective operation."""

    writes = True

    def take(self, about: FrameFields, *, with_state: bool = False) -> None:
        self._about = about
        if self.writes:
            self.taken = super().snapshot(with_state).read_only()
        else:
            self._capturer.read_and_drop(self._callback.model, with_state)
            self.taken = Snapshot(Schema(()), ())

    def snapshot(self, with_state: bool) -> Snapshot:
        return self.taken

    def fields(self, with_metrics: bool) -> FrameFields:
        return replace(self._about, epoch=self.epoch, step=super().fields(False).step)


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
        parity: bool = True,
        segmented: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        keyframe_interval: int = KEYFRAME_INTERVAL,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(filename, period, "post_epoch", True, 0, None)
        name = self._name = checks.file_name(filename)
        if not opening.features_by_name(name).state:
            raise UsageError(f"{name}: resuming needs a .tar, not keras_gtar's layout.")
        self._options = {
            "tolerance": checks.tolerance(name, tolerance),
            "keyframe_interval": keyframe_interval,
            "parity": checks.flag(name, "parity", parity),
            "segmented": checks.flag(name, "segmented", segmented),
        }
        self._storage_options = storage_options
        self._metadata = checks.metadata(name, metadata)
        self._recorder: FitWriter | None = None  # rank 0's
        self._loop = _RankLoop(self)

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        self._loop.follow(self._name)

    def on_train_begin(self, logs: Logs = None) -> None:
        worker, progress = _worker.current(self._name), self._loop.take_progress(self._name)
        self._close_quietly()
        self._loop.begin(Capturer(self._name), progress)
        self._loop.writes = worker.rank == 0
        progress.begin(self._param("steps"))
        self.filename = checks.archive_name(worker.path_of(self._name), self._storage_options)
        self._config = worker.config | self._metadata
        self._fit, worker.fits = worker.fits, worker.fits + 1
        self._about = FrameFields(run=_worker.digest(os.fsencode(worker.folder)))
        self._earlier = self._frames_before_the_restart()
        with checkpoints.reported_frame(worker.restarted_from) as resumed:
            self._skipped = resumed is not None and resumed.info.fields.fit != self._fit
            self._was_over = resumed is not None and self._resume(resumed, progress, worker.rank)
        if resumed is None:
            progress.start_afresh()
        if self._skipped:
            return
        worker.restarted_from = None  # Ray may prune it from now on
        if worker.rank == 0:
            self._recorder = self._open_history(worker, resumed)

        def begin() -> None:
            self._loop.take(self._about)
            if self._recorder:
                parent = None if resumed is None else Parent(resumed.info.id, resumed.label)
                self._recorder.begin(parent, self._config)
            del self._loop.taken

        fitting.when_built(self.model, begin)

    def _frames_before_the_restart(self) -> list[StoredFrame]:
        if not locations.exists(locations.locate(name := os.fspath(self.filename)), name):
            return []
        history, ours = Trajectory(self.filename)._history, (self._fit, self._about.run)
        frames = history.frames(range(len(history)))
        return [one for one in frames if (one.info.fields.fit, one.info.fields.run) == ours]

    def _resume(self, frame: StoredFrame, progress: FitProgress, rank: int) -> bool:
        """From the checkpoint's frame, of this fit or a later one. Whether this one is over."""
        fields, done = frame.info.fields, [one.info for one in self._earlier]
        if self._skipped:
            last = self._earlier[-1] if self._earlier else None
            outcome = (
                None
                if last is None
                else stored_fits.outcome(Trajectory(self.filename)._history, last)
            )
            progress.skip(last, done, outcome, own_random=rank > 0)
            return True
        self._loop.epoch, rate = fields.epoch, fitting.learning_rate(self.model)
        loop.restore(self.model, frame)
        # Tune has changed the hyperparameters, and the optimizer's state must not undo that.
        if fields.config != _worker.config_digest(self._config):
            training.set_learning_rate(self.model, rate)
        stopped = bool(fields.stopped_early)
        return not progress.go_on(frame, done, lambda: None, stopped=stopped, own_random=rank > 0)

    def _open_history(self, worker: _worker.Worker, resumed: StoredFrame | None) -> FitWriter:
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
        if (at := worker.positions.get(self._name)) is None:
            info = None if resumed is None else resumed.info
            at = restarts.wind_back(run._history, str(self._about.run), self._fit, info)
        worker.positions[self._name], at.fit = at, self._fit
        return FitWriter(run._writing(), self._loop, Settings(), at)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        fitting.start_at(self.model, None)
        if progress := self._loop.progress:
            progress.epoch_began(epoch)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._loop.epoch, self._loop.latest, stopped = epoch, logs or {}, self.model.stop_training
        if self._recorder:
            self._recorder.advance(epochs=1)
        last = epoch + 1 == self._param("epochs") or stopped
        if progress := self._loop.progress:
            progress.epoch_ended(epoch, self._loop.latest, last)
        # A frame whose report was lost is superseded, even if it would not be due this time.
        again = any(one.info.fields.epoch == epoch for one in self._earlier)
        if (epoch + 1) % self.period and not last and not again:
            return
        config = _worker.config_digest(self._config)
        about = replace(self._about, config=config, stopped_early=bool(stopped) or None)
        (worker := _worker.current(self._name)).wait_for_upload()
        self._loop.take(about, with_state=True)
        metrics, write = self._loop.metrics(), None
        if self._recorder and self._run is not None and (info := self._recorder.log(last=last)):
            whole = self._loop.taken.with_fit_state(self._loop.fit_state())
            frame = memory.frame_of(self._name, info, whole)
            write = partial(_write_checkpoint, self._run._writing(), frame)
        del self._loop.taken
        try:
            worker.report({**metrics, "epoch": epoch + 1}, write)
        except BaseException:  # Tune ends a trial from in there
            self._close_quietly()
            raise

    def on_train_end(self, logs: Logs = None) -> None:
        try:
            _worker.current(self._name).wait_for_upload()
            fitting.start_at(self.model, None)
            if self._was_over:
                self._restore_outcome()
            if not self._skipped:
                self._loop.take(self._about)
                if self._recorder:
                    self._recorder.end()
                del self._loop.taken
        finally:
            self.close()
            self._loop.release()

    def _restore_outcome(self) -> None:
        """Only the history has what a fit ended with, and the rest of the function may need it."""
        earlier = self._earlier
        ended = bool(earlier) and ".end" in earlier[-1].label
        if earlier and (
            self._skipped or (ended and earlier[-1].info.fields.epoch == self._loop.epoch)
        ):
            loop.restore(self.model, earlier[-1], state=False)
            if progress := self._loop.progress:
                progress.end_skipped()
        elif self._skipped:
            text.warn(
                f"{self.filename}: fit {self._fit} is skipped, as the checkpoint is of a later "
                "one, but its weights are not in this history. Its model stays as it was."
            )

    def _before_close(self) -> None:
        self._recorder = None


def _write_checkpoint(history: Writer, frame: StoredFrame, folder: str) -> None:
    checkpoints.write_frame(frame, folder)
    history.flush()
