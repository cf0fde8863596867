"""Each file is written by the tool that owns its format."""

import json
import zipfile

import numpy as np
import pytest

import trajstore
from tests.support import arrays
from tests.support.training import X, Y, fit, small_model
from trajstore._checkpoints.importing import csv_log, order
from trajstore._cli import main
from trajstore.errors import FormatError, ModelError, TrajstoreWarning, UsageError


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "ckpt").mkdir()
    return tmp_path / "ckpt"


def rich_model(keras):
    layers = keras.layers
    trunk = keras.Sequential([layers.Dense(4), layers.BatchNormalization(), layers.Dense(4)])
    x = keras.Input((4,))
    h = layers.Reshape((2, 2))(trunk(x))
    h = layers.Bidirectional(layers.GRU(2))(layers.MultiHeadAttention(1, 2)(h, h))
    model = keras.Model(x, layers.Dense(1)(layers.LeakyReLU(0.1)(h)))
    model.compile("adam", "mse", metrics=["mae"])
    return model


def save_twice(model, save):
    seen = []
    for epoch in (2, 10):
        model.fit(X, Y, verbose=0)
        save(epoch)
        seen.append((model.get_weights(), np.array(model(X))))
    return seen


@pytest.mark.parametrize(
    ("package", "suffix"),
    [("keras", ".keras"), ("keras", ".h5"), ("tf_keras", ".h5"), ("tf_keras", ".keras")],
)
@pytest.mark.full
def test_whole_models_keep_architecture_and_training(folder, path, keras, package, suffix):
    owner = __import__(package)
    model = rich_model(owner)
    seen = save_twice(model, lambda epoch: model.save(folder / f"epoch_{epoch}{suffix}"))
    assert trajstore.import_checkpoints(folder, path).added == ["2", "10"]
    with trajstore.Trajectory(path) as run:
        for (frame, rebuilt), (weights, outputs) in zip(run.replay(), seen, strict=True):
            arrays.assert_same_list(run.get_weights(frame), weights)
            np.testing.assert_allclose(rebuilt(X), outputs, atol=1e-6)
        assert isinstance(rebuilt, (keras if suffix == ".h5" else owner).Model)
        assert rebuilt.evaluate(X, Y, verbose=0) == pytest.approx(model.evaluate(X, Y, verbose=0))


@pytest.mark.parametrize("kind", ["weights.h5", "old.h5", "npz", "ckpt"])
@pytest.mark.full
def test_weights_alone_go_back_into_a_model(folder, path, keras, kind):
    import tensorflow as tf

    owner = __import__("tf_keras") if kind == "old.h5" else keras
    model, other = rich_model(owner), rich_model(keras if kind != "ckpt" else owner)
    savers = {
        "npz": lambda n: np.savez(folder / f"{n}.npz", *model.get_weights()),
        "ckpt": lambda n: tf.train.Checkpoint(model=model).write(folder / f"ckpt-{n}"),
    }
    seen = save_twice(model, savers.get(kind, lambda n: model.save_weights(f"{folder}/{n}.{kind}")))
    trajstore.import_checkpoints(folder, path)
    with trajstore.Trajectory(path) as run:
        assert run.diff("2", "10").changed > 0.5
        run.restore(other, "2")
        np.testing.assert_allclose(other(X), seen[0][1], atol=1e-6)
        wrong = small_model(keras)
        before = wrong.get_weights()
        with pytest.raises(ModelError):
            run.restore(wrong)
        arrays.assert_same_list(wrong.get_weights(), before)
    trajstore.import_checkpoints(folder, path, group="whole", model=other)
    np.testing.assert_allclose(
        trajstore.Trajectory(path, group="whole").load()(X), seen[1][1], atol=1e-6
    )


def test_keras_file_whose_class_is_missing_keeps_its_config_and_assets(folder, path, keras):
    class Twice(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    lookup = keras.layers.IntegerLookup(output_mode="one_hot")
    lookup.adapt([5, 9, 9])
    model = keras.Sequential(
        [keras.Input((), dtype="int64"), lookup, keras.layers.Dense(1), Twice()]
    )
    model.save(folder / "1.keras")
    with pytest.warns(TrajstoreWarning, match="'Twice'.*as the file has them"):
        trajstore.import_checkpoints(folder, path)
    x = np.array([5, 9, 1])
    np.testing.assert_array_equal(trajstore.Trajectory(path).load(-1, [Twice])(x), model(x))


@pytest.mark.full
def test_saved_models(folder, path, keras):
    import tf_keras

    model = small_model(tf_keras)
    seen = save_twice(model, lambda epoch: model.save(folder / f"model_{epoch}"))
    trajstore.import_checkpoints(folder, path)
    with trajstore.Trajectory(path) as run:
        assert len(run[0]) == 4
        np.testing.assert_array_equal(run.load("2")(X), seen[0][1])
        assert run.load().evaluate(X, Y, verbose=0) == model.evaluate(X, Y, verbose=0)
    new = small_model(keras)
    new.export(folder / "new", verbose=False)
    trajstore.import_checkpoints(folder / "new", path, group="new")
    arrays.assert_same_list(
        trajstore.Trajectory(path, group="new").get_weights(), new.get_weights()
    )


@pytest.mark.full
def test_pytorch_and_sharded_safetensors(folder, path):
    import safetensors.torch
    import torch

    net = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).bfloat16()
    state = net.state_dict()
    optimizer = torch.optim.Adam(net.parameters()).state_dict()
    torch.save({"epoch": 3, "loss": 0.5, "model": state, "optimizer": optimizer}, folder / "e3.pt")
    shards = folder.parent / "hub" / "checkpoint-500"
    shards.mkdir(parents=True)
    torch.save(optimizer, shards / "optimizer.pt")
    for i, layer in enumerate("01", 1):
        part = {name: tensor for name, tensor in state.items() if name[0] == layer}
        safetensors.torch.save_file(part, shards / f"model-0000{i}-of-00002.safetensors")
    assert trajstore.import_checkpoints(folder, path, state="none").left_out
    trajstore.import_checkpoints(shards.parent, path)
    with trajstore.Trajectory(path) as run:
        assert run.frames == ["3", "500"]
        assert (run[0].metrics, run[0].metadata) == ({"loss": 0.5}, {"epoch": 3})
        for frame in run:
            other = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).bfloat16()
            run.restore(other, frame)
            assert torch.equal(other[0].weight, net[0].weight)
    (shards / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(FormatError, match="expected 2 shards, found 1"):
        trajstore.import_checkpoints(shards.parent, path)


@pytest.mark.parametrize("suffix", [".keras", ".h5", ".weights.h5"])
@pytest.mark.full
def test_a_keras_optimizer_comes_back_or_is_named(folder, path, keras, suffix):
    model, other = small_model(keras), small_model(keras)
    for one in (model, other):
        one.compile("adam", keras.losses.MeanSquaredError())
    save = model.save_weights if suffix == ".weights.h5" else model.save
    save_twice(model, lambda epoch: save(folder / f"epoch_{epoch}{suffix}"))
    (lacking,) = trajstore.import_checkpoints(folder, path).left_out
    assert f"epoch_2{suffix}: its training state (optimizer)" in lacking
    with trajstore.Trajectory(path) as run:
        assert len(run["10"]) == len(model.weights)
        run.restore(other, state=True)
        trajstore.export(run["10"], back := folder / f"back{suffix}")
    loaded = [keras.models.load_model(back)] if suffix == ".keras" else []
    for one in (other, *loaded):
        arrays.assert_same_list(
            *([v.numpy() for v in owner.optimizer.variables] for owner in (one, model))
        )


def test_sharded_keras_weights_are_one_frame(folder, path, keras):
    model, other = small_model(keras), small_model(keras)
    for epoch in (1, 2):
        model.save_weights(folder / f"epoch{epoch}.weights.json", max_shard_size=1.3e-7)
    assert len(list(folder.glob("epoch1*.h5"))) > 1
    assert trajstore.import_checkpoints(folder, path).added == ["1", "2"]
    trajstore.Trajectory(path).restore(other)
    arrays.assert_same_list(other.get_weights(), model.get_weights())


@pytest.mark.full
def test_hdf5_under_the_name_keras(folder, path, keras):
    import tf_keras

    (model := small_model(tf_keras)).save(folder / "1.h5")
    (folder / "1.h5").rename(folder / "1.keras")
    trajstore.import_checkpoints(folder, path)
    arrays.assert_same_list(trajstore.Trajectory(path).get_weights(), model.get_weights())


@pytest.mark.parametrize("kind", ["checkpoint", "saved model", "npz"])
@pytest.mark.full
def test_weights_are_in_the_models_order(folder, path, keras, kind):
    import tensorflow as tf
    import tf_keras

    layers = [tf_keras.layers.Dense(size) for size in range(2, 14)]
    model = tf_keras.Sequential(
        [tf_keras.Input((4,)), *layers, tf_keras.layers.BatchNormalization()]
    )
    if kind == "npz":
        np.savez(folder / "1.npz", *model.get_weights())
    elif kind == "checkpoint":
        tf.train.Checkpoint(model=model).write(folder / "ckpt-1")
    else:
        model.save(folder / "1")
    trajstore.import_checkpoints(folder, path)
    arrays.assert_same_list(trajstore.Trajectory(path).get_weights(), model.get_weights())


@pytest.mark.full
def test_tensorflow_1_slots_are_state(folder, path, keras):
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default(), tf.Session() as session:
        tf.train.AdamOptimizer().minimize(tf.reduce_sum(tf.get_variable("dense/kernel", (2, 3))))
        session.run(tf.global_variables_initializer())
        tf.train.Saver().save(session, str(folder / "model.ckpt"), 5)
    (line,) = trajstore.import_checkpoints(folder, path).left_out
    assert "no export writes" in line
    assert list(trajstore.Trajectory(path)["5"]) == ["dense/kernel"]


def test_a_best_file_beside_a_series_is_named(folder, path):
    for value, name in enumerate(["resnet18_1", "resnet18_2", "resnet18_best", "last-v1"]):
        np.savez(folder / f"{name}.npz", w=[value])
    with pytest.warns(TrajstoreWarning, match="resnet18_best"):
        report = trajstore.import_checkpoints(folder, path)
    assert report.added == ["1", "2"] and len(report.left_out) == 2


def test_command_with_metrics_strays_and_a_second_run(folder, path, keras, capsys):
    model, log = small_model(keras), folder / "log.csv"
    pattern = str(folder / "weights.{epoch:02d}-{loss:.2f}.weights.h5")
    callbacks = [
        keras.callbacks.ModelCheckpoint(pattern, save_weights_only=True),
        keras.callbacks.CSVLogger(log, append=True),
    ]
    (folder / "notes.txt").touch()
    command = ["import", str(folder), str(path), "--metrics", str(log)]
    seen = fit(model, *callbacks, epochs=2)
    before = {file: file.read_bytes() for file in folder.iterdir()}
    assert main(command) == 0
    printed = capsys.readouterr()
    assert "2 frames" in printed.out and "saved" in printed.out and "notes.txt" in printed.err
    assert {file: file.read_bytes() for file in folder.iterdir()} == before
    seen += fit(model, *callbacks, epochs=3, initial_epoch=2)
    assert main([*command, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["added"], report["already_there"]) == (["3"], ["1", "2"])
    with trajstore.Trajectory(path) as run:
        assert run["3"].metrics["loss"] == pytest.approx(model.history.history["loss"][0])
        assert list(run[0]) == ["dense/kernel", "dense/bias", "dense_1/kernel", "dense_1/bias"]
        arrays.assert_same_list(run.get_weights("1"), seen[0])


def test_problems_are_errors_that_keep_what_was_imported(folder, path):
    for number in (1, 2):
        np.savez(folder / f"e{number}.npz", w=[number])
    (folder / "e3.npz").write_bytes(b"PK torn")
    with pytest.raises(FormatError, match=r"e3\.npz: cannot read"):
        trajstore.import_checkpoints(f"{folder}/e*", path)
    assert trajstore.Trajectory(path).frames == ["1", "2"]
    np.savez(folder / "e2.npz", w=[7])
    with pytest.raises(UsageError, match="'2' with other weights"):
        trajstore.import_checkpoints(folder / "e2.npz", path)
    np.savez(folder / "other_1.npz", w=[7])
    with pytest.raises(UsageError, match=r"ambiguous.*'other_1'"):
        trajstore.import_checkpoints(folder, path.with_name("new.tar"))
    assert not path.with_name("new.tar").exists()


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        ("epoch_2 epoch_10", "2 10"),
        ("weights.02-0.95 weights.10-0.35 weights.11-nan", "2 10 11"),
        ("resnet50_v2_9 resnet50_v2_10", "9 10"),
        ("acc91_Epoch2 acc85_epoch-3", "2 3"),
        ("epoch=0-step=90 epoch=1-step=180", "0 1"),
        ("e1_batch5 e1_batch10 e2_batch5", "1-5 1-10 2-5"),
        ("lr1e-05_3 lr1e-05_20", "3 20"),
        ("20260101_1 20260102_2", "1 2"),
        ("model.1.0.53 model.2.0.41", "1 2"),
        ("vgg16.01-0.53 vgg16.02-0.41", "1 2"),
        ("m_20260101-093000 m_20260101-110500", "20260101-093000 20260101-110500"),
    ],
)
def test_order_is_by_the_number_that_counts(names, labels):
    backwards = names.split()[::-1]
    found = [(backwards[at], label) for at, label in order.labels_in_order(backwards)]
    assert found == list(zip(names.split(), labels.split(), strict=True))


@pytest.mark.parametrize(
    "names", ["a_1 b_2", "m_1_9 m_2_3", "e1 e01", "fold1_e1 fold2_e2", "best last", "l0.5 l0.3"]
)
def test_ambiguous_order_is_not_guessed(names):
    with pytest.raises(order.Ambiguous):
        order.labels_in_order(names.split())


@pytest.mark.parametrize(
    "saved",
    [
        b"epoch,acc,loss,remarks\n0,0.5,1250.25,checked\n1,NA,1e-05,\n",
        b"\xef\xbb\xbfsep=;\r\nMy run;;\r\n\r\nEpoch;acc;loss\r\n"
        b"0;0,5;1.250,25\r\n1;;1,00E-05\r\n;;\r\n",
        b'epoch\tacc\tloss\n0.0\t50%\t"1,250.25"\n1.0\t#N/A\t0.00001\n',
    ],
)
def test_csv_as_spreadsheets_save_it(tmp_path, saved):
    (tmp_path / "log.csv").write_bytes(saved)
    assert csv_log.by_epoch(tmp_path, csv_log.read(tmp_path / "log.csv")) == {
        0: {"acc": 0.5, "loss": 1250.25},
        1: {"loss": 1e-5},
    }


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_csv_in_another_encoding_is_refused_with_the_way_out(tmp_path, encoding):
    (tmp_path / "log.csv").write_text("epoch,précision\n0,0.5\n", encoding)
    with pytest.raises(FormatError, match=r"log\.csv: expected UTF-8.*'CSV UTF-8'"):
        csv_log.read(tmp_path / "log.csv")


def test_csv_that_is_not_numbers_names_the_line(tmp_path):
    (tmp_path / "log.csv").write_text("epoch,loss\n0,0.5\n1,01-Feb\n")
    with pytest.raises(FormatError, match="line 3: 'loss' is '01-Feb'"):
        csv_log.read(tmp_path / "log.csv")


def test_runs_in_several_folders_are_one_only_if_each_is_named(folder, path):
    for run, epochs in (("first", (1, 2)), ("second", (3, 4))):
        (folder / run).mkdir()
        for epoch in epochs:
            np.savez(folder / run / f"epoch_{epoch}", w=np.full(2, epoch))
    with pytest.raises(UsageError, match="several runs, in 'first', 'second'"):
        trajstore.import_checkpoints(folder, path)
    assert trajstore.import_checkpoints(sorted(folder.iterdir()), path).added == list("1234")


@pytest.mark.parametrize(
    ("names", "rows", "expected"),
    [
        (["m_2", "m_3", "m_4"], (1, 2, 3), [1, 2, 3]),  # Keras, from initial_epoch=1
        (["m_1", "m_2", "m_3"], (1, 2, 3), [1, 2, 3]),
        (["m_3-2.25", "m_5-4.25"], range(1, 9), [2, 4]),
        (["m_3-3.25", "m_5-5.25"], range(9), [3, 5]),
    ],
)
def test_metrics_come_later_and_from_the_right_rows(folder, path, names, rows, expected):
    for name in names:
        np.savez(folder / f"{name}.npz", w=np.full(2, len(name)))
    (log := path.with_name("log.csv")).write_text(
        "epoch,loss\n" + "".join(f"{n},{n}.25\n" for n in rows)
    )
    trajstore.import_checkpoints(folder, path)
    trajstore.import_checkpoints(folder, path, metrics=log)
    assert list(trajstore.Trajectory(path).metrics["loss"]) == [n + 0.25 for n in expected]


def test_many_layers_of_a_weights_file_keep_the_models_order(folder, path, keras):
    x = h = keras.Input((2, 4))
    for n in range(30):
        h = (keras.layers.Dense(4) if n % 3 else keras.layers.LayerNormalization())(h)
    h = keras.layers.Bidirectional(keras.layers.GRU(2))(keras.layers.MultiHeadAttention(1, 2)(h, h))
    model, draws = keras.Model(x, h), np.random.default_rng(0)
    model.set_weights([draws.normal(size=one.shape) for one in model.get_weights()])
    model.save_weights(folder / "1.weights.h5")
    trajstore.import_checkpoints(folder, path)
    arrays.assert_same_list(trajstore.Trajectory(path).get_weights(), model.get_weights())


def test_what_was_added_to_a_file_of_keras_is_named(folder, path, keras):
    import h5py

    fit(model := small_model(keras), epochs=1)
    model.save(folder / "1.keras"), model.save_weights(folder / "2.weights.h5")
    with zipfile.ZipFile(folder / "1.keras", "a") as file:
        file.writestr("labels.txt", "cat")
    with h5py.File(folder / "2.weights.h5", "a") as file:
        file.attrs["classes"], file["mean"] = "cat", np.ones(2)
    for name, added in (("1.keras", "'labels.txt'"), ("2.weights.h5", "'mean', 'classes'")) * 2:
        (said,) = trajstore.import_checkpoints(folder / name, path, state="all").left_out
        assert added in said
