"""A running Keras `fit`, as a session sees it."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from trajstore._base.fields import FrameFields
from trajstore._base.types import Snapshot
from trajstore._frameworks.capture import Capturer
from trajstore._frameworks.keras import averages, which_keras
from trajstore._frameworks.logs import numbers
from trajstore._frameworks.restore import Restorer
from trajstore._history.stored import StoredFrame
from trajstore._trainers.keras import fitting, running
from trajstore._trainers.keras.progress import FitProgress
from trajstore._trainers.loop import Loop


class KerasLoop(Loop):
    def __init__(
        self,
        callback: Any,
        extras: Callable[[Any], Any] | None = None,
        *,
        resumes: bool = True,
        keeps_state: bool = False,
    ) -> None:
        """`keeps_state` says whether any frame's state goes into the archive."""
        self._resumes, self._keeps_state = resumes, keeps_state
        # Not its model: with JAX, each read of `callback.model` syncs the weights.
        self._callback, self._extras = callback, extras
        self.progress: FitProgress | None = None  # of a fit that can be resumed, or branched
        self.release()

    def follow(self, title: str) -> None:
        """Start following a fit. Call this from `set_model`, before a `CSVLogger` has begun."""
        if (fit := running.find(self._callback)) and fit.frame is not None:
            self.release()
            self.progress = FitProgress(title, self._callback, fit, resumes=self._resumes)

    def take_progress(self, title: str) -> FitProgress:
        """Hand over the beginning fit's progress, so closing an earlier fit leaves it alone."""
        progress, fit = self.progress, running.find(self._callback)
        if progress is None or progress.has_begun or progress.fit != fit:
            self.release()
            progress = FitProgress(title, self._callback, fit, resumes=self._resumes)
        self.progress = None
        return progress

    def begin(self, capturer: Capturer, progress: FitProgress | None = None) -> None:
        self.release()
        self._capturer, self.progress = capturer, progress
        fit = running.find(self._callback)
        swaps = [
            one
            for one in (fit.listed.callbacks if fit else ())
            if which_keras.inherits(one, "SwapEMAWeights")
        ]
        self.swaps_after_epochs = any(one.swap_on_epoch for one in swaps)
        is_validated = fit is not None and fit.argument("validation_data") is not None
        self.scores_averages = is_validated and any(not one.swap_on_epoch for one in swaps)

    def release(self) -> None:
        """Let go of the fit, so that nothing of the model is held between fits."""
        if self.progress:
            self.progress.release()
        self._capturer, self.progress = Capturer(""), None
        self.scores_averages = False  # while the model is validated with other weights than it has
        self.swaps_after_epochs = False  # so validation scores other weights than a batch has left
        self.epoch: int | None = None
        self.latest: Mapping[str, Any] = {}  # Keras's logs
        self.samples: float | None = None  # those that a batch's logs are the mean of

    def snapshot(self, with_state: bool) -> Snapshot:
        model, extras = self._callback.model, None
        if self._extras:
            with fitting.undisturbed(model):
                extras = self._extras(model)
        snapshot = self._capturer.snapshot(model, extras, with_state)
        if self.scores_averages and self.epoch is not None:
            snapshot = averages.in_place_of_weights(snapshot, model)
        if self._keeps_state and self.progress and snapshot.schema.has_state:
            snapshot = snapshot.with_fit_state(self.progress.state_for_branches())
        return snapshot

    def logs(self) -> dict[str, float]:
        return numbers(self.latest, expand=True)

    def metrics(self) -> dict[str, float]:
        return fitting.metrics(self._callback.model, self.latest)

    def fields(self, with_metrics: bool) -> FrameFields:
        step = fitting.optimizer_step(self._callback.model)
        return FrameFields(
            epoch=self.epoch, step=step, samples=self.samples if with_metrics else None
        )

    def probe(self) -> object:
        return fitting.probe(self._callback.model)

    def stopped_early(self) -> bool:
        return bool(self._callback.model.stop_training)

    def fit_state(self) -> Mapping[str, np.ndarray]:
        return self.progress.state() if self.progress else {}

    def outcome(self) -> Any:
        return self.progress.outcome() if self.progress and self._resumes else None


def build(model: Any, frame: StoredFrame, fit: running.RunningFit | None = None) -> None:
    described = (part.description for part in frame.reader.models())
    layers = [layer for one in described if one for layer in one.details.get("layers", ())]
    fitting.build_as_stored(model, layers)
    # Format 1 has no record of the layers of a model without a config.
    if not (layers or model.built) and hasattr(model, "_symbolic_build") and fit and fit.adapter:
        with contextlib.suppress(RuntimeError):  # it has no `call`; `restore` says what is missing
            model._symbolic_build(iterator=fit.feed)
        fit.feed.reset()


def restore(model: Any, frame: StoredFrame, *, state: bool = True) -> None:
    build(model, frame)
    Restorer(model, state=state and frame.info.has_state).restore(frame)


def restore_as_it_ended(model: Any, frame: StoredFrame) -> None:
    """Restore a fit's last frame. At the end of a fit, Keras puts any averages in place."""
    restore(model, frame)
    if averages.are_its_weights(frame):
        restore(model, frame, state=False)
