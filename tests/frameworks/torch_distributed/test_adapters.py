"""PEFT under FSDP, and pieces that lie elsewhere than their mesh."""

import peft
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed import fsdp

import trajstore
from tests.support import ranks
from tests.support.same import assert_same


def adapted():
    torch.manual_seed(0)
    base = nn.Sequential(*(nn.Linear(32, 32) for _ in range(6)))
    options = {"target_modules": [*"01234"], "modules_to_save": ["5"], "init_lora_weights": False}
    return peft.get_peft_model(base, peft.LoraConfig(**options))


@pytest.mark.parametrize("version", [1, 2])
def test_it_is_never_gathered_and_exports_as_an_unsharded_one(path, tmp_path, version):
    def work():
        model = inner = adapted()
        whole, seen = sum(one.numel() for one in model.parameters()), []
        if version == 1:
            policy = fsdp.wrap.ModuleWrapPolicy({peft.tuners.lora.Linear})
            options = {"device_id": torch.device("cpu"), "use_orig_params": True}
            model = fsdp.FullyShardedDataParallel(inner, auto_wrap_policy=policy, **options)
        else:
            fsdp.fully_shard(model)

        def count(module, state, prefix, metadata):
            seen.append(sum(one.numel() for one in state.values() if type(one) is torch.Tensor))

        inner.register_state_dict_post_hook(count)
        with trajstore.Recorder(path, model, keep_states=0) as recorder:
            recorder.log()
        return max(seen) / whole

    assert max(ranks.run(2, work)) < 0.5
    trajstore.export(trajstore.Trajectory(path)[-1], tmp_path / "ours", format="transformers")
    adapted().save_pretrained(tmp_path / "theirs")
    ours, theirs = (
        safetensors.torch.load_file(tmp_path / name / "adapter_model.safetensors")
        for name in ("ours", "theirs")
    )
    assert_same(dict(sorted(ours.items())), dict(sorted(theirs.items())))


@pytest.mark.parametrize("stored_by", ["fsdp2", None])
def test_a_resume_under_cpu_offload_moves_nothing_to_the_meshs_device(path, stored_by):
    def work():
        optimizer = ranks.adam(net := ranks.model(stored_by, width=8))
        ranks.train(net, optimizer, 0)
        with trajstore.Trajectory(path, "w", sharded=True) as run:
            run.append({"net": net, "optimizer": optimizer})
        expected = ranks.whole(net, optimizer)
        optimizer = ranks.adam(net := ranks.model("fsdp2", seed=1, width=8))
        # As under CPUOffloadPolicy: the pieces are on the CPU. The mesh's device has no memory.
        mesh = net.up.weight.device_mesh
        mesh._device_type = "meta"
        torch.distributed.device_mesh._mesh_resources.num_devices_per_host = lambda kind: 1
        trajstore.Trajectory(path, sharded=True).restore({"net": net, "optimizer": optimizer})
        mesh._device_type = "cpu"
        assert_same(ranks.whole(net, optimizer), expected)

    ranks.run(2, work)
