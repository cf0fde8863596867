import numpy as np
import pytest

import trajstore
from tests.support import arrays, training
from trajstore.errors import TrajstoreWarning, UsageError


@pytest.mark.parametrize("decay", [None, 0.8, 0])
def test_average_agrees_with_numpy(path, decay):
    frames = arrays.write(path, arrays.drifting(12))
    weights = None if decay is None else decay ** np.arange(9)[::-1]
    with trajstore.Trajectory(path) as run:
        found = run.average(slice(3, None), decay=decay)
        assert run.diff(found, run[3:].average(decay=decay)).changed == 0
    for name in frames[0]:
        stacked = np.stack([frame[name] for frame in frames[3:]]).astype("f8")
        np.testing.assert_allclose(found[name], np.average(stacked, 0, weights), 1e-7)
        assert found[name].dtype == "f4"


def test_sums_are_wide_and_only_floats_are_averaged(path):
    third = np.float64(1) / 3
    with trajstore.Trajectory(path, "w") as run:
        for i, value in enumerate((3e8, 3, -3e8)):
            frame = {"w": np.float32(value), "half": np.float16(6e4), "n": i, "same": third}
            run.append(frame, extras={"losses": [i]})
        found = run.average()
    assert (found["w"], found["half"], found["n"], found["same"]) == (1, 6e4, 2, third)
    assert not found.extras and found.metadata["averaged"] == 3


def test_average_loads_exports_and_diffs_like_a_frame(path, keras, tmp_path):
    seen = training.fit(training.small_model(keras), trajstore.Logger(path, state="all"))
    with trajstore.Trajectory(path) as run:
        found = run.average(["2", "3"])
        model = run.load(found)
        trajstore.export(found, tmp_path / "mean.keras")
        assert np.isclose(run.diff(found, "3").l2, run.diff("2", "3").l2 / 2, 1e-4)
    assert not found.state and model.evaluate(training.X, training.Y, verbose=0) > 0
    for one in (model, keras.saving.load_model(tmp_path / "mean.keras")):
        for mean, a, b in zip(one.get_weights(), *seen[1:], strict=True):
            np.testing.assert_allclose(mean, (a + b) / 2, 1e-6)


def test_runs_with_other_layer_numbers_average_together(tmp_path, keras):
    models = [training.small_model(keras) for _ in "ab"]
    for name, model in zip("ab", models, strict=True):
        arrays.write(tmp_path / name, [model])
    a, b = (trajstore.Trajectory(tmp_path / name) for name in "ab")
    mean = (models[0].get_weights()[0] + models[1].get_weights()[0]) / 2
    np.testing.assert_allclose(a.get_weights(a.average([a[0], b[0]]))[0], mean, 1e-6)


def test_average_of_inexact_frames_says_so(path):
    frames = arrays.write(path, arrays.drifting(4, shapes={"w": (9000,)}), tolerance=0.01)
    found = trajstore.Trajectory(path).average()
    error = np.abs(found["w"] - np.mean([frame["w"] for frame in frames], 0)).max()
    assert not found.exact and 0 < error <= found.bounds["w"] + 1e-6


def test_what_cannot_be_averaged_is_named(path):
    frames = [{"w": [1.0]}, {"w": [np.nan]}, {"w": [1.0, 2]}, {"v": [1.0]}]
    arrays.write(path, [{k: np.array(v) for k, v in frame.items()} for frame in frames])
    run = trajstore.Trajectory(path)
    with pytest.warns(TrajstoreWarning, match="frame '1' has NaN or infinity in 'w'"):
        run.average([0, 1])
    for options, message in (
        ({"frames": [0, 2]}, r"frame '0': expected 'w' to be float64 \(2,\)"),
        ({"frames": [0, 3]}, "do not both have 'v', 'w'"),
        ({"frames": []}, "no frames to average"),
        ({"decay": 2}, "from 0 to 1"),
    ):
        with pytest.raises(UsageError, match=message):
            run.average(**options)


def test_bisect_finds_every_boundary_in_few_reads(path):
    arrays.write(path, [{"n": i} for i in range(70)])
    run, asked = trajstore.Trajectory(path), []
    for first in range(71):
        asked.clear()
        found = run.bisect(lambda frame, first=first: asked.append(1) or frame["n"] >= first)
        assert found == (run[first] if first < 70 else None) and len(asked) <= 7
    assert run[::10].bisect(lambda frame: frame["n"] > 11).label == "20"
    assert run[:0].bisect(bool) is None
