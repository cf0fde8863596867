"""Recording and resuming with PyTorch Lightning. Importing this module imports Lightning."""

from trajstore._trainers.lightning.callback import Callback, checkpoint

__all__ = ["Callback", "checkpoint"]
