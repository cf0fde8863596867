"""The names in Transformers that are no public interface, and that storing its state relies on."""

from types import FrameType
from typing import Any

from trajstore._base import stack
from trajstore._trainers import internals

CHECKPOINT_VARIABLE = "resume_from_checkpoint"  # of the method that calls `on_train_begin`
LOAD_MODEL = "_load_from_checkpoint"
LOADERS = (LOAD_MODEL, "_load_optimizer_and_scheduler")
OF_THE_TRAINER = (
    *LOADERS,
    "get_batch_samples",
    "_maybe_log_save_evaluate",
    "_load_rng_state",
    "_globalstep_last_logged",
    "_total_loss_scalar",
    "accelerator",
    "callback_handler.train_dataloader",
)
# Transformers 4 has the summed loss in a local variable, and resuming is right either way.
OPTIONAL = ("_tr_loss",)


def find_call(state: Any, variable: str) -> FrameType | None:
    """Find the running method of the Trainer with this `state`, by one of its variables.

    Callbacks are given neither the Trainer nor its checkpoint, but their caller has both.
    """
    calls = (one for one in stack.callers() if variable in one.f_code.co_varnames)
    return next(
        (one for one in calls if getattr(one.f_locals.get("self"), "state", None) is state), None
    )


def problem(call: FrameType | None) -> str | None:
    """Say what this release lacks, given its call that has the checkpoint; or return None."""
    if call is None:
        return "cannot find the Trainer that is running"
    missing = internals.lacking(call.f_locals["self"], OF_THE_TRAINER)
    return internals.problem("transformers", missing) if missing else None
