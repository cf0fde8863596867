"""What a release stored opens, whole, for ever."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest

import trajstore
from tests.support import arrays, golden, plain_runs, processes, spec_reader, training
from trajstore._formats.codec import native
from trajstore._formats.packed.frames.reader import PackedFrame

GOLDEN = processes.ROOT / "tests" / "golden" / "format-1.tar"
TRUTH = dict(np.load(GOLDEN.with_suffix(".npz")))


def test_every_value_of_every_codec():
    found, met = {}, set()
    for group in spec_reader.read(GOLDEN, met):
        for frame in trajstore.Trajectory(GOLDEN, group=group):
            found |= {f"{group}/{frame.label}/{name}": array for name, array in frame.items()}
    assert {("codec", number) for number in range(5)} <= met
    assert found["lossless/4/text"].tolist() == ["é"]
    for name in TRUTH.keys() - {"predicted"}:
        assert found[name].tobytes() == TRUTH[name].tobytes()
    assert trajstore.verify(GOLDEN).ok


@pytest.mark.full  # its config needs a newer Keras than Python 3.10 gets
def test_model_state_and_records(keras):
    with trajstore.Trajectory(GOLDEN) as run:
        assert (run.frames, run.attachments["notes"]) == (["0", "4", "8"], b"mine")
        model = run.load("good", state=True)
    np.testing.assert_allclose(model(training.X), TRUTH["predicted"], atol=1e-6)
    assert int(model.optimizer.iterations) == 8


def test_appending_goes_on(path):
    shutil.copyfile(GOLDEN, path)
    (frame,) = arrays.write(path, arrays.drifting(1, shapes={"w": (1100,)}), "a", group="lossless")
    arrays.assert_same_frame(trajstore.Trajectory(path, group="lossless")["5"], frame)


def test_stored_measures():
    run = trajstore.Trajectory(GOLDEN.with_name("format-1-measured.tar"))
    values = run.series("w").astype("f8")
    with mock.patch.object(PackedFrame, "read", side_effect=AssertionError):
        stats = run[1:].stats()
    np.testing.assert_allclose(stats["std"][:, 0], values[1:].std(1))
    np.testing.assert_allclose(stats["update"][1, 0], np.linalg.norm(values[2] - values[1]))
    assert np.isfinite(stats["norm"]).all()


def test_saved_dataset():
    dataset = trajstore.load_dataset(GOLDEN.with_name("dataset-1"))
    found = [(int(number), rest["rows"].to_list()) for number, rest in dataset]
    assert found == [(i, [list(range(i)), [0]]) for i in range(3)]


FEATURES = GOLDEN.with_name("features-1")
KNOWN = json.loads((FEATURES / "truth.json").read_text())


@pytest.mark.parametrize("name", golden.ARCHIVES)
def test_branches_tags_records_and_fields(name):
    assert golden.contents(FEATURES / name) == KNOWN[name]
    assert trajstore.verify(FEATURES / name).ok


@pytest.mark.parametrize("folder", [FEATURES, GOLDEN.with_name("format-2")], ids=["1", "2"])
def test_interrupted_fit_resumes_from_its_state_file(tmp_path, keras, folder):
    path, model = shutil.copytree(folder, tmp_path / "copy") / "resume.tar", training.small_model
    *_, last = seen = training.fit(model(keras), trajstore.Logger(path, resume=True), epochs=5)
    assert len(seen) == 2
    for found, expected in zip(last, KNOWN["unbroken"], strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_fit_goes_on_in_its_epoch_with_its_callbacks(tmp_path, keras):
    folder = shutil.copytree(GOLDEN.with_name("fit-2"), tmp_path / "copy")
    histories, trained = golden.two_fits(keras, folder / "run.tar")
    truth = json.loads((folder / "truth.json").read_text())
    assert trained == 7
    for found, expected in zip(histories, truth, strict=True):
        assert found == {name: pytest.approx(column, 1e-5) for name, column in expected.items()}


@pytest.mark.full
def test_pytorch_optimizer_goes_on():
    parts = trajstore.Trajectory(FEATURES / "torch.tar").restore(golden.torch_parts())
    golden.torch_step(parts)
    for name in ("0.weight", "1.weight", "1.num_batches_tracked"):
        found = parts["model"].state_dict()[name]
        np.testing.assert_allclose(found, KNOWN["torch"][name], atol=1e-4)


@pytest.mark.parametrize("with_kernel", [True, False])
@pytest.mark.parametrize(
    ("name", "methods"),
    [("format-2/codec-5.tar", (0, 1, 2, 4, 5, 6, 8)), ("sparse-3/run.tar", (9, 17, 21))],
)
def test_codec_5(monkeypatch, with_kernel, name, methods):
    path, met = GOLDEN.parent / name, set()
    truth = json.loads(path.with_suffix(".json").read_text())
    if not with_kernel:
        monkeypatch.setattr(native, "kernel", None)
    found = {}
    for group, frames in spec_reader.read(path, met).items():
        for frame, (*_, specified) in zip(
            trajstore.Trajectory(path, group=group), frames, strict=True
        ):
            found[f"{group}/{frame.label}"] = golden.bits(frame.values())
            assert golden.bits(specified.values()) == golden.bits(frame.values())
    assert found == truth
    assert {("modelled", method) for method in methods} <= met


def test_format_2_with_its_parity_and_trees(path):
    folder = GOLDEN.with_name("format-2")
    assert golden.contents(folder / "groups.tar", "g3") == json.loads(
        (folder / "truth.json").read_text()
    )
    for name in ("resume.tar", "history.tar"):
        assert golden.contents(folder / name) == KNOWN[name]
    path.write_bytes(bytes(4096) + (folder / "history.tar").read_bytes()[4096:])
    with pytest.warns(match="mended"):
        assert golden.contents(path) == KNOWN["history.tar"]


def test_format_3_with_runs_that_were_set_aside(tmp_path):
    folder = shutil.copytree(GOLDEN.with_name("format-3"), tmp_path / "copy")
    path = folder / "runs.tar"
    assert golden.contents(path) == json.loads((folder / "truth.json").read_text())
    groups = trajstore.groups(path)
    assert {name: len(frames) for name, frames in spec_reader.read(path).items()} == {
        name: group.frames for name, group in groups.items()
    }
    assert len(groups) == 3 and groups[None].metadata == {"seed": 0}
    for name in groups.keys() - {None}:
        seed = groups[name].metadata["seed"]
        weights, trained = plain_runs.train(path, 3, plain_runs.parts(seed, 20), group=name)
        assert trained == [2]
        np.testing.assert_array_equal(weights, plain_runs.unbroken(3, plain_runs.parts(seed, 20)))


LOOPS = GOLDEN.with_name("loops-2")
OF_LOOPS = json.loads((LOOPS / "truth.json").read_text())


@pytest.mark.parametrize("name", golden.LOOPS)
def test_parts_segments_results_and_imported_files(name):
    assert golden.contents(LOOPS / name) == OF_LOOPS[name]
    assert trajstore.verify(LOOPS / name).ok


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:.*random state")
@pytest.mark.parametrize("name", ["alone.tar", "sharded.tar"])
def test_a_loop_goes_on_from_its_state_file(tmp_path, name):
    path = shutil.copytree(LOOPS, tmp_path / "copy") / name
    assert golden.loop(path, 4) == pytest.approx(OF_LOOPS["losses"][2:], 1e-5)


@pytest.mark.full
def test_an_imported_folder_comes_back(tmp_path):
    frame = trajstore.Trajectory(LOOPS / "imported.tar")[-1]
    trajstore.export(frame, tmp_path / "out", format="transformers")
    assert sorted(one.name for one in (tmp_path / "out").iterdir()) == OF_LOOPS["files"]


def test_archive_that_stands_on_a_base(tmp_path):
    import safetensors.numpy

    folder = shutil.copytree(GOLDEN.with_name("base-3"), tmp_path / "copy")
    path, base = folder / "run.tar", safetensors.numpy.load_file(folder / "base.safetensors")
    assert golden.contents(path, "a") == json.loads((folder / "truth.json").read_text())
    for group, frames in spec_reader.read(path, base=base).items():
        with trajstore.Trajectory(path, group=group) as run:
            specified = [golden.bits(arrays.values()) for _, _, arrays in frames]
            assert specified == [golden.bits(frame.values()) for frame in run]


@pytest.mark.parametrize("name", ["run.tar", "one-file.tar"])
def test_archives_with_faded_and_dropped_frames(tmp_path, name):
    folder = shutil.copytree(GOLDEN.with_name("quota-3"), tmp_path / "copy")
    path, truth = folder / name, json.loads((folder / "truth.json").read_text())
    assert golden.contents(path) == truth[name] and trajstore.verify(path).ok
    specified = [golden.bits(arrays.values()) for _, _, arrays in spec_reader.read(path)[None]]
    with trajstore.Trajectory(path) as run:
        assert specified == [golden.bits(frame.values()) for frame in run]
        assert len(run) < len(run.logs["val_loss"]) == 60 and not all(one.exact for one in run)
    with trajstore.Trajectory(path, "a", keep=trajstore.Keep(last=1)) as run:
        run.append(dict(run[-1]))
        assert run[-1].label == "60"


def test_metrics_between_frames():
    with trajstore.Trajectory(path := GOLDEN.with_name("logs-3.tar")) as run:
        assert run.frames == ["0", "4", "8", "10"] and trajstore.verify(path).ok
        assert run.logs["loss"][1:].tolist() == [0, 1, 2, 3, 4.5, 5.5, 6.5, 7.5, 8.5, 9.5]
        assert run.logs["epoch"][1:].tolist() == list(range(10)) and "odd" in run.logs
