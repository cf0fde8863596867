"""Metrics from TensorBoard's files, as programs write them; and rows of another run."""

import contextlib

import lightning
import numpy as np
import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

import trajstore
from tests.support import small_trainers
from trajstore import errors


def save(folder, epoch, **more):
    folder.mkdir(exist_ok=True)
    stored = {"model": torch.nn.Linear(2, 2).state_dict(), "epoch": epoch, **more}
    torch.save(stored, folder / f"epoch{epoch}.pt")


def test_lightnings_events_are_found_beside_its_checkpoints(path, tmp_path):
    model, every = (
        small_trainers.Model(),
        lightning.pytorch.callbacks.ModelCheckpoint(save_top_k=-1),
    )
    logger = lightning.pytorch.loggers.TensorBoardLogger(tmp_path)
    options = {"logger": logger, "enable_checkpointing": True, "num_sanity_val_steps": 0}
    small_trainers.fit(model, every, **options)
    trajstore.import_checkpoints(every.dirpath, path)
    found = trajstore.Trajectory(path).metrics["val_loss"]
    assert found.tolist() == pytest.approx(list(model.scores.values()))


@pytest.mark.filterwarnings("ignore:skipped these")
@pytest.mark.parametrize("each", [1, 50])
def test_a_loops_events_count_epochs_or_steps_and_may_be_cut(path, tmp_path, each):
    with SummaryWriter(tmp_path / "out" / "logs") as writer:
        for epoch in (1, 2, 3):
            writer.add_scalar("val/loss", 1 / epoch, each * epoch, new_style=epoch == 2)
            writer.add_text("note", "text", epoch)
            save(tmp_path / "out", epoch, step=50 * epoch)
    (file,) = (tmp_path / "out" / "logs").iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    trajstore.import_checkpoints(tmp_path / "out", path)
    assert trajstore.Trajectory(path).metrics["val/loss"] == pytest.approx([1, 1 / 2, 1 / 3])
    SummaryWriter(tmp_path / "out" / "other").close()
    with pytest.raises(errors.UsageError, match="several runs"):
        trajstore.import_checkpoints(tmp_path / "out", path, metrics=tmp_path / "out")


def test_keras_events(path, tmp_path):
    import keras

    x, model = np.ones((8, 2), "f4"), keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    model.compile("sgd", "mse")
    saver = keras.callbacks.ModelCheckpoint(str(tmp_path / "out" / "{epoch}.keras"))
    callbacks = [saver, keras.callbacks.TensorBoard(tmp_path / "logs", write_graph=False)]
    history = model.fit(x, x, epochs=3, validation_data=(x, x), callbacks=callbacks).history
    trajstore.import_checkpoints(tmp_path / "out", path, metrics=tmp_path / "logs")
    for name in ("loss", "val_loss"):
        assert trajstore.Trajectory(path).metrics[name] == pytest.approx(history[name])


@pytest.mark.parametrize("own", [{"loss": 9.0}, {"step": 13}])
def test_a_row_that_disagrees_with_its_checkpoint_is_left_out(path, tmp_path, own):
    for epoch in (1, 2, 3):
        save(
            tmp_path / "out",
            epoch,
            **{"loss": 1 / epoch, "step": 10 * epoch} | (own if epoch == 2 else {}),
        )
    rows = "".join(f"{epoch},{10 * epoch},{1 / epoch},{epoch}\n" for epoch in (1, 2, 3))
    (tmp_path / "log.csv").write_text(f"epoch,step,loss,score\n{rows}")
    with pytest.warns(errors.TrajstoreWarning, match="frames '2' get no metrics"):
        trajstore.import_checkpoints(tmp_path / "out", path, metrics=tmp_path / "log.csv")
    np.testing.assert_array_equal(trajstore.Trajectory(path).metrics["score"], [1, np.nan, 3])


@pytest.mark.filterwarnings("ignore:skipped these")
@pytest.mark.parametrize(
    ("name", "inside", "losses", "scores"),
    [
        ("step_{step}", (), [100, 200, 300], []),
        ("epoch_{epoch}", ("step", "epoch"), [100, 200, 300], [1, 2, 3]),
        ("epoch_{epoch}", ("epoch",), [], [1, 2, 3]),
        ("epoch_{epoch}", (), [], [1, 2, 3]),
    ],
)
def test_each_tag_has_its_own_unit(path, tmp_path, name, inside, losses, scores):
    with SummaryWriter(tmp_path / "out" / "logs") as writer:
        for step in range(2, 301):
            writer.add_scalar("loss", step, step)
        for epoch in (1, 2, 3):
            writer.add_scalar("score", epoch, epoch)
            counts = {"epoch": epoch, "step": 100 * epoch}
            stored = {"model": torch.nn.Linear(2, 2).state_dict()} | {k: counts[k] for k in inside}
            torch.save(stored, tmp_path / "out" / f"{name.format(**counts)}.pt")
    trajstore.import_checkpoints(tmp_path / "out", path)
    found = trajstore.Trajectory(path).metrics
    assert (list(found.get("loss", ())), list(found.get("score", ()))) == (losses, scores)


@pytest.mark.parametrize(("own", "logged", "agrees"), [(9e-5, 2e-5, False), (0.3472, 0.35, True)])
def test_agreement_goes_by_the_digits_that_were_written(path, tmp_path, own, logged, agrees):
    save(tmp_path / "out", 1, loss=own)
    (tmp_path / "log.csv").write_text(f"epoch,loss,score\n1,{logged},1\n")
    with contextlib.nullcontext() if agrees else pytest.warns(errors.TrajstoreWarning):
        trajstore.import_checkpoints(tmp_path / "out", path, metrics=tmp_path / "log.csv")
    assert ("score" in trajstore.Trajectory(path).metrics) == agrees
