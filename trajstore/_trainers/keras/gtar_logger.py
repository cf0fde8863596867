"""keras_gtar's callback, with its labels and its ways."""

import os
from collections.abc import Mapping
from typing import Any

from trajstore._history import checks
from trajstore._history.requests import About, Storing
from trajstore._trainers.keras import fitting
from trajstore._trainers.keras.callback import ArchiveCallback, Logs
from trajstore.trajectory.trajectory import Trajectory


class GTARLogger(ArchiveCallback):
    """keras_gtar's callback, with its labels: Keras's epoch, or a running count of batches.

    As there, "0" is the model after one epoch, a second fit supersedes the first one's frames, and
    `append=False` starts anew at every fit. `Logger` does none of that.
    """

    def __init__(
        self,
        filename: str | os.PathLike[str],
        period: int = 1,
        when: str = "post_epoch",
        append: bool = True,
        step_offset: int = 0,
        group: str | None = None,
        *,
        parity: bool = True,
        segmented: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(filename, period, when, append, step_offset, group)
        name = checks.file_name(filename)
        self._options = {
            "parity": checks.flag(name, "parity", parity),
            "segmented": checks.flag(name, "segmented", segmented),
            "storage_options": storage_options,
        }
        self.batches = 0
        self._built = False
        self._waiting: list[str] = []

    def on_train_begin(self, logs: Logs = None) -> None:
        run = self.trajectory = self._open("a" if self.append else "w", **self._options)
        self._built, self._waiting = False, []
        fitting.when_built(self.model, lambda: self._begin(run))

    def _begin(self, run: Trajectory) -> None:
        if run is self._run:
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
        run, about = self.trajectory, About(str(index), fitting.scalars(logs))
        how = Storing(supersede=True)
        run._writing().append(lambda: run._capturer.snapshot(self.model), about, how)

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
