"""What must be known of Lightning's own callbacks."""

from typing import Any

from trajstore._base import text


def of_class(trainer: Any, name: str) -> list[Any]:
    return [one for one in trainer.callbacks if name in (c.__name__ for c in type(one).__mro__)]


def evaluated_model(trainer: Any) -> Any:
    """Return the model that is validated, which under `WeightAveraging` is the average."""
    averages = (one._average_model for one in of_class(trainer, "WeightAveraging"))
    return next((one.module for one in averages if one is not None), trainer.lightning_module)


def take_average(trainer: Any) -> None:
    """Put averaged weights in place, as the end of training did. A finished run skips that."""
    for one in of_class(trainer, "WeightAveraging"):
        if one._average_model is not None:
            one._copy_average_to_current(trainer.lightning_module)


def warn_of_inexact(title: str, trainer: Any) -> None:
    if of_class(trainer, "ModelPruning"):
        text.warn_inexact(
            f"{title}: ModelPruning leaves its masks out of a checkpoint, so the run will not end "
            "like an unbroken one."
        )


def is_out_of_time(trainer: Any) -> bool:
    left = (one.time_remaining() for one in of_class(trainer, "Timer"))
    return any(one is not None and one <= 0 for one in left)


def has_stopped(callback: Any) -> bool:
    """Whether this is early stopping that has fired. Unlike a timer, that ends the run."""
    if not hasattr(callback, "stopped_epoch"):
        return False
    return bool(
        callback.stopped_epoch or getattr(getattr(callback, "stopping_reason", 0), "value", 0)
    )
