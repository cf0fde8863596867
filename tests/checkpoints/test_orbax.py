"""Orbax's folders, as its `CheckpointManager` writes them."""

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import trajstore


def assert_same_leaves(found, expected):
    pairs = list(zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True))
    assert pairs and all(a.dtype == b.dtype and np.array_equal(a, b) for a, b in pairs)


def test_a_managers_steps_with_their_metrics(tmp_path, path):
    states = {}
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"])
    with ocp.CheckpointManager(tmp_path / "saved", options=options) as manager:
        for step in (2, 10):
            kernel = jax.random.normal(jax.random.key(step), (3, 2), "bfloat16")
            params = {"dense": {"kernel": kernel, "bias": jax.numpy.zeros(2)}}
            states[step] = {"params": params, "opt_state": optax.adam(0.1).init(params)}
            manager.save(step, args=ocp.args.StandardSave(states[step]), metrics={"loss": 1 / step})
    report = trajstore.import_checkpoints(tmp_path / "saved", path)
    assert report.added == ["2", "10"]
    assert len(report.left_out) == 3 and "2: its training state (opt_state)" in report.left_out[0]
    with trajstore.Trajectory(path) as run:
        assert sorted(run["10"]) == ["params/dense/bias", "params/dense/kernel"]
        assert run.best("loss").label == "10"
        assert_same_leaves(run["2"].tree("jax")["params"], states[2]["params"])
        assert_same_leaves(run["10"].tree("jax"), states[10])


@pytest.mark.filterwarnings("error::trajstore.errors.TrajstoreWarning")
def test_a_modules_state_restores_into_it(tmp_path, path):
    model, other = (nnx.Linear(3, 2, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step_5", nnx.state(model))
    (line,) = trajstore.import_checkpoints(tmp_path / "step_5", path).left_out
    assert "Keep it if Orbax is to resume" in line
    trajstore.Trajectory(path).restore(other, "5")
    assert_same_leaves(nnx.state(other), nnx.state(model))


@pytest.mark.parametrize("optimizer", ["adam", "rmsprop", "adafactor", "adagrad", "lion"])
def test_state_is_told_by_content_and_no_parameter_by_its_name(tmp_path, path, optimizer):
    ones = jax.numpy.ones(2)
    params = {"params": {"scaler": {"scale": ones}, "opt_head": {"kernel": ones}, "step": ones}}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "1", (params, getattr(optax, optimizer)(0.1).init(params)))
    trajstore.import_checkpoints(tmp_path / "1", path, state="none")
    names = sorted(name.removeprefix("0/params/") for name in trajstore.Trajectory(path)[0])
    assert names == ["opt_head/kernel", "scaler/scale", "step"]
