"""What a keras_gtar script uses."""

import numpy as np
import pytest

import trajstore as keras_gtar
from tests.support import arrays
from tests.support.training import fit, small_model
from trajstore.errors import DamageError, UsageError

RECORDS = {
    "notes.json": "{}",
    "raw.bin": b"\xff\x00",
    "frames/10/loss.f32.uni": [0.5],
    "frames/9/loss.f32.uni": [0.25, 1],
    "frames/9/position.f64.ind": np.arange(6),
    "run1/frames/3/loss.i32.uni": [7],
    "vars/log.txt/0": "é",
}


def answers(handle):
    import gtar

    mine = {gtar.Record(path).getName() for path in RECORDS}
    types = [one for one in handle.getRecordTypes() if one.getName() in mine]
    loss, frames = handle.framesWithRecordsNamed("loss", group="")
    both, shared = handle.framesWithRecordsNamed(["loss", "position"], group="")
    getters = ("getPath", "getGroup", "getName", "getIndex", "getBehavior", "getFormat")
    return repr(
        [
            [handle.readPath(path) for path in (*RECORDS, "no.f32.uni")],
            [handle.readBytes("no"), handle.readStr("no"), handle.readStr("notes.json")],
            [[getattr(one, name)() for name in (*getters, "getResolution")] for one in types],
            [handle.queryFrames(one) for one in types],
            [handle.getRecord(loss, frame) for frame in frames],
            [[one.getName() for one in both], shared, handle.framesWithRecordsNamed("no")],
            [one.getPath() for one in handle.getRecordTypes(group_prefix="run")],
            handle.getRecord(gtar.Record("frames/9/loss.f32.uni")),
        ]
    )


def write_records(handle):
    import gtar

    for i, (path, contents) in enumerate(RECORDS.items()):
        if i % 2:
            handle.writePath(path, contents)
        else:
            handle.writeRecord(gtar.Record(path), contents)


@pytest.mark.parametrize("name", ["run.tar", "run.zip", "run.sqlite"])
@pytest.mark.full
def test_handle_answers_as_real_gtar_does(tmp_path, name):
    import gtar

    with gtar.GTAR(str(tmp_path / "real.tar"), "w") as real:
        write_records(real)
    expected = answers(gtar.GTAR(str(tmp_path / "real.tar"), "r"))
    with keras_gtar.Trajectory(tmp_path / name, "w") as run:
        run.handle.writeStr("notes.json", "superseded")
        write_records(run.handle)
        assert answers(run.handle) == expected
    assert answers(keras_gtar.Trajectory(tmp_path / name).handle) == expected
    assert answers(gtar.GTAR(str(tmp_path / name), "r")) == expected


def test_handle_on_a_tar_checks_paths_and_bytes(path):
    long = "é/" + "x" * 200
    with keras_gtar.Trajectory(path, "w") as run:
        for bad in ("keras/model.json", "trajstore/format", "../x", "/x", "g/keras/layer/0/x"):
            with pytest.raises(UsageError):
                run.handle.writeStr(bad, "x")
        run.handle.writeStr(long, "long")
        run.handle.writeStr("notes.txt", "precious")
    path.write_bytes(path.read_bytes().replace(b"precious", b"previous"))
    with keras_gtar.Trajectory(path) as run:
        assert run.handle.readStr(long) == "long"
        with pytest.raises(DamageError, match=r"notes\.txt"):
            run.handle.readStr("notes.txt")


@pytest.mark.parametrize("name", ["run.tar", pytest.param("run.zip", marks=pytest.mark.full)])
def test_gtar_logger_has_keras_gtars_labels(tmp_path, keras, name):
    model, path = small_model(keras), tmp_path / name
    first = fit(model, keras_gtar.GTARLogger(path), epochs=3)
    second = fit(model, keras_gtar.callbacks.GTARLogger(path), epochs=2)
    with keras_gtar.Trajectory(path) as run:
        assert run.frames == ["0", "1", "2"]
        for i, expected in enumerate([*second, first[2]]):
            arrays.assert_same_list(run.load(i).get_weights(), expected)
        assert keras.models.model_from_json(run.handle.readStr("keras/model.json")).built
    batches = keras_gtar.GTARLogger(path, 3, "post_batch", False, 1)
    for expected in (["3", "6"], ["9", "12", "15"]):
        fit(model, batches, epochs=2)
        assert keras_gtar.Trajectory(path).frames == expected


def test_gtar_logger_before_the_first_epoch_of_an_unbuilt_model(path, keras):
    model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile("sgd", "mse")
    fit(model, keras_gtar.GTARLogger(path, when="pre_epoch"), epochs=2)
    assert [bool((f["dense/kernel"] == 1).all()) for f in keras_gtar.Trajectory(path)] == [
        True,
        False,
    ]


def test_all_layers_looks_into_nested_models(keras):
    inner, head = small_model(keras), keras.layers.Dense(1)
    assert list(keras_gtar.all_layers(keras.Sequential([inner, head]))) == [*inner.layers, head]
