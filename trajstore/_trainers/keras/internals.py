"""The private names of Keras that resuming relies on."""

from typing import Any

from trajstore._frameworks.keras import which_keras
from trajstore._trainers import internals
from trajstore._trainers.keras.running import RunningFit

_KERAS_3, _KERAS_2 = which_keras.KERAS_3, which_keras.KERAS_2

# We set or replace these on the model, so `fit` itself must read them.
READ_BY_FIT = {
    _KERAS_3: ("_initial_epoch", "_should_eval", "train_function"),
    _KERAS_2: ("_maybe_load_initial_counters_from_ckpt", "_should_eval", "train_function"),
}
VARIABLES_OF_FIT = {
    _KERAS_3: ("epoch_iterator", "initial_epoch", "steps_per_epoch", "shuffle"),
    _KERAS_2: ("data_handler", "initial_epoch", "steps_per_epoch", "shuffle"),
}
OF_THE_MODEL = {
    _KERAS_3: ("_compile_config", "_symbolic_build", "get_metrics_result"),
    _KERAS_2: ("_compile_config", "get_metrics_result"),
}
OF_A_FUNCTIONAL_MODEL = ("_nodes_by_depth",)
OF_THE_FEED = {_KERAS_3: ("data_adapter",), _KERAS_2: ("_adapter", "step_increment")}
OF_THE_CALLBACK_LIST = {_KERAS_3: ("_async_train",), _KERAS_2: ("_should_call_train_batch_hooks",)}
# What changes during a fit, by class. SaveBestEpoch is KerasTuner's.
OF_CALLBACKS = {
    "EarlyStopping": ("wait", "stopped_epoch", "best", "best_epoch", "best_weights"),
    "ReduceLROnPlateau": ("wait", "best", "cooldown_counter"),
    "ModelCheckpoint": ("best", "_batches_seen_since_last_saving", "_last_batch_seen"),
    "SwapEMAWeights": ("_ema_weights_in_model",),
    "TensorBoard": ("_global_train_batch", "_global_test_batch", "_previous_epoch_iterations"),
    "CSVLogger": ("keys",),
    "SaveBestEpoch": ("best_value",),
}
# Of TensorFlow. A dataset that lacks one of the first two is read again like any other input.
OF_A_DATASET = ("_inputs", "_functions", "_tensors", "_filename", "_buffer_size")
OF_A_SELECTION = ("_count", "_num_shards", "_index")  # they tell one fold from another
# Supported releases differ in these, and a resumed fit trains alike with and without each.
OPTIONAL = (
    "_epoch",  # the order of shuffled arrays; without it, earlier epochs are read again
    "_enumerate_iterator",  # a short cut for a long fit, which is called inexact either way
    "_learning_rate",  # tells a changed schedule; without it, the optimizer's config does
    "_loss_tracker",  # with the next, how many samples a batch's logged loss is the mean of
    "_total_loss_mean",
    # Without these, a tf.data pipeline is read again or called inexact, like any other input.
    *("_dataset", "_distributed_dataset", "_steps_seen", "_num_batches", "_current_iterator"),
    *("_get_iterator", "_iterator_resource"),
    *OF_A_DATASET,
    *OF_A_SELECTION,
    *OF_CALLBACKS["TensorBoard"],  # they only number its charts' points
)
KNOWN_PACKAGES = ("keras", "tf_keras", "keras_tuner", "trajstore")


def attributes_of(callback: Any) -> list[str]:
    """List the attributes in which one of Keras's own callbacks keeps its state."""
    bases = type(callback).__mro__
    known = (one for one in bases if which_keras.root_package(one) in KNOWN_PACKAGES)
    return [name for one in known for name in OF_CALLBACKS.get(one.__name__, ())]


def problem(model: Any, fit: RunningFit | None) -> str | None:
    """Say what this release lacks, once the fit's other callbacks have begun."""
    if fit is None or not fit.is_keras_own:
        return None
    keras = which_keras.name_of(which_keras.package_of(model))
    if fit.frame is None:
        return internals.problem(keras, ["fit"])
    code = fit.frame.f_code
    missing = [name for name in READ_BY_FIT[keras] if name not in code.co_names]
    missing += [name for name in VARIABLES_OF_FIT[keras] if name not in fit.frame.f_locals]
    missing += internals.lacking(model, OF_THE_MODEL[keras])
    if which_keras.inherits(model, "Functional") and not which_keras.inherits(model, "Sequential"):
        missing += internals.lacking(model, OF_A_FUNCTIONAL_MODEL)
    missing += internals.lacking(fit.listed, OF_THE_CALLBACK_LIST[keras])
    if fit.feed is not None:
        missing += internals.lacking(fit.feed, OF_THE_FEED[keras])
    for callback in fit.listed.callbacks:
        needed = (name for name in attributes_of(callback) if name not in OPTIONAL)
        missing += internals.lacking(callback, needed)
    return internals.problem(keras, missing) if missing else None
