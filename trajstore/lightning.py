"""For PyTorch Lightning. Importing this module imports it.

trainer = Trainer(callbacks=[trajstore.lightning.Callback("run.tar")], enable_checkpointing=False)
trainer.fit(model, ckpt_path=trajstore.lightning.checkpoint("run.tar"))
"""

from trajstore._trainers.lightning.callback import Callback, checkpoint

__all__ = ["Callback", "checkpoint"]
