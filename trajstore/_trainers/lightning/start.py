"""How a Lightning fit is set up, seen before its checkpoint changes the model."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from trajstore._checkpoints.formats.lightning import OUR_KEY
from trajstore._frameworks.loop_states import Resumed
from trajstore._frameworks.torch import tensors, torch_values
from trajstore._trainers import checkpoints, hyperparameters, sharded_state
from trajstore._trainers.setups import data, settings, torch_setups
from trajstore._trainers.setups.run_setup import TRAINING_DATA
from trajstore._trainers.torch_trainers import CallbackSetup
from trajstore.errors import UsageError

_OF_THE_TRAINER = (
    "accumulate_grad_batches",
    "gradient_clip_val",
    "limit_train_batches",
    "precision",
)


def about(trainer: Any) -> dict[str, Any]:
    found = hyperparameters.of_model(trainer.lightning_module)
    if of_data := getattr(trainer.datamodule, "hparams", None):
        found["datamodule_hyper_parameters"] = hyperparameters.plain(of_data)
    return found


def _stays(own: Any, stored: Any) -> bool:
    """Whether loading leaves a frozen tensor as it is."""
    is_alike = torch_values.is_tensor(stored) and (own.dtype, own.shape) == (
        stored.dtype,
        stored.shape,
    )
    return own is stored or bool(is_alike and own.equal(stored.to(own.device)))


class FitStart:
    """Lightning restores the model first, and makes optimizers and loaders only after that.

    So the model is compared at once, and copied in case one of the others leads to a refusal.
    """

    def __init__(self, setup: CallbackSetup, trainer: Any) -> None:
        self._trainer, self._options = trainer, setup.options
        ranks = trainer.global_rank, trainer.world_size
        self.check = setup.check(trainer.lightning_module, about(trainer), *ranks)
        self.check.setup = replace(self.check.setup, random=settings.torch_random())
        own = {name: hyperparameters.plain(getattr(trainer, name)) for name in _OF_THE_TRAINER}
        self.check.add(settings=own, notes=settings.torch_seed())
        self._copies: list[tuple[Any, Any]] = []

    def checkpoint_was_read(self, path: Any, checkpoint: Mapping[str, Any]) -> None:
        if OUR_KEY not in checkpoint:
            return
        origin, options = checkpoints.origin_in(os.path.dirname(path)), self._options
        resumed = Resumed(**checkpoint[OUR_KEY])
        self.check.stored = checkpoints.stored_run(
            options.name, resumed, origin, options.storage_options
        )
        self.check.refuse_other_run()
        module = self._trainer.lightning_module
        if not sharded_state.is_sharded(options.name, module):
            stored = checkpoint.get("state_dict", {})
            self._copies = [
                (one, one.detach().to("cpu", copy=True))
                for name, one in (*module.named_parameters(), *module.named_buffers())
                if tensors.has_values(one) and torch_values.is_plain(one)
                if one.requires_grad or not _stays(one, stored.get(name, one))
            ]

    def optimizers_were_made(self) -> None:
        schedulers = [one.scheduler for one in self._trainer.lr_scheduler_configs]
        for number, scheduler in enumerate(schedulers):
            self.check.add(settings=torch_setups.of_schedules(f"schedule {number}", scheduler))
        self.check.add(overridden=torch_setups.of_optimizers(self._trainer.optimizers, schedulers))

    def loaders_were_made(self, loaders: Iterable[Any], is_over: Callable[[], bool]) -> None:
        """Take up the stored run, or put the model back and raise."""
        first = next(iter(loaders), None)
        # Loaders that are made anew in later epochs are not meant to stay the same.
        if first is not None and not self._trainer.reload_dataloaders_every_n_epochs:
            self.check.add(data={TRAINING_DATA: data.sketch(first)})
            self.check.add(settings={"batch_size": getattr(first, "batch_size", None)})
        copies, self._copies = self._copies, []
        has_nothing_left = self.check.stored is not None and is_over()
        try:
            self.check.refuse_other_run(is_over=has_nothing_left)
        except UsageError:
            for tensor, values in copies:
                if tensor.shape == values.shape:
                    tensors.fill(tensor, values)
            raise
        self.check.begin()
        self.check.announce(is_over=has_nothing_left)
