"""keras_gtar's callback, with its labels and its ways."""

import os
from typing import TYPE_CHECKING

from trajstore._frameworks.logs import numbers
from trajstore._history.requests import About, Storing
from trajstore._trainers.fit_writer import Settings
from trajstore._trainers.keras import fitting
from trajstore._trainers.keras.callback import ArchiveCallback, Logs
from trajstore._trainers.keras.loop import KerasLoop
from trajstore._trainers.options import FileKeywords, Options, takes
from trajstore._trainers.session import Session
from trajstore.trajectory.trajectory import Trajectory, around, open_run_of

if TYPE_CHECKING:
    from typing_extensions import Unpack


@takes(FileKeywords)
class GTARLogger(ArchiveCallback):
    """Logs a Keras fit as keras_gtar's callback does, for programs that were written for that.

    A label is Keras's epoch, or a running count of batches, so "0" is the model after one epoch. A
    second fit supersedes the first one's frames. `Logger` does neither.

    Args:
        period: A frame is stored when its label is a multiple of this.
        when: The moments that can get a frame: "post_epoch", "pre_epoch", "post_batch" or
            "pre_batch".
        append: With False, every fit starts the archive, or the `group`, anew.
        step_offset: A number that is added to each label.
        group: A name for this run, so that one archive can hold several.

    Example:
        model.fit(x, y, epochs=10, callbacks=[trajstore.GTARLogger("run.tar", period=2)])
    """

    def __init__(
        self,
        filename: str | os.PathLike[str],
        period: int = 1,
        when: str = "post_epoch",
        append: bool = True,
        step_offset: int = 0,
        group: str | None = None,
        **options: "Unpack[FileKeywords]",
    ) -> None:
        named = {"period": period, "append": append, "step_offset": step_offset, "group": group}
        super().__init__(Options.given(filename, options, FileKeywords, **named), when)
        self.batches = 0
        self._built = False
        self._waiting: list[str] = []

    def on_train_begin(self, logs: Logs = None) -> None:
        session = self._new_session(KerasLoop(self), Settings(), append=self.append)
        run = self.trajectory = around(self._open(session), self.filename, self.append)
        self._built, self._waiting = False, []
        fitting.when_built(self.model, lambda: self._begin(session, run))

    def _begin(self, session: Session, run: Trajectory) -> None:
        if session is self._session:
            self._built = True
            run.save_model(self.model)
            for label in self._waiting:
                run.save(self.model, label)

    def _save(self, index: int, when: str, logs: Logs = None) -> None:
        index += self.step_offset
        if when != self.when or index % self.period:
            return
        if not self._built:
            self._waiting.append(str(index))
            return
        run, about = open_run_of(self.trajectory), About(str(index), numbers(logs, expand=True))
        how = Storing(supersede=True)
        run.writer.append(lambda: run.capturer.snapshot(self.model), about, how)

    def _batch_begin(self, batch: int) -> None:
        self._save(self.batches, "pre_batch")

    def _batch_end(self, batch: int, logs: Logs) -> None:
        self._save(self.batches, "post_batch", logs)
        self.batches += 1

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._save(epoch, "pre_epoch")

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._save(epoch, "post_epoch", logs)

    def on_train_end(self, logs: Logs = None) -> None:
        self.close()
