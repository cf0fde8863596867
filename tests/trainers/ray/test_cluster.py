import os
from pathlib import Path

import numpy as np
import pytest

import trajstore
import trajstore.ray
from tests.support import arrays, buckets, cluster, ray_runs, training
from trajstore.errors import UsageError

pytestmark = pytest.mark.xdist_group("ray")


@pytest.fixture(scope="module")
def ray():
    with cluster.local_ray(2) as ray:
        yield ray


def test_two_workers_survive_a_kill_and_pruning(ray, tmp_path, bucket):
    from pyarrow import fs
    from ray import train
    from ray.train.tensorflow import TensorflowTrainer

    keys = {"access_key": buckets.KEY, "secret_key": buckets.SECRET, "region": "here"}
    storage = fs.S3FileSystem(**keys, endpoint_override=f"127.0.0.1:{bucket.port}", scheme="http")
    result = TensorflowTrainer(
        ray_runs.two_workers,
        train_loop_config={"folder": str(tmp_path)},
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(
            name="run",
            storage_path=bucket.folder,
            storage_filesystem=storage,
            failure_config=train.FailureConfig(max_failures=1),
            checkpoint_config=train.CheckpointConfig(num_to_keep=1),
        ),
    ).fit()
    bucket.url = f"s3://{result.path}/history.tar"
    run, kept = bucket.open(), [name for name in bucket.objects() if name.endswith("frame.tar")]
    assert (tmp_path / "killed").exists() and len(kept) == 1
    assert run.frames == list("0123456") and [frame.step for frame in run] == list(range(0, 28, 4))
    # Each frame is what both workers went on from, the moving statistics too.
    for rank, epoch in np.ndindex(2, 6):
        seen = np.load(tmp_path / f"{rank}-{epoch}.npz").values()
        for stored, live in zip(run.get_weights(epoch), seen, strict=True):
            np.testing.assert_allclose(stored, live, 1e-6)
    assert result.metrics["loss"] == run[-1].metrics["loss"]
    assert trajstore.verify(bucket.url, storage_options=bucket.options).ok
    model = trajstore.ray.get_model(result.checkpoint, state=True)
    arrays.assert_same_list(model.get_weights(), run.get_weights())
    assert int(model.optimizer.iterations) == 24 and not run[-1].state


def test_a_sharded_model_survives_a_killed_worker(ray, tmp_path, bucket):
    from ray import train
    from ray.train.torch import TorchTrainer

    from tests.support import ranks

    TorchTrainer(
        ray_runs.sharded,
        train_loop_config={"folder": str(tmp_path), "url": bucket.url, "options": bucket.options},
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(
            storage_path=str(tmp_path), failure_config=train.FailureConfig(max_failures=1)
        ),
    ).fit()
    run, optimizer = bucket.open(), ranks.adam(net := ranks.model())
    assert (tmp_path / "killed").exists() and run.frames == list("012345")
    for step, frame in enumerate(run[1:]):
        assert frame.metrics["loss"] == pytest.approx(ranks.train(net, optimizer, step), 1e-4)
    np.testing.assert_allclose(run[-1]["model/up.weight"], net.up.weight.detach(), atol=1e-4)


def test_each_trial_has_its_history_and_hyperparameters(ray, tmp_path, keras):
    from ray import tune

    space = {"rate": tune.grid_search([0.01, 0.1]), "optimizer": keras.optimizers.Adam}
    results = tune.Tuner(
        ray_runs.trial,
        param_space=space | {"folder": str(tmp_path)},
        tune_config=tune.TuneConfig(reuse_actors=True, max_concurrent_trials=1),
        run_config=tune.RunConfig(
            storage_path=str(tmp_path), failure_config=tune.FailureConfig(1), verbose=0
        ),
    ).fit()
    assert len(results) == 2 and not results.errors
    for result in results:
        run, rate = trajstore.Trajectory(Path(result.path, "history.tar")), result.config["rate"]
        assert (run.metadata["rate"], run.metadata["optimizer"]) == (rate, "Adam")
        assert [fit.frames for fit in run.fits] == [list("012"), list("345")]
        keras.utils.set_random_seed(0)
        unbroken = training.fit(training.small_model(keras, keras.optimizers.Adam(rate)), epochs=5)
        arrays.assert_same_list(run.get_weights(), unbroken[-1])
    assert len(list(tmp_path.glob("*/*/error.txt"))) == 1


def test_map_on_the_cluster(ray, path):
    frames = arrays.write(path, arrays.drifting(9), keyframe_interval=2)
    found = trajstore.Trajectory(path)[::-1].map(lambda f: (f["bias"], os.getpid()), executor="ray")
    arrays.assert_same_list([bias for bias, _ in found], [frame["bias"] for frame in frames[::-1]])
    assert os.getpid() not in {pid for _, pid in found}


def test_callback_outside_a_worker_says_so(ray, keras):
    with pytest.raises(UsageError, match=r"for a Ray Train worker.*use trajstore\.Logger"):
        training.fit(training.small_model(keras), trajstore.ray.Logger())
