"""Each file is read back by the tool that owns its format."""

import contextlib
import os

import ml_dtypes
import numpy as np
import pytest

import trajstore
from tests.support import arrays, processes
from tests.support.training import X, Y, fit, small_model
from trajstore._cli import main
from trajstore.errors import ModelError, UsageError


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
@pytest.mark.full
def test_keras_reads_its_formats(keras, package):
    owner = __import__(package)
    model = small_model(owner)
    model.compile("adam", owner.losses.MeanSquaredError())
    seen = fit(model, trajstore.Logger("run.tar"), epochs=2) if package == "keras" else None
    if seen is None:
        model.fit(X, Y, verbose=0, callbacks=[trajstore.Logger("run.tar")])
        seen = [model.get_weights()]
    for name in ("m.keras", "m.h5", "m.weights.h5"):
        assert main(["export", "run.tar", "1", name]) == 0
    for name in ("m.keras", "m.h5"):
        loaded = owner.models.load_model(name)
        arrays.assert_same_list(loaded.get_weights(), seen[0])
        assert np.isfinite(loaded.evaluate(X, Y, verbose=0))
    other = owner.models.clone_model(model)
    other.load_weights("m.weights.h5")
    arrays.assert_same_list(other.get_weights(), seen[0])


@pytest.mark.full
def test_saved_model_serves_without_trajstore(keras):
    import tf_keras

    class Bare(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.dense = keras.layers.Dense(1)

        def call(self, x):
            return self.dense(x)

    a, b = (keras.Input((4,), batch_size=8, name=name) for name in "ab")
    two = keras.Model({"a": a, "b": b}, [keras.layers.Dense(1, name="score")(a - b), a + b])
    old = tf_keras.Sequential([tf_keras.Input((4,), name="x"), tf_keras.layers.Dense(1, name="y")])
    bare, x = Bare(), X[:8]
    np.savez("truth", x=x, two=two({"a": x, "b": 2 * x})[0], old=old(x), bare=bare(x))
    for name, model in {"two": two, "old": old, "bare": bare}.items():
        arrays.write(f"{name}.tar", [model])
    assert main(["export", "two.tar", "two/"]) == main(["export", "old.tar@0", "old"]) == 0
    assert main(["export", "bare.tar", "0", "bare", "--input", "pixels:float32:?,4"]) == 0
    processes.script(
        """
        import sys
        sys.modules["trajstore"] = None
        import numpy as np, tensorflow as tf
        truth = np.load("truth.npz")
        x = tf.constant(truth["x"][:3])
        for name, inputs, output in [
            ("two", {"a": x, "b": 2 * x}, "score"),
            ("old", {"x": x}, "y"),
            ("bare", {"pixels": x}, "output_0"),
        ]:
            loaded = tf.saved_model.load(name)
            found = loaded.signatures["serving_default"](**inputs)[output]
            np.testing.assert_allclose(found, truth[name][:3], atol=1e-6)
        """,
        keras="tensorflow",
    )


def test_array_formats():
    import safetensors.numpy

    frame = {"file": np.arange(3), "a/b": np.ones((2, 2), "f2")}
    short = {"w": np.arange(4).astype(ml_dtypes.bfloat16)}
    arrays.write("run.tar", [frame, short])
    with trajstore.Trajectory("run.tar") as run:
        trajstore.export(run[0], "a.npz")
        trajstore.export(run[1], "b.safetensors")
        with pytest.raises(UsageError, match=r"'w' \(bfloat16\)"):
            trajstore.export(run[1], "b.npz")
    arrays.assert_same_frame(dict(np.load("a.npz")), frame)
    arrays.assert_same_frame(safetensors.numpy.load_file("b.safetensors"), short)
    assert sorted(os.listdir()) == ["a.npz", "b.safetensors", "run.tar"]


def test_nothing_is_replaced_by_surprise():
    arrays.write("run.tar", [{"w": [1]}, {"w": [2]}])
    os.makedirs("papers/drafts")
    open("papers/notes.txt", "w").close()
    with trajstore.Trajectory("run.tar") as run:
        trajstore.export(run[0], "a.npz")
        with pytest.raises(FileExistsError, match="--force"):
            trajstore.export(run[1], "a.npz")
        assert np.load("a.npz")["w"] == 1
        trajstore.export(run[1], "a.npz", force=True)
        assert np.load("a.npz")["w"] == 2
        with pytest.raises(FileExistsError, match="other things"):
            trajstore.export(run[0], "papers", force=True)
        with pytest.raises(UsageError, match="ends in"):
            trajstore.export(run[0], "a.kears")
        with pytest.raises(ModelError, match="no model"):
            trajstore.export(run[0], "a.keras")
    assert sorted(os.listdir()) == ["a.npz", "papers", "run.tar"]


def test_unbuilt_model_is_a_clear_error(keras, capsys):
    with trajstore.Trajectory("run.tar", "w") as run:
        run.save_model(keras.Sequential([keras.layers.Dense(1)]))
    assert main(["export", "run.tar", "m/"]) == 2
    assert "there are no frames" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_what_exports_is_readable_by_others_and_imports(suffix):
    small = [name for name in dir(ml_dtypes) if name.startswith(("float", "bfloat", "int", "uint"))]
    kinds = [*np.typecodes["AllInteger"], *"?efdFD", *(getattr(ml_dtypes, one) for one in small)]
    exported, before = set(), os.umask(0o027)
    try:
        for number, kind in enumerate(map(np.dtype, kinds)):
            values, out = {"w": np.ones((2, 3)).astype(kind), "n": np.ones((), kind)}, f"1{suffix}"
            arrays.write("run.tar", [values])
            with contextlib.suppress(UsageError), trajstore.Trajectory("run.tar") as run:
                trajstore.export(run[0], out, force=True)
                exported.add(kind.name)
            if kind.name in exported:
                assert os.stat(out).st_mode & 0o777 == 0o640
                trajstore.import_checkpoints(out, f"{number}.tar")
                back = trajstore.Trajectory(f"{number}.tar")[0]
                arrays.assert_same_list([back[name] for name in values], list(values.values()))
    finally:
        os.umask(before)
    own = {"complex64"} if suffix == ".npz" else {"bfloat16", "float8_e4m3fn"}
    assert {"bool", "float16", "uint64", *own} < exported
