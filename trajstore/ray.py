"""Ray Train and Tune: a callback for their workers, and checkpoints of one frame."""

from typing import TYPE_CHECKING, Any

from trajstore._trainers.ray.checkpoints import (
    from_h5,
    from_saved_model,
    get_model,
    get_preprocessor,
    to_checkpoint,
)

if TYPE_CHECKING:
    from trajstore._trainers.ray.logger import Logger

__all__ = [
    "Logger",
    "from_h5",
    "from_saved_model",
    "get_model",
    "get_preprocessor",
    "to_checkpoint",
]


def __getattr__(name: str) -> Any:
    if name == "Logger":  # it imports Keras
        from trajstore._trainers.ray.logger import Logger

        return Logger
    raise AttributeError(f"module 'trajstore.ray' has no attribute {name!r}")
