"""Recording and resuming with Hugging Face's `Trainer`. Importing this imports Transformers."""

from trajstore._trainers.transformers.callback import Callback, checkpoint

__all__ = ["Callback", "checkpoint"]
