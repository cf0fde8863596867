"""Lightning's checkpoints and metrics.csv go in, and any frame comes out as a checkpoint."""

import shutil
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

import trajstore
from tests.support.same import assert_same, state_of
from trajstore.errors import TrajstoreWarning, UsageError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")
SCORES = [5.0, 2.0, 4.0, 1.0, 3.0, 6.0]  # by epoch


class Model(lightning.LightningModule):
    def __init__(self, width=3, rate=0.05):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.BatchNorm1d(width))
        self.seen = {}

    def training_step(self, batch, number):
        self.log("loss", loss := (self.net(batch) - 1).square().mean(), on_epoch=True)
        return loss

    def validation_step(self, batch, number):
        self.log("val_loss", SCORES[self.current_epoch])
        self.seen[self.current_epoch] = state_of(self)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2)]


def fit(*callbacks, resume=None, model=None, **options):
    data = torch.rand(12, 4, generator=torch.Generator().manual_seed(0))
    loader, model = torch.utils.data.DataLoader(data, 4), model or Model(5)
    saves = any(isinstance(one, ModelCheckpoint) for one in callbacks)
    settings = {"max_epochs": 6, "logger": saves and CSVLogger("."), "log_every_n_steps": 1}
    settings |= {"enable_progress_bar": False, "enable_model_summary": False, **options}
    trainer = lightning.Trainer(callbacks=list(callbacks), enable_checkpointing=saves, **settings)
    trainer.fit(model, loader, loader, ckpt_path=resume)
    return model


@pytest.mark.parametrize("name", [None, "{epoch}-{val_loss:.2f}", "{val_loss:.2f}", "s{step}"])
def test_the_best_of_the_top_three_is_the_best(name):
    model = fit(ModelCheckpoint(filename=name, monitor="val_loss", save_top_k=3))
    report = trajstore.import_checkpoints("lightning_logs/version_0/checkpoints", "run.tar")
    assert len(report.left_out) == 2 and "training state" in report.left_out[0]
    with trajstore.Trajectory("run.tar") as run:
        assert [(one.epoch, one.metrics["val_loss"]) for one in run] == [(1, 2), (3, 1), (4, 3)]
        assert all("loss_epoch" in one.metrics for one in run)
        run.restore(other := Model(5), run.best("val_loss"))
    assert_same(state_of(other), model.seen[3])


def test_a_checkpoint_comes_back_as_it_was():
    model = fit(ModelCheckpoint(save_top_k=-1, save_last=True))
    folder = Path("lightning_logs/version_0/checkpoints")
    before = torch.load(folder / "epoch=2-step=9.ckpt")
    report = trajstore.import_checkpoints(folder, "run.tar", state="all")
    assert (report.added, report.left_out) == (list("012345"), [])
    shutil.rmtree("lightning_logs")
    with trajstore.Trajectory("run.tar") as run:
        trajstore.export(run["2"], "back.ckpt", format="lightning")
        trajstore.export(run["2"], "plain.pt", format="torch")
    assert_same(torch.load("back.ckpt"), before)
    assert_same(torch.load("plain.pt"), model.seen[2])
    for path in ("back.ckpt", trajstore.lightning.checkpoint("run.tar", "2")):
        assert_same(state_of(fit(resume=path)), state_of(model))


def test_last_joins_the_series_if_it_is_later():
    model = fit(ModelCheckpoint(monitor="val_loss", save_top_k=2))
    model.trainer.save_checkpoint("lightning_logs/version_0/checkpoints/last-v1.ckpt")
    with pytest.warns(TrajstoreWarning, match="hparams.yaml"):
        assert trajstore.import_checkpoints("lightning_logs", "run.tar").added == ["1", "3", "5"]
    assert trajstore.Trajectory("run.tar")["5"].metrics["val_loss"] == SCORES[5]


def test_logged_frames_and_averages_as_checkpoints():
    model = fit(trajstore.lightning.Callback("run.tar", keep_states=3))
    with trajstore.Trajectory("run.tar") as run:
        trajstore.export(run["4"], "whole.ckpt", format="lightning")
        trajstore.export(run["2"], "bare.ckpt")
        trajstore.export(run.average(run[2:4]), "mean.ckpt", format="lightning")
    assert_same(state_of(fit(resume="whole.ckpt")), state_of(model))
    assert_same(state_of(Model.load_from_checkpoint("bare.ckpt")), model.seen[1])
    mean = (model.seen[1]["net.0.weight"] + model.seen[2]["net.0.weight"]) / 2
    assert torch.equal(Model.load_from_checkpoint("mean.ckpt").net[0].weight, mean)
    with pytest.raises(KeyError, match="contains only the model"):
        fit(resume="bare.ckpt")


def test_an_average_of_imported_checkpoints():
    model = fit(ModelCheckpoint(save_top_k=-1))
    trajstore.import_checkpoints("lightning_logs/version_0/checkpoints", "run.tar")
    with trajstore.Trajectory("run.tar") as run:
        trajstore.export(run.average(run[-2:]), "mean.ckpt", format="lightning")
    mean = (model.seen[4]["net.0.weight"] + model.seen[5]["net.0.weight"]) / 2
    assert torch.equal(Model.load_from_checkpoint("mean.ckpt").net[0].weight, mean)
    assert "optimizer_states" not in torch.load("mean.ckpt")
    with pytest.raises(UsageError, match="transformers cannot resume"):
        trajstore.transformers.checkpoint("run.tar")
