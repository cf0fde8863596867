"""`diff(effective=True)` against what Keras computes with; and LoRA in a history."""

import json

import numpy as np
import pytest

import trajstore
from tests.support import shared_models
from tests.support.shared_models import output
from tests.support.training import fit, small_model
from trajstore._cli import main
from trajstore.errors import ModelError, TrajstoreWarning, UsageError

KINDS = ("dense", "einsum", "transposed", "embedding", "conv")


def linear(keras, kind):
    """A model of one layer, and inputs for which its outputs are that layer's kernel."""
    layers, eye = keras.layers, np.eye(6, dtype="float32")
    layer, x, as_kernel = {
        "dense": lambda: (layers.Dense(5), eye, lambda y: y),
        "einsum": lambda: (
            layers.EinsumDense("ab,bcd->adc", (3, 3)),
            eye,
            lambda y: y.swapaxes(1, 2),
        ),
        "transposed": lambda: (layers.EinsumDense("ab,cb->ac", (6,)), eye, np.transpose),
        "embedding": lambda: (layers.Embedding(6, 5), np.arange(6), lambda y: y),
        "conv": lambda: (layers.Conv1D(5, 2), eye.reshape(6, 2, 3), lambda y: y.reshape(2, 3, 5)),
    }[kind]()
    model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), layer])
    return model, layer, lambda: as_kernel(output(model, x))


def train_lora(layer):
    layer.enable_lora(2, lora_alpha=6)
    factor = next(one for one in layer.weights if one.name.endswith("_b"))
    factor.assign(np.random.default_rng(0).normal(size=factor.shape).astype("float32") / 9)


def quantize(keras, layer, mode):
    if mode.startswith("int4/"):
        config = keras.quantizers.Int4QuantizationConfig(block_size=int(mode[5:]))
        layer.quantize("int4", config=config)
    else:
        layer.quantize(mode)
    if mode == "float8":
        layer.kernel_scale.assign(0.37)


CASES = [
    *((kind, None, True) for kind in KINDS),
    *((kind, mode, True) for kind in KINDS[:4] for mode in ("int8", "int4/-1", "int4/4")),
    ("dense", "int8", False),
    *((kind, "float8", False) for kind in KINDS[:2]),
]


@pytest.mark.parametrize(("kind", "mode", "lora"), CASES)
def test_difference_is_that_of_what_keras_computes_with(keras, path, kind, mode, lora):
    model, layer, kernel = linear(keras, kind)
    before = kernel()
    with trajstore.Trajectory(path, "w") as run:
        run.append(model)
        if mode:
            quantize(keras, layer, mode)
        if lora:
            train_lora(layer)
        run.append(model)
        changes = run.diff(0, 1, effective=True)
        assert list(changes) == list(run[0])
    assert not (changes.added or changes.removed or changes.reshaped)
    first, *bias = changes.values()
    assert first.max_abs > 1e-4 and not any(one.l2 for one in bias)
    np.testing.assert_allclose(first.delta, kernel() - before, atol=1e-6)


@pytest.mark.parametrize(("kind", "mode"), [("dense", "int4/4"), ("transposed", "int8")])
def test_config_alone_tells_the_scheme(keras, path, monkeypatch, kind, mode):
    shared_models.describe_as_first_released(monkeypatch)
    test_difference_is_that_of_what_keras_computes_with(keras, path, kind, mode, True)


def attention(keras):
    x = keras.Input((3, 4))
    layer = keras.layers.MultiHeadAttention(2, 2)
    return keras.Model(x, layer(x, x)), layer.query_dense


def test_lora_inside_attention_is_merged_and_rebuilt(keras, path, monkeypatch):
    model, query = attention(keras)
    before, x = np.array(query.kernel), np.random.rand(2, 3, 4).astype("float32")
    with trajstore.Trajectory(path, "w") as run:
        run.append(model)
        train_lora(query)
        run.append(model)
        changes = run.diff(0, 1, effective=True)
        delta = changes["multi_head_attention/query/kernel"].delta
        np.testing.assert_allclose(delta, query.kernel - before, atol=1e-6)
        np.testing.assert_array_equal(output(run.load(), x), output(model, x))
    shared_models.describe_as_first_released(monkeypatch)
    with trajstore.Trajectory(path, "w") as run:
        run.append(model)
        with pytest.raises(ModelError, match=r"query.*lora_alpha was not stored"):
            run.diff(0, 0, effective=True)


def test_runs_with_other_names_are_compared_on_the_command_line(keras, tmp_path, capsys):
    plain, adapted = small_model(keras), small_model(keras)
    adapted.set_weights(plain.get_weights())
    adapted.quantize("int8")
    adapted.layers[0].enable_lora(2)
    for name, model in (("a.tar", plain), ("b.tar", adapted)):
        with trajstore.Trajectory(tmp_path / name, "w") as run:
            run.append(model)
    capsys.readouterr()
    assert main(["diff", f"{tmp_path}/a.tar", f"{tmp_path}/b.tar", "--effective", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert len(report["tensors"]) == 4 and not report["added"] + report["removed"]
    assert 0 < report["total"]["relative"] < 0.01


def test_what_cannot_be_told_is_said(keras, path):
    model, layer, _ = linear(keras, "dense")
    layer.quantize("ternary")
    with trajstore.Trajectory(path, "w") as run:
        run.append(model)
        run.append({"q.weight": np.ones((2, 2), "int8"), "q.lora_A.weight": np.ones((2, 2))})
        with pytest.raises(ModelError, match=r"'dense'.*'ternary'"):
            run.diff(0, 0, effective=True)
        with pytest.warns(TrajstoreWarning, match=r"'q.weight', 'q.lora_A.weight' look quantized"):
            run.diff(1, 1, effective=True)
        with pytest.raises(UsageError, match="one of the two"):
            run.diff(0, 0, effective=True, state=True)


def test_enabling_lora_is_no_jump_and_keeps_the_names(keras, path):
    first = small_model(keras)
    fit(first, trajstore.Logger(path), epochs=5)
    model = small_model(keras)  # with other automatic names, as in another process
    model.set_weights(first.get_weights())
    for layer in model.layers:  # one more in each fit
        layer.enable_lora(2)
        model.compile("adam", "mse", run_eagerly=True, jit_compile=False)
        fit(model, trajstore.Logger(path), epochs=2)
    with trajstore.Trajectory(path) as run:
        assert run.frames == list(map(str, range(10)))
        assert not list(run.doctor())
        changes = run.diff("5", "7")
        assert changes.added == ["dense/lora_kernel_a", "dense/lora_kernel_b"]
        assert not changes.removed and changes["dense/kernel"].l2 == 0


@pytest.mark.full
def test_lora_that_changes_the_outputs_is_a_jump(keras, path):
    model = small_model(keras, run_eagerly=True, jit_compile=False)
    fit(model, trajstore.Logger(path), epochs=1)
    model.layers[0].enable_lora(2, b_initializer="ones")
    model.compile("adam", "mse", run_eagerly=True, jit_compile=False)
    with pytest.warns(TrajstoreWarning, match="jumps"):
        fit(model, trajstore.Logger(path), epochs=1)


def test_names_stay_when_lora_comes_with_a_new_head(keras, path):
    first, trunk = small_model(keras), small_model(keras)
    trunk.set_weights(first.get_weights())
    trunk.layers[0].enable_lora(2)
    with trajstore.Trajectory(path, "w") as run:
        run.append(first)
        run.append(keras.Sequential([keras.Input((4,)), trunk, keras.layers.Dense(2)]))
        assert {*run[0], "dense/lora_kernel_a"} < set(run[1])


def test_stats_and_doctor_see_through_lora(keras, path):
    model = small_model(keras)
    (layer := model.layers[0]).enable_lora(2, b_initializer="ones")
    kernels = []
    with trajstore.Trajectory(path, "w") as run:
        for step in range(6):
            layer.lora_kernel_b.assign(layer.lora_kernel_b * (np.nan if step == 5 else 1.01))
            kernels.append(keras.ops.convert_to_numpy(layer.kernel))
            run.append(model)
        name = f"{layer.name}/kernel"
        distances = run[:5].stats(name, effective=True)["distance"][:, 0]
        findings = run.doctor(effective=True)
    expected = [np.linalg.norm(kernel - kernels[0]) for kernel in kernels[:5]]
    np.testing.assert_allclose(distances, expected, rtol=1e-3)
    assert name in str(findings)
    assert "lora" not in str(findings)
