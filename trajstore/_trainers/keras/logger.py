"""The Keras callbacks. Importing this module imports Keras."""

import os
from typing import TYPE_CHECKING, Any

from trajstore._base.types import snapshot_digest
from trajstore._frameworks import trials
from trajstore._history import checks
from trajstore._trainers.fit_writer import Settings, next_fit
from trajstore._trainers.keras import fitting, identity, loop
from trajstore._trainers.keras import resume as resuming
from trajstore._trainers.keras.callback import ArchiveCallback, Logs
from trajstore._trainers.keras.loop import KerasLoop
from trajstore._trainers.keras.progress import FitProgress
from trajstore._trainers.keras.stored_fits import FitSetup
from trajstore._trainers.options import LoggerKeywords, Options, takes
from trajstore._trainers.session import Session
from trajstore.errors import UsageError
from trajstore.trajectory.open_run import OpenRun

if TYPE_CHECKING:
    from typing_extensions import Unpack


@takes(LoggerKeywords)
class Logger(ArchiveCallback):
    """Logs a Keras fit: the initial weights, and then a frame every `period` epochs or batches.

    A frame's label counts the epochs, or batches, that the group has completed over all its fits.
    Put the logger last among the callbacks, so that it sees what the others did.

    Args:
        when: The moments that can get a frame: "post_epoch", "pre_epoch", "post_batch" or
            "pre_batch".

    Example:
        model.fit(x, y, epochs=100, callbacks=[trajstore.Logger("run.tar", resume=True)])
    """

    def __init__(
        self,
        filename: str | os.PathLike[str],
        period: int = 1,
        when: str = "post_epoch",
        append: bool = True,
        step_offset: int = 0,
        group: str | trials.Auto | None = None,
        **options: "Unpack[LoggerKeywords]",
    ) -> None:
        named = {"period": period, "append": append, "step_offset": step_offset, "group": group}
        super().__init__(own := Options.given(filename, options, LoggerKeywords, **named), when)
        if own.resume and (when.startswith("pre") or not append or own.include or own.exclude):
            raise UsageError(
                f"{own.name}: `resume` goes on from the whole model after an epoch or a batch, so "
                "it cannot go with when='pre_*', append=False, `include` or `exclude`."
            )
        keep = checks.whole_number(own.name, "keep_states", own.keep_states, 1) if own.resume else 0
        unit = "batches" if when.endswith("batch") else "epochs"
        self._settings = Settings(unit, own.schedule(), own.state, keep)
        self._appends = append  # only the first fit replaces anything
        self._loop = KerasLoop(self, own.extras)
        self._plan: resuming.ResumePlan | None = None
        self._setup = FitSetup()
        self._epoch = self._batches = 0  # Keras's number, and how many of its batches are counted

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        if self._settings.keep_states:
            self._loop.follow(self._options.name)

    def on_train_begin(self, logs: Logs = None) -> None:
        resumes = bool(self._settings.keep_states)
        progress = self._loop.take_progress(self._options.name) if resumes else None
        self._plan = None
        session = self._new_session(self._loop, self._settings, append=self._appends)
        with session.opening():
            run, self._appends = self._open(session), True
            self._loop.begin(run.capturer, progress)
            trial = trials.current() if self.group is trials.AUTO else None
            session.describe(trial.values if trial else {})
            if progress:
                self._plan = self._resume(run, progress)
            if not (self._plan and self._plan.complete):
                self._start_fit(session, run)
        if progress and self._plan is None:  # the archive cannot be written, and training goes on
            progress.start_afresh()

    def _start_fit(self, session: Session, run: OpenRun) -> None:
        at, plan = next_fit(run.writer, self._settings.unit, self.step_offset), self._plan
        if plan:
            at.resumable, at.config = plan.number, plan.config
        if plan and plan.frame is not None:
            at.counts, at.fit = plan.counts, plan.counts.fits - 1
            at.resumed, at.undone = plan.frame.info, set(plan.undone)
            at.last = plan.frame.label if plan.undone else at.last
            self._loop.epoch = plan.frame.info.fields.epoch
        fit = session.start_fit(at)
        session.progress = fit.count
        if plan is None or plan.frame is None:
            fitting.when_built(self.model, lambda: session.write(fit.begin))

    def _resume(self, run: OpenRun, progress: FitProgress) -> resuming.ResumePlan:
        model, epochs = self.model, self._param("epochs") or 0
        progress.begin(self._param("steps"))
        self._setup = identity.describe(model, progress.fit, self._param("steps"))

        def digest() -> int | None:
            return snapshot_digest(self._loop.snapshot(False)) if model.built else None

        plan = resuming.plan(run.writer, resuming.BeginningFit(model, self._setup, epochs, digest))
        if (frame := plan.frame) is None:
            progress.start_afresh()
            return plan
        progress.check_resumable()
        loop.build(model, frame, progress.fit)
        if plan.complete:
            loop.restore(model, frame)
            progress.skip(frame, plan.done, plan.outcome)
        else:
            identity.compile_as_stored(model, progress.fit, frame, plan.setup)
            loop.restore(model, frame)
            identity.warn_of_changes(run.history.title, model, plan.setup, self._setup)
            progress.go_on(
                frame, plan.done, lambda: loop.restore(self.model, frame), stopped=plan.stopped
            )
        return plan

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch, self._batches = epoch, 0
        if self._plan and (progress := self._loop.progress):
            fitting.start_at(self.model, None)
            progress.epoch_began(epoch)
            self._batches = progress.place.batches
        self._log_if("pre_epoch")

    def _batch_begin(self, batch: int) -> None:
        if progress := self._loop.progress:
            progress.place.batch = batch
        self._log_if("pre_batch")

    def _batch_end(self, batch: int, logs: Logs) -> None:
        if (session := self._session) and (fit := session.fit):
            # With steps_per_execution, `batch` moves several at once and can overshoot the epoch.
            done = min(batch + 1, self._param("steps") or batch + 1)
            before = fit.count
            session.advance(batches=done - self._batches)
            self._batches, self._loop.epoch, self._loop.latest = done, self._epoch, logs or {}
            if progress := self._loop.progress:
                progress.place.batches, progress.place.logs = done, self._loop.latest
            # Only where it may be needed: with JAX, reading the model syncs its state.
            needed = session.is_due(fit.count, since=before) or done == self._param("steps")
            self._loop.samples = fitting.loss_samples(self.model) if needed else None
            self._log_if("post_batch")

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if (session := self._session) and (fit := session.fit):
            steps = self._param("steps") if self.when.endswith("epoch") else 0
            session.advance(epochs=1, batches=steps or 0)
            self._loop.epoch, self._loop.latest = epoch, dict(logs or {})
            is_last = epoch + 1 == self._param("epochs") or self.model.stop_training
            if progress := self._loop.progress:
                progress.epoch_ended(epoch, self._loop.latest, is_last)
            # The last epoch is stored now: by the end of the fit its weights may have been swapped.
            if is_last:
                session.store_if_due(fit.count, is_last=True)
            else:
                self._log_if("post_epoch")
            session.step_ended()

    def on_train_end(self, logs: Logs = None) -> None:
        try:
            if (session := self._session) and session.fit:
                session.end_fit()
            if (plan := self._plan) and session and session.run is not None:
                fitting.start_at(self.model, None)
                if plan.complete and plan.frame is not None:
                    loop.restore(self.model, plan.frame)  # Keras has put averages in place since
                    if progress := self._loop.progress:
                        progress.end_skipped()
                resuming.fit_ended(session.run.history, self._setup, plan)
        finally:
            self.close()

    def _log_if(self, when: str) -> None:
        if (session := self._session) and session.fit and when == self.when:
            session.store_if_due(session.fit.count)

    def _release(self) -> None:
        self._loop.release()
