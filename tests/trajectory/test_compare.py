"""Several runs: listing, comparing, annotating, averaging and drawing them."""

import copy
import csv
import io
import json
import pickle

import numpy as np
import pytest
import yaml
from matplotlib.figure import Figure

import trajstore
from tests.support import arrays, training
from trajstore import errors
from trajstore._cli import main

LOSSES = {"a": [3, 1, 2], "b": [3, 2, 0.5, 0.5], "c": [np.nan, np.nan]}
SETTINGS = {
    "a": {"lr": 0.1, "net": {"width": 8, "act": "relu"}, "on": True, "same": 1},
    "b": {"lr": 0.01, "net": {"width": 16, "act": "relu"}, "on": 1, "same": 1.0},
    "c": {"lr": 0.1, "net": {"width": 8, "act": "relu"}, "on": True, "same": 1, "run": "=1+1"},
}
FRAMES = {name: arrays.drifting(len(own), seed) for seed, (name, own) in enumerate(LOSSES.items())}


@pytest.fixture
def sweep(path):
    for name, losses in LOSSES.items():
        with trajstore.Trajectory(path, "a", name) as run:
            run.update_metadata(SETTINGS[name], group=True)
            for frame, loss in zip(FRAMES[name], losses, strict=True):
                run.append(frame, metrics={"loss": 9, "val_loss": loss, "odd": len(run)})
    return path


def opened(path, names="ab"):
    return [trajstore.Trajectory(path, group=name) for name in names]


def flat(frame):
    return np.concatenate([one.ravel() for one in frame.values()]).astype("f8")


def drawn(plot, *arguments, **options):
    ax = plot(*arguments, ax=Figure().subplots(), **options)
    ax.figure.savefig(io.BytesIO())
    return ax


def test_groups_are_listed_with_their_own_metadata(sweep):
    found = trajstore.groups(sweep)
    assert {name: (one.frames, one.metadata) for name, one in found.items()} == {
        name: (len(LOSSES[name]), SETTINGS[name]) for name in LOSSES
    }


def test_the_table_has_what_differs_and_the_best_of_each(sweep):
    table = trajstore.compare(sweep)
    assert (table.metric, table.differing) == ("val_loss", ["lr", "net.width", "on", "run"])
    rows = [(one.name, one.best, one.frame, one.frames) for one in table]
    assert rows == [("a", 1, "1", 3), ("b", 0.5, "2", 4), ("c", None, None, 2)]
    assert [one.name for one in table.ranked()] == ["b", "a", "c"]
    frame = table.to_pandas()
    assert list(frame)[:6] == ["run", "lr", "net.width", "on", "metadata/run", "val_loss"]
    assert frame["net.width"].tolist() == [8, 16, 8]
    assert [one.best for one in trajstore.compare(sweep, "odd", mode="max")] == [2, 3, 1]
    with pytest.raises(errors.UsageError, match="low or high"):
        trajstore.compare(sweep, "odd")
    with pytest.raises(errors.NotFoundError, match="Did you mean 'val_loss'"):
        trajstore.compare(sweep, "val_los")


def test_a_run_never_gets_what_another_was_logged_with(path):
    with trajstore.Trajectory(path, "w", "plain") as run:
        run.update_metadata({"lr": 1, "data": "v1"})
        run.append({"w": np.ones(2)})
    for group, own in (("first", {"lr": 1}), ("second", {"lr": 2, "dropout": 0.5})):
        with trajstore.Recorder(path, {"w": np.ones(2)}, group=group, metadata=own):
            pass
    with trajstore.Trajectory(path, "w", "second") as run:
        run.update_metadata({"data": "v2"})
        run.append({"w": np.ones(2)})
        assert run.metadata == {"lr": 1, "data": "v2"}
    trajstore.convert(path, other := path.with_name("copy.tar"))
    for one in (path, other):
        assert [row.hyperparameters for row in trajstore.compare(one)] == [
            {"lr": 1, "data": "v2"}
        ] * 3


def test_a_groups_size_is_its_own(path):
    for name, size in (("small", 20_000), ("gone", 900_000), ("large", 200_000)):
        arrays.write(path, arrays.drifting(2, shapes={"w": (size,)}), "a", group=name)
    arrays.write(path, [], "w", group="gone")
    sizes = {one.name: one.bytes for one in trajstore.compare(path)}
    alone = path.with_name("alone.tar")
    arrays.write(alone, arrays.drifting(2, shapes={"w": (200_000,)}))
    assert trajstore.compare(alone)[0].bytes == alone.stat().st_size
    assert sizes["large"] == pytest.approx(alone.stat().st_size, 0.03)
    assert sizes["gone"] == 0 and sizes["small"] == pytest.approx(sizes["large"] / 10, 0.1)


def test_runs_are_archives_patterns_groups_and_open_ones(sweep, tmp_path):
    for name in ("x/run10.tar", "x/run2.tar", "y/run[2].tar"):
        with trajstore.Recorder(tmp_path / name, {"w": np.ones(2)}):  # which leaves a state file
            pass

    def names(runs):
        return [one.name for one in trajstore.compare(runs)]

    assert names(tmp_path / "x/run*") == ["run2.tar", "run10.tar"]
    assert names(sorted((tmp_path / "x").iterdir())) == ["run10.tar", "run2.tar"]
    assert names([f"{sweep}::[ab]", f"{sweep}::a", tmp_path / "y/run[2].tar"]) == [
        *("run.tar::a", "run.tar::b", "y/run[2].tar")
    ]
    (run,) = opened(sweep, "b")
    assert [(one.name, one.best) for one in trajstore.compare([run[:2], run[2:]])] == [
        *(("b", 2), ("b (2)", 0.5))
    ]
    assert names({"mine": run, "all": sweep}) == ["mine", "all::a", "all::b", "all::c"]
    for runs, words in (
        ([], "no runs"),
        (run[0], "open runs"),
        (tmp_path / "z*", "fits"),
        (f"{sweep}::z", "Groups: 'a'"),
    ):
        with pytest.raises(trajstore.TrajstoreError, match=words):
            trajstore.compare(runs)


def test_the_command(sweep, capsys):
    def output(*options):
        assert main(["compare", str(sweep), *options]) == 0
        return capsys.readouterr().out

    assert output("--sort").splitlines()[2].split()[:6] == ["b", "0.01", "16", "1", "0.5", "2"]
    rows = list(csv.DictReader(io.StringIO(output("--csv", "--metric", "max:odd"))))
    assert [(one["odd"], one["metadata/run"]) for one in rows] == [
        ("2.0", ""),
        ("3.0", ""),
        ("1.0", "'=1+1"),
    ]
    assert json.loads(output("--json"))["runs"][1]["hyperparameters"]["lr"] == 0.01
    assert main(["compare", str(sweep), "--metric", "odd"]) == 2
    assert "--metric min:odd" in capsys.readouterr().err


def test_results_are_added_afterwards_and_survive_a_copy(sweep, tmp_path):
    with trajstore.Trajectory(sweep, "a", "a") as run:
        run.annotate("0", {"test_accuracy": 0.9, "val_loss": 0}, {"split": "test"})
    trajstore.convert(sweep, tmp_path / "copy.tar")
    trajstore.recover(sweep, tmp_path / "saved.tar")
    for name in ("run.tar", "copy.tar", "saved.tar"):
        frame = trajstore.Trajectory(tmp_path / name, group="a").best("val_loss")
        assert (frame.label, frame.metadata) == ("0", {"split": "test"})
        assert [one.best for one in trajstore.compare(tmp_path / name, "test_accuracy")] == [
            0.9,
            None,
            None,
        ]


def test_changing_a_copy_warns_and_it_is_a_dict_otherwise(sweep):
    (run,) = opened(sweep, "a")
    with pytest.warns(errors.TrajstoreWarning, match="run.annotate") as said:
        run[0].metrics["test"] = 1
    assert said[0].filename == __file__
    for own in (run[0].metrics, run[0].metadata, run.metadata, run.group_metadata):
        for other in (pickle.loads(pickle.dumps(own)), copy.deepcopy(own), own | {}, own.copy()):
            assert type(other) is dict and other == own
        assert yaml.safe_load(yaml.safe_dump(own)) == own
        with pytest.warns(errors.TrajstoreWarning, match="not stored"):
            own.update(test=1)
    with pytest.raises(AttributeError, match="annotate"):
        run[0].metrics = {}


def test_weighted_means_and_lines_across_runs(sweep):
    a, b = opened(sweep)
    x, y = flat(a[-1]), flat(b[-1])
    np.testing.assert_allclose(
        flat(a.average([a[-1], b[-1]], weights=[1, 3])), x / 4 + 3 * y / 4, 0, 1e-6
    )
    for t in (0.3, -0.5, 2):
        np.testing.assert_allclose(
            flat(trajstore.interpolate(a[-1], b[-1], t)), x + t * (y - x), 0, 1e-6
        )
    for weights in ([1], [1, -1], [1, np.nan], "12", {0: 1, 1: 2}):
        with pytest.raises(errors.UsageError, match="weights"):
            a.average([a[-1], b[-1]], weights=weights)
    with pytest.raises(errors.UsageError, match="`t` is a number"):
        trajstore.interpolate(a[0], a[1], np.nan)


def test_the_ends_of_a_line_are_the_frames_themselves(path):
    ends = [
        {"w": np.float32([1, x]), "n": np.int64(n), "bn.running_var": np.float32([n])}
        for x, n in ((2, 1), (np.nan, 3))
    ]
    arrays.write(path, ends)
    a, b = trajstore.Trajectory(path)
    arrays.assert_same_frame(trajstore.interpolate(a, b, 0), ends[0])
    assert trajstore.interpolate(b, a, 1)["n"] == 1
    with pytest.warns(errors.TrajstoreWarning) as said:
        trajstore.interpolate(a, b, -1)
    assert ["NaN" in str(said[0].message), "negative variance" in str(said[1].message)] == [
        True
    ] * 2


def test_runs_share_one_plane(sweep):
    found = trajstore.pca(sweep)
    matrix = np.stack([flat(one) for frames in FRAMES.values() for one in frames])
    left, singular, _ = np.linalg.svd(matrix - matrix.mean(0), full_matrices=False)
    np.testing.assert_allclose(np.abs(found.coordinates), np.abs(left * singular)[:, :2], 1e-6)
    assert found.to_pandas()["run"].tolist() == list("aaabbbbcc")
    arrays.write(sweep, [{"kernel": np.ones(3)}], "a", group="d")
    with pytest.raises(errors.UsageError, match=r"group 'd'.*runs of one architecture"):
        trajstore.pca(sweep)


def test_a_short_run_beside_a_long_one_is_not_lost(path):
    arrays.write(path, arrays.drifting(400, shapes={"w": (50,)}), "a", group="long")
    arrays.write(
        path, [{"w": np.eye(50, dtype="f4")[i] * 99} for i in range(3)], "a", group="short"
    )
    short = trajstore.pca(path, 3).coordinates[-3:]
    assert np.linalg.norm(short[0] - short[1]) == pytest.approx(99 * 2**0.5, 1e-3)


def test_folds_whose_layers_keras_numbered_differently(path, keras):
    for fold in range(2):
        logger = trajstore.Logger(path, group=f"fold{fold}", metadata={"fold": fold})
        model = keras.Sequential(
            [keras.Input(training.X.shape[1:]), keras.layers.Dense(3), keras.layers.Dense(1)]
        )
        model.compile("sgd", "mse")
        training.fit(model, logger, epochs=2)
    a, b = opened(path, ["fold0", "fold1"])
    assert a[0].keys().isdisjoint(b[0]) and trajstore.compare(path).differing == ["fold"]
    middle = a.load(trajstore.interpolate(a[-1], b[-1], 0.5)).get_weights()
    np.testing.assert_allclose(middle[0], (a.get_weights()[0] + b.get_weights()[0]) / 2, 1e-5)
    assert list(trajstore.interpolate(a[-1], b[-1], 1)) == list(a[-1])
    points = trajstore.pca(path, 5).coordinates
    assert np.linalg.norm(points[0] - points[-1]) == pytest.approx(
        trajstore.diff(a[0], b[-1]).l2, 1e-6
    )
    assert drawn(trajstore.plot.landscape, path, lambda frame: flat(frame).sum(), points=2).lines


def test_plots_label_each_run(sweep):
    ax = drawn(trajstore.plot.metrics, f"{sweep}::[ab]", "val_loss")
    assert {one.get_label(): one.get_ydata().tolist() for one in ax.lines} == {
        n: LOSSES[n] for n in "ab"
    }
    ax = drawn(trajstore.plot.pca, dict(zip(("_x", "$y"), opened(sweep), strict=True)))
    assert [one.get_text().strip() for one in ax.get_legend().texts] == ["_x", r"\$y"]
    np.testing.assert_equal(ax.lines[1].get_xydata(), trajstore.pca(opened(sweep)).coordinates[3:])


def test_a_score_along_a_line(sweep):
    a, b = (run[-1] for run in opened(sweep))
    ax = drawn(
        trajstore.plot.interpolation, a, b, lambda frame: trajstore.diff(a, frame).l2, points=5
    )
    np.testing.assert_allclose(
        ax.lines[0].get_ydata(), np.linspace(0, trajstore.diff(a, b).l2, 5), 1e-5
    )
    assert ax.get_xlabel() == "from a, frame 2 (0) to b, frame 3 (1)"
    with pytest.raises(TypeError, match="to return a number"):
        drawn(trajstore.plot.interpolation, a, b, lambda frame: [1, 2])


def test_the_landscape_is_of_the_plane_that_the_path_lies_in(path):
    rng = np.random.default_rng(0)
    origin, axes = rng.normal(size=20), rng.normal(size=(2, 20))
    arrays.write(path, [{"w": origin + [t, t * t / 9] @ axes, "n": t} for t in range(8)])
    run, seen = trajstore.Trajectory(path), []
    ax = drawn(
        trajstore.plot.landscape, run, lambda frame: seen.append(frame) or 1 + len(seen), points=3
    )
    places = run.pca().coordinates
    np.testing.assert_equal(ax.lines[0].get_xydata(), places)
    assert len(seen) == 9
    for frame in seen:  # distances in the picture are those between the weights
        at = np.array([frame.metadata["x"], frame.metadata["y"]])
        expected = np.linalg.norm(run.series("w") - frame["w"], axis=1)
        np.testing.assert_allclose(np.linalg.norm(places - at, axis=1), expected, 1e-6)
    with pytest.raises(errors.UsageError, match="three finite frames"):
        drawn(trajstore.plot.landscape, run[:2], len)
