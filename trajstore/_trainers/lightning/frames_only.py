"""Recording a fit through Lightning's public hooks alone, which give frames but no state."""

from typing import Any

from trajstore._frameworks.logs import numbers
from trajstore._trainers import hyperparameters, torch_trainers
from trajstore._trainers.lightning import sharded
from trajstore._trainers.moments import Moment


class FramesOnly:
    def __init__(self, setup: torch_trainers.CallbackSetup, trainer: Any) -> None:
        self._trainer, self._by_epoch, self._epochs = trainer, setup.by_epoch, trainer.current_epoch
        about = hyperparameters.of_model(trainer.lightning_module)
        self.loop = setup.begin_without_state(
            lambda: sharded.model_of(trainer), self._moment(), about
        )

    def batch_ended(self) -> None:
        self._epochs = self._trainer.current_epoch + 1
        if not self._by_epoch:
            self.loop.offer(self._moment())

    def epoch_ended(self) -> None:
        self.loop.offer(self._moment())

    def end(self) -> None:
        self.loop.offer(self._moment(is_last=True))
        torch_trainers.finish(self.loop)

    def _moment(self, is_last: bool = False) -> Moment:
        trainer, epochs = self._trainer, self._epochs
        return Moment(
            epochs if self._by_epoch else trainer.global_step,
            epochs - 1 if epochs else None,
            trainer.global_step,
            lambda: numbers(trainer.callback_metrics),
            is_last=is_last,
        )
