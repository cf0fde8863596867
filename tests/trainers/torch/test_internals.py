"""A trainer that lacks a name we rely on still gets frames, and never resumes wrongly."""

import lightning
import pytest

import trajstore
from tests.support.renaming import renamed
from tests.support.small_trainers import Model, fit, trainer_of
from trajstore._trainers.lightning import internals as of_lightning
from trajstore._trainers.transformers import internals as of_transformers
from trajstore.errors import InexactResumeWarning, TrajstoreWarning, UsageError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")

# Other packages use these words too, and call Lightning's objects by them or are called so.
SHARED = {"run", "done", "reset", "processed", "ready", "is_tensor", "metric_state"}
SHARED |= {"_update_count", "accelerator", "add_dataloader_idx"}


def names(*tables):
    return sorted({path.rpartition(".")[2] for table in tables for path in table} - SHARED)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "name",
    names(of_lightning.OF_THE_FIT_LOOP, of_lightning.OF_THE_TRAINER, of_lightning.OF_THE_PACKAGE),
)
def test_each_of_lightnings_names_taken_away(path, name):
    fit(Model(), trajstore.lightning.Callback(path), max_epochs=1)
    made = trajstore.lightning.checkpoint(path)
    with renamed("lightning.pytorch", name):
        with pytest.raises(UsageError, match=f"cannot resume: .* lacks .*{name}"):
            fit(Model(), trajstore.lightning.Callback(path), resume=made, max_epochs=2)
        with pytest.warns(TrajstoreWarning, match=f"frames are stored, but .* lacks .*{name}"):
            fit(model := Model(), trajstore.lightning.Callback("new.tar"), max_epochs=2)
    assert trajstore.Trajectory(path).frames == ["0", "1"]
    with trajstore.Trajectory("new.tar") as run:
        assert [(frame.label, frame.step) for frame in run] == [("0", 0), ("1", 3), ("2", 6)]
        assert (run[-1]["net.weight"] == model.net.weight.detach().numpy()).all()
        assert run[-1].metrics["val_loss"] == pytest.approx(model.scores[6])


@pytest.mark.parametrize("name", names(of_transformers.OF_THE_TRAINER))
def test_each_of_transformers_names_taken_away(path, name):
    trainer_of(trajstore.transformers.Callback(path, 2), max_steps=2).train()
    made = trajstore.transformers.checkpoint(path)
    with renamed("transformers", name):
        with pytest.raises(UsageError, match=f"cannot resume: .* lacks .*{name}"):
            trainer_of(trajstore.transformers.Callback(path, 2), max_steps=4).train(made)
        with pytest.warns(TrajstoreWarning, match=f"frames are stored, but .* lacks .*{name}"):
            trainer_of(trajstore.transformers.Callback("new.tar", 2), max_steps=4).train()
    assert trajstore.Trajectory(path).frames == ["0", "2"]
    assert trajstore.Trajectory("new.tar").frames == ["0", "2", "4"]


def test_lightning_at_another_batch_than_planned_is_inexact(path):
    class GoesBackOneBatch(lightning.Callback):
        def on_train_start(self, trainer, model):
            trainer.fit_loop.epoch_loop.batch_progress.current.ready = 1

    fit(Model(), trajstore.lightning.Callback(path, when="post_batch"), max_steps=5)
    callbacks = trajstore.lightning.Callback(path, when="post_batch"), GoesBackOneBatch()
    with pytest.warns(InexactResumeWarning, match="at epoch 1, batch 2, step 5, but .* batch 1,"):
        fit(Model(), *callbacks, resume=trajstore.lightning.checkpoint(path), max_epochs=2)


def test_a_step_that_takes_the_iterator_is_at_its_planned_batch(path):
    class TakesTheIterator(Model):
        def training_step(self, dataloader_iter):
            return self.net(next(dataloader_iter)[0][0]).square().mean()

    for steps in (5, 6):
        callback = trajstore.lightning.Callback(path, when="post_batch")
        made = trajstore.lightning.checkpoint(path)
        fit(TakesTheIterator(), callback, resume=made, max_steps=steps)
    assert trajstore.Trajectory(path)[-1].step == 6


def test_trainer_in_another_epoch_than_planned_is_inexact(path):
    trainer_of(trajstore.transformers.Callback(path, 3), max_steps=6).train()
    trainer = trainer_of(trajstore.transformers.Callback(path, 3))
    trainer.train_dataset = trainer.train_dataset * 3
    with pytest.warns(InexactResumeWarning) as warned:
        trainer.train(
            trajstore.transformers.checkpoint(path, "6")
        )  # named, so other data may follow
    of_data, of_place = (str(one.message) for one in warned if one.category is InexactResumeWarning)
    assert "the length of the training data was 24 and is 72" in of_data
    assert "at epoch 2, step 7, but" in of_place and "epoch 0, step 7" in of_place
