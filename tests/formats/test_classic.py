"""Writing keras_gtar's layout, with real gtar and real keras_gtar as the judges."""

import os
import subprocess
import sys
import zipfile

import gtar
import numpy as np
import pytest

import trajstore
from tests.support import arrays, processes
from tests.support.training import X, fit, small_model
from trajstore.errors import FormatError, LockedError, MissingPackageError, UsageError

CONTAINERS = ["run.zip", "run.sqlite", "run/"]
OLD_PYTHON = os.environ.get("KERAS_GTAR_PYTHON", processes.ROOT / ".venv/keras_gtar/bin/python")


@pytest.fixture(params=CONTAINERS)
def classic(request, tmp_path):
    return f"{tmp_path}/{request.param}"


def test_logger_history_is_whole_and_gtar_reads_every_member(classic, keras):
    model = small_model(keras)
    seen = fit(model, trajstore.Logger(classic), epochs=10) + fit(model, trajstore.Logger(classic))
    with trajstore.Trajectory(classic) as run, gtar.GTAR(classic, "r") as real:
        assert run.frames == real.framesWithRecordsNamed("weight")[1] == [str(i) for i in range(14)]
        assert (run[-1].step, next(iter(run[0]))) == (52, "dense/kernel")
        arrays.assert_same_list(run.get_weights("11"), seen[10])
        np.testing.assert_array_equal(run.load()(X), model(X))
        assert run.load().compiled
        for path in run._history.archive.record_paths(own=True):
            assert real.readBytes(path) == run.handle.readBytes(path)
        found = real.readPath("keras/layer/1/weight/0/frames/13/weight.f32.uni")
    arrays.assert_same_bits(found, seen[-1][2].ravel())


def test_real_keras_gtar_reads_our_weights_and_sees_no_frames_in_a_packed_tar(tmp_path, keras):
    import tf_keras

    model = small_model(keras)
    inner = tf_keras.Sequential([tf_keras.layers.Dense(3), tf_keras.layers.BatchNormalization()])
    old = tf_keras.Sequential([tf_keras.Input((4,)), inner, tf_keras.layers.Dense(1)])
    for name, source in (("a.zip", model), ("b.sqlite", model), ("old.zip", old), ("p.tar", old)):
        arrays.write(tmp_path / name, [source])
        np.savez(tmp_path / f"{name}.npz", *source.get_weights())
    code = """if True:
        import keras_gtar, numpy as np
        for name in ("a.zip", "b.sqlite", "old.zip"):
            weights, truth = keras_gtar.Trajectory(name).get_weights(), np.load(name + ".npz")
            assert len(weights) == len(truth)
            assert all(np.array_equal(w, truth[f"arr_{i}"]) for i, w in enumerate(weights))
        assert keras_gtar.Trajectory("p.tar").frames == []
    """
    done = subprocess.run([OLD_PYTHON, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", [*CONTAINERS, "run.tar"])
@pytest.mark.parametrize("level", ["NoCompress", "FastCompress", "MediumCompress", "SlowCompress"])
def test_we_read_what_gtar_writes_at_each_level(tmp_path, name, level):
    values, path = np.repeat(np.random.default_rng(0).normal(size=9000), 9), f"{tmp_path}/{name}"
    mode, prefix = getattr(gtar.CompressMode, level), "é/keras/layer/0/weight/0"
    with gtar.GTAR(path, "w") as real:
        real.writePath(f"{prefix}/frames/7/weight.f64.uni", values, mode)
        real.writePath(f"{prefix}/shape.u32.uni", [9, 9000], mode)
    arrays.assert_holds(path, [{"layer_0/weight_0": values.reshape(9, -1)}], group="é")


def test_groups_modes_and_superseding(classic):
    frames = arrays.drifting(3)
    for group in ("run1", "run10"):
        arrays.write(classic, frames, "a", group=group)
    with trajstore.Trajectory(classic, "w", "run1") as run:
        run.append(frames[0], "10")
        run.append(frames[1], "9")
        run.tag("nine", "9")
        arrays.assert_same_frame(run["10"], frames[0])
        run.save_weights(frames[2], 10)
    arrays.assert_holds(classic, frames[1:], group="run1")
    arrays.assert_holds(classic, frames, group="run10")
    assert trajstore.Trajectory(classic, group="run1")["nine"].index == 0
    arrays.write(classic, frames[:1])
    assert list(trajstore.Trajectory(classic).groups) == [None]


def test_second_writer_is_refused(classic):
    with trajstore.Trajectory(classic, "a"):
        code = "import sys, trajstore; trajstore.Trajectory(sys.argv[1], 'w')"
        assert LockedError.__name__ in processes.script(code, classic, check=False).stderr


def test_what_it_cannot_hold_is_refused_with_the_way_out(tmp_path, keras):
    model, owner, other = small_model(keras), small_model(keras), small_model(keras)
    owner._tracker.unlock()
    owner.add_weight((1,), name="own")
    other.layers[0].activation = keras.activations.tanh
    wider = keras.Sequential([keras.Input((4,)), keras.layers.Dense(9), keras.layers.Dense(1)])
    refused = {
        "int64": ({"w": np.arange(3)}, {}),
        "itself owns": (owner, {}),
        "changed architecture": (other, {}),
        "shapes differ": (wider, {}),
        "extra": (model, {"extras": {"e": [1.0]}}),
        "label": (model, {"label": "../x"}),
    }
    with trajstore.Trajectory(tmp_path / "run.zip", "w") as run:
        run.append(model)
        for said, (source, options) in refused.items():
            with pytest.raises(UsageError, match=rf"{said}.*\.tar"):
                run.append(source, **options)
        assert run.frames == ["0"]


@pytest.mark.parametrize("mode", "raw")
def test_other_zips_and_folders_are_refused_untouched(tmp_path, mode):
    with zipfile.ZipFile(tmp_path / "other.zip", "w") as archive:
        archive.writestr("letter.txt", "mine")
    before = (tmp_path / "other.zip").read_bytes()
    for path in (tmp_path / "other.zip", tmp_path):
        with pytest.raises(FormatError, match="untouched"):
            trajstore.Trajectory(path, mode)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_missing_gtar_gives_the_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gtar", None)
    with pytest.raises(MissingPackageError, match="python -m trajstore install-gtar"):
        trajstore.Trajectory(tmp_path / "run.zip", "w")
    with pytest.raises(MissingPackageError, match=rf"^{tmp_path}/run\.zip: .*install-gtar"):
        trajstore.convert(processes.ROOT / "tests/legacy/dense.tar", tmp_path / "run.zip")
    assert not list(tmp_path.iterdir())
