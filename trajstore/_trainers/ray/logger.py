"""The Keras callback for Ray's workers. Importing this module imports Keras.

A frame is synced before its checkpoint is reported, so the history is never behind the checkpoint
that Ray restarts from.
"""

import os
import time
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from trajstore._base import text
from trajstore._base.fields import FrameFields
from trajstore._base.types import FrameInfo, FrameKind, Schema, Snapshot
from trajstore._formats import opening
from trajstore._frameworks.capture import Capturer
from trajstore._frameworks.keras import training
from trajstore._history import attachments, memory
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame
from trajstore._history.writer import Writer
from trajstore._storage import files
from trajstore._storage.location import file_name
from trajstore._trainers import runs
from trajstore._trainers.fit_writer import Settings, next_fit
from trajstore._trainers.keras import fitting, loop, stored_fits
from trajstore._trainers.keras.callback import ArchiveCallback, Logs
from trajstore._trainers.keras.progress import FitProgress
from trajstore._trainers.options import Options, StorageKeywords, takes
from trajstore._trainers.ray import checkpoints, restarts
from trajstore._trainers.ray import worker as _worker
from trajstore._trainers.session import Session
from trajstore.errors import LockedError

if TYPE_CHECKING:
    from typing_extensions import Unpack

# How long a worker that Ray has given up may go on holding the history.
_LOCK_SECONDS = 60


class _RankLoop(loop.KerasLoop):
    """A fit in which every rank reads every variable, since reading can be collective."""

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


@takes(StorageKeywords)
class Logger(ArchiveCallback):
    """Logs a Keras fit on every worker of a Ray Train run, or in a Tune trial.

    Every `period` epochs rank 0 appends a frame, and all ranks report the metrics to Ray, with a
    checkpoint of that frame and its training state. When Ray restarts the function, the fit goes on
    from the last checkpoint. Put the logger last among the callbacks.

    Args:
        filename: The archive's name in the run's storage, or an absolute path or a URL.
        period: How many epochs lie between two frames.
        metadata: JSON values that become the archive's metadata, with a trial's hyperparameters.

    Example:
        def train():
            build_model().fit(x, y, epochs=10, callbacks=[trajstore.ray.Logger()])
    """

    def __init__(
        self,
        filename: str | os.PathLike[str] = "history.tar",
        period: int = 1,
        **options: "Unpack[StorageKeywords]",
    ) -> None:
        super().__init__(
            Options.given(filename, options, StorageKeywords, period=period), "post_epoch"
        )
        self._typed, self._name = file_name(filename), self._options.name
        features = opening.features_by_name(self._options.locate())
        opening.require_packed(features, self._name, "hold what resuming needs")
        self._loop = _RankLoop(self)

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        self._loop.follow(self._name)

    def on_train_begin(self, logs: Logs = None) -> None:
        worker, progress = _worker.current(self._name), self._loop.take_progress(self._name)
        self._close_quietly()
        self._loop.begin(Capturer(self._name, dtype=self._options.dtype), progress)
        self._loop.writes = worker.rank == 0
        progress.begin(self._param("steps"))
        location = worker.locate(self._typed)
        self.filename = location if location.is_url else location.address
        session = self._new_session(self._loop, Settings(restores_end=True))
        self._location, self._config = (
            session.location,
            worker.config | {**(self._options.metadata or {})},
        )
        self._fit, worker.fits = worker.fits, worker.fits + 1
        self._about = FrameFields(run=_worker.digest(os.fsencode(worker.folder)))
        self._earlier, self._last = self._frames_before_the_restart()
        with checkpoints.reported_frame(worker.restarted_from) as resumed:
            self._skipped = resumed is not None and resumed.info.fields.fit != self._fit
            self._was_over = resumed is not None and self._resume(resumed, progress, worker.rank)
        if resumed is None:
            progress.start_afresh()
        if self._skipped:
            return
        worker.restarted_from = None  # Ray may prune it from now on
        if worker.rank == 0:
            self._open_history(session, worker, resumed)

        def begin() -> None:
            self._loop.take(self._about)
            if session.run is not None:
                self._begin_fit(session, worker, resumed)
            del self._loop.taken

        fitting.when_built(self.model, begin)

    def _frames_before_the_restart(self) -> tuple[list[FrameInfo], StoredFrame | None]:
        """List this fit's frames, even those that were dropped, and return the last that stayed."""
        if files.exists(self._location):
            history, ours = History.open(self._location, None), (self._fit, self._about.run)
            for run in (history, *runs.earlier(history)[::-1]):
                every = run.group.with_dropped()
                if own := [one for one in every if (one.fields.fit, one.fields.run) == ours]:
                    at = run.group.labelled(own[-1].label)
                    return own, None if at is None else run.frame(at)
        return [], None

    def _resume(self, frame: StoredFrame, progress: FitProgress, rank: int) -> bool:
        """Resume from a frame of this fit or a later one, and return whether this fit is over."""
        progress.check_resumable()
        fields, done = frame.info.fields, self._earlier
        if self._skipped:
            last = self._last
            outcome = (
                None
                if last is None
                else stored_fits.outcome(History.open(self._location, None), last)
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

    def _open_history(
        self, session: Session, worker: _worker.Worker, resumed: StoredFrame | None
    ) -> None:
        deadline = time.monotonic() + _LOCK_SECONDS
        while True:
            try:
                run = self._open(session)
                break
            except LockedError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.5)
        attachments.update_metadata(run.writer, self._config)
        # The next fit may have set the run aside before it had a checkpoint of its own.
        for earlier in runs.earlier(run.history) if resumed is not None else ():
            if any(
                resumed is not None and info.id == resumed.info.id
                for info in earlier.group.with_dropped()
            ):
                session.bring_back(earlier.group_name)
                break

    def _begin_fit(
        self, session: Session, worker: _worker.Worker, resumed: StoredFrame | None
    ) -> None:
        assert session.run is not None
        history, info = session.run.history, None if resumed is None else resumed.info
        if (at := worker.positions.get(self._name)) is None:
            at = restarts.wind_back(history, str(self._about.run), self._fit, info)
        if resumed is None and not at.undone and len(history):
            key = history.group.key
            session.choose_run(lambda: self._loop.taken)
            if history.group.key != key:
                at = next_fit(session.run.writer, "epochs", 0)
        worker.positions[self._name], at.fit = at, self._fit
        session.start_fit(at, self._config).begin(runs.as_parent(info), self._config)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        fitting.start_at(self.model, None)
        if progress := self._loop.progress:
            progress.epoch_began(epoch)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._loop.epoch, self._loop.latest, stopped = epoch, logs or {}, self.model.stop_training
        if (session := self._session) is None:
            return
        session.advance(epochs=1)
        last = epoch + 1 == self._param("epochs") or stopped
        if progress := self._loop.progress:
            progress.epoch_ended(epoch, self._loop.latest, last)
        # A frame whose report was lost is superseded, even if it would not be due this time.
        again = any(one.fields.epoch == epoch for one in self._earlier)
        if not (session.is_due(epoch + 1, since=epoch) or last or again):
            return
        config = _worker.config_digest(self._config)
        about = replace(self._about, config=config, stopped_early=bool(stopped) or None)
        (worker := _worker.current(self._name)).wait_for_upload()
        self._loop.take(about, with_state=True)
        metrics, write = self._loop.metrics(), None
        if (info := session.store(is_last=last)) and session.run is not None:
            whole = self._loop.taken.with_fit_state(self._loop.fit_state())
            frame = memory.frame_of(self._name, info, whole)
            write = partial(_write_checkpoint, session.run.writer, frame)
        del self._loop.taken
        try:
            worker.report({**metrics, "epoch": epoch + 1}, write)
        except BaseException:  # Tune ends a trial from in there
            self._close_quietly()
            raise

    def on_train_end(self, logs: Logs = None) -> None:
        self._loop.scores_averages = False  # Keras has put them in place by now
        try:
            _worker.current(self._name).wait_for_upload()
            fitting.start_at(self.model, None)
            if self._was_over:
                self._restore_outcome()
            if not self._skipped:
                self._loop.take(self._about)
                if self._session:
                    self._session.end_fit()
                del self._loop.taken
        finally:
            self.close()
            self._loop.release()

    def _restore_outcome(self) -> None:
        """Restore what a finished fit ended with, which only the history has."""
        last = self._last
        ended = last and last.info.kind is FrameKind.END
        if last and (self._skipped or (ended and last.info.fields.epoch == self._loop.epoch)):
            loop.restore(self.model, last, state=False)
            if progress := self._loop.progress:
                progress.end_skipped()
        elif self._skipped:
            text.warn(
                f"{self._location}: fit {self._fit} is skipped, as the checkpoint is of a later "
                "one, but its weights are not in this history. Its model stays as it was."
            )


def _write_checkpoint(history: Writer, frame: StoredFrame, folder: str) -> None:
    checkpoints.write_frame(frame, folder)
    history.flush()
