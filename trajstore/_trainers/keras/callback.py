"""A Keras callback that holds an archive open for the length of a fit."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from trajstore._base import text
from trajstore._frameworks.keras import trials
from trajstore._history import checks
from trajstore._storage import urls
from trajstore._trainers.keras import running
from trajstore.errors import (
    MissingPackageError,
    StorageError,
    TrajstoreError,
    UsageError,
    UsageTypeError,
)
from trajstore.trajectory import Trajectory

try:
    import keras
except ImportError as error:
    raise MissingPackageError(
        f"the Logger needs Keras and a backend ({text.first_line(error)}). Run: pip install "
        "tensorflow, or set KERAS_BACKEND to the one that you have. Without Keras, use "
        "trajstore.Recorder, trajstore.lightning.Callback or trajstore.transformers.Callback."
    ) from error

_WHEN = ("pre_batch", "post_batch", "pre_epoch", "post_epoch")
_TRAIN = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_TEST = ("on_test_batch_begin", "on_test_batch_end")
_PREDICT = ("on_predict_batch_begin", "on_predict_batch_end")

# The packages of other trainers, and our module for each.
_OTHER_TRAINERS = {"lightning": "lightning", "pytorch_lightning": "lightning"}
_OTHER_TRAINERS["transformers"] = "transformers"

Logs = Mapping[str, Any] | None


class ArchiveCallback(keras.callbacks.Callback):
    """Serves `tf_keras` too, which asks its callbacks a few more questions."""

    _chief_worker_only = None
    _supports_tf_logs = False

    def __init__(
        self,
        filename: str | os.PathLike[str],
        period: int,
        when: str,
        append: bool,
        step_offset: int,
        group: str | trials.Auto | None,
    ) -> None:
        super().__init__()
        name = checks.file_name(filename)
        urls.refuse_writing(name, is_archive=True)
        if when not in _WHEN:
            raise UsageError(
                f"{name}: `when` must be one of {text.listing(_WHEN)}, found {when!r}."
            )
        checks.group_name(name, trials.group_name(group))
        self.filename, self.when, self.append, self.group = filename, when, append, group
        self.period = checks.whole_number(name, "period", period, 1)
        self.step_offset = checks.whole_number(name, "step_offset", step_offset, -(2**62))
        self._run: Trajectory | None = None
        self._warns = False
        self._in_keras_fit = False

    def __getattr__(self, name: str) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        if (module := _OTHER_TRAINERS.get(caller)) and not name.startswith("_"):
            raise UsageTypeError(
                f"{self.filename}: trajstore.{type(self).__name__} is for Keras. Give this trainer "
                f"callbacks=[trajstore.{module}.Callback({os.fspath(self.filename)!r})] instead."
            )
        return object.__getattribute__(self, name)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self.when.endswith("batch"):
            self._batch_begin(batch)
        super().on_train_batch_begin(batch, logs)

    def _batch_begin(self, batch: int) -> None:
        raise NotImplementedError

    def _batch_end(self, batch: int, logs: Logs) -> None:
        raise NotImplementedError

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self.when.endswith("batch"):
            self._batch_end(batch, logs)
        super().on_train_batch_end(batch, logs)

    @property
    def async_safe(self) -> bool:
        """Keras waits for each batch if a callback has batch hooks, unless this is true."""
        return not any((self._implements_train_batch_hooks(), self._overrides(_TEST + _PREDICT)))

    def _implements_train_batch_hooks(self) -> bool:
        return self.when.endswith("batch") or self._overrides(_TRAIN)

    def _implements_test_batch_hooks(self) -> bool:
        return self._overrides(_TEST)

    def _implements_predict_batch_hooks(self) -> bool:
        return self._overrides(_PREDICT)

    def _overrides(self, hooks: tuple[str, ...]) -> bool:
        return any(getattr(type(self), one) is not getattr(ArchiveCallback, one) for one in hooks)

    def _param(self, name: str) -> int | None:
        return (getattr(self, "params", None) or {}).get(name)

    def _open(self, mode: str, **options: Any) -> Trajectory:
        self._close_quietly()
        self._run = Trajectory(self.filename, mode, self.group, **options)
        self._run._writing().owner = self._close_if_idle
        self._in_keras_fit = running.is_in_a_fit(self)
        return self._run

    @contextlib.contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            if not self._warns:
                raise
            text.warn(f"{error} Training goes on.")

    def _before_close(self) -> None:
        """Write what is still to be said."""

    def close(self) -> None:
        """Finish writing and give up the file, after a fit that ended in an exception."""
        self._close(repeat=True)

    def _close(self, *, repeat: bool) -> None:
        if (run := self._run) is not None:
            try:
                with self._tolerating(), run:
                    self._before_close()
                    run._writing().close(repeat=repeat)
            finally:  # only now: a signal's handler may call this again, and must wait too
                self._run = None

    def _close_quietly(self) -> None:
        """What an earlier fit failed to write is no reason to stop the next."""
        try:
            self._close(repeat=False)
        except TrajstoreError as error:
            text.warn(str(error))

    def _close_if_idle(self, exiting: bool) -> None:
        if exiting or (self._in_keras_fit and not running.is_in_a_fit(self)):
            self._close_quietly()
