"""Fine-tuning costs what it changes: on disk, in memory, and when it is resumed."""

import multiprocessing
import os
import shutil
import socket
from pathlib import Path

import lightning
import numpy as np
import peft
import pytest
import torch
import transformers

import trajstore
from tests.support import hugging_face, small_trainers, tuning
from trajstore._cli import main
from trajstore._frameworks.torch import tensors
from trajstore.errors import BaseModelError, UsageError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
BASE_BYTES = 2_600_000


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def llama(seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=20, num_hidden_layers=1, tie_word_embeddings=True, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def lora(base="base", dtype=torch.float32, **options):
    if not os.path.exists("base"):
        llama().save_pretrained("base")
    model = (
        transformers.AutoModelForCausalLM.from_pretrained(base, dtype=dtype) if base else llama()
    )
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **options))


def train(model, path="run.tar", steps=4, resume=None, callbacks=(), **options):
    texts = torch.randint(20, (20, 6), generator=torch.Generator().manual_seed(0))
    settings = {"save_strategy": "no", "learning_rate": 0.01, "lr_scheduler_type": "constant"}
    arguments = transformers.TrainingArguments("out", max_steps=steps, use_cpu=True, **settings)
    rows = [{"input_ids": one, "labels": one} for one in texts]
    ours = trajstore.transformers.Callback(path, 2, **options)
    transformers.Trainer(model, arguments, None, rows, callbacks=[ours, *callbacks]).train(resume)
    return model


def size(pattern):
    return sum(one.stat().st_size for one in Path().glob(pattern))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_peft_leaves_its_base_out_and_merges_as_peft_does(dtype):
    model = lora(dtype=dtype, modules_to_save=["norm"])
    model.base_model.model.model.layers[0].input_layernorm.weight.data += 1  # not as in its file
    train(model)
    assert size("run.tar*") < BASE_BYTES / 10
    with trajstore.Trajectory("run.tar") as run:
        hugging_face.assert_has(
            run.restore(hugging_face.spoiled(lora(dtype=dtype, modules_to_save=["norm"]))),
            model.state_dict(),
        )
        with pytest.raises(UsageError, match="holds the base"):
            trajstore.export(run[-1], "base", merge=True, force=True)
    assert main(["export", "run.tar", "merged", "--merge"]) == 0
    shutil.move("base", "away")
    assert main(["export", "run.tar", "adapter", "--format", "transformers"]) == 0
    assert main(["diff", "run.tar", "adapter/adapter_model.safetensors"]) == 0
    with pytest.raises(BaseModelError, match=r"the base '.*base'"):
        trajstore.export(trajstore.Trajectory("run.tar")[-1], "again", merge=True)
    ours, left = transformers.AutoModelForCausalLM.from_pretrained(
        "merged", dtype="auto", output_loading_info=True
    )
    assert not any(left.values())
    torch.testing.assert_close(ours.state_dict(), model.merge_and_unload().state_dict())


def test_hub_base_is_pinned_and_never_fetched(tmp_path, monkeypatch):
    snapshot = tmp_path / "cache/models--someone--llama/snapshots" / (commit := "a1" * 20)
    llama().save_pretrained(snapshot)
    (refs := snapshot.parents[1] / "refs").mkdir()
    (refs / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model = lora("someone/llama")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("a request was sent"))
    tuning.write("own.tar", [model])
    tuning.write("given.tar", [llama()], base="someone/llama")
    tuning.write("whole.tar", [model], base=False)
    (refs / "main").write_text("b2" * 20)
    for name in ("own.tar", "given.tar"):
        report = trajstore.verify(name)
        assert report.ok and report.bases == [f"'someone/llama' at revision '{commit}'"]
        assert size(name) < BASE_BYTES / 20
    shutil.rmtree(snapshot)
    with pytest.raises(BaseModelError, match=f"hf download someone/llama --revision {commit}"):
        tuning.stored_bits("own.tar")
    assert trajstore.verify("whole.tar").ok


@pytest.mark.parametrize("options", [{}, {"base": False}, {"include": "*lora_*"}], ids=str)
def test_trainer_resumes_exactly_from_a_small_checkpoint_that_then_goes(options, new_process):
    unbroken = train(lora(), "unbroken.tar", 6).state_dict()
    train(lora(), steps=2, keep_states=3, **options)
    assert size("run.tar.state*") < BASE_BYTES / 5
    new_process()
    folder = trajstore.transformers.checkpoint("run.tar")
    assert sum(one.stat().st_size for one in Path(folder).iterdir()) < BASE_BYTES / 10
    hugging_face.assert_has(train(lora(), steps=6, resume=folder, **options), unbroken)
    assert not os.path.exists(folder)
    with pytest.raises(UsageError, match="Call `checkpoint` again"):
        train(lora(), steps=8, resume=folder, **options)


@pytest.mark.parametrize("is_stored", [True, False])
def test_frozen_weight_that_differs_is_read_back_or_refused(is_stored, new_process):
    options = {} if is_stored else {"include": "*lora_*"}
    unbroken = train(lora(), "unbroken.tar").state_dict()
    train(lora(), steps=2, **options)
    new_process()
    model, folder = lora(), trajstore.transformers.checkpoint("run.tar")
    model.base_model.model.model.layers[0].mlp.up_proj.weight.data[0, 0] += 1
    if is_stored:
        hugging_face.assert_has(train(model, resume=folder), unbroken)
    else:
        with pytest.raises(UsageError, match=r"up_proj.weight.* are not those"):
            train(model, resume=folder, **options)


class Tuned(small_trainers.Model):
    def __init__(self):
        lightning.seed_everything(0)
        super().__init__()
        self.table = torch.nn.Embedding(1000, 100).requires_grad_(False)


def test_lightning_resumes_without_the_excluded_base(new_process):
    def fit(path, epochs):
        new_process()
        callback = trajstore.lightning.Callback(path, exclude="table*")
        resume = trajstore.lightning.checkpoint(path)
        small_trainers.fit(model := Tuned(), callback, resume=resume, max_epochs=epochs)
        assert resume is None or not os.path.exists(resume)
        return model

    fit("run.tar", 1)
    assert size("run.tar*") < 200_000
    hugging_face.assert_has(fit("run.tar", 3), fit("unbroken.tar", 3).state_dict())


def hold_checkpoint(barrier, found):
    found.put(os.stat(trajstore.lightning.checkpoint("run.tar")).st_ino)
    barrier.wait(60)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_ranks_of_a_machine_share_one_checkpoint():
    small_trainers.fit(Tuned(), trajstore.lightning.Callback("run.tar"), max_epochs=1)
    context = multiprocessing.get_context("fork")
    barrier, found = context.Barrier(4), context.Queue()
    ranks = [context.Process(target=hold_checkpoint, args=(barrier, found)) for _ in range(4)]
    for one in ranks:
        one.start()
    assert len({found.get(timeout=60) for _ in ranks}) == 1
    for one in ranks:
        one.join()


def test_frozen_weights_are_neither_copied_nor_held_and_any_change_is_seen():
    model = torch.nn.Sequential(torch.nn.Linear(2000, 1000), torch.nn.Linear(1000, 1))
    frozen, states = model[0].requires_grad_(False).weight, []
    with trajstore.Trajectory("run.tar", "w") as run:
        run.append(model)
        run.flush()
        assert run._run.writer.group.held_bytes() < 100_000
        assert tuning.peak(lambda: (run.append(model), run.flush())) < 1_000_000
        for _ in range(3):
            frozen.data[-1, -1] += 1  # which PyTorch's count of writes does not see
            states.append(frozen[-1, -1].item())
            run.append(model)
        frozen.data.zero_()
        assert [frame["0.weight"][-1, -1] for frame in run[2:]] == states


def test_layer_that_thaws_right_after_a_frame_is_stored_as_it_was():
    model = torch.nn.Linear(300, 300).requires_grad_(False)
    before = model.weight.numpy().copy()
    with trajstore.Trajectory("run.tar", "w", tolerance=1e-2) as run:
        for is_exact in (False, False, True, False):
            run.append(model, exact=is_exact)
        model.weight.add_(1)
        assert [frame.exact for frame in run] == [False, False, True, True]
        assert all(
            np.abs(frame["weight"] - before).max() <= frame.bounds["weight"] for frame in run
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_fingerprint_on_a_device_sees_flipped_signs_and_swaps(dtype):
    tensor = torch.arange(1, 100).to(dtype)
    others = [tensor.flip(0), tensor * torch.tensor([-1, -1] + [1] * 97).to(dtype), tensor[1:]]
    assert len(set(map(tensors.fingerprint, (tensor, tensor.clone(), *others)))) == 4


def test_recorder_resumes_a_peft_model_without_reading_its_base(new_process):
    def loop(path, steps):
        new_process()
        model = lora(init_lora_weights=False)
        optimizer = torch.optim.Adam([one for one in model.parameters() if one.requires_grad])
        if os.path.exists(path):
            shutil.move("base", "away")
        with trajstore.Recorder(
            path, {"model": model, "optimizer": optimizer}, resume=True
        ) as recorder:
            for _ in recorder.range(steps):
                model(text := torch.arange(8)[None], labels=text).loss.backward()
                optimizer.step(), optimizer.zero_grad()
                recorder.log()
        return model

    unbroken = loop("unbroken.tar", 3).state_dict()
    loop("run.tar", 1)
    hugging_face.assert_has(loop("run.tar", 3), unbroken)


class Holder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = lora(init_lora_weights=False)


def test_peft_model_within_another_module():
    holder = Holder()
    tuning.write("run.tar", [holder])
    assert size("run.tar") < BASE_BYTES / 20
    assert main(["export", "run.tar", "merged.pt", "--merge"]) == 0
    holder.model = holder.model.merge_and_unload()
    torch.testing.assert_close(dict(torch.load("merged.pt")), dict(holder.state_dict()))


def test_stats_doctor_and_rank_see_through_lora(capsys):
    model = train(lora(), steps=12)
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    update, name = (
        layer.get_delta_weight("default").detach(),
        "model.layers.0.self_attn.q_proj.weight",
    )
    with trajstore.Trajectory("run.tar", "a") as run:
        assert run.stats(name, effective=True)["distance"][-1, 0] == pytest.approx(
            update.norm().item(), 1e-3
        )
        assert not run.doctor(effective=True)
        layer.lora_B["default"].weight.data[:, 1] = 0
        run.append(model)
        ranks = [run.diff(0, at, effective=True)[name].rank for at in (0, -2, -1)]
    squares = torch.linalg.svdvals(update) ** 2
    assert ranks == [0, 1 + int(squares[0] < 0.99 * squares.sum()), 1]
    assert main(["diff", "run.tar", "--effective", "--tensor", "*q_proj*"]) == 0
    assert "rank" in capsys.readouterr().out
    with pytest.raises(UsageError, match="it has none"):
        trajstore.export(
            trajstore.Trajectory(tuning.write("plain.tar", [llama()]))[0], "x", merge=True
        )
