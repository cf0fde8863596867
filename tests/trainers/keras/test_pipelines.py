"""A long fit on tf.data resumes bit for bit, without reading its earlier epochs again."""

import contextlib

import numpy as np
import pytest

import trajstore
from tests.support import arrays
from tests.support.training import X, Y, raising, small_model
from trajstore.errors import InexactResumeWarning

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore:.*(shuffle=True|ran out of)")]


@pytest.fixture
def script(path, keras, new_process, monkeypatch):
    import tensorflow as tf

    monkeypatch.setattr("trajstore._trainers.keras.inputs.LONGEST_REPLAY", -1)

    def run(make, until=None, logs=True, **options):
        new_process()
        keras.utils.set_random_seed(0)
        model, logger = small_model(keras, run_eagerly=True), trajstore.Logger(path, resume=True)
        data = make(tf, keras, tf.data.Dataset.from_tensor_slices((X, Y)))
        data = data if isinstance(data, dict) else {"x": data}
        callbacks = [raising(keras, KeyboardInterrupt, until), *[logger] * logs]
        with contextlib.suppress(KeyboardInterrupt), contextlib.closing(logger):
            model.fit(**data, epochs=4, verbose=0, callbacks=callbacks, **options)
        assert "trajstore" not in type(data["x"]).__iter__.__code__.co_filename
        return model.get_weights(), model.history.history

    return run


def noisy(keras):
    noise = keras.layers.GaussianNoise(0.1)
    return lambda x, y: (noise(x, training=True), y)


def with_tf_random(tf):
    return lambda x, y: (x + tf.random.normal(tf.shape(x)), y)


def split(shuffled):
    return {"x": shuffled.skip(8).batch(12), "validation_data": shuffled.take(8).batch(4)}


STEPS = {"steps_per_epoch": 3}
EXACT = {
    "cached": (lambda tf, k, d: d.shuffle(9).map(noisy(k)).cache().shuffle(32).batch(16), {}),
    "unknown length": (lambda tf, k, d: d.shuffle(32).filter(lambda x, y: x[0] > -1).batch(16), {}),
    "tf.random": (lambda tf, k, d: d.shuffle(32).batch(16).map(with_tf_random(tf)), {}),
    "two passes": (lambda tf, k, d: d.shuffle(32).repeat(2).batch(32), {}),
    "validation that shares the shuffle": (lambda tf, k, d: split(d.shuffle(32)), {}),
    "parts of passes": (
        lambda tf, k, d: d.shuffle(32).batch(4).prefetch(2),
        {"steps_per_epoch": 4},
    ),
    "a pass of steps": (lambda tf, k, d: d.shuffle(32).batch(11), STEPS),
    "stream": (
        lambda tf, k, d: d.cache().shuffle(9).repeat().map(noisy(k)).batch(5).prefetch(3),
        STEPS,
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_it_ends_like_a_fit_without_a_logger(script, name):
    make, options = EXACT[name]
    script(make, until=1, **options), script(make, until=2, **options)
    weights, history = script(make, **options)
    expected, expected_history = script(make, logs=False, **options)
    arrays.assert_same_list(weights, expected)
    assert history == expected_history


def in_python(tf, data):
    return data.map(lambda x, y: (tf.ensure_shape(tf.numpy_function(np.sin, [x], x.dtype), 4), y))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda tf, k, d: d.repeat().batch(4).map(with_tf_random(tf)), "it calls tf.random"),
        (lambda tf, k, d: in_python(tf, d).repeat().batch(4), "it runs Python code"),
        (
            lambda tf, k, d: d.repeat().shuffle(20_000).batch(4),
            "buffers and caches hold about 400 kB",
        ),
    ],
)
def test_what_cannot_be_exact_is_named(script, monkeypatch, make, cause):
    monkeypatch.setattr("trajstore._trainers.keras.pipelines.LARGEST_ITERATOR", 100_000)
    script(make, until=2, **STEPS)
    with pytest.warns(InexactResumeWarning, match=cause):
        script(make, **STEPS)
