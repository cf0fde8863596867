"""For Hugging Face's `Trainer`. Importing this module imports `transformers`.

trainer = Trainer(..., callbacks=[trajstore.transformers.Callback("run.tar", period=100)])
trainer.train(resume_from_checkpoint=trajstore.transformers.checkpoint("run.tar"))
"""

from trajstore._trainers.transformers.callback import Callback, checkpoint

__all__ = ["Callback", "checkpoint"]
