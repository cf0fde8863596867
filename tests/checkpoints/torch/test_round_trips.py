"""If an import leaves nothing out, the checkpoint's own program resumes from our export."""

import contextlib
import io
import json
import shutil
import zipfile

import accelerate
import flax.serialization
import numpy as np
import optax
import orbax.checkpoint
import peft
import pytest
import torch
import torch.distributed.checkpoint
import transformers

import trajstore
from tests.support import small_trainers
from tests.support.same import assert_same
from trajstore import errors

X = np.random.default_rng(0).normal(size=(8, 2)).astype("f4")


def pair():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    return model, torch.optim.Adam(model.parameters(), 0.1)


def step(model, optimizer):
    model(torch.from_numpy(X)).square().sum().backward()
    optimizer.step(), optimizer.zero_grad()


# Each trains, from `start` if given, saves a checkpoint into `folder`, and returns the weights.
def with_torch(folder, start=None):
    model, optimizer = pair()
    if start:
        stored = torch.load(start)
        model.load_state_dict(stored["model"]), optimizer.load_state_dict(stored["optimizer"])
    step(model, optimizer)
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "epoch1.pt"
    )
    return model.state_dict()


def with_accelerate(folder, start=None):
    accelerator = accelerate.Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(*pair())
    accelerator.register_for_checkpointing(torch.optim.lr_scheduler.StepLR(optimizer, 1))
    if start:
        accelerator.load_state(start)
    step(model, optimizer)
    accelerator.save_state(folder / "checkpoint_1")
    return model.state_dict() | {"draw": torch.rand(1)}


def with_trainer(folder, start=None):
    transformers.set_seed(0)
    trainer = small_trainers.trainer_of(max_steps=4 if start else 2, lr_scheduler_type="constant")
    trainer.args.output_dir, trainer.args.save_strategy = str(folder), "epoch"
    trainer.train(start and str(start))
    return trainer.model.state_dict()


def with_lightning(folder, start=None):
    transformers.set_seed(0)
    model = small_trainers.Model()
    model.configure_optimizers = lambda: torch.optim.Adam(model.parameters(), 0.1)
    trainer = small_trainers.fit(model, resume=start, max_epochs=2 if start else 1)
    trainer.save_checkpoint(folder / "epoch1.ckpt")
    return model.state_dict()


def with_keras(name):
    def train(folder, start=None):
        import keras

        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
        model.compile("adam", "mse")
        model.optimizer.build(model.trainable_weights)
        if start and name.endswith(".keras"):
            model = keras.saving.load_model(start)
        elif start:
            model.load_weights(start)
        model.train_on_batch(X, X)
        (model.save if name.endswith(".keras") else model.save_weights)(folder / name)
        return model.get_weights()

    return train


def tree():
    params = {"Dense_0": {"kernel": X}}
    return {"step": 1, "params": params, "opt_state": optax.adam(0.1).init(params)}


def with_flax(folder):
    (folder / "checkpoint_1").write_bytes(flax.serialization.to_bytes(tree()))


def with_orbax(folder):
    with orbax.checkpoint.PyTreeCheckpointer() as saver:
        saver.save(folder / "step_1", tree())


def with_baselines(folder):
    (model, optimizer), hidden = pair(), {":serialized:": "Y29zCnN5c3RlbQo="}
    step(model, optimizer)
    with zipfile.ZipFile(folder / "agent_1_steps.zip", "w") as file:
        file.writestr("data", json.dumps({"num_timesteps": 1, "policy_class": hidden}))
        file.writestr("_stable_baselines3_version", "2.3.0")
        for name, part in (("policy", model), ("policy.optimizer", optimizer)):
            torch.save(part.state_dict(), data := io.BytesIO())
            file.writestr(f"{name}.pth", data.getvalue())


def with_sharded_files(folder):
    torch.distributed.checkpoint.save(pair()[0].state_dict(), checkpoint_id=folder / "step_1")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("train", "name", "format"),
    [
        (with_torch, "back.pt", None),
        (with_accelerate, "back", "accelerate"),
        (with_trainer, "back", "transformers"),
        (with_lightning, "back.ckpt", "lightning"),
        (with_keras("epoch1.keras"), "back.keras", None),
        (with_keras("epoch1.weights.h5"), "back.weights.h5", None),
        *((one, None, None) for one in (with_flax, with_orbax, with_baselines, with_sharded_files)),
    ],
)
def test_what_can_be_deleted_comes_back(path, tmp_path, monkeypatch, train, name, format):
    monkeypatch.chdir(tmp_path)
    saved, later = tmp_path / "saved", tmp_path / "later"
    saved.mkdir(), later.mkdir()
    train(saved)
    report = trajstore.import_checkpoints(saved, path)
    if name is None:
        assert len(report.added) == 1 and "no export writes" in report.left_out[0]
        return
    assert not report.left_out
    expected = train(later, *saved.iterdir())
    shutil.rmtree(saved), shutil.rmtree(later), later.mkdir()
    with trajstore.Trajectory(path) as run:
        trajstore.export(run[-1], tmp_path / name, format=format)
    assert_same(train(later, tmp_path / name), expected)


def test_accelerates_folder_is_not_exported_without_its_state(path, tmp_path):
    with_accelerate(tmp_path / "saved")
    trajstore.import_checkpoints(tmp_path / "saved", path, state="none")
    with pytest.raises(errors.UsageError, match=r"optimizer\.bin.*--state all"):
        trajstore.export(trajstore.Trajectory(path)[0], tmp_path / "back", format="accelerate")
    assert not (tmp_path / "back").exists()


def test_flax_and_baselines_keep_weights_and_state_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(flax.serialization, "MAX_CHUNK_SIZE", 16)
    kernel, layer = {"params/Dense_0/kernel": X}, pair()
    step(*layer)
    policy = {f"policy/{name}": one.numpy() for name, one in layer[0].state_dict().items()}
    for save, expected in ((with_flax, kernel), (with_baselines, policy)):
        (folder := tmp_path / save.__name__).mkdir()
        save(folder)
        trajstore.import_checkpoints(folder, f"{folder}.tar")
        frame = trajstore.Trajectory(f"{folder}.tar")["1"]
        assert_same(dict(frame), expected)
        assert frame.step == 1 and frame._stored.info.has_state


def test_an_unknown_format_is_called_that(path, tmp_path):
    (tmp_path / "model_3.onnx").write_bytes(b"\x08\x07")
    with pytest.raises(errors.UsageError, match=r"model_3\.onnx.*a format that trajstore knows"):
        trajstore.import_checkpoints(tmp_path, path)


def test_folders_of_several_runs_in_one_output_dir_are_refused(path, tmp_path):
    def train(seed, steps, resume=None):
        transformers.set_seed(seed)
        trainer = small_trainers.trainer_of(
            max_steps=steps, logging_steps=1, save_steps=2, seed=seed
        )
        trainer.args.output_dir, trainer.args.save_strategy = str(tmp_path / "out"), "steps"
        trainer.train(resume)

    train(0, 4), train(0, 8, resume=True)
    assert len(trajstore.import_checkpoints(tmp_path / "out", tmp_path / "one.tar").added) == 4
    train(1, 4), train(2, 2)
    words = "of 3 runs.*'checkpoint-2'; 'checkpoint-4'; 'checkpoint-6', 'checkpoint-8'"
    with pytest.raises(errors.UsageError, match=words):
        trajstore.import_checkpoints(tmp_path / "out", path)
    assert not path.exists()
    trajstore.import_checkpoints(tmp_path / "out" / "checkpoint-2", tmp_path / "new.tar")
    with pytest.raises(errors.UsageError, match="another run than frame '2'"):
        trajstore.import_checkpoints(tmp_path / "out" / "checkpoint-6", tmp_path / "new.tar")
    assert trajstore.import_checkpoints(tmp_path / "out" / "checkpoint-[68]", path).added == [
        "6",
        "8",
    ]


def language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=20, num_hidden_layers=2, **sizes)
    )


PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2, "encoder_hidden_size": 4}


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptEncoderConfig(**PROMPT),
        peft.PromptEncoderConfig(encoder_reparameterization_type="LSTM", **PROMPT),
        peft.PrefixTuningConfig(prefix_projection=True, **PROMPT),
        peft.AdaLoraConfig(
            init_r=4, target_r=1, tinit=1, tfinal=1, total_step=5, target_modules=["v_proj"]
        ),
    ],
)
def test_adapters_that_peft_computes_are_exported(path, tmp_path, config):
    model, tokens = peft.get_peft_model(language_model(), config), torch.arange(9)[None]
    optimizer = torch.optim.Adam([one for one in model.parameters() if one.requires_grad], 0.1)
    with trajstore.Trajectory(path, "w") as run:
        for count in range(6):
            run.append(model)
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            with contextlib.suppress(AttributeError):
                model.base_model.update_and_allocate(count)
            optimizer.zero_grad()
        run.append(model)
        trajstore.export(run[-1], tmp_path / "back", format="transformers")
    loaded = peft.PeftModel.from_pretrained(language_model(), tmp_path / "back").eval()
    torch.testing.assert_close(loaded(tokens).logits, model.eval()(tokens).logits)


def test_an_averaged_copy_is_exported_with_its_config(path, tmp_path):
    ema = torch.optim.swa_utils.AveragedModel(model := language_model())
    torch.nn.init.normal_(ema.module.lm_head.weight)
    with trajstore.Trajectory(path, "w") as run:
        run.append({"model": model, "ema": ema})
        trajstore.export(run[0], tmp_path / "back", format="transformers", part="ema/module")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "back")
    assert_same(dict(loaded.state_dict()), dict(ema.module.state_dict()))
