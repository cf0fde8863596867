"""How a Trainer's run is set up, seen before its checkpoint changes the model."""

import json
import os
from typing import Any

from trajstore._checkpoints.formats.hugging_face import PROGRESS
from trajstore._frameworks.torch.modules import TorchModule
from trajstore._trainers import checkpoints, hyperparameters
from trajstore._trainers.setups import data, torch_setups
from trajstore._trainers.setups.resume_check import SetupCheck
from trajstore._trainers.setups.run_setup import TRAINING_DATA
from trajstore._trainers.torch_trainers import CallbackSetup
from trajstore._trainers.transformers import resuming


def about(model: Any, arguments: Any) -> dict[str, Any]:
    own = {"training_arguments": hyperparameters.plain(arguments.to_dict())}
    return hyperparameters.of_model(TorchModule(model).plain) | own


def describe(setup: CallbackSetup, trainer: Any, folder: Any) -> SetupCheck:
    """Describe a Trainer, and raise if the checkpoint in `folder` is of another run."""
    arguments, options = trainer.args, setup.options
    ranks = arguments.process_index, arguments.world_size
    check = setup.check(trainer.model, about(trainer.model, arguments), *ranks)
    check.add(data={TRAINING_DATA: data.sketch(trainer.train_dataset)})
    add_optimizer(check, trainer)
    if resumed := resuming.notes_in(folder):
        origin = checkpoints.origin_in(folder)
        check.stored = checkpoints.stored_run(
            options.name, resumed, origin, options.storage_options
        )
        check.refuse_other_run(is_over=_is_over(trainer, folder))
    return check


def add_optimizer(check: SetupCheck, trainer: Any) -> None:
    """Add the optimizer's rates, which a script or a subclass may have set past the arguments."""
    if trainer.optimizer is not None:
        found = torch_setups.of_optimizers([trainer.optimizer], [])
        # Without a scheduler yet, the rate has the name that it will not keep.
        rates = {name.replace(" lr", " initial_lr"): one for name, one in found.items()}
        own = {
            name: one for name, one in rates.items() if name.endswith(("initial_lr", "optimizer"))
        }
        sizes = [len(group["params"]) for group in trainer.optimizer.param_groups]
        check.add(overridden=own | {"the numbers of trained tensors": sizes})


def _is_over(trainer: Any, folder: Any) -> bool:
    """Whether the checkpoint leaves nothing to train, as far as the arguments tell."""
    with open(os.path.join(folder, PROGRESS), encoding="utf-8") as file:
        state = json.load(file)
    arguments, stopping = trainer.args, state["stateful_callbacks"].get("EarlyStoppingCallback")
    if isinstance(stopping, dict):
        waited = stopping["attributes"]["early_stopping_patience_counter"]
        limits = (
            getattr(one, "early_stopping_patience", 0) for one in trainer.callback_handler.callbacks
        )
        if any(0 < limit <= waited for limit in limits):
            return True
    if arguments.max_steps > 0:
        return bool(state["global_step"] >= arguments.max_steps)
    return bool(round(state["epoch"] or 0, 9) >= arguments.num_train_epochs)
