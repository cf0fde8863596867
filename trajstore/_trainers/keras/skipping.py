"""Letting `fit` read the batches that are done, without training on them.

Only so does every kind of input come to stand where it stood. Meanwhile no other callback is told
of anything, and nothing is validated.
"""

import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from trajstore._frameworks.keras import which_keras
from trajstore._trainers.keras.callback import Logs, keras
from trajstore._trainers.keras.running import RunningFit

_ABSENT = object()


class Skipper(keras.callbacks.Callback):
    """Takes the place of the fit's callbacks until the moment that it waits for."""

    def __init__(self, model: Any, fit: RunningFit, logs: Mapping[str, Any]) -> None:
        super().__init__()
        self._target, self._fit, self._logs = model, fit, dict(logs)
        self._backend = which_keras.package_of(model).backend.backend()
        self._replaced: dict[str, Any] = {}
        self._last_epoch: int | None = None
        self._last_batch: int | None = None
        self._batch = -1
        self._then: Callable[[], None] = lambda: None

    def skip_epochs(self, last: int, then: Callable[[], None]) -> None:
        self._last_epoch = last
        self._start(then)
        self._replace("_should_eval", lambda *_: False)
        self._replace("get_metrics_result", lambda: dict(self._logs))

    def skip_batches(self, last: int, then: Callable[[], None]) -> None:
        """Skip up to batch `last`. That one is trained on to build metrics; `then` undoes it."""
        self._last_batch, listed = last, self._fit.listed
        # Keras may have seen no need to call batch hooks, or to wait for them.
        listed._should_call_train_batch_hooks, listed._async_train = True, False
        self._start(then)

    def _start(self, then: Callable[[], None]) -> None:
        listed, self._then = self._fit.listed, then
        for other in listed.callbacks:  # with two loggers, the later one leads
            if isinstance(other, Skipper):
                other.stop()
        self._train = self._target.train_function
        listed._trajstore_muted, listed.callbacks = listed.callbacks, [self]
        self._replace("train_function", self._step)

    def _replace(self, name: str, stand_in: Callable[..., Any]) -> None:
        def call(*arguments: Any) -> Any:
            if self._fit.is_caller():
                return stand_in(*arguments)
            self.stop()  # an exception has ended that fit, and this is for another
            return getattr(self._target, name)(*arguments)

        self._replaced[name] = (vars(self._target).get(name, _ABSENT), call)
        vars(self._target)[name] = call

    def stop(self) -> None:
        attributes, listed = vars(self._target), self._fit.listed
        for name, (own, call) in self._replaced.items():
            if attributes.get(name) is call:  # or `compile` has reset it since
                del attributes[name]
                if own is not _ABSENT:
                    attributes[name] = own
        self._replaced = {}
        if any(one is self for one in listed.callbacks):
            listed.callbacks = vars(listed).pop("_trajstore_muted")

    @property
    def _is_last_batch(self) -> bool:
        return self._last_batch is not None and self._batch >= self._last_batch

    def _step(self, *arguments: Any) -> Any:
        if self._is_last_batch:
            result = self._train(*arguments)
            return (dict(self._logs), result[1]) if self._backend == "jax" else dict(self._logs)
        # PyTorch's loop hands over batches, the others an iterator.
        read = sum(1 for _ in itertools.islice(arguments[-1], self._reads_a_step()))
        if not read:
            raise StopIteration
        return (dict(self._logs), arguments[0]) if self._backend == "jax" else dict(self._logs)

    def _reads_a_step(self) -> int:
        if which_keras.name_of(which_keras.package_of(self._target)) == which_keras.KERAS_2:
            return int(self._fit.feed.step_increment) + 1
        stacks = "super_batch" in inspect.signature(self._fit.adapter.get_jax_iterator).parameters
        return 1 if self._backend == "jax" and stacks else int(self._target.steps_per_execution)

    def on_train_begin(self, logs: Logs = None) -> None:
        if not self._fit.is_caller():  # the user's own list of callbacks, in another fit
            self.stop()
            self._fit.listed.on_train_begin(logs)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._batch = batch

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._is_last_batch:
            self._arrive()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._last_epoch is None:  # the data has become shorter
            self._arrive()
            self._fit.listed.on_epoch_end(epoch, logs)
        elif epoch >= self._last_epoch:
            self._arrive()

    def on_train_end(self, logs: Logs = None) -> None:
        self._arrive()  # the data has run out
        self._fit.listed.on_train_end(logs)

    def _arrive(self) -> None:
        self.stop()
        self._then()
