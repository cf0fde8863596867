"""PEFT's LoRA, compared with what PEFT itself merges."""

import copy

import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn

import trajstore
from trajstore.errors import ModelError, TrajstoreWarning, UsageError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.conv = nn.Embedding(7, 6), nn.Conv2d(2, 5, 3)
        self.square, self.wide, self.head = nn.Linear(6, 6), nn.Linear(6, 9), nn.Linear(9, 2)
        self.turned = transformers.pytorch_utils.Conv1D(6, 6)


def adapted(seed=1, targets=("table", "conv", "square", "wide"), **options):
    model = Net()
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=list(targets), **options)
    return peft.get_peft_model(model, config)


def trained(model, seed=2, size=0.3):
    torch.manual_seed(seed)
    for one in model.parameters():
        one.data += one.requires_grad * size * torch.randn_like(one)
    return model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True, "rank_pattern": {"wide": 3}, "alpha_pattern": {"^square": 1}},
        {"use_dora": True},
        {"targets": ["turned"], "fan_in_fan_out": True, "use_dora": True},
        {"targets": ["wide"], "lora_bias": True, "modules_to_save": ["head"]},
    ],
    ids=str,
)
def test_effective_weights_are_those_that_peft_merges(path, options):
    model = trained(adapted(**options))
    with trajstore.Trajectory(path, "w") as run:
        for one in (model, copy.deepcopy(model).merge_and_unload(), Net()):
            run.append({"net": one})
        same, moved = (run.diff(at, 0, effective=True) for at in (1, 2))
        assert not (same.added or same.removed) and same.max_abs < 1e-5
        assert moved.l2 == pytest.approx(run.diff(2, 1).l2, 1e-5) and moved.l2 > 0.1


@pytest.mark.parametrize("how", ["include", "import"])
def test_without_the_base_each_layer_has_its_update(tmp_path, path, how):
    model = adapted(targets=["wide"])
    if how == "include":
        with trajstore.Recorder(path, model, include="*lora_*") as recorder:
            trained(model), recorder.log()
    else:
        model.save_pretrained(tmp_path / "out/checkpoint-0")
        trained(model).save_pretrained(tmp_path / "out/checkpoint-1")
        trajstore.import_checkpoints(tmp_path / "out", path)
    changes = trajstore.Trajectory(path).diff(0, 1, effective=True)
    true = model.base_model.model.wide.get_delta_weight("default").norm().item()
    assert {name: one.l2 for name, one in changes.items()} == {"wide.update": pytest.approx(true)}


def test_what_cannot_be_merged_is_said(path):
    (two := adapted()).add_adapter("other", peft.LoraConfig(target_modules=["wide"]))
    with trajstore.Trajectory(path, "w") as run:
        run.append(two), run.append(adapted(alpha_pattern={"(w+)+e": 1}))
        run.append(
            peft.get_peft_model(Net(), peft.AdaLoraConfig(target_modules=["wide"], total_step=9))
        )
        with pytest.raises(ModelError, match="which of the adapters 'default', 'other' is active"):
            run.diff(0, 0, effective=True)
        with pytest.raises(ModelError, match=r"alpha_pattern .* is more than a layer's name"):
            run.diff(1, 1, effective=True)
        with pytest.warns(TrajstoreWarning, match="like LoRA's factors"):
            run.diff(2, 2, effective=True)


def test_runs_are_averaged_only_if_their_factors_are_alike(path):
    def frame(group, model):
        with trajstore.Trajectory(path, "a", group) as run:
            run.append(model)
        return trajstore.Trajectory(path, group=group)[0]

    first, other_seed = frame("a", trained(adapted())), frame("b", trained(adapted(5), 6))
    near = frame("c", trained(trained(adapted()), 7, 0.02))
    run, name = trajstore.Trajectory(path, group="a"), "base_model.model.wide.lora_A.default.weight"
    with pytest.raises(UsageError, match=r"different LoRA factors.* \d+% off"):
        run.average([first, other_seed])
    np.testing.assert_allclose(run.average([first, near])[name], (first[name] + near[name]) / 2)


def test_a_frame_matches_its_own_exported_adapter(tmp_path, path):
    with trajstore.Trajectory(path, "w") as run:
        run.append(trained(adapted(use_dora=True, modules_to_save=["head"], targets=["wide"])))
        trajstore.export(run[0], tmp_path / "checkpoint-1", format="transformers")
    trajstore.import_checkpoints(tmp_path / "checkpoint-1", tmp_path / "adapter.tar")
    frames = [trajstore.Trajectory(one)[0] for one in (path, tmp_path / "adapter.tar")]
    for changes in (trajstore.diff(*frames), trajstore.diff(*frames[::-1])):
        assert len(changes) == len(frames[1]) == 5 and changes.l2 == 0


def test_trained_tokens_are_not_exported_as_if_they_were_merged(path, tmp_path):
    model = trained(adapted(targets=["wide"], trainable_token_indices={"table": [1, 2]}))
    with trajstore.Trajectory(path, "w") as run:
        run.append(model)
        with pytest.raises(UsageError, match=r"token_adapter.*merge_and_unload"):
            trajstore.export(run[0], tmp_path / "merged.safetensors", merge=True)
