"""A running Keras `fit`, as the recorder sees it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from trajstore._adapters.capture import Capturer
from trajstore._adapters.restore import Restorer
from trajstore._base.fields import FrameFields
from trajstore._base.types import Snapshot
from trajstore._history.stored import StoredFrame
from trajstore._keras_fit import fitting


class KerasLoop:
    def __init__(self, callback: Any, extras: Callable[[Any], Any] | None = None) -> None:
        # Not its model: with JAX, each read of `callback.model` syncs the weights.
        self._callback, self._extras = callback, extras
        self.release()

    def begin(self, capturer: Capturer) -> None:
        self.release()
        self._capturer = capturer

    def release(self) -> None:
        """Between fits it holds nothing of the model."""
        self._capturer = Capturer("")
        self.epoch: int | None = None
        self.latest: Mapping[str, Any] = {}  # Keras's logs
        self.samples: float | None = None  # those that a batch's logs are the mean of

    def snapshot(self, with_state: bool) -> Snapshot:
        model = self._callback.model
        return self._capturer.snapshot(model, self._extras and self._extras(model), with_state)

    def logs(self) -> dict[str, float]:
        return fitting.scalars(self.latest)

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


def restore(model: Any, frame: StoredFrame, *, state: bool = True) -> None:
    for part in frame.reader.models():
        if part.description:
            fitting.build_as_stored(model, part.description.details.get("layers", ()))
    Restorer(model, state=state and frame.info.has_state).restore(frame)


def skip_to(model: Any, epoch: int | None, done: Iterable[Mapping[str, float]]) -> None:
    """`fit` then returns the metrics of the epochs that are `done` too, as its script expects."""
    fitting.start_at(model, epoch)
    history = getattr(getattr(model, "history", None), "history", {})
    for name, value in (item for logs in done for item in logs.items()):
        if name != "learning_rate":  # ours, and Keras would add none for the later epochs
            history.setdefault(name, []).append(value)
