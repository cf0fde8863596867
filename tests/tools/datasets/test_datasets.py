import collections
import os
import signal

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import trajstore
from tests.support import arrays, processes
from trajstore import errors
from trajstore._tools.datasets import folder as folders

Dataset = tf.data.Dataset
Pair = collections.namedtuple("Pair", "z a")


def assert_same(found, expected):
    assert found.element_spec == expected.element_spec
    for ours, theirs in zip(found, expected, strict=True):
        tf.nest.assert_same_structure(ours, theirs, expand_composites=True)
        flat = (tf.nest.flatten(one, expand_composites=True) for one in (ours, theirs))
        for a, b in zip(*flat, strict=True):
            np.testing.assert_array_equal(a, b, strict=True)


def numbers(path):
    return [int(one) for one in trajstore.load_dataset(path)]


def test_frames_as_a_dataset(path):
    frames = arrays.drifting(5)
    with trajstore.Trajectory(path, "w") as run:
        for i, frame in enumerate(frames):
            odd = {"grows": np.ones((i, 2), ml_dtypes.bfloat16), "text": np.array(["é", "abc"])}
            run.append(frame | odd, extras={"losses": np.float32(i)})
        whole, some = run.to_dataset(), run.to_dataset(["b*", "losses"], [4, "1"])
        run.append({"other": 1})
        with pytest.raises(errors.UsageError, match="frame '5' has no 'kernel'"):
            run.to_dataset()
    assert whole.element_spec == {
        "kernel": tf.TensorSpec((40, 30)),
        "bias": tf.TensorSpec((30,)),
        "grows": tf.TensorSpec((None, 2), tf.bfloat16),
        "text": tf.TensorSpec((2,), tf.string),
    }
    assert (len(whole), len(some)) == (5, 2)
    for i, element in enumerate(whole.repeat(2).as_numpy_iterator()):
        arrays.assert_same_bits(element["kernel"], frames[i % 5]["kernel"])
        assert len(element["grows"]) == i % 5 and element["text"].tolist() == ["é".encode(), b"abc"]
    assert next(iter(some.batch(2)))["losses"].numpy().tolist() == [4, 1]


def test_nested_ragged_and_sparse_elements(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_MOST_OPEN", 2)

    def element(i):
        rows = tf.RaggedTensor.from_row_lengths(tf.range(i * 2), [i, 0, i])
        sparse = tf.sparse.from_dense(tf.eye(i))
        text = tf.strings.as_string(i) + "\0"
        return i, {
            "rows": rows,
            "sparse": sparse,
            "pair": Pair(text, tf.fill([i], True)),
            "no": None,
        }

    dataset = Dataset.range(9).map(element)
    trajstore.save_dataset(dataset, tmp_path, shard_func=lambda i, _: i * i % 5 - 1)
    assert_same(loaded := trajstore.load_dataset(tmp_path), dataset)
    assert len(loaded) == 9
    shard = trajstore.Trajectory(tmp_path / "shard_-1.tar")
    assert shard.frames == ["0", "5"] and shard[1]["1/pair/z"] == np.array(b"5\0", object)


def test_compression_empty_datasets_and_replacing(tmp_path):
    dataset, sizes = Dataset.from_tensor_slices(np.float32([[1], [2], [3]]).repeat(99_999, 1)), []
    for compression in (None, "GZIP"):
        trajstore.save_dataset(dataset, tmp_path, compression, force=True)
        assert_same(trajstore.load_dataset(tmp_path), dataset)
        sizes.append(os.path.getsize(tmp_path / "shard_0.tar"))
    assert sizes[0] > 1_200_000 > 20 * sizes[1]
    with pytest.raises(errors.ExistingFileError, match="force=True"):
        trajstore.save_dataset(dataset, tmp_path)
    trajstore.save_dataset(dataset.take(0), tmp_path, force=True)
    assert_same(trajstore.load_dataset(tmp_path), dataset.take(0))


SAVING = """
    import os, signal, sys, tensorflow as tf, trajstore
    from trajstore._frameworks.tensorflow.elements import Elements

    counter, snapshot = tf.Variable(0, dtype=tf.int64), Elements.snapshot
    def dying(*arguments):
        if counter == 37:
            trajstore.Trajectory(sys.argv[1] + "/shard_0.tar")  # waits for what is queued
            os.kill(os.getpid(), signal.SIGKILL)
        return snapshot(*arguments)
    Elements.snapshot = dying
    arguments = {"directory": sys.argv[2], "step_counter": counter, "checkpoint_interval": 10}
    dataset = tf.data.Dataset.range(60).shuffle(60)
    trajstore.save_dataset(dataset, sys.argv[1], None, lambda i: i % 3, arguments)
"""


def test_killed_half_way_and_run_again(tmp_path):
    out, checkpoints = tmp_path / "out", tmp_path / "checkpoints"
    assert (
        processes.script(SAVING, out, checkpoints, check=False, keras="tensorflow").returncode
        == -signal.SIGKILL
    )
    with pytest.raises(errors.UsageError, match="has not finished"):
        trajstore.load_dataset(out)
    early = {int(f.label): (f["value"], f.time) for f in trajstore.Trajectory(out / "shard_0.tar")}
    counter = tf.Variable(0, dtype=tf.int64)
    arguments = {"directory": checkpoints, "step_counter": counter, "checkpoint_interval": 10}

    def save(count=60):
        dataset = Dataset.range(count).shuffle(60)
        trajstore.save_dataset(dataset, out, None, lambda i: i % 3, arguments)

    save()
    with pytest.warns(errors.TrajstoreWarning, match="nothing is written"):
        save()
    with pytest.raises(errors.ExistingFileError):
        save(61)
    assert sorted(numbers(out)) == list(range(60)) and counter == 60
    shard = trajstore.Trajectory(out / "shard_0.tar")
    assert all((shard.at(n)["value"], shard.at(n).time) == early[n] for n in early if n < 31)
    assert trajstore.verify(out / "shard_0.tar").ok and len(arguments) == 3
    with pytest.raises(errors.UsageError, match="checkpoint is of another dataset"):
        trajstore.save_dataset(Dataset.range(3), tmp_path / "other", checkpoint_args=arguments)


def test_mistakes_are_clear_errors(tmp_path):
    three, kept = Dataset.range(3), {"directory": tmp_path / "checkpoints"}
    generated = Dataset.from_generator(lambda: [1], output_signature=tf.TensorSpec((), tf.int32))
    for dataset, options, message in (
        (three.repeat(), {}, "never ends"),
        ([1], {}, "expected a tf.data.Dataset"),
        (three.window(2), {}, "nested datasets"),
        (three, {"compression": "rar"}, "'GZIP'"),
        (three, {"shard_func": lambda i: 0.5}, "one integer"),
        (three, {"checkpoint_args": {"checkpoint": 1, **kept}}, "without `checkpoint`"),
        (generated, {"checkpoint_args": kept}, "iterator cannot be saved"),
    ):
        with pytest.raises(trajstore.TrajstoreError, match=message):
            trajstore.save_dataset(dataset, tmp_path / "out", **options)
    with pytest.raises(errors.MissingFileError, match="wrote nothing here"):
        trajstore.load_dataset(tmp_path)
    for name in "ab":
        trajstore.save_dataset(three, tmp_path / name, shard_func=lambda i: i)
    os.replace(tmp_path / "a/shard_1.tar", tmp_path / "b/shard_1.tar")
    with pytest.raises(errors.MissingFileError, match=r"shard_1\.tar"):
        trajstore.load_dataset(tmp_path / "a")
    with pytest.raises(errors.DamageError, match="of another dataset"):
        trajstore.load_dataset(tmp_path / "b")


def test_rows_of_a_ragged_tensor_still_batch(tmp_path):
    dataset = Dataset.from_tensor_slices(tf.ragged.constant([[1], [], [2, 3]]))
    trajstore.save_dataset(dataset, tmp_path)
    assert_same(loaded := trajstore.load_dataset(tmp_path), dataset)
    assert next(iter(loaded.batch(3))).to_list() == [[1], [], [2, 3]] and len(loaded) == 3


def test_old_dataset_stays_until_the_new_one_is_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_MOST_OPEN", 2)
    trajstore.save_dataset(Dataset.range(5), tmp_path, shard_func=lambda i: i)
    failing = Dataset.range(5).map(lambda i: i // (3 - i))
    with pytest.raises(tf.errors.InvalidArgumentError):
        trajstore.save_dataset(failing, tmp_path, force=True)
    doubled = trajstore.load_dataset(tmp_path).map(lambda i: 2 * i)
    trajstore.save_dataset(doubled, tmp_path, force=True)
    assert numbers(tmp_path) == [0, 2, 4, 6, 8]
    assert sorted(os.listdir(tmp_path)) == ["dataset.json", "shard_0.tar"]
