"""Archives that keras_gtar really wrote."""

import importlib
import json
import shutil
import sqlite3
import sys
import zipfile

import numpy as np
import pytest

import trajstore
from tests.support import arrays, processes
from trajstore.errors import DamageError, MissingPackageError, ModelError, UsageError

LEGACY = processes.ROOT / "tests" / "legacy"
NAMES = [
    *("dense.zip", "dense.tar", "dense.sqlite", "dense_dir", "float64.zip", "nested.sqlite"),
    *("lstm.tar", "custom.zip", "refit.zip", "labels.zip", "killed.zip"),
]
ARCHIVES = [(name, None) for name in NAMES] + [("groups.zip", "run1"), ("groups.zip", "run10")]


def truth_of(name, group=None):
    truth = dict(np.load(LEGACY / f"{name}{f'.{group}' if group else ''}.npz"))
    labels = [label for label in truth["labels"].tolist() if (name, label) != ("killed.zip", "11")]
    count = sum(key.startswith(f"w/{labels[0]}/") for key in truth)
    return truth, {label: [truth[f"w/{label}/{k}"] for k in range(count)] for label in labels}


def assert_weights(run, weights):
    assert run.frames == list(weights)
    for label, expected in weights.items():
        arrays.assert_same_list(run.get_weights(label), expected)


@pytest.fixture
def no_gtar(monkeypatch):
    monkeypatch.setitem(sys.modules, "gtar", None)


@pytest.fixture
def scale(monkeypatch):
    monkeypatch.syspath_prepend(LEGACY)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    sys.modules.pop("legacy_layers", None)


@pytest.mark.parametrize(("name", "group"), ARCHIVES)
def test_weights_and_predictions_also_after_converting(name, group, path, keras, no_gtar, scale):
    truth, weights = truth_of(name, group)
    importlib.import_module("legacy_layers")
    trajstore.convert(LEGACY / name, path)
    for source in (LEGACY / name, path):
        with trajstore.Trajectory(source, group=group) as run:
            assert_weights(run, weights)
            for frame, model in run.replay([0, -1]):
                assert isinstance(model, keras.Model)
                found = model(truth["x"])
                np.testing.assert_allclose(found, truth[f"y/{frame.label}"], rtol=1e-5, atol=1e-6)


def test_tensors_get_names_from_the_config():
    names = list(trajstore.Trajectory(LEGACY / "nested.sqlite")[0])
    assert [name.split("/", 1)[1] for name in names[:3]] == [
        *("conv2d/kernel", "conv2d/bias", "batch_normalization/gamma")
    ]


def test_custom_class_is_imported_only_when_trusted(keras, scale):
    with trajstore.Trajectory(LEGACY / "custom.zip") as run:
        with pytest.raises(ModelError, match=r"'Scale' from module 'legacy_layers'.*safe_mode"):
            run.load()
        assert "legacy_layers" not in sys.modules
        assert type(run.load(safe_mode=False).layers[-1]).__name__ == "Scale"


@pytest.mark.full
def test_one_pickle_a_class_as_later_keras_gtar_writes(tmp_path, keras):
    import cloudpickle
    import gtar

    class Scale(keras.layers.Layer):
        def build(self, shape):
            self.gain, self.shift = self.add_weight(shape[-1:]), self.add_weight(())

        def call(self, x):
            return x * self.gain + self.shift

    path = shutil.copyfile(LEGACY / "custom.zip", tmp_path / "later.zip")
    with gtar.GTAR(str(path), "a") as archive:
        archive.writeBytes("keras/vars/layer_class.pkl/Scale", cloudpickle.dumps(Scale))
    truth, _ = truth_of("custom.zip")
    found = trajstore.Trajectory(path).load("2", safe_mode=False)(truth["x"])
    np.testing.assert_allclose(found, truth["y/2"], rtol=1e-5)


@pytest.mark.full
def test_config_that_keras_3_would_change_goes_to_tf_keras(tmp_path, keras, monkeypatch):
    import gtar

    path = shutil.copyfile(LEGACY / "dense.zip", tmp_path / "hard.zip")
    with gtar.GTAR(str(path), "a") as archive:
        config = zipfile.ZipFile(LEGACY / "dense.zip").read("keras/model.json").decode()
        archive.writeStr("keras/model.json", config.replace('"relu"', '"hard_sigmoid"'))
    with trajstore.Trajectory(path) as run:
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "tf_keras", None)
            with pytest.raises(MissingPackageError, match=r"hard_sigmoid.*pip install.*tf_keras"):
                run.load()
        assert type(run.load()).__module__.startswith("tf_keras")


@pytest.mark.parametrize("name", ["dense.zip", "dense.tar", "dense.sqlite", "dense_dir"])
@pytest.mark.full
def test_container_is_told_by_content_and_kept_on_appending(name, tmp_path, keras):
    import gtar

    path = tmp_path / ("wrong.zip" if name == "dense.tar" else "wrong.tar")
    (shutil.copytree if name == "dense_dir" else shutil.copyfile)(LEGACY / name, path)
    _, weights = truth_of(name)
    with trajstore.Trajectory(path) as run:
        model, last = run.load(), int(run.frames[-1])
    model.compile("sgd", "mse")
    model.fit(np.ones((4, 5)), np.ones((4, 2)), verbose=0, callbacks=[trajstore.Logger(path)])
    weights[str(last + 1)] = model.get_weights()
    assert_weights(trajstore.Trajectory(path), weights)
    assert "loss" in trajstore.Trajectory(path)[-1].metrics
    right = str(path.rename(tmp_path / name)) + "/" * (name == "dense_dir")
    with gtar.GTAR(right, "r") as archive:
        found = archive.readPath(f"keras/layer/1/weight/1/frames/{last + 1}/weight.f32.uni")
    arrays.assert_same_bits(found, model.get_weights()[-1])


def test_killed_zip_is_read_at_any_cut_and_never_appended_to(tmp_path):
    data, (_, weights), counts = (LEGACY / "killed.zip").read_bytes(), truth_of("killed.zip"), set()
    path = tmp_path / "cut.zip"
    for cut in range(2500, len(data), 97):
        path.write_bytes(data[:cut])
        with trajstore.Trajectory(path) as run:
            assert_weights(run, dict(list(weights.items())[: len(run)]))
            counts.add(len(run))
    assert counts >= set(range(2, 11))
    with pytest.raises(UsageError, match="trajstore convert"):
        trajstore.Trajectory(path, "a")


@pytest.mark.full
def test_label_whose_rewriting_was_torn_keeps_its_earlier_values(tmp_path):
    import gtar

    path = shutil.copyfile(LEGACY / "dense.tar", tmp_path / "torn.tar")
    with gtar.GTAR(str(path), "a") as archive:
        archive.writePath("keras/layer/0/weight/0/frames/3/weight.f32.uni", np.zeros(40))
    assert_weights(trajstore.Trajectory(path), truth_of("dense.tar")[1])


@pytest.mark.full
def test_sqlite_with_a_leftover_journal_is_read_and_left_alone(tmp_path):
    path = shutil.copyfile(LEGACY / "dense.sqlite", tmp_path / "killed.sqlite")
    code = """
        import os, sys, gtar
        archive = gtar.GTAR(sys.argv[1], "a")
        bulk = archive.getBulkWriter()
        for i in range(40):
            bulk.writeBytes(f"big{i}", os.urandom(200_000))
        os.kill(os.getpid(), 9)
    """
    processes.script(code, path, check=False)
    with pytest.raises(sqlite3.OperationalError):
        sqlite3.connect(f"file:{path}?mode=ro", uri=True).execute("SELECT * FROM file_list")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert_weights(trajstore.Trajectory(path), truth_of("dense.sqlite")[1])
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_damaged_zip_member_is_an_error(tmp_path):
    name = "keras/layer/0/weight/0/frames/3/weight.f32.uni"
    data = bytearray((LEGACY / "dense.zip").read_bytes())
    data[zipfile.ZipFile(LEGACY / "dense.zip").getinfo(name).header_offset + 120] ^= 1
    (tmp_path / "bad.zip").write_bytes(data)
    with pytest.raises(DamageError, match="frames/3/"):
        trajstore.Trajectory(tmp_path / "bad.zip").get_weights("3")


@pytest.mark.full
def test_own_records_survive_every_conversion(tmp_path):
    source = LEGACY / "labels.zip"
    for name in ("a.tar", "b.sqlite", "c/", "d.zip", "e.tar"):
        trajstore.convert(source, source := f"{tmp_path}/{name}")
        with trajstore.Trajectory(source) as run:
            assert json.loads(run.handle.readStr("notes.json")) == {"rate": 0.001}
            assert run.handle.readPath("frames/best/loss.f32.uni").tolist() == [0.25]
            for label, expected in truth_of("labels.zip")[1].items():
                arrays.assert_same_list(run.get_weights(label), expected)
