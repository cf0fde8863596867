import shutil
import tracemalloc
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import trajstore
from tests.support import arrays, processes, training
from trajstore._base import moments
from trajstore._cli import main
from trajstore._formats.packed.frames.reader import PackedFrame
from trajstore.errors import NotFoundError

STORED = ("norm", "mean", "std", "min", "max", "zeros", "non_finite", "update", "update_ratio")


def expected(frames, name):
    values = np.stack([frame[name] for frame in frames]).astype("f8").reshape(len(frames), -1)
    norm, update = np.linalg.norm(values, axis=1), np.linalg.norm(np.diff(values, axis=0), axis=1)
    with np.errstate(all="ignore"):
        ratio = np.where(update == 0, 0, update / norm[:-1])
    return {
        "norm": norm,
        **{figure: getattr(values, figure)(1) for figure in ("mean", "std", "min", "max")},
        "zeros": (values == 0).mean(1),
        "non_finite": np.zeros(len(frames)),
        "update": [np.nan, *update],
        "update_ratio": [np.nan, *ratio],
        "distance": np.linalg.norm(values - values[0], axis=1),
    }


def assert_agrees_with_numpy(view):
    stats, frames = view.stats(), [dict(frame.items()) for frame in view]
    assert stats.frames == view.frames and stats.names
    for column, name in enumerate(stats.names):
        for figure, values in expected(frames, name).items():
            found = stats[figure][:, column]
            np.testing.assert_allclose(found, values, 1e-11, 1e-15, err_msg=f"{name} {figure}")


def mixed(count):
    frames = arrays.drifting(count, shapes={"big": (400, 500), "bias": (30,)})
    still = np.arange(999, dtype="f4")
    return [
        frame
        | {"still": still, "sparse": np.maximum(frame["big"][:9], 0), "step": np.int64(i // 2)}
        | {"short": frame["big"][:40].astype(ml_dtypes.bfloat16), "flags": frame["bias"] > 0}
        for i, frame in enumerate(frames)
    ]


@pytest.mark.filterwarnings("ignore:.*largely rounding")
@pytest.mark.parametrize("tolerance", [None, 1e-3])
def test_figures_agree_with_numpy_in_any_view(path, tolerance):
    frames = mixed(9)
    arrays.write(path, frames[:6], tolerance=tolerance, keyframe_interval=4)
    arrays.write(path, frames[6:], "a", tolerance=tolerance, keyframe_interval=2)
    with trajstore.Trajectory(path) as run:
        for view in (run, run[3:], run[::4], run[::-3], run[[5, 5, 2]]):
            assert_agrees_with_numpy(view)


def test_stored_figures_need_no_decoding(path):
    arrays.write(path, mixed(7), keyframe_interval=3)
    with mock.patch.object(PackedFrame, "read", side_effect=AssertionError):
        stats = trajstore.Trajectory(path)[2:].stats()
    assert np.isfinite(stats["update"][1:]).all() and np.isfinite(stats["norm"]).all()


@pytest.mark.parametrize("name", ["legacy/dense.zip", "legacy/dense.sqlite"])
def test_old_archives_are_measured_from_their_values(name):
    assert_agrees_with_numpy(trajstore.Trajectory(processes.ROOT / "tests" / name))


def test_archive_without_stored_figures_can_grow(path):
    shutil.copy(processes.ROOT / "tests/golden/format-1.tar", path)
    group = next(iter(trajstore.Trajectory(path).groups))
    with trajstore.Trajectory(path, "a", group) as run:
        last = run[-1]
        floats = [name for name in last if last[name].dtype == "f4" and last[name].size > 1]
        run.append({name: last[name] * 2 for name in floats}, "doubled")
        ratios = run.stats(floats)["update_ratio"][-1]
    assert np.isclose(ratios, 1).any() and np.allclose(ratios[np.isfinite(ratios)], 1)


def test_superseded_and_amended_frames_give_their_new_values(path, keras):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(900), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    stop = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda e, _: setattr(model, "stop_training", e == 2)
    )
    model.fit(
        training.X,
        training.Y,
        epochs=9,
        verbose=0,
        callbacks=[trajstore.Logger(path, tolerance=0.01), stop],
    )
    with trajstore.Trajectory(path, "a") as run:
        assert run[-1].exact and not run[-2].exact
        run.save_weights(model, "1")
        run.append(model, "more")
        assert_agrees_with_numpy(run)


def test_non_finite_values_are_counted_and_left_out(path):
    rows = ([3, 4, -np.inf], [0, 4, -np.inf], [np.nan, 4, -np.inf], [np.nan] * 3)
    arrays.write(path, [{"w": np.array(row, "f4")} for row in rows])
    found = {name: table[:, 0] for name, table in trajstore.Trajectory(path).stats().items()}
    np.testing.assert_allclose(found["norm"], [5, 4, 4, np.nan])
    np.testing.assert_equal(found["non_finite"], [1, 1, 2, 3])
    np.testing.assert_equal(found["update"], [np.nan, 3, np.nan, np.nan])
    np.testing.assert_equal(found["distance"], [0, 3, np.nan, np.nan])


@settings(max_examples=60)
@given(npst.arrays("f8", st.integers(1, 40), elements=st.floats(-1, 1)), st.integers(-250, 307))
def test_pieces_merge_at_any_magnitude(values, power):
    values[np.abs(values) < 1e-9] = 0
    with mock.patch.object(moments, "_PIECE", 7):
        found = moments.measure(values * 10.0**power, values * 0)
    scaled = np.array([found.mean, found.std, found.update]) / 10.0**power
    np.testing.assert_allclose(
        scaled, [values.mean(), values.std(), np.linalg.norm(values)], 1e-9, 1e-13
    )


def test_tensors_that_come_go_or_are_odd(path):
    odd = {"text": np.array(["a"]), "none": np.zeros((0, 3)), "z": np.array([3 + 4j])}
    frames = [{"a": [1.0], **odd}, {"a": [2.0], "b": [3.0]}, {"a": [2.0, 0], "b": [5.0]}]
    arrays.write(path, [{k: np.asarray(v) for k, v in frame.items()} for frame in frames])
    with trajstore.Trajectory(path) as run:
        stats = run.stats()
        with pytest.raises(NotFoundError, match=r"run\.tar has no tensor 'c\*'"):
            run.stats("c*")
        assert run.stats("b").names == ["b"] and run[:0].stats().to_pandas().empty
    assert stats.names == ["a", "none", "z", "b"]
    np.testing.assert_allclose(stats["norm"][0], [1, 0, 5, np.nan])
    np.testing.assert_equal(stats["update"][:, 0], [np.nan, 1, np.nan])
    table = stats.to_pandas()  # after closing, and with the distances
    assert table[table.tensor == "b"][["frame", "distance"]].values.tolist() == [["1", 0], ["2", 2]]
    with pytest.raises(NotFoundError, match="Did you mean 'norm'"):
        stats["norms"]


@pytest.mark.parametrize(
    "ask", [lambda r: r.stats()["distance"], lambda r: r.average(), lambda r: r.doctor()]
)
def test_memory_does_not_grow_with_the_frame_count(path, ask):
    arrays.write(path, arrays.drifting(32, shapes={"w": (250_000,)}))

    def peak(count):
        tracemalloc.start()
        ask(trajstore.Trajectory(path)[:count])
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(32) < peak(8) + 1_000_000  # one frame


def test_updates_below_the_tolerance_are_marked(path, capsys):
    start, direction = np.random.default_rng(0).normal(size=(2, 64, 64)).astype("f4")
    frames = [{"w": start + np.float32(2e-4 * at) * direction} for at in range(31)]
    arrays.write(path, frames, tolerance=1e-3)
    with trajstore.Trajectory(path) as run:
        with pytest.warns(trajstore.errors.TrajstoreWarning, match="30 updates may be largely"):
            run.stats()
        true = np.linalg.norm(30 * 2e-4 * direction)
        assert run[::30].stats()["update"][1, 0] == pytest.approx(true, rel=0.05)
    assert main(["stats", f"{path}@7"]) == 0 and capsys.readouterr().out.count("~") == 3


def test_frames_sort_in_the_order_of_training_in_pandas(path):
    with trajstore.Trajectory(path, "w") as run:
        for step in range(12):
            run.append({"w": np.full(1, 1.0 + step)}, step=step, metrics={"step": 2, "loss": step})
        curve = run.stats().to_pandas(["norm"]).pivot(index="frame", columns="tensor")["norm"]
        assert curve["w"].tolist() == list(range(1, 13))
        table = run.to_pandas().sort_values("label", ascending=False)
        assert list(table) == ["label", "epoch", "step", "time", "fit", "metrics/step", "loss"]
        assert table["loss"].tolist() == table["step"].tolist() == list(range(11, -1, -1))
        assert table["time"][3].timestamp() == pytest.approx(run[3].time, abs=1e-3)
        assert run[4:6].to_pandas().index.tolist() == [4, 5] and run[:0].to_pandas().empty
