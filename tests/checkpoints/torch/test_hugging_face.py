"""Trainer's folders go in whole, and any frame comes out as one."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

import trajstore
from tests.support import hugging_face as hf
from tests.support import processes
from tests.support.same import assert_same
from trajstore._checkpoints.formats import torch_files
from trajstore._cli import main
from trajstore.errors import TrajstoreError, TrajstoreWarning, UsageError

pytestmark = pytest.mark.filterwarnings("error::trajstore.errors.TrajstoreWarning")
KINDS = ["llama", "lora", "vit", "mixtral"]


def train(kind="llama", *callbacks, **options):
    trainer = hf.trainer(kind, weights := hf.Weights(), *callbacks, **options)
    trainer.train()
    return trainer, weights.at


def resumed(kind, folder, *callbacks):
    trainer = hf.trainer(kind, *callbacks, folder="again", save_strategy="no")
    hf.spoiled(trainer.model)
    trainer.train(folder)
    return trainer.model


def contents(folder):
    return {
        one.relative_to(folder): (
            torch_files.load(one) if one.suffix in (".pt", ".pth") else one.read_bytes()
        )
        for one in sorted(Path(folder).rglob("*"))
    }


@pytest.mark.parametrize("kind", KINDS)
def test_the_folder_can_be_deleted(kind, capsys):
    trainer, weights = train(kind)
    before = contents("out/checkpoint-2")
    assert main(["import", "out", "run.tar", "--state", "all"]) == 0
    assert capsys.readouterr().out.endswith("Everything is in the archive, and was read back.\n")
    shutil.rmtree("out")
    with trajstore.Trajectory("run.tar") as run:
        assert [(one.label, one.step) for one in run] == [("2", 2), ("4", 4), ("6", 6)]
        for row in trainer.state.log_history[:-1]:
            name = "loss" if "loss" in row else "eval_loss"
            assert run[str(row["step"])].metrics[name] == row[name]
        assert not [name for name in run[0] if "exp_avg" in name]
        run.restore(own := hf.spoiled(hf.model(kind)), "4")
        hf.assert_has(own, weights[4])
    assert main(["export", "run.tar", "2", "back", "--format", "transformers"]) == 0
    if kind in ("llama", "lora"):
        assert_same(contents("back"), before)
    hf.assert_has(hf.loaded(kind, "back"), weights[2])
    hf.assert_has(resumed(kind, "back"), weights[6])


def test_state_is_in_the_archive_or_in_the_report(capsys):
    _, weights = train()
    report = trajstore.import_checkpoints("out", "none.tar", state="none")
    assert len(report.left_out) == 9
    assert main(["import", "out", "run.tar"]) == 0
    named = capsys.readouterr().out.partition("Not in the archive:\n")[2].split()
    lacking = sorted(one.rstrip(":") for one in named if one.startswith("out"))
    states = ("optimizer.pt", "rng_state.pth", "scheduler.pt")
    assert lacking == [f"out/checkpoint-{step}/{name}" for step in (2, 4) for name in states]
    with trajstore.Trajectory("run.tar") as run:
        trajstore.export(run["2"], "bare", format="transformers")
    with pytest.raises(FileNotFoundError):  # and not with a fresh optimizer
        resumed("llama", "bare")
    report = trajstore.import_checkpoints("out", "run.tar", state="all")
    assert (report.added, report.left_out) == ([], [])
    hf.assert_has(resumed("llama", trajstore.transformers.checkpoint("run.tar", "2")), weights[6])


def test_a_run_goes_on_from_its_imported_checkpoint():
    _, weights = train()
    shutil.rmtree("out/checkpoint-6")
    trajstore.import_checkpoints("out", "run.tar")
    callback = trajstore.transformers.Callback("run.tar")
    own = resumed("llama", trajstore.transformers.checkpoint("run.tar"), callback)
    hf.assert_has(own, weights[6])
    assert trajstore.Trajectory("run.tar").frames == ["2", "4", "5", "6"]


@pytest.mark.parametrize("layout", ["shards", "bin", "bin shards"])
def test_other_layouts_of_a_lone_checkpoint(layout):
    trainer, weights = train(max_steps=2)
    (folder := Path("out/checkpoint-2")).joinpath("model.safetensors").unlink()
    state = trainer.model.state_dict()
    if layout == "shards":
        trainer.model.save_pretrained(folder, max_shard_size=1000)
    elif layout == "bin":  # as Transformers 4 writes them
        torch.save(state, folder / "pytorch_model.bin")
    else:
        files = {one: f"pytorch_model-0000{1 + ('mlp' in one)}-of-00002.bin" for one in state}
        for file in set(files.values()):
            torch.save({one: state[one] for one in state if files[one] == file}, folder / file)
        index = {"metadata": {}, "weight_map": files}
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    report = trajstore.import_checkpoints(folder, "run.tar")
    assert (report.added, report.left_out) == (["2"], [])
    with trajstore.Trajectory("run.tar") as run:
        trajstore.export(run[0], "back", format="transformers")
        run.restore(own := hf.spoiled(hf.model()))
    assert sorted(os.listdir("back")) == sorted(os.listdir(folder))
    hf.assert_has(own, weights[2])
    hf.assert_has(hf.loaded("llama", "back"), weights[2])


def test_a_file_that_is_in_every_checkpoint_is_stored_once():
    train()
    data = os.urandom(200_000)
    for folder in Path("out").iterdir():
        (folder / "spiece.model").write_bytes(data)
    assert trajstore.import_checkpoints("out", "run.tar").archive_bytes < 300_000


@pytest.mark.parametrize("kind", KINDS)
def test_a_logged_frame_as_a_folder(kind):
    callback = trajstore.transformers.Callback("run.tar", period=2, keep_states=2, tolerance=0.01)
    _, weights = train(kind, callback, save_strategy="no")
    with trajstore.Trajectory("run.tar") as run:
        trajstore.export(run["4"], "back", format="transformers")
        trajstore.export(run["2"], "bare", format="transformers")
    hf.assert_has(hf.loaded(kind, "back"), weights[4])
    assert transformers.AutoTokenizer.from_pretrained("bare")("c")["input_ids"] == [3]
    assert not {"optimizer.pt", "trainer_state.json"} & set(os.listdir("bare"))
    hf.assert_has(resumed(kind, "back"), weights[6])
    hf.assert_has(resumed(kind, "back", trajstore.transformers.Callback("new.tar")), weights[6])


@pytest.mark.parametrize("kind", ["llama", "lora"])
@pytest.mark.parametrize("is_imported", [True, False])
def test_an_average_as_a_folder(kind, is_imported):
    _, weights = train(kind, trajstore.transformers.Callback("logged.tar", period=2))
    trajstore.import_checkpoints("out", "imported.tar")
    with trajstore.Trajectory("imported.tar" if is_imported else "logged.tar") as run:
        trajstore.export(run.average(run[-2:]), "mean", format="transformers")
    mean = {k: ((v.double() + weights[4][k]) / 2).float() for k, v in weights[6].items()}
    hf.assert_has(hf.loaded(kind, "mean"), mean)
    assert "tokenizer.json" in os.listdir("mean") and "trainer_state.json" not in os.listdir("mean")


def test_the_model_is_found_among_other_things():
    plain = hf.model().bfloat16()
    wrapped = torch.compile(torch.nn.DataParallel(plain), backend="eager")
    with trajstore.Trajectory("run.tar", "w") as run:
        run.append({"model": wrapped, "step": 3, "loss": torch.nn.BatchNorm1d(2)})
        run.append({"student": plain, "teacher": hf.model()})
        run.append({"model": plain.state_dict()})
        trajstore.export(run[0], "found", format="transformers")
        with pytest.raises(UsageError, match="which of 'student', 'teacher' is the model"):
            trajstore.export(run[1], "chosen", format="transformers")
        trajstore.export(run[1], "chosen", format="transformers", part="student")
        with pytest.raises(UsageError, match=r"no config\.json"):
            trajstore.export(run[2], "refused", format="transformers")
    for folder in ("found", "chosen"):
        hf.assert_has(hf.loaded("llama", folder), plain.state_dict())
    assert "lm_head.weight" not in safetensors.torch.load_file("found/model.safetensors")
    assert sorted(os.listdir()) == ["chosen", "found", "run.tar"]


def test_a_tie_that_the_config_lacks_is_written_twice():
    config = hf.model().config
    config.tie_word_embeddings = False
    own = transformers.LlamaForCausalLM(config)
    own.lm_head.weight = own.model.embed_tokens.weight
    with trajstore.Trajectory("run.tar", "w") as run:
        run.append(own)
        trajstore.export(run[0], "back", format="transformers")
    hf.assert_has(hf.loaded("llama", "back"), own.state_dict())


def test_each_adapter_gets_the_files_that_peft_would_write():
    own = hf.model("lora")
    own.add_adapter("head", peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["norm"]))
    own.save_pretrained("theirs")
    with trajstore.Trajectory("run.tar", "w") as run:
        run.append(own)
        trajstore.export(run[0], "ours", format="transformers")
    for name in ("adapter_model.safetensors", "head/adapter_model.safetensors"):
        assert Path("ours", name).read_bytes() == Path("theirs", name).read_bytes()


class Pace(transformers.TrainerCallback):
    """Each step lasts until the follower has the checkpoint before, as a real one's would."""

    def on_step_begin(self, args, state, control, **rest):
        deadline = time.monotonic() + 120
        while state.global_step and str(state.global_step) not in frames():
            assert time.monotonic() < deadline
            time.sleep(0.02)


def frames():
    with contextlib.suppress(TrajstoreError), trajstore.Trajectory("run.tar") as run:
        return run.frames
    return []


def test_following_a_trainer_that_prunes():
    command = [sys.executable, "-m", "trajstore", "import", "--follow", "out", "run.tar"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=processes.environment(), **pipes) as follower:
        try:
            _, weights = train("llama", Pace(), save_steps=1, save_total_limit=2)
        finally:
            follower.send_signal(signal.SIGINT)
        printed, errors = follower.communicate()
    assert follower.returncode == 0 and "missed" not in printed + errors
    assert sorted(os.listdir("out")) == ["checkpoint-5", "checkpoint-6"]
    with trajstore.Trajectory("run.tar") as run:
        assert run.frames == list("123456")
        for step in weights:
            run.restore(own := hf.model(), str(step))
            hf.assert_has(own, weights[step])
        trajstore.export(run[-1], "back", format="transformers")
    assert_same(contents("back"), contents("out/checkpoint-6"))


def test_a_follower_says_what_it_missed():
    looks = []

    def train_between_looks():
        if len(looks) == 1:
            train(save_steps=1, save_total_limit=2)
        looks.append(None)
        return len(looks) < 5

    with pytest.warns(TrajstoreWarning, match="missed the checkpoints 1, 2, 3, 4"):
        report = trajstore.import_checkpoints("out", "run.tar", follow=train_between_looks)
    assert report.added == ["5", "6"] and any("missed" in one for one in report.left_out)


@pytest.mark.parametrize("kind", ["lora, named", "lora, second", "lora, built in"])
def test_adapters_of_any_name_are_weights(kind):
    (trainer := hf.trainer(kind)).train()
    assert trajstore.import_checkpoints("out", "run.tar").added == ["2", "4", "6"]
    assert trajstore.import_checkpoints("out/checkpoint-6", "lone.tar").left_out == []
    run, weights = trajstore.Trajectory("run.tar"), trainer.model.state_dict()
    hf.assert_has(run.restore(hf.spoiled(hf.model(kind))), weights)
    with trajstore.Trajectory("logged.tar", "w") as logged:
        logged.append(trainer.model)
        trajstore.export(logged[0], "logged", format="transformers")
    trajstore.export(run[1:].average(), "average", format="transformers")
    file = "own/" * (kind != "lora, built in") + "adapter_model.safetensors"
    folders = "out/checkpoint-4", "out/checkpoint-6", "logged", "average"
    first, last, own, mean = (safetensors.torch.load_file(f"{folder}/{file}") for folder in folders)
    assert own.keys() == last.keys() == mean.keys()
    for name, value in last.items():
        assert torch.equal(own[name], value) and not torch.equal(first[name], value)
        torch.testing.assert_close(mean[name], (first[name] + value) / 2)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_folder_exports_as_a_state_dict_that_loads_strictly(kind):
    (model := hf.model(kind)).save_pretrained("checkpoint-1")
    trajstore.import_checkpoints("checkpoint-1", "run.tar")
    trajstore.export(trajstore.Trajectory("run.tar")[0], "model.pt", format="torch")
    (other := hf.spoiled(hf.model(kind))).load_state_dict(torch.load("model.pt"))
    hf.assert_has(other, model.state_dict())
