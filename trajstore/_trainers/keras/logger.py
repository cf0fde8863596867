"""The Keras callbacks. Importing this module imports Keras."""

import functools
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from trajstore._base import text
from trajstore._base.types import snapshot_digest
from trajstore._frameworks import trials
from trajstore._history import checks
from trajstore._trainers.fit_writer import Position, Settings, next_fit
from trajstore._trainers.keras import fitting, identity, loop
from trajstore._trainers.keras import resume as resuming
from trajstore._trainers.keras.callback import ArchiveCallback, Logs
from trajstore._trainers.keras.candidates import BeginningFit
from trajstore._trainers.keras.loop import KerasLoop
from trajstore._trainers.keras.progress import FitProgress
from trajstore._trainers.options import LoggerKeywords, Options, takes
from trajstore._trainers.session import Session
from trajstore._trainers.setups import resume_check
from trajstore._trainers.setups.run_setup import Changes
from trajstore.errors import UsageError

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
        self._settings = Settings(unit, own.schedule(), own.state, keep, own.resume)
        self._appends = append  # only the first fit replaces anything
        self._loop = KerasLoop(self, own.extras, resumes=bool(keep), keeps_state=bool(own.state))
        self._follows = bool(keep or own.state or own.parent is not None)
        self._plan: resuming.ResumePlan | None = None
        self._changed: dict[str, Any] = {}  # by resumes of this fit, for its frames to record
        self._epoch = self._batches = 0  # Keras's number, and how many of its batches are counted

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        if self._follows:
            self._loop.follow(self._options.name)

    def on_train_begin(self, logs: Logs = None) -> None:
        progress = self._loop.take_progress(self._options.name) if self._follows else None
        self._plan, self._changed = None, {}
        session = self._new_session(self._loop, self._settings, append=self._appends)
        with session.opening():
            run, self._appends = self._open(session), True
            self._loop.begin(run.capturer, progress)
            if progress:
                progress.begin(self._param("steps"))
            if progress and progress.resumes:
                self._plan = self._resume(session, progress)
            if self._plan is None or self._plan.frame is None:
                if progress and run.writer.parent is not None:
                    progress.branch_from(run.writer.parent)
                fitting.when_built(self.model, lambda: session.write(lambda: self._begin(session)))
            elif not self._plan.complete:
                self._go_on(session, self._plan)
        if progress and progress.resumes and self._plan is None:
            progress.start_afresh()  # the archive cannot be written, and training goes on

    def _position(self, session: Session) -> Position:
        assert session.run is not None
        at = next_fit(session.run.writer, self._settings.unit, self.step_offset)
        if self._plan:
            at.resumable, at.config, at.changed = (
                self._plan.number,
                self._plan.config,
                self._changed,
            )
        return at

    def _begin(self, session: Session) -> None:
        """Begin a fit that resumes nothing, as a new run or as one more fit of the group's."""
        why = self._plan.why_new if self._plan else ""
        origin = session.choose_run(lambda: self._loop.snapshot(False), why=why)
        if origin and why:
            text.warn(
                f"{session.title}: this is not the fit that is stored in its place: {why}. It is "
                "trained from its own weights, as a new fit."
            )
        fit = session.start_fit(replace(self._position(session), origin=origin))
        session.progress = fit.count
        fit.begin()

    def _go_on(self, session: Session, plan: resuming.ResumePlan) -> None:
        assert plan.frame is not None
        at = self._position(session)
        at.counts, at.fit = plan.counts, plan.counts.fits - 1
        at.origin, at.undone = plan.frame.info, set(plan.undone)
        at.last = plan.frame.label if plan.undone else at.last
        self._loop.epoch = plan.frame.info.fields.epoch
        session.progress = session.start_fit(at).count

    def _resume(self, session: Session, progress: FitProgress) -> resuming.ResumePlan:
        model, epochs = self.model, self._param("epochs") or 0
        setup = identity.describe(model, progress.fit, self._param("steps"), session.options)

        @functools.cache
        def digest() -> int | None:
            return snapshot_digest(self._loop.snapshot(False)) if model.built else None

        plan = resuming.plan(session, BeginningFit(model, setup, epochs, digest))
        if (frame := plan.frame) is None:
            progress.start_afresh()
            return plan
        progress.check_resumable()
        loop.build(model, frame, progress.fit)
        loop.restore(model, frame)
        if plan.complete:
            progress.skip(frame, plan.done, plan.outcome)
            return plan
        identity.set_rates(
            model, rates := resuming.rates_set_by_hand(plan, setup, identity.rates(model))
        )
        new = {f"{path} learning_rate": rate for path, rate in rates.items()}
        self._changed = {**(plan.setup.start.changed if plan.setup.start else {}), **new}
        said = [f"{name} has been set to {rate:.6g}" for name, rate in new.items()]
        resume_check.warn_of_changes(session.title, Changes(effective=said))

        def restore_again() -> None:
            loop.restore(self.model, frame)
            identity.set_rates(self.model, rates)

        progress.go_on(frame, plan.done, restore_again, stopped=plan.stopped)
        return plan

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch, self._batches = epoch, 0
        if (progress := self._loop.progress) and progress.has_begun:
            fitting.start_at(self.model, None)
            progress.epoch_began(epoch)
            self._batches = progress.place.batches
        if self._plan:
            self._plan.script.rates = identity.rates(self.model)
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
            session.note(self._loop.logs(), self._epoch, None)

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
            step, is_by_batch = fitting.optimizer_step(self.model), self.when.endswith("batch")
            has_moved_on = is_by_batch and self._loop.swaps_after_epochs
            session.note(self._loop.metrics(), epoch, step, is_within=has_moved_on)
            session.step_ended()

    def on_train_end(self, logs: Logs = None) -> None:
        self._loop.scores_averages = False  # Keras has put them in place by now
        try:
            if self._loop.progress:
                fitting.start_at(self.model, None)
            if (session := self._session) and session.fit:
                session.end_fit()
            if (plan := self._plan) and session and session.run is not None:
                if plan.complete and plan.frame is not None:
                    # Keras has put averages in place since it was restored.
                    loop.restore_as_it_ended(self.model, plan.frame)
                    if progress := self._loop.progress:
                        progress.end_skipped()
                resuming.fit_ended(session.run.history, plan)
        finally:
            self.close()

    def _log_if(self, when: str) -> None:
        if (session := self._session) and session.fit and when == self.when:
            session.store_if_due(session.fit.count)

    def _release(self) -> None:
        self._loop.release()
