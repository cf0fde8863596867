"""The Keras callbacks. Importing this module imports Keras."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from trajstore._base.types import snapshot_digest
from trajstore._frameworks.keras import trials
from trajstore._history import attachments, checks
from trajstore._storage import locations
from trajstore._trainers.fit_writer import FitWriter, next_fit
from trajstore._trainers.keras import fitting, identity, loop
from trajstore._trainers.keras import resume as resuming
from trajstore._trainers.keras.callback import ArchiveCallback, Logs
from trajstore._trainers.keras.loop import KerasLoop
from trajstore._trainers.keras.progress import FitProgress
from trajstore._trainers.keras.stored_fits import FitSetup
from trajstore._trainers.options import Options
from trajstore._trainers.schedule import Rule
from trajstore.errors import UsageError
from trajstore.trajectory.frame import Frame
from trajstore.trajectory.trajectory import KEYFRAME_INTERVAL, Trajectory


class Logger(ArchiveCallback):
    """Stores the initial weights, then a frame every `period` epochs or batches.

    A label counts the epochs (or batches) completed in the group, over all its fits, and starts no
    lower than `step_offset`. `when` is "post_epoch", "pre_epoch", "post_batch" or "pre_batch".
    `append=False` replaces the archive (or the `group`), once. `extras(model)` returns a dict of
    arrays to store with each frame. With `on_error="warn"`, training outlives a full disk. With a
    `tolerance`, only the last frame of each fit is exact.

    `seconds`, `log_spaced` (frames a decade), `monitor` (with `mode`) and `policy(count, metrics)`
    thin those moments out: a frame is stored if any of them wants it. `state` ("last", "all" or
    every n-th frame) also stores what training needs to go on. With `resume`, a script that is run
    again goes on where it stopped, from the newest of `keep_states` files beside the archive.
    `parent`, `include`, `exclude`, `parity`, `segmented` and `storage_options` are `Trajectory`'s,
    and `metadata` is the archive's.
    Under KerasTuner, `group=trajstore.AUTO` gives each trial a group with its hyperparameters.

    Put it last among the callbacks, so that it sees what the others did.
    """

    def __init__(
        self,
        filename: str | os.PathLike[str],
        period: int = 1,
        when: str = "post_epoch",
        append: bool = True,
        step_offset: int = 0,
        group: str | trials.Auto | None = None,
        *,
        tolerance: float | None = None,
        extras: Callable[[Any], Mapping[str, Any]] | None = None,
        keyframe_interval: int = KEYFRAME_INTERVAL,
        on_error: str = "raise",
        seconds: float | None = None,
        log_spaced: int | None = None,
        monitor: str | None = None,
        mode: str = "auto",
        policy: Rule | None = None,
        state: str | int | None = None,
        resume: bool = False,
        keep_states: int = 1,
        parent: Frame | None = None,
        include: str | Iterable[str] | None = None,
        exclude: str | Iterable[str] = (),
        metadata: Mapping[str, Any] | None = None,
        parity: bool = True,
        segmented: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(filename, period, when, append, step_offset, group)
        name = checks.file_name(filename)
        options = Options(
            name,
            period,
            tolerance=tolerance,
            extras=extras,
            keyframe_interval=keyframe_interval,
            on_error=on_error,
            seconds=seconds,
            log_spaced=log_spaced,
            monitor=monitor,
            mode=mode,
            policy=policy,
            state=state,
            parent=parent,
            include=include,
            exclude=exclude,
            metadata=metadata,
            parity=parity,
            segmented=segmented,
            storage_options=storage_options,
        )
        if resume and (when.startswith("pre") or not append or include or exclude):
            raise UsageError(
                f"{name}: `resume` goes on from the whole model after an epoch or a batch, so it "
                "cannot go with when='pre_*', append=False, `include` or `exclude`."
            )
        self._settings = options.settings(
            "batches" if when.endswith("batch") else "epochs",
            checks.whole_number(name, "keep_states", keep_states, 1) if resume else 0,
        )
        self._options, self._metadata = options.of_trajectory(), dict(options.metadata or {})
        self._warns = on_error == "warn"
        self._mode = "a" if append else "w"
        self._loop = KerasLoop(self, extras)
        self._recorder: FitWriter | None = None
        self._plan: resuming.ResumePlan | None = None
        self._setup = FitSetup()
        self._epoch = self._batches = 0  # Keras's number, and how many of its batches are counted

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        if self._settings.keep_states:
            self._loop.follow(checks.file_name(self.filename))

    def on_train_begin(self, logs: Logs = None) -> None:
        name, resumes = checks.file_name(self.filename), bool(self._settings.keep_states)
        progress = self._loop.take_progress(name) if resumes else None
        self._plan = None
        # Training without the state of an archive that is there would start its run again.
        path = locations.locate(name, self._options["storage_options"])
        must_work = self._warns and resumes and locations.exists(path, name)
        with contextlib.nullcontext() if must_work else self._tolerating():
            run = self._open(self._mode, **self._options)
            self._mode, writer = "a", run._writing()
            self._loop.begin(run._capturer, progress)
            self._write_metadata(run)
            if progress:
                self._plan = self._resume(run, progress)
            at, plan = next_fit(writer, self._settings.unit, self.step_offset), self._plan
            if plan:
                at.resumable, at.config = plan.number, plan.config
            if plan and plan.frame is not None:
                at.counts, at.fit = plan.counts, plan.counts.fits - 1
                at.resumed, at.undone = plan.frame.info, set(plan.undone)
                at.last = plan.frame.label if plan.undone else at.last
                self._loop.epoch = plan.frame.info.fields.epoch
            if not (plan and plan.complete):
                recorder = self._recorder = FitWriter(writer, self._loop, self._settings, at)
                if plan is None or plan.frame is None:
                    fitting.when_built(self.model, lambda: self._do(recorder, recorder.begin))
        if progress and self._plan is None:  # the archive cannot be written, and training goes on
            progress.start_afresh()

    def _write_metadata(self, run: Trajectory) -> None:
        trial = trials.current() if self.group is trials.AUTO else None
        if own := (trial.values if trial else {}) | self._metadata:
            attachments.describe_run(run._writing(), own, self._metadata)

    def _resume(self, run: Trajectory, progress: FitProgress) -> resuming.ResumePlan:
        model, epochs = self.model, self._param("epochs") or 0
        progress.begin(self._param("steps"))
        self._setup = identity.describe(model, progress.fit, self._param("steps"))

        def digest() -> int | None:
            return snapshot_digest(self._loop.snapshot(False)) if model.built else None

        plan = resuming.plan(
            run._writing(), resuming.BeginningFit(model, self._setup, epochs, digest)
        )
        if (frame := plan.frame) is None:
            progress.start_afresh()
            return plan
        loop.build(model, frame, progress.fit)
        if plan.complete:
            loop.restore(model, frame)
            progress.skip(frame, plan.done, plan.outcome)
        else:
            identity.compile_as_stored(model, progress.fit, frame, plan.setup)
            loop.restore(model, frame)
            identity.warn_of_changes(run._history.title, model, plan.setup, self._setup)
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
        if recorder := self._recorder:
            # With steps_per_execution, `batch` moves several at once and can overshoot the epoch.
            done, before = min(batch + 1, self._param("steps") or batch + 1), recorder.count
            recorder.advance(batches=done - self._batches)
            self._batches, self._loop.epoch, self._loop.latest = done, self._epoch, logs or {}
            if progress := self._loop.progress:
                progress.place.batches, progress.place.logs = done, self._loop.latest
            # Only where it may be needed: with JAX, reading the model syncs its state.
            due = recorder.count // self.period > before // self.period
            needed = due or done == self._param("steps")
            self._loop.samples = fitting.loss_samples(self.model) if needed else None
            self._log_if("post_batch")

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if recorder := self._recorder:
            steps = self._param("steps") if self.when.endswith("epoch") else 0
            recorder.advance(epochs=1, batches=steps or 0)
            self._loop.epoch, self._loop.latest = epoch, dict(logs or {})
            is_last = epoch + 1 == self._param("epochs") or self.model.stop_training
            if progress := self._loop.progress:
                progress.epoch_ended(epoch, self._loop.latest, is_last)
            # The last epoch is stored now: by the end of the fit its weights may have been swapped.
            if is_last:
                self._do(recorder, lambda: recorder.log(last=True))
            else:
                self._log_if("post_epoch")
            self._do(recorder, recorder.epoch_ended)

    def on_train_end(self, logs: Logs = None) -> None:
        try:
            if recorder := self._recorder:
                self._do(recorder, recorder.end)
            if (plan := self._plan) and self._run is not None:
                fitting.start_at(self.model, None)
                if plan.complete and plan.frame is not None:
                    loop.restore(self.model, plan.frame)  # Keras has put averages in place since
                    if progress := self._loop.progress:
                        progress.end_skipped()
                resuming.fit_ended(self._run._history, self._setup, plan)
        finally:
            self.close()

    def _log_if(self, when: str) -> None:
        if (recorder := self._recorder) and when == self.when and recorder.is_due():
            self._do(recorder, recorder.log)

    def _do(self, recorder: FitWriter, action: Callable[[], object]) -> None:
        if recorder is self._recorder and self._run is not None:
            # By itself, so that the report of an earlier frame's failure does not cost this one.
            with self._tolerating():
                self._run._writing().raise_failures()
            with self._tolerating():
                action()

    def _before_close(self) -> None:
        recorder, self._recorder = self._recorder, None
        self._loop.release()
        if recorder:
            recorder.note_progress()
