"""Keras's files that are ordinary but unusual: very old ones, and a GAN's."""

import json

import numpy as np

import trajstore


def test_a_sequential_whose_config_is_a_list(path, tmp_path, keras):
    import h5py

    matrix = np.arange(6, dtype="f4").reshape(3, 2)
    settings = {"name": "only", "units": 2, "use_bias": False, "batch_input_shape": [None, 3]}
    config = {"class_name": "Sequential", "config": [{"class_name": "Dense", "config": settings}]}
    with h5py.File(tmp_path / "old_1.h5", "w") as file:
        file.attrs["model_config"] = json.dumps(config)
        file["model_weights/only/only/kernel:0"] = matrix
        file["model_weights"].attrs.update(keras_version="2.0.8", layer_names=np.array([b"only"]))
        file["model_weights/only"].attrs["weight_names"] = np.array([b"only/kernel:0"])
    trajstore.import_checkpoints(tmp_path / "old_1.h5", path)
    np.testing.assert_array_equal(trajstore.Trajectory(path).load(0)(np.eye(3)), matrix)


def test_a_model_with_its_own_optimizers_restores_as_load_weights_does(path, tmp_path, keras):
    def build(steps):
        model = keras.Model()
        model.nets = [keras.Sequential([keras.Input((3,)), keras.layers.Dense(n)]) for n in (3, 1)]
        model.built = True
        model.compile()
        model.first, model.second = keras.optimizers.Adam(), keras.optimizers.Adam()
        for net, optimizer in zip(model.nets, (model.first, model.second), strict=True):
            optimizer.build(net.weights)
            for _ in range(steps):
                optimizer.apply([keras.ops.ones(one.shape) for one in net.weights], net.weights)
        return model

    build(2).save_weights(file := tmp_path / "gan_1.weights.h5")
    trajstore.import_checkpoints(file, path)
    ours, theirs = trajstore.Trajectory(path).restore(build(0), state=True), build(0)
    theirs.load_weights(file)
    found, expected = (
        [one.numpy() for one in model.weights + model.first.variables + model.second.variables]
        for model in (ours, theirs)
    )
    np.testing.assert_equal(found, expected)
    assert int(ours.second.iterations) == 2
