"""The trainers' callbacks on sharded models."""

import pytest
import torch

import trajstore
from tests.support import torch_runs
from tests.support.torch_runs import outcome, stored

SHARDED = {"ranks": 2, "sharded": "fsdp2"}


def by_arguments(version):
    settings = {"fsdp": True, "fsdp_config": {"version": version, "sync_module_states": False}}
    return {"ranks": 2, "sharded": "by its arguments", "theirs": settings}


RUNS = {
    "lightning-fsdp1": ("lightning", 7, {"ranks": 2, "sharded": "fsdp1"}),
    "arguments-fsdp1": ("transformers", 5, by_arguments(1)),
    "arguments-fsdp2": ("transformers", 5, by_arguments(2)),
    "arguments-fsdp1-peft": ("transformers", 5, by_arguments(1) | {"peft": True}),
    "lightning": ("lightning", 7, SHARDED),
    "lightning-ddp": ("lightning", 7, {"ranks": 2, "ours": {"sharded": True, "tolerance": 0.01}}),
    "transformers": ("transformers", 5, SHARDED),
    "peft": ("transformers", 5, SHARDED | {"peft": True, "width": 64, "ours": {"tolerance": 0.01}}),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_killed_run_ends_like_an_unbroken_one(tmp_path, name):
    script, kill, options = RUNS[name]
    unbroken = outcome(tmp_path / "unbroken", script, **options)
    outcome(tmp_path / "killed", script, kill=kill, **options)
    resumed = outcome(tmp_path / "killed", script, **options)
    assert resumed.ends == unbroken.ends and resumed.warned == unbroken.warned == []
    assert 0 < resumed.batches < unbroken.batches
    assert stored(tmp_path / "killed") == stored(tmp_path / "unbroken")
    with trajstore.Trajectory(tmp_path / "killed/run.tar") as run:
        assert run[-1]._stored.reader.is_sharded
        assert torch_runs.digest(run[-1].tree("torch")) == unbroken.ends[0]


@pytest.mark.parametrize("script", ["lightning", "transformers"])
@pytest.mark.parametrize("first_is_sharded", [True, False])
def test_it_goes_on_without_sharding_and_with_it(tmp_path, script, first_is_sharded):
    first, second = (SHARDED, {"sharded": False})[:: 1 if first_is_sharded else -1]
    steps = {"theirs": {"max_steps": 3}}
    before = outcome(tmp_path, script, **first | steps)
    again = outcome(tmp_path, script, **second | steps)
    assert again.ends[0] == before.ends[0] and again.batches == 0
    longer = outcome(tmp_path, script, **second | {"theirs": {"max_steps": 5}})
    assert longer.batches == 2 and len(longer.warned) == 1 and "random state" in longer.warned[0]
    out = tmp_path / ("out.ckpt" if script == "lightning" else "exported")
    trajstore.export(trajstore.Trajectory(tmp_path / "run.tar")[-1], out, format=script)
    if script == "lightning":
        slots = torch.load(out)["optimizer_states"][0]["state"]
    else:
        slots = torch.load(out / "optimizer.pt")["state"]
    assert {one["step"].item() for one in slots.values()} == {5}
