"""`load`, `export` and `restore` of one submodel."""

import numpy as np
import pytest

import trajstore
from tests.support import shared_models as models
from tests.support.shared_models import X, assert_same_model, chain, dense, graph, output
from trajstore.errors import ModelError, NotFoundError, TrajstoreWarning, UsageError


def squash(x):
    return x / (1 + x * x)


def gan(keras, activation="tanh"):
    class Gan(keras.Model):
        def __init__(self, generator, critic):
            super().__init__()
            self.generator, self.critic = generator, critic

        def call(self, x):
            return self.critic(self.generator(x))

        def get_config(self):
            raise NotImplementedError

    shared = dense(keras, "shared")
    block = chain(keras, "block", keras.layers.Dense(4, activation))
    model = Gan(graph(keras, "G", block, shared), chain(keras, "D", shared, dense(keras, "out")))
    model(X)
    return model


def test_part_that_holds_a_shared_layer(either_keras, path, tmp_path):
    keras = either_keras
    model = models.towers(keras)
    right = model.get_layer("right")
    right.get_layer("shared").trainable = False
    with trajstore.Trajectory(path, "w") as run:
        run.append(model)
        assert_same_model(loaded := run.load(part="right"), right)
        assert len(loaded.trainable_weights) == 2
        assert_same_model(run.restore(models.towers(keras).get_layer("right"), part="right"), right)
        with pytest.raises(ModelError, match=r"Not in the target.*shared/kernel"):
            run.restore(chain(keras, "right", dense(keras)), part="right")
        trajstore.export(run[-1], tmp_path / "right.npz", part="right")
    with np.load(tmp_path / "right.npz") as arrays:
        assert sorted(arrays) == ["own/bias", "own/kernel", "shared/bias", "shared/kernel"]
        np.testing.assert_array_equal(arrays["shared/kernel"], right.get_weights()[2])


def test_parts_at_any_depth_and_in_a_dict(keras, path):
    model = models.depths(keras)
    inner = model.get_layer("deep").get_layer("inner")
    with trajstore.Trajectory(path, "w") as run:
        run.append({"net": model, "other": chain(keras, "other", dense(keras))})
        for name in ("inner", "deep/inner", "net/deep/inner"):
            assert_same_model(run.load(part=name), inner)
        assert_same_model(run.load(part="only"), model.get_layer("only"))
        assert_same_model(run.load(part="shared"), model.get_layer("shared"))
        with pytest.raises(NotFoundError, match="'nothing'"):
            run.load(part="nothing")


def test_parts_of_a_subclass_without_a_config(either_keras, path, tmp_path):
    keras = either_keras
    first, second = gan(keras), gan(keras, squash)
    with trajstore.Trajectory(path, "w") as run:
        with pytest.warns(TrajstoreWarning, match="no usable config"):
            run.append(first)
        run.append(second)
        assert_same_model(run.load(0, part="generator"), first.generator)
        assert_same_model(run.load(0, part="D"), first.critic)
        block = run.load(1, part="block", safe_mode=False)
        assert_same_model(block, second.generator.get_layer("block"))
        trajstore.export(run[0], tmp_path / "G.keras", part="G")
    assert_same_model(keras.models.load_model(tmp_path / "G.keras"), first.generator)


def test_part_needs_no_class_but_its_own(keras, path):
    class Vae(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.encoder, self.head = chain(keras, "enc", dense(keras)), dense(keras, "head")

        def call(self, x):
            return self.head(self.encoder(x))

    model, seen = type("Unknown", (Vae,), {"__module__": "elsewhere"})(), []
    model(X)
    model.compile("sgd", "mse")
    with trajstore.Trajectory(path, "w") as run:
        for _ in range(2):
            model.set_weights([one + 1 for one in model.get_weights()])
            run.append(model, state=True)
            seen.append(output(model.encoder))
        np.testing.assert_array_equal([output(m) for _, m in run.replay(part="encoder")], seen)
        assert_same_model(run.load(part="head"), model.head)
        with pytest.raises(UsageError, match="whole model's"):
            run.load(part="encoder", state=True)


@pytest.mark.full
def test_part_is_taken_from_the_whole_where_layers_have_no_keys(keras, path, monkeypatch):
    models.describe_as_first_released(monkeypatch)
    model = models.submodel(keras)
    with trajstore.Trajectory(path, "w") as run:
        run.append(model)
        assert_same_model(run.load(part="right"), model.get_layer("right"))
        with pytest.warns(TrajstoreWarning, match="no usable config"):
            run.append(gan(keras))
        with pytest.raises(ModelError, match=r"no config was stored for 'G'.*restore"):
            run.load(part="G")
