"""Trains one model of each kind into FOLDER/NAME.tar, with the truth beside it in NAME.npz.

Run as a script, so that its classes live in `__main__`: python zoo.py KERAS FOLDER NAME...
"""

import importlib
import sys
from pathlib import Path

import numpy as np

import trajstore

keras = importlib.import_module(sys.argv[1])
layers = keras.layers
KERAS_2 = sys.argv[1] == "tf_keras"
rng = np.random.default_rng(0)
GAIN = 1.5
WORDS = ["the cat sat", "a dog ran far", "naïve café", "the dog sat down"] * 4


def floats(*shape):
    return rng.normal(size=(16, *shape)).astype("float32")


def gentle(x):
    return keras.activations.tanh(x) * GAIN


def doubled_error(truth, guess):
    return 2 * keras.losses.mean_squared_error(truth, guess)


class Scale(layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(name="gain", shape=(shape[-1],), initializer="ones")
        self.shift = self.add_weight(name="shift", shape=(), initializer="zeros")

    def call(self, x):
        return x * self.gain * GAIN + self.shift


class Block(layers.Layer):
    def __init__(self, width, **kwargs):
        super().__init__(**kwargs)
        self.width = width
        self.steps = [layers.Dense(width, "relu"), Scale()]

    def call(self, x):
        for step in self.steps:
            x = step(x)
        return x

    def get_config(self):
        return {**super().get_config(), "width": self.width}


class Net(keras.Model):
    def __init__(self, width=6, **kwargs):
        super().__init__(**kwargs)
        self.block = Block(width)
        self.norm = layers.BatchNormalization()
        self.head = layers.Dense(1)
        self.offset = self.add_weight(name="offset", shape=(1,), initializer="ones")

    def call(self, x, training=None):
        return self.head(self.norm(self.block(x), training=training)) + self.offset


class Plain(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.first = layers.Dense(8, "tanh")
        self.second = layers.Dense(1, dtype="float32")

    def call(self, x):
        return self.second(self.first(x))


def chain(shape, *steps, dtype=None):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *steps, layers.Dense(1)])


def sequential():
    steps = layers.Conv2D(3, 3), layers.BatchNormalization(), layers.Dropout(0.2), layers.Flatten()
    return chain((5, 5, 1), *steps), floats(5, 5, 1)


def built_in_fit():
    return keras.Sequential([layers.Dense(5, "relu"), layers.Dense(1)]), floats(4)


def nested():
    trunk = chain((4,), layers.Dense(4), layers.BatchNormalization())
    x = keras.Input((4,))
    return keras.Model(x, layers.Dense(1)(trunk(x) * 2 + x)), floats(4)


def shared():
    twice, x = layers.Dense(4, "tanh"), keras.Input((4,))
    left, right = chain((4,), twice), chain((4,), layers.Dense(4), twice)
    return keras.Model(x, layers.Add()([left(twice(x)), right(x)])), floats(4)


def subclassed():
    return Net(), floats(4)


def custom_layers():
    return chain((4,), Block(5), layers.Dense(3, gentle), Scale()), floats(4)


def lambda_layer():
    return chain((4,), layers.Dense(3), layers.Lambda(lambda x: gentle(x) + GAIN)), floats(4)


def sequence():
    tokens = keras.Input((5,), dtype="int32")
    x = layers.Embedding(20, 4)(tokens)
    x = layers.MultiHeadAttention(2, 2)(x, x)
    x = layers.Bidirectional(layers.LSTM(3))(layers.LayerNormalization()(x))
    return keras.Model(tokens, layers.Dense(1)(x)), rng.integers(0, 20, (16, 5))


def mixed_precision():
    keras.mixed_precision.set_global_policy("mixed_float16")
    return Plain(), floats(4)


def normalization():
    layer, x = layers.Normalization(), floats(4) * 5 + 3
    layer.adapt(x)
    return chain((4,), layer), x


def discretization():
    layer, x = layers.Discretization(num_bins=4), floats(3)
    layer.adapt(x)
    return chain((3,), layer, layers.Embedding(4, 2), layers.Flatten()), x


def text_vectorization():
    layer = layers.TextVectorization(output_sequence_length=4)
    layer.adapt(WORDS)
    steps = layer, layers.Embedding(20, 3), layers.Flatten()
    return chain((1,), *steps, dtype="string"), np.array(WORDS, object)[:, None]


def tf_idf():
    layer = layers.TextVectorization(output_mode="tf_idf")
    layer.adapt(WORDS)
    return chain((1,), layer, dtype="string"), np.array(WORDS, object)[:, None]


def string_lookup():
    words = np.array(["a", "line\nbreak", "é", "b"] * 4, object)[:, None]
    layer = layers.StringLookup(output_mode="one_hot")
    layer.adapt(words)
    return chain((1,), layer, layers.Flatten(), dtype="string"), words


def vocabulary_file():
    file = Path("vocabulary.txt")
    file.write_text("cat\ndog\nsat")
    layer = layers.TextVectorization(vocabulary=str(file.resolve()), output_mode="count")
    return chain((1,), layer, dtype="string"), np.array(WORDS, object)[:, None]


def train(name, folder):
    keras.utils.set_random_seed(1)
    keras.mixed_precision.set_global_policy("float32")
    model, x = globals()[name]()
    y = floats(1)
    truth = {"x": x, "y": y}
    if x.dtype == object:
        x = sys.modules["tensorflow"].constant(x)
    loss = doubled_error if name == "custom_layers" else "mse"
    model.compile(keras.optimizers.Adam(0.01), loss, metrics=["mae"])

    class Watch(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            truth[f"predicted/{epoch + 1}"] = self.model.predict(x, verbose=0)

    logger = trajstore.Logger(folder / f"{name}.tar")
    model.fit(x, y, epochs=2, batch_size=8, verbose=0, callbacks=[Watch(), logger])
    truth["scores"] = model.evaluate(x, y, verbose=0)
    weights = [w for w in model.weights if hasattr(w, "assign")]
    truth.update({f"weight/{i}": np.array(w.numpy()) for i, w in enumerate(weights)})
    np.savez(folder / f"{name}.npz", **truth)
    Path("vocabulary.txt").unlink(missing_ok=True)


for name in sys.argv[3:]:
    train(name, Path(sys.argv[2]))
