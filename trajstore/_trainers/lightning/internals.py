"""The names in Lightning that are no public interface, and that storing its state relies on."""

import sys
from typing import Any

from trajstore._trainers import internals
from trajstore._trainers.lightning import other_callbacks

OF_THE_FIT_LOOP = (
    "run",
    "done",
    "skip",
    "setup_data",
    "on_advance_start",
    "on_advance_end",
    "on_iteration_done",
    "is_resuming",
    "epoch_progress.current.processed",
    "_can_stop_early",
    "_combined_loader",
    "_combined_loader_states_to_load",
    "_last_train_dl_reload_epoch",
    "epoch_loop.reset",
    "epoch_loop.on_run_start",
    "epoch_loop.on_advance_end",
    "epoch_loop.batch_progress.current.ready",
    "epoch_loop._num_ready_batches_reached",
    "epoch_loop._should_accumulate",
    "epoch_loop._results",
    "epoch_loop.val_loop.setup_data",
    "epoch_loop.val_loop._combined_loader",
    "epoch_loop.val_loop._results",
)
BEFORE_RESTORING = "_restore_modules_and_callbacks"  # it is called with or without a checkpoint
OF_THE_TRAINER = (
    f"_checkpoint_connector.{BEFORE_RESTORING}",
    "_checkpoint_connector.dump_checkpoint",
    "_checkpoint_connector.resume_start",
    "_checkpoint_connector.resume_end",
    "_checkpoint_connector.restore_model",
    "_checkpoint_connector.restore_optimizers_and_schedulers",
    "lightning_module._current_fx_name",
)
_RESULTS = "trainer.connectors.logger_connector.result"
# These are of objects that are made only during the fit.
OF_THE_PACKAGE = (
    "utilities.combined_loader.CombinedLoader._state_dicts",
    "loops.fetchers._DataFetcher.fetched",
    f"{_RESULTS}._ResultMetric.has_reset",
    f"{_RESULTS}._ResultMetric.is_tensor",
    f"{_RESULTS}._ResultMetric._update_count",
    f"{_RESULTS}._ResultMetric.metric_state",
    f"{_RESULTS}._Metadata.is_max_reduction",
    f"{_RESULTS}._Metadata.is_min_reduction",
    f"{_RESULTS}._Metadata.add_dataloader_idx",
)
OF_WEIGHT_AVERAGING = ("_average_model", "_copy_average_to_current")


def problem(trainer: Any) -> str | None:
    """Say what this release lacks, or return None."""
    modules = [one.__module__ for one in type(trainer).__mro__]
    package = "pytorch_lightning"
    if any(one.startswith("lightning.") for one in modules):
        package = "lightning.pytorch"
    missing = internals.lacking(trainer.fit_loop, OF_THE_FIT_LOOP)
    missing += internals.lacking(trainer, OF_THE_TRAINER)
    missing += internals.lacking(sys.modules[package], OF_THE_PACKAGE)
    for callback in other_callbacks.of_class(trainer, "WeightAveraging"):
        missing += internals.lacking(callback, OF_WEIGHT_AVERAGING)
    return internals.problem(package, missing) if missing else None
