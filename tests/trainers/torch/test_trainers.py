"""What the two trainers' callbacks store, and their checkpoints."""

import argparse
import json
import os
import pathlib
import warnings

import lightning
import numpy as np
import pytest
import torch
import transformers
from torch import nn

import trajstore
from tests.support import processes, torch_runs
from tests.support.same import assert_same
from tests.support.small_trainers import Model, batches, fit, trainer_of
from trajstore.errors import NotFoundError, TrajstoreWarning, UsageError, UsageTypeError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("ours", "theirs", "steps"),
    [
        ({}, {"check_val_every_n_epoch": 2}, [3, 6, 9, 12]),
        ({"when": "post_batch"}, {"val_check_interval": 2, "max_epochs": 2}, [1, 2, 3, 4, 5, 6]),
    ],
)
def test_a_lightning_frame_has_its_own_evaluation_or_none(path, ours, theirs, steps):
    trainer = fit(model := Model(), trajstore.lightning.Callback(path, **ours), **theirs)
    with trajstore.Trajectory(path) as run:
        assert [frame.step for frame in run] == [0, *steps]
        found = {f.step: f.metrics["val_loss"] for f in run if "val_loss" in f.metrics}
        assert found == pytest.approx({k: v for k, v in model.scores.items() if k})
        assert run[-1].metrics["loss"] == trainer.callback_metrics["loss"]
        assert run.metadata == {"hyper_parameters": {"rate": 0.1}}
        best = run.restore(Model(), run.best("val_loss")).net.weight.sum().item()
        assert best == pytest.approx(min(found.values()))


def test_lightnings_checkpoint_is_like_its_own(path):
    odd = {"out": pathlib.Path("a"), "size": np.float32(2), "more": argparse.Namespace(a=1)}
    with pytest.warns(TrajstoreWarning, match=r"'kind \(type\)' are stored only as text"):
        trainer = fit(Model(0.05, kind=nn.ReLU, **odd), trajstore.lightning.Callback(path))
    trainer.save_checkpoint("own.ckpt")
    own = torch.load("own.ckpt", weights_only=False)
    ours = torch.load(made := trajstore.lightning.checkpoint(path), weights_only=True)
    del own["hyper_parameters"]["kind"], ours["trajstore"]
    assert_same(ours, own)
    assert Model.load_from_checkpoint(made).hparams.rate == 0.05
    assert fit(Model(), resume=made, max_epochs=5).global_step == 15
    assert "ReLU" in trajstore.Trajectory(path).metadata["hyper_parameters"]["kind"]


def test_labels_follow_lightning_from_its_own_checkpoint_and_over_fits(path):
    fit(Model(), max_epochs=2).save_checkpoint("own.ckpt")
    trainer = fit(model := Model(), trajstore.lightning.Callback(path), resume="own.ckpt")
    trainer.fit_loop.max_epochs = 5
    trainer.fit(model, batches())
    assert trajstore.Trajectory(path).frames == ["2", "3", "4", "5"]


def test_a_search_for_the_learning_rate_leaves_no_frames(path):
    model = Model()
    model.lr = 0.1
    finder = lightning.pytorch.callbacks.LearningRateFinder(num_training_steps=25)
    fit(model, trajstore.lightning.Callback(path), finder, max_epochs=2)
    assert [frame.step for frame in trajstore.Trajectory(path)] == [0, 3, 6]
    with pytest.raises(UsageError, match="of step 6, but Lightning is about to start from step 0"):
        callback, made = trajstore.lightning.Callback(path), trajstore.lightning.checkpoint(path)
        fit(model, callback, finder, resume=made)
    assert len(trajstore.Trajectory(path)) == 3


def test_an_averaged_models_frames_have_the_weights_that_were_validated(path):
    averaging = lightning.pytorch.callbacks.EMAWeightAveraging(decay=0.9)
    fit(Model(), trajstore.lightning.Callback(path), averaging)
    run = trajstore.Trajectory(path)
    assert run.frames == ["0", "1", "2", "3", "4"]
    for frame in run[1:]:
        assert frame["net.weight"].sum() == pytest.approx(frame.metrics["val_loss"], abs=1e-6)


def test_a_monitors_metric_stays_after_resuming_within_an_epoch(path):
    for steps in (1, 3):
        ours = trajstore.lightning.Callback(path, when="post_batch")
        monitor = lightning.pytorch.callbacks.LearningRateMonitor("epoch")
        logger, made = (
            lightning.pytorch.loggers.CSVLogger("."),
            trajstore.lightning.checkpoint(path),
        )
        fit(Model(), ours, monitor, resume=made, max_steps=steps, logger=logger)
    assert ["lr-SGD" in frame.metrics for frame in trajstore.Trajectory(path)[1:]] == [True] * 3


def test_a_trainers_frame_has_that_steps_loss_and_evaluation(path):
    callback = trajstore.transformers.Callback(path, 2, monitor="eval_loss", policy=lambda *_: True)
    trainer = trainer_of(callback, eval_strategy="epoch", logging_steps=4)
    with pytest.warns(TrajstoreWarning, match="step 3 has no frame, and the frame at step 4"):
        trainer.train()
    history = trainer.state.log_history
    with trajstore.Trajectory(path) as run:
        assert run.frames == ["0", "2", "4", "6", "8"]
        for name, steps in (("eval_loss", [6, 8]), ("loss", [4, 8])):
            expected = [row[name] for row in history if name in row and row["step"] in steps]
            assert [run[str(step)].metrics[name] for step in steps] == expected
        assert "eval_loss" not in run["4"].metrics and run["2"].metrics["loss"] > 0
        assert run.metadata["training_arguments"]["max_steps"] == 8


def resumed_fit(path, model, *callbacks, **options):
    ours, made = trajstore.lightning.Callback(path), trajstore.lightning.checkpoint(path)
    return fit(model, ours, *callbacks, resume=made, **options)


def test_lightning_resumes_in_double_precision(path, new_process):
    resumed_fit(path, first := Model(), max_epochs=1, precision="64-true")
    new_process()
    resumed_fit(path, again := Model(), max_epochs=1, precision="64-true")
    assert_same(again.state_dict(), first.state_dict())


class Stopping(Model):
    def on_train_epoch_end(self):
        self.trainer.should_stop |= self.current_epoch == 0


def test_a_fit_that_the_script_stopped_goes_on_with_a_warning(path):
    assert resumed_fit(path, Stopping()).global_step == 3
    with pytest.warns(TrajstoreWarning, match="own code stopped this run at step 3"):
        assert resumed_fit(path, Stopping()).global_step == 12


def test_a_stop_that_waits_for_min_epochs_outlasts_resuming(path):
    resumed_fit(path, Stopping(), min_epochs=3, max_epochs=2)
    assert resumed_fit(path, Stopping(), min_epochs=3).global_step == 9


def test_a_timer_stops_a_fit_until_it_gets_more_time(path, new_process):
    class Slow(Model):
        def on_train_epoch_start(self):
            if not self.current_epoch:
                timer.load_state_dict({"time_elapsed": {"train": 2 * 3600}})

    for hours, steps in [(1, 3), (1, 3), (3, 12)]:
        new_process()
        timer = lightning.pytorch.callbacks.Timer({"hours": hours}, "epoch")
        assert resumed_fit(path, Slow(), timer).global_step == steps


def test_a_trainer_that_the_script_stopped_goes_on_with_a_warning(path):
    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **given):
            control.should_training_stop |= state.global_step == 2

    def train():
        trainer = trainer_of(Stop(), trajstore.transformers.Callback(path))
        return trainer.train(trajstore.transformers.checkpoint(path)).global_step

    assert train() == 2
    with pytest.warns(TrajstoreWarning, match="own code stopped this run at step 2"):
        assert train() == 8


def test_evaluations_and_frames_that_miss_each_other_get_a_warning():
    with pytest.warns(TrajstoreWarning, match="step 2 has no frame, and the frame at step 3"):
        fit(Model(), trajstore.lightning.Callback("a.tar"), val_check_interval=2)
    callback = trajstore.transformers.Callback("b.tar", 6)  # each of whose frames has one
    trainer_of(callback, eval_strategy="steps", eval_steps=3).train()


def test_a_trainers_checkpoint_is_like_its_own(path):
    options = {"save_strategy": "steps", "save_steps": 4, "logging_steps": 1}
    (first := trainer_of(trajstore.transformers.Callback(path, 4, state="all"), **options)).train()
    folder = pathlib.Path(trajstore.transformers.checkpoint(path, "4"))
    own = pathlib.Path("out/checkpoint-4")
    for name in ("optimizer.pt", "scheduler.pt"):
        assert_same(torch.load(folder / name), torch.load(own / name))
    states = [json.loads((one / "trainer_state.json").read_text()) for one in (folder, own)]
    assert states[0]["log_history"] == states[1]["log_history"]
    (second := trainer_of()).train(str(folder))
    (third := trainer_of()).train(str(own))
    assert_same(second.model.state_dict(), third.model.state_dict())
    assert second.state.global_step == first.state.global_step


def test_the_config_is_stored_once_and_a_peft_base_too(tmp_path):
    torch_runs.outcome(tmp_path, "transformers", peft=True, width=256, theirs={"max_steps": 9})
    with trajstore.Trajectory("run.tar") as run:
        assert run.metadata["config"]["hidden_size"] == 256
        assert run.metadata["peft_config"]["default"]["r"] == 2
        base = sum(one.nbytes for name, one in run[0].items() if "lora" not in name)
        assert not [one for one in run.doctor() if one.kind in ("never moves", "frozen moves")]
    assert sum(map(os.path.getsize, tmp_path.glob("run.tar*"))) < 1.2 * base


def test_the_archive_is_free_again_after_an_error(path):
    class Failing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **rest):
            assert state.global_step < 3

    with pytest.raises(AssertionError):
        trainer_of(trajstore.transformers.Callback(path), Failing()).train()
    trainer_of(trajstore.transformers.Callback(path)).train(trajstore.transformers.checkpoint(path))
    assert trajstore.Trajectory(path).frames == list(map(str, range(9)))


def test_a_trainer_that_is_not_on_the_stack_gets_a_warning(path, monkeypatch):
    monkeypatch.setattr("trajstore._trainers.transformers.callback.CHECKPOINT_VARIABLE", "renamed")
    trainer = trainer_of(trajstore.transformers.Callback(path, 3), eval_strategy="epoch")
    with pytest.warns(TrajstoreWarning, match="cannot find the Trainer"):
        trainer.train()
    with trajstore.Trajectory(path) as run:
        assert run.frames == ["0", "3", "6", "8"] and "eval_loss" in run["3"].metrics
    with pytest.raises(NotFoundError, match="no sound training state"):
        trajstore.transformers.checkpoint(path)


@pytest.mark.parametrize("loop", ["lightning", "transformers"])
@pytest.mark.parametrize("fate", ["missing", "damaged"])
def test_a_trained_run_without_its_state_is_an_error_that_says_how_to_go_on(path, loop, fate):
    def train(checkpoint, restored=lambda model: None):
        callback = getattr(trajstore, loop).Callback(path, 4 if loop == "transformers" else 1)
        if loop == "lightning":
            restored(model := Model())
            fit(model, callback, resume=checkpoint, max_epochs=2)
        else:
            restored((trainer := trainer_of(callback)).model)
            trainer.train(checkpoint)

    checkpoint = getattr(trajstore, loop).checkpoint
    train(checkpoint(path))
    (state,) = path.parent.glob("run.tar.state-*")
    state.unlink() if fate == "missing" else state.write_bytes(state.read_bytes()[:3000])
    with warnings.catch_warnings(), pytest.raises(NotFoundError, match=r"run\.restore\(model\)"):
        warnings.simplefilter("ignore", TrajstoreWarning)
        checkpoint(path)
    train(None, trajstore.Trajectory(path).restore)
    assert len(trajstore.Trajectory(path)) == 5 and checkpoint(path)


def test_checkpoint_without_a_frame_or_with_the_wrong_one(path):
    assert trajstore.lightning.checkpoint(path) is None
    with pytest.raises(NotFoundError, match="no such archive"):
        trajstore.lightning.checkpoint(path, "3")
    fit(Model(), trajstore.lightning.Callback(path, group="a"))
    assert trajstore.lightning.checkpoint(path, group="b") is None
    assert trajstore.Trajectory(path).group_metadata == {"hyper_parameters": {"rate": 0.1}}
    with pytest.raises(NotFoundError, match="The nearest that has is '4'"):
        trajstore.lightning.checkpoint(path, "2", group="a")
    with pytest.raises(
        UsageError, match=r"stored by trajstore.lightning, so trajstore.transformers"
    ):
        trajstore.transformers.checkpoint(path, group="a")
    with pytest.raises(UsageError, match=r"Give it trajstore.lightning.checkpoint\("):
        fit(Model(), trajstore.lightning.Callback(path, group="a", resume=True))


TEMPORARY = """
import os, signal, sys, tempfile, trajstore
tempfile.tempdir = sys.argv[1]
print(trajstore.lightning.checkpoint("run.tar"), trajstore.lightning.checkpoint("run.tar"))
print(len(os.listdir(sys.argv[1])), flush=True)
if sys.argv[2:]:
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_checkpoints_go_with_their_process_or_the_next(path, tmp_path):
    fit(Model(), trajstore.lightning.Callback(path))
    (folder := tmp_path / "temporary").mkdir()
    processes.python("-c", TEMPORARY, folder, "kill", keras="trainers", check=False)
    assert len(os.listdir(folder)) == 2
    assert processes.python("-c", TEMPORARY, folder, keras="trainers").stdout.split()[-1] == "2"
    assert not os.listdir(folder)


def test_the_logger_for_keras_says_which_class_to_use(path, keras):
    logger = trajstore.Logger(path)
    for call in (lambda: fit(Model(), logger), lambda: fit(Model(), logger=logger)):
        with pytest.raises(UsageTypeError, match=r"trajstore.lightning.Callback\("):
            call()
    with pytest.raises(UsageTypeError, match=r"trajstore.transformers.Callback\("):
        trainer_of(logger)
    assert not hasattr(logger, "setup")


ALONE = """
import os, torch, torch.distributed as dist, trajstore
from trajstore._frameworks.torch.distributed import ranks
ranks.PATIENCE = 0.5

def main(rank):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/meet", rank=rank, world_size=2)
    with trajstore.Recorder(f"{rank}.tar", {"rank": rank}) as recorder:
        recorder.log()
    if rank == 0:
        with trajstore.Recorder("first.tar", {"rank": rank}) as recorder:
            recorder.log(), recorder.log()
    dist.barrier()

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""


def test_ranks_with_archives_of_their_own_and_one_that_records_alone(tmp_path):
    said = processes.python("-c", ALONE, keras="trainers").stderr
    assert said.count("first.tar: ranks 1 do not record") == 1
    assert [trajstore.Trajectory(f"{rank}.tar")[-1]["rank"] for rank in (0, 1)] == [0, 1]
    assert trajstore.Trajectory("first.tar").frames == ["0", "1", "2"]
