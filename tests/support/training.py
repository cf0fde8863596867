"""A tiny model and data, for tests that train in this process."""

import numpy as np

_rng = np.random.default_rng(0)
X = _rng.normal(size=(32, 4)).astype("float32")
Y = _rng.normal(size=(32, 1)).astype("float32")


def small_model(keras, optimizer="adam", **compile_options):
    layers = [keras.Input((4,)), keras.layers.Dense(8, "relu"), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile(optimizer, "mse", **compile_options)
    return model


def fit(model, *callbacks, epochs=3, **options):
    """Four batches an epoch. Returns the weights after each."""
    import keras

    seen = []
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(model.get_weights()))
    options = {"batch_size": 8, "shuffle": False, "verbose": 0, **options}
    model.fit(X, Y, epochs=epochs, callbacks=[watch, *callbacks], **options)
    return seen


def raising(keras, error, at_epoch):
    def hook(epoch, logs):
        if epoch == at_epoch:
            raise error

    return keras.callbacks.LambdaCallback(on_epoch_begin=hook)
