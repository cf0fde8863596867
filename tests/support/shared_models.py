"""Models that share layers, and checks that hold for each. `keras` is either Keras."""

import numpy as np

X = np.random.default_rng(0).normal(size=(16, 4)).astype("float32")
Y = X[:, :1] * 2


def chain(keras, name, *layers):
    return keras.Sequential([keras.Input((4,)), *layers], name=name)


def graph(keras, name, *layers):
    x = inputs = keras.Input((4,))
    for layer in layers:
        x = layer(x)
    return keras.Model(inputs, x, name=name)


def joined(keras, *towers):
    x = keras.Input((4,))
    both = keras.layers.Concatenate()([tower(x) for tower in towers])
    return keras.Model(x, keras.layers.Dense(1)(both))


def dense(keras, name=None):
    return keras.layers.Dense(4, "tanh", name=name)


def towers(keras, rights_own="own"):
    """Each also has a layer of its own, under one name; and the right calls the shared twice."""
    shared, drop = dense(keras, "shared"), keras.layers.Dropout(0.5, seed=1)
    left = graph(keras, "left", shared, drop, dense(keras, "own"))
    right = graph(keras, "right", dense(keras, rights_own), shared, drop, shared)
    return joined(keras, left, right)


def depths(keras):
    shared = dense(keras, "shared")
    deep = chain(keras, "deep", dense(keras), graph(keras, "inner", dense(keras), shared))
    return joined(keras, deep, shared, chain(keras, "only", shared))


def submodel(keras):
    trunk = graph(keras, "trunk", dense(keras), keras.layers.BatchNormalization())
    left = graph(keras, "left", trunk, dense(keras))
    return joined(keras, left, graph(keras, "right", dense(keras), trunk), trunk)


def wrapped(keras):
    shared, layers = dense(keras, "shared"), keras.layers
    steps = layers.RepeatVector(2), layers.TimeDistributed(shared), layers.TimeDistributed(shared)
    return graph(keras, "wrapped", shared, *steps, layers.Flatten(), layers.Dense(1))


def sequentials(keras):
    shared = dense(keras, "shared")
    left, right = chain(keras, "left", shared), graph(keras, "right", dense(keras), shared)
    return chain(keras, "outer", left, right, keras.layers.Dense(1))


def repeated(keras):
    shared = dense(keras, "shared")
    return chain(keras, "outer", shared, dense(keras), shared, keras.layers.Dense(1))


SHARING = [towers, depths, submodel, wrapped, sequentials, repeated]


def layer_count(model):
    return sum("Input" not in type(one).__name__ for one in model._flatten_layers())


def assert_same_model(found, model):
    assert (len(found.weights), layer_count(found)) == (len(model.weights), layer_count(model))
    np.testing.assert_array_equal(output(found), output(model))


def output(model, x=X):
    value = model(x)
    return np.array(value.detach() if hasattr(value, "detach") else value)


def describe_as_first_released(monkeypatch):
    """Descriptions without the fields that were added to them since."""
    from trajstore._frameworks.keras import describe

    layers, old = describe._layers, ("path", "policy", "build")
    monkeypatch.setattr(describe, "_parts", lambda *_: {})
    monkeypatch.setattr(
        describe,
        "_layers",
        lambda *given: [{k: one[k] for k in old if k in one} for one in layers(*given)],
    )
