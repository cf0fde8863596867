"""Lightning's checkpoint of a sharded model, made and loaded without gathering it."""

import os
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from trajstore._checkpoints.formats.lightning import LOOP, OUR_KEY
from trajstore._frameworks import loop_states
from trajstore._frameworks.torch.distributed import flat
from trajstore._trainers import checkpoints, sharded_state
from trajstore._trainers.options import Options
from trajstore._trainers.torch_trainers import Wrappers


def model_of(trainer: Any) -> Any:
    """Return the bare module, or FSDP1's wrapper, without which the weights cannot be read."""
    wrapped = trainer.strategy.model
    return wrapped if flat.is_wrapper(wrapped) else trainer.lightning_module


def dump_checkpoint(trainer: Any) -> dict[str, Any]:
    strategy, own = trainer.strategy, Wrappers()
    trained = sharded_state.Trained(model_of(trainer), strategy.optimizers)
    own.add(strategy, "lightning_module_state_dict", lambda _: trained.weights())
    number = strategy.optimizers.index
    own.add(strategy, "optimizer_state", lambda _, one: trained.optimizer_state(number(one)))
    try:
        found: dict[str, Any] = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        return found
    finally:
        own.remove()


def load_checkpoint(
    trainer: Any,
    options: Options,
    path: Any,
    read: Callable[[], Any],
    was_read: Callable[[Any, Any], None] | None,
) -> Any:
    """Load a checkpoint in the strategy's place. A sharded model reads from the archive.

    `was_read` gets the path and the checkpoint before any of that goes into the model.
    """
    origin = checkpoints.origin_in(os.path.dirname(path))
    # Those that shard load the model and the optimizers here, and not afterwards.
    loads_all = not trainer.strategy.lightning_restore_optimizer
    if not loads_all and trainer.precision in ("64-true", "16-true", "bf16-true"):
        # Lightning would convert the model only after loading, which can round the weights.
        trainer.precision_plugin.convert_module(trainer.lightning_module)
    if origin is None or not (origin.lacks_tensors or loads_all):
        own = read()
        if was_read:
            was_read(path, own)
        return own
    trained = sharded_state.Trained(model_of(trainer), trainer.strategy.optimizers)
    with origin.opened(options.storage_options) as frame:
        found = loop_states.of_loop(frame, LOOP, trained.choose_pieces)
    assert found
    checkpoint: dict[str, Any] = dict(found[0]["checkpoint"]) | {OUR_KEY: asdict(found[1])}
    if was_read:
        was_read(path, checkpoint)
    if loads_all:
        trained.load(frame.title, checkpoint["state_dict"], checkpoint["optimizer_states"])
    return checkpoint
