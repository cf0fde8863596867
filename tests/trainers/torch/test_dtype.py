"""Logging bfloat16 from float32 masters, and leaving the weights alone between frames."""

import pytest
import torch
from torch import nn

import trajstore
from tests.support import ranks
from tests.support.torch_runs import outcome, stored
from trajstore._frameworks.torch import tensors
from trajstore.errors import UsageError

OURS = {"dtype": "bfloat16"}


@pytest.mark.parametrize(
    ("script", "options", "kill"),
    [
        ("own", {"ours": OURS}, 14),
        ("lightning", {"ours": OURS | {"tolerance": 0.01}}, 8),
        ("transformers", {"ours": OURS}, 5),
        ("transformers", {"ours": OURS, "width": 128, "peft": True}, 5),
    ],
    ids=str,
)
def test_a_killed_run_ends_like_one_that_casts_nothing(tmp_path, script, options, kill):
    plain = outcome(tmp_path / "plain", script, **options | {"ours": {}})
    outcome(tmp_path / "whole", script, **options)
    outcome(tmp_path / "killed", script, kill=kill, **options)
    resumed = outcome(tmp_path / "killed", script, **options)
    assert (resumed.ends, resumed.warned) == (plain.ends, plain.warned)
    assert 0 < resumed.batches < plain.batches
    assert stored(tmp_path / "killed") == stored(tmp_path / "whole")
    assert outcome(tmp_path / "killed", script, **options).batches == 0
    run, true = (trajstore.Trajectory(tmp_path / name / "run.tar") for name in ("killed", "plain"))
    assert [one.label for one in run] == [one.label for one in true]
    assert "bfloat16" in {one.dtype.name for one in run[-1].values()}
    for name, one in run[-1].items():
        assert one.tobytes() == true[-1][name].astype(one.dtype).tobytes()


@pytest.mark.parametrize("keep_states", [0, 1])
def test_frozen_weights_are_stored_once(path, keep_states):
    model = nn.Sequential(nn.Linear(500, 500).requires_grad_(False), nn.Linear(5, 5))
    with trajstore.Recorder(path, model, keep_states=keep_states, **OURS) as recorder:
        for _ in recorder.range(4):
            model[1].weight.data += 1
            recorder.log()
    assert sum(one.stat().st_size for one in path.parent.iterdir()) < 1.1 * model[0].weight.nbytes
    frozen = trajstore.Trajectory(path)[-1]["0.weight"]
    assert frozen.dtype.name == ("float32" if keep_states else "bfloat16")


def write_sharded(path):
    optimizer = ranks.adam(net := ranks.model("fsdp2"))
    with pytest.raises(UsageError, match="keep_states=0"):
        trajstore.Recorder(path, {"model": net}, **OURS).__enter__()
    with trajstore.Recorder(path, {"model": net}, keep_states=0, **OURS) as recorder:
        for step in recorder.range(2):
            ranks.train(net, optimizer, step)
            recorder.log()
    with trajstore.Trajectory(path, sharded=True) as run:
        run.restore({"model": (other := ranks.model("fsdp2", seed=1))})
    return [ranks.whole(one, ranks.adam(one)) for one in (net, other)]


def test_a_sharded_model_is_cast_by_each_rank(path):
    trained, restored = ranks.run(2, write_sharded, path)[0]
    run = trajstore.Trajectory(path)
    assert [frame.label for frame in run] == ["0", "1", "2"]
    for name, one in run[-1].items():
        name = name.removeprefix("model/")
        assert one.dtype.name != "float32"
        assert one.tobytes() == trained[name].astype(one.dtype).tobytes()
        assert (restored[name] == one.astype(restored[name].dtype)).all()


@pytest.mark.parametrize("is_swapped", [False, True])
def test_a_step_without_a_frame_reads_no_weight_back(path, monkeypatch, is_swapped):
    model, read, to_array = nn.Linear(4, 4), [], tensors.to_array
    with trajstore.Recorder(path, model, period=100) as recorder:
        recorder.log()
        monkeypatch.setattr(tensors, "to_array", lambda *one: read.append(one) or to_array(*one))
        for _ in range(4):
            model.bias.data += 1
            recorder.log({"loss": 1})
        assert not read
        if is_swapped:
            model.bias.data.copy_(torch.zeros(4))  # as a moving average is put in
    assert trajstore.Trajectory(path)[-1].label == ("5.end" if is_swapped else "5")


def test_unfreezing_between_two_loops_is_no_jump(path):
    model = nn.Sequential(nn.Linear(200, 200).requires_grad_(False), nn.Linear(5, 5))
    for _ in range(2):
        with trajstore.Recorder(path, model, **OURS) as recorder:
            for _ in recorder.range(2):
                model[1].weight.data += 0.1
                recorder.log()
        model.requires_grad_(True)
    assert trajstore.Trajectory(path).frames == list("01234")


def test_the_doctor_takes_no_rounding_for_a_frozen_layers_move(path):
    model = nn.Sequential(nn.Linear(9, 9).requires_grad_(False), nn.Linear(5, 5))
    with trajstore.Recorder(path, model, state="last", **OURS) as recorder:
        for _ in recorder.range(4):
            model[1].weight.data += 0.01
            recorder.log()
    assert "frozen" not in str(trajstore.Trajectory(path).doctor())
