import csv
import io
import json

import numpy as np
import pytest

import trajstore
from tests.support import arrays
from trajstore._cli import main


@pytest.fixture
def ask(capsys):
    def run(*arguments):
        return main(list(map(str, arguments))), capsys.readouterr().out

    return run


def rows(printed):
    return list(csv.DictReader(io.StringIO(printed)))


def test_csv_is_exact_and_holds_no_formulas(path, ask):
    with trajstore.Trajectory(path, "w") as run:
        run.append({"@w": [3.0]}, "=1+1", metrics={"loss": -1 / 3, "step": 2})
        run.append({"@w": [-1.0]}, 'a,"b"', metrics={"+x": np.nan})
    first, second = rows(ask("log", path, "--csv")[1])
    assert (first["label"], second["label"], first["metrics/step"]) == ("'=1+1", 'a,"b"', "2.0")
    assert (float(first["loss"]), second["loss"], second["'+x"]) == (-1 / 3, "", "nan")
    _, last = rows(ask("stats", path, "--csv", "--distance")[1])
    assert (last["tensor"][:3], last["mean"], last["distance"]) == ("'@w", "-1.0", "4.0")


def test_stats_of_one_frame_are_those_of_the_run(path, ask):
    arrays.write(path, arrays.drifting(5))
    every = json.loads(ask("stats", path, "--json", "--distance")[1])
    for at in (0, 1, 3):
        one = json.loads(ask("stats", f"{path}@{at}", "--json", "--distance", "--tensor", "b*")[1])
        assert one == [pytest.approx(every[2 * at + 1])]
    assert len(ask("stats", path)[1].splitlines()) == 11


def test_diff_sorts_and_sets_the_exit_code(path, ask):
    arrays.write(path, [{"a": 1.0, "b": 100.0, "c": 1.0}, {"a": 2.0, "b": 110.0, "c": 1.0}])
    for figure, order in (("l2", "bac"), ("relative", "abc")):
        status, printed = ask("diff", path, "--sort", figure, "--json")
        assert status == 0 and "".join(json.loads(printed)["tensors"]) == order
    assert ask("diff", path, "--exit-code")[0] == 1
    assert ask("diff", path, "--exit-code", "--tensor", "c")[0] == 0
    assert ask("diff", f"{path}@1", "missing.npz", "--exit-code")[0] == 2


def layered(keras):
    layers = keras.layers
    x = inputs = keras.Input((3, 4))
    x = layers.MultiHeadAttention(2, 2)(x, x)
    x = layers.LSTM(4)(layers.BatchNormalization()(x))
    inner = keras.Sequential([keras.Input((4,)), layers.Dense(4), layers.Dense(4)])
    model = keras.Model(inputs, layers.Dense(4)(inner(x)))
    rng = np.random.default_rng(0)
    model.set_weights([rng.random(weight.shape) for weight in model.get_weights()])
    return model


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
@pytest.mark.full
def test_diff_against_each_kind_of_checkpoint(path, keras, package, tmp_path, ask):
    import tensorflow as tf

    keras = __import__(package)
    logged, twin = layered(keras), layered(keras)  # the twin's layers have other numbers
    arrays.write(path, [logged])
    twin.layers[-1].bias.assign_add([0, 0, 3, 4])
    twin.save(tmp_path / "m.keras")
    twin.save(tmp_path / "m.h5")
    twin.save_weights(tmp_path / "m.weights.h5")
    np.savez(tmp_path / "m.npz", *twin.get_weights())
    tf.train.Checkpoint(model=twin).write(str(tmp_path / "ckpt"))
    for name in ("m.keras", "m.h5", "m.weights.h5", "m.npz", "ckpt"):
        for sides in ((f"{path}@0", tmp_path / name), (tmp_path / name, path)):
            found = json.loads(ask("diff", *sides, "--json")[1])
            assert (found["added"], found["removed"]) == ([], []), name
            assert found["total"]["l2"] == pytest.approx(5), name
    trajstore.export(trajstore.Trajectory(path)[0], tmp_path / "m.safetensors")
    assert ask("diff", path, tmp_path / "m.safetensors", "--exit-code")[0] == 0


@pytest.mark.parametrize("names", ["stem enc mid out", "block_0 block_1 block_2 block_3"])
def test_layers_that_the_user_named_match_by_name_alone(tmp_path, keras, ask, names):
    layers = [keras.layers.Dense(4, name=name) for name in names.split()]
    a, b = (keras.Sequential([keras.Input((4,)), *some]) for some in (layers[1:], layers[:-1]))
    arrays.write(tmp_path / "a.tar", [a])
    arrays.write(tmp_path / "b.tar", [b])
    b.save(tmp_path / "b.keras")
    for other in ("b.tar", "b.keras"):
        found = json.loads(ask("diff", tmp_path / "a.tar", tmp_path / other, "--json")[1])
        assert found["total"]["changed"] == 0 and len(found["tensors"]) == 4
        assert found["removed"][0] == f"{layers[-1].name}/kernel"
