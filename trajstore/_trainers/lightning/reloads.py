"""Data loaders, which a module may make from random draws, and anew every few epochs."""

from collections.abc import Callable, Mapping
from typing import Any

from trajstore._frameworks import randomness


class Reloads:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.loops = {"train": trainer.fit_loop, "val": trainer.fit_loop.epoch_loop.val_loop}
        self.latest: dict[str, Any] = {}  # for each loop: the epoch and random state of its loaders
        self._stored: Mapping[str, Any] = {}

    def restore(self, stored: Mapping[str, Any]) -> None:
        self._stored = stored

    def set_up(self, name: str, set_up: Callable[[], None]) -> None:
        """Call a loop's `setup_data`, and note the random state from which it made loaders."""
        if self._stored:
            self._make_again()
            return
        loop, now = self.loops[name], (self._trainer.current_epoch, randomness.current())
        before = loop._combined_loader
        set_up()
        if loop._combined_loader is not before:
            self.latest = self.latest | {name: now}

    def _make_again(self) -> None:
        stored, self._stored, trainer = self._stored, {}, self._trainer
        progress = trainer.fit_loop.epoch_progress.current
        epochs, stage = (progress.processed, progress.completed), trainer.state.stage
        try:
            for name in sorted(stored):
                epoch, random = stored[name]
                progress.processed = progress.completed = epoch
                randomness.restore(random)
                trainer.validating = name == "val"
                self.loops[name]._combined_loader = None
                self.loops[name].setup_data()
        finally:
            (progress.processed, progress.completed), trainer.state.stage = epochs, stage
