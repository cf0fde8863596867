import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trajstore
from tests.support import arrays, spec_reader
from tests.support.training import fit
from trajstore._cli import main
from trajstore.errors import UsageError

pytestmark = pytest.mark.usefixtures("each_codec")
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


def assert_within(frame, truth, tolerance):
    for name, given_values in truth.items():
        found, expected = frame[name].astype("f8"), given_values.astype("f8")
        assert frame[name].dtype == given_values.dtype
        error, rms = np.abs(found - expected).max(), np.sqrt(np.mean(expected**2))
        assert error <= frame.bounds[name] <= tolerance * rms
    assert frame.exact == (frame.tolerance == 0) == (not any(frame.bounds.values()))


@pytest.mark.parametrize("dtype", FLOATS)
@settings(max_examples=25)
@given(
    seed=st.integers(0, 2**32),
    tolerance=st.sampled_from([1e-9, 1e-6, 1e-4, 1e-3, 1e-2, 0.5]),
    scales=st.lists(st.sampled_from([1, 1, 1.001, 1000, 0.001]), min_size=1, max_size=7),
    spike=st.sampled_from([1, 1000]),
)
def test_every_element_keeps_the_bound(tmp_path_factory, dtype, seed, tolerance, scales, spike):
    path, frames = tmp_path_factory.getbasetemp() / "bounded.tar", []
    for frame, scale in zip(arrays.drifting(7, seed, {"w": (3000,)}), scales, strict=False):
        values = frame["w"].astype("f8") * scale / 100
        values[seed % 3000] *= spike
        frames.append({"w": values.astype(dtype)})
    arrays.write(path, frames, tolerance=tolerance)
    with trajstore.Trajectory(path) as run:
        for frame, truth, other in zip(run, frames, spec_reader.read(path)[None], strict=True):
            assert_within(frame, truth, tolerance)
            arrays.assert_same_bits(other[2]["weight", "w"], frame["w"])


def test_no_drift_along_a_long_chain_and_far_fewer_bytes(path):
    frames = arrays.drifting(300, shapes={"w": (20_000,)})
    arrays.write(path, frames[:150], tolerance=1e-3, keyframe_interval=1000)
    arrays.write(path, frames[150:], "a", tolerance=1e-3, keyframe_interval=1000)
    assert path.stat().st_size < 300 * 80_000 / 10
    for frame, truth in zip(trajstore.Trajectory(path), frames, strict=True):
        assert_within(frame, truth, 1e-3)
        assert frame.tolerance == 1e-3


def test_fragile_tensors_stay_exact(path):
    noise = np.random.default_rng(0).normal(size=5000).astype("f4")
    exact = {
        "small": noise[:1000],
        "integers": (noise * 1e6).astype("i4"),
        "variance without the name": noise**4,
        "bn/moving_mean": noise.copy(),
        "infinite": np.where(noise > 3, np.inf, noise),
        "nan": np.where(noise > 3, np.nan, noise),
        "zeros": np.zeros(5000),
    }
    pruned = np.where(noise > 0.5, 0, noise)
    with trajstore.Trajectory(path, "w", tolerance=1e-2) as run:
        run.append({**exact, "w": noise}, extras={"loss": noise})
        run.append({"w": pruned})
        run.append({"w": pruned}, exact=True)
        for name, expected in exact.items():
            arrays.assert_same_bits(run[0][name], expected)
        arrays.assert_same_bits(run[0].extras["loss"], noise)
        assert [name for name, bound in run[0].bounds.items() if bound] == ["w"]
        assert not run[1]["w"][noise > 0.5].any()
        assert [frame.exact for frame in run] == [False, False, True]
        arrays.assert_same_bits(run[2]["w"], pruned)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kept", [0.9, 0.5, 0.05])
@pytest.mark.parametrize("signs_change", [False, True])
def test_zeros_keep_their_signs(path, dtype, kept, signs_change):
    rng = np.random.default_rng(0)
    mask, frames = rng.random(5000) < kept, []
    for frame in arrays.drifting(6, shapes={"w": (5000,)}):
        zeros = np.copysign(0, rng.normal(size=5000) if signs_change else frame["w"])
        frames.append({"w": np.where(mask, frame["w"], zeros).astype(dtype)})
    arrays.write(path, frames, tolerance=1e-2)
    with trajstore.Trajectory(path) as run:
        for frame, truth, other in zip(run, frames, spec_reader.read(path)[None], strict=True):
            assert_within(frame, truth, 1e-2)
            arrays.assert_same_bits(frame["w"][~mask], truth["w"][~mask])
            arrays.assert_same_bits(other[2]["weight", "w"], frame["w"])


def test_signs_that_stay_cost_a_pruned_tensor_little(path):
    rng, sizes = np.random.default_rng(0), []
    pruned = rng.normal(size=50_000) + 3e-3 * rng.normal(size=(16, 50_000)).cumsum(0)
    pruned = (pruned * (rng.random(50_000) < 0.1)).astype("f4")
    for values in (pruned, pruned + 0):  # the sum has no -0.0
        arrays.write(path, [{"w": row} for row in values], tolerance=1e-3)
        sizes.append(path.stat().st_size)
    assert sizes[0] < 1.4 * sizes[1]


@pytest.mark.filterwarnings("ignore:.*cannot make")
@pytest.mark.parametrize("exact", [(), 1, 0])
@pytest.mark.parametrize("tolerance", [None, 1e-4, 9e-3, 0.1])
def test_bounds_hold_in_a_copy_of_frames_that_decode_alike(tmp_path, tolerance, exact):
    rng = np.random.default_rng(0)
    start = rng.normal(size=5000)
    truth = [(start + rng.uniform(-4e-3, 4e-3, 5000) * min(i, 1)).astype("f4") for i in range(4)]
    with trajstore.Trajectory(tmp_path / "a.tar", "w", tolerance=1e-2) as run:
        for i, values in enumerate(truth):
            run.append({"w": values}, exact=i in (0, 3))
    trajstore.convert(tmp_path / "a.tar", tmp_path / "b.tar", tolerance=tolerance, exact=exact)
    source, copy = (trajstore.Trajectory(tmp_path / name) for name in ("a.tar", "b.tar"))
    assert (source[0]["w"] == source[2]["w"]).all()
    for frame, values in zip(copy, truth, strict=True):
        error = np.abs(frame["w"] - values.astype("f8")).max()
        assert error <= frame.bounds.get("w", 0) <= 1.02 * (frame.tolerance or 0)
    assert exact == () or (copy[exact]["w"] == source[exact]["w"]).all()


def test_unchanged_tensor_is_still_stored_once(path):
    frames = arrays.write(
        path, arrays.drifting(1, shapes={"w": (100_000,)}) * 9, tolerance=1e-3, parity=False
    )
    assert path.stat().st_size < 160_000
    assert_within(trajstore.Trajectory(path)[-1], frames[-1], 1e-3)


@pytest.mark.parametrize("when", ["post_epoch", "post_batch"])
@pytest.mark.full
def test_logger_ends_each_fit_exactly_and_leaves_training_alone(path, keras, when):
    def train(*callbacks):
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [keras.Input((4,)), keras.layers.Dense(600), keras.layers.Dense(1)]
        )
        model.compile("adam", "mse")
        return fit(model, *callbacks, epochs=2) + fit(model, *callbacks, epochs=2)

    seen = train(trajstore.Logger(path, when=when, tolerance=1e-2))
    arrays.assert_same_list(seen[-1], train()[-1])
    with trajstore.Trajectory(path) as run:
        assert [frame for frame in run if frame.exact] == [view[-1] for view in run.fits]
        for view, weights in zip(run.fits, seen[1::2], strict=True):
            arrays.assert_same_list(view.get_weights(), weights)


@pytest.mark.full
def test_convert_and_import_take_a_tolerance_and_errors_add_up(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frames = arrays.drifting(3)
    for i, frame in enumerate(frames):
        np.savez(f"e{i}.npz", **frame)
    assert main(["import", "e*.npz", "a.tar", "--tolerance", "1e-3"]) == 0
    assert main(["convert", "a.tar", "b.tar"]) == 0
    assert main(["convert", "b.tar", "c.tar", "--tolerance", "1e-2"]) == 0
    for name, tolerance in (("a.tar", 1e-3), ("b.tar", 1e-3), ("c.tar", 1.1e-2)):
        for frame, truth in zip(trajstore.Trajectory(name), frames, strict=True):
            assert frame.tolerance == pytest.approx(tolerance, rel=2e-3)
            assert_within(frame, truth, frame.tolerance)
    with pytest.raises(UsageError, match="tolerance"):
        trajstore.convert("a.tar", "a.zip")


@pytest.mark.parametrize("tolerance", [-1e-3, 1, float("nan"), "1e-3"])
def test_bad_tolerance_is_refused(path, tolerance):
    with pytest.raises(trajstore.TrajstoreError, match="tolerance"):
        trajstore.Trajectory(path, "w", tolerance=tolerance)
