import tempfile

import numpy as np
import pytest
from ray.train import Checkpoint

import trajstore
from tests.support import arrays, training
from trajstore import errors
from trajstore.ray import from_h5, from_saved_model, get_model, get_preprocessor, to_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|legacy)")


@pytest.fixture(autouse=True)
def temporary_folders_in(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def assert_predicts_like(checkpoint, model):
    found = get_model(checkpoint).predict(training.X, verbose=0)
    np.testing.assert_allclose(found, model(training.X), 1e-5, 1e-6)


def test_model_or_frame_with_preprocessor_and_metadata(path, keras):
    model = training.small_model(keras)
    training.fit(model, trajstore.Logger(path), epochs=1)
    checkpoint = to_checkpoint(trajstore.Trajectory(path)[-1], lambda x: x + 1, {"fold": 2})
    path.unlink()
    assert_predicts_like(Checkpoint(checkpoint.path), model)
    assert checkpoint.get_metadata()["fold"] == 2
    with pytest.raises(errors.ModelError, match="safe_mode=False"):
        get_preprocessor(checkpoint)
    assert get_preprocessor(checkpoint, safe_mode=False)(1) == 2
    assert_predicts_like(plain := to_checkpoint(model), model)
    assert get_preprocessor(plain) is None


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_files_and_rays_own_checkpoints(tmp_path, keras, package, monkeypatch):
    from ray.train.tensorflow import TensorflowCheckpoint

    model, h5, saved = (
        training.small_model(__import__(package)),
        f"{tmp_path}/m.h5",
        f"{tmp_path}/m",
    )
    model.save(h5)
    model.export(saved, verbose=False) if package == "keras" else model.save(saved)
    theirs = TensorflowCheckpoint.from_model(model, preprocessor={"scale": 2})
    assert get_preprocessor(Checkpoint(theirs.path), safe_mode=False) == {"scale": 2}
    others = (TensorflowCheckpoint.from_h5(h5), TensorflowCheckpoint.from_saved_model(saved))
    for checkpoint in (from_h5(h5), from_saved_model(saved), theirs, *others):
        assert_predicts_like(checkpoint, model)
    assert not get_model(from_saved_model(saved)).trainable_weights
    if package == "tf_keras":  # as on Ray Train's workers
        monkeypatch.setenv("TF_USE_LEGACY_KERAS", "1")
        rebuilt = get_model(from_saved_model(saved))
        arrays.assert_same_list(rebuilt.get_weights(), model.get_weights())
        assert len(rebuilt.trainable_weights) == 4


def test_mistakes_are_clear_errors(tmp_path, keras):
    model, weights = training.small_model(keras), tmp_path / "m.weights.h5"
    model.save_weights(weights)
    overwritten, strayed = to_checkpoint(model), to_checkpoint(model)
    overwritten.set_metadata({"mine": 1})
    strayed.update_metadata({"_model_filename": "../m.weights.h5"})
    for call, message in (
        (lambda: from_h5(tmp_path / "none.h5"), r"none\.h5: there is no such file"),
        (lambda: from_h5(tmp_path), "expected an .h5 file, found a folder"),
        (lambda: from_h5(weights), "weights but no model"),
        (lambda: from_saved_model(weights), "found a file"),
        (lambda: from_saved_model(tmp_path), "a folder without it"),
        (lambda: to_checkpoint(model, metadata={"_model_filename": 1}), "would overwrite"),
        (lambda: get_model(overwritten), "use `update_metadata`"),
        (lambda: get_preprocessor(overwritten), "use `update_metadata`"),
        (lambda: get_model(strayed), "is not inside it"),
        (lambda: get_model(Checkpoint(tmp_path / "gone")), "no such checkpoint"),
        (lambda: get_model(str(tmp_path)), r"expected a ray\.train\.Checkpoint"),
    ):
        with pytest.raises(trajstore.TrajstoreError, match=message):
            call()
    assert len(list(tmp_path.glob("trajstore-*"))) == 2
