"""`run.logs` against what Lightning and Trainer have logged themselves."""

import lightning
import numpy as np
import pytest
import transformers

import trajstore
from tests.support import small_trainers

pytestmark = pytest.mark.filterwarnings("ignore:.*so `best` cannot choose either")


def by_step(path, name):
    logs = trajstore.Trajectory(path).logs
    has = ~np.isnan(logs[name])
    return list(zip(logs["step"][has].tolist(), logs[name][has].tolist(), strict=True))


@pytest.mark.parametrize("when", ["post_batch", "post_epoch"])
@pytest.mark.parametrize("stop", [None, 7])
def test_trainer(path, tmp_path, monkeypatch, when, stop):
    monkeypatch.chdir(tmp_path)

    class Stop(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == stop:
                raise KeyboardInterrupt

    def train(*callbacks, **more):
        transformers.set_seed(0)
        own = trajstore.transformers.Callback(path, 5 if when == "post_batch" else 1, when=when)
        options = {"logging_steps": 1, "eval_strategy": "steps", "eval_steps": 3, "max_steps": 11}
        trainer = small_trainers.trainer_of(own, *callbacks, **options, **more)
        trainer.can_return_loss = True
        trainer.train(trajstore.transformers.checkpoint(path))
        return trainer.state.log_history

    if stop:
        with pytest.raises(KeyboardInterrupt):
            train(Stop(), eval_on_start=True)
    history = train(eval_on_start=not stop)
    for name in ("loss", "eval_loss"):
        assert by_step(path, name) == [(row["step"], row[name]) for row in history if name in row]
    assert trajstore.Trajectory(path)[0].metrics["eval_loss"] == history[0]["eval_loss"]


@pytest.mark.parametrize("options", [{"period": 3}, {"period": 7, "when": "post_batch"}])
def test_lightning(path, options):
    losses = {}

    class Notes(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, *_):
            losses[trainer.global_step] = outputs["loss"].item()

    model, own = small_trainers.Model(), trajstore.lightning.Callback(path, **options)
    settings = {"log_every_n_steps": 1, "val_check_interval": 2, "num_sanity_val_steps": 0}
    small_trainers.fit(model, own, Notes(), **settings)
    assert by_step(path, "loss") == list(losses.items())
    found = by_step(path, "val_loss")
    assert [step for step, _ in found] == list(model.scores) and len(found) == 4
    assert [score for _, score in found] == pytest.approx(list(model.scores.values()))
