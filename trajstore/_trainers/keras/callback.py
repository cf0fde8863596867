"""What the Keras callbacks share: a session that lasts for the length of a fit."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from trajstore._base import text
from trajstore._trainers.fit_writer import Settings
from trajstore._trainers.keras import running
from trajstore._trainers.loop import Loop
from trajstore._trainers.options import Options
from trajstore._trainers.session import Session
from trajstore.errors import MissingPackageError, TrajstoreError, UsageError, UsageTypeError
from trajstore.trajectory.open_run import OpenRun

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
    """The base of our callbacks. It serves `tf_keras` too, which asks a few more questions."""

    _chief_worker_only = None
    _supports_tf_logs = False

    def __init__(self, options: Options, when: str) -> None:
        super().__init__()
        if when not in _WHEN:
            raise UsageError(
                f"{options.name}: `when` must be one of {text.listing(_WHEN)}, found {when!r}."
            )
        self._options, self.when = options, when
        self.filename, self.append, self.group = options.filename, options.append, options.group
        self.period, self.step_offset = options.period, options.step_offset
        self._session: Session | None = None
        self._in_keras_fit = False

    def __getattr__(self, name: str) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        if (module := _OTHER_TRAINERS.get(caller)) and not name.startswith("_"):
            raise UsageTypeError(
                f"{self._options.name}: trajstore.{type(self).__name__} is for Keras. Give this "
                f"trainer callbacks=[trajstore.{module}.Callback({self._options.name!r})] instead."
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
        """Whether Keras need not wait for each batch on this callback's account."""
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

    def _new_session(self, loop: Loop, settings: Settings, *, append: bool = True) -> Session:
        self._close_quietly()
        options = replace(
            self._options,
            filename=self.filename,
            group=self.group,
            period=self.period,
            append=append,
        )
        self._session = Session(options, loop, settings)
        return self._session

    def _open(self, session: Session) -> OpenRun:
        run = session.open()
        run.writer.owner = self._close_if_idle
        self._in_keras_fit = running.is_in_a_fit(self)
        return run

    def _release(self) -> None:
        """Let go of what belongs to the fit, just before the archive is closed."""

    def close(self) -> None:
        """Finish writing and give up the file, after a fit that ended in an exception."""
        self._close(repeat=True)

    def _close(self, *, repeat: bool) -> None:
        if (session := self._session) is not None:
            try:
                if session.run is not None:
                    self._release()
                session.close(repeat=repeat)
            finally:  # only now: a signal's handler may call this again, and must wait too
                self._session = None

    def _close_quietly(self) -> None:
        """Close, and only warn of what an earlier fit failed to write, so the next can start."""
        try:
            self._close(repeat=False)
        except TrajstoreError as error:
            text.warn(str(error))

    def _close_if_idle(self, exiting: bool) -> None:
        if exiting or (self._in_keras_fit and not running.is_in_a_fit(self)):
            self._close_quietly()
