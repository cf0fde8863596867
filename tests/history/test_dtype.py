"""Storing weights in a shorter float type."""

import ml_dtypes
import numpy as np
import pytest

import trajstore
from tests.support import arrays, training
from trajstore.errors import ModelError, UsageError

BF16 = ml_dtypes.bfloat16


@pytest.mark.parametrize("max_memory", [None, "32MB"])
@pytest.mark.parametrize("dtype", ["bfloat16", " BF16", BF16, np.dtype(BF16)], ids=str)
def test_only_wider_float_weights_are_cast(path, dtype, max_memory):
    rng = np.random.default_rng(0)
    wide = {"w": rng.standard_normal((2000, 1100), "f4"), "double": rng.normal(size=5).astype("f8")}
    rest = {"half": np.ones(3, "f2"), "count": np.arange(3), "rate": 0.1234567}
    with trajstore.Trajectory(path, "w", dtype=dtype, max_memory=max_memory) as run:
        for _ in range(2):
            run.append(wide | rest | {"tied": wide["w"]}, extras={"scores": wide["double"]})
    with trajstore.Trajectory(path) as run:
        cast = {name: one.astype("f4").astype(BF16) for name, one in wide.items()}
        arrays.assert_same_frame(run[1], cast | rest | {"tied": cast["w"]})
        arrays.assert_same_bits(run[1].extras["scores"], wide["double"])
        target = {name: np.zeros_like(one) for name, one in (wide | rest).items()}
        run.restore(target | {"tied": target["w"]})
        arrays.assert_same_bits(target["w"], cast["w"].astype("f4"))
        with pytest.raises(ModelError, match="cast=True"):
            run.restore(target | {"tied": target["w"], "double": np.zeros(5, "f2")})


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn", float, 16, ""], ids=repr)
def test_other_types_are_refused_before_anything_is_written(path, keras, dtype):
    for make in (
        lambda: trajstore.Trajectory(path, "w", dtype=dtype),
        lambda: trajstore.Logger(path, dtype=dtype),
    ):
        with pytest.raises(UsageError, match="'bfloat16', 'float16' or 'float32'"):
            make()
    assert not path.exists()


@pytest.mark.parametrize("options", [{}, {"tolerance": 1e-2}, {"resume": True}], ids=str)
def test_keras_fits_go_on_in_one_run_and_load(path, keras, options):
    model = training.small_model(keras)
    for _ in range(2):
        training.fit(model, trajstore.Logger(path, dtype="bfloat16", **options), epochs=2)
    with trajstore.Trajectory(path) as run:
        assert [frame.label for frame in run] == list("01234") and len(run.groups) == 1
        assert {one.dtype.name for frame in run[1::2] for one in frame.values()} == {"bfloat16"}
        stored_as = "f4" if "resume" in options else BF16
        rounded = [one.astype(stored_as).astype("f4") for one in model.get_weights()]
        arrays.assert_same_list(run.load().get_weights(), rounded)
    assert trajstore.verify(path).ok


@pytest.mark.parametrize("period", [1, 2])
def test_a_frame_with_state_keeps_the_originals(path, keras, period):
    model = training.small_model(keras)
    for _ in range(2):
        logger = trajstore.Logger(path, period, dtype="bfloat16", state="last")
        training.fit(model, logger, epochs=3)
    with trajstore.Trajectory(path) as run:
        assert len(run.groups) == 1 and all("." not in frame.label for frame in run)
        assert next(iter(run[1].values())).dtype == BF16
        arrays.assert_same_list(run.load(state=True).get_weights(), model.get_weights())


def test_a_tensor_that_float16_cannot_hold_keeps_its_type(path):
    frame = {"large": np.array([1, 7e4], "f4"), "broken": np.array([np.inf, np.nan, 1], "f4")}
    arrays.write(path, [frame | {"tied": frame["large"]}], dtype="float16")
    wanted = frame | {"broken": frame["broken"].astype("f2"), "tied": frame["large"]}
    arrays.assert_same_frame(trajstore.Trajectory(path)[0], wanted)


@pytest.mark.parametrize("ends_early", [False, True])
def test_a_script_of_two_fits_resumes_exactly(tmp_path, keras, new_process, ends_early):
    def script(path, *failing):
        new_process()
        keras.utils.set_random_seed(0)
        model = training.small_model(keras)
        stop = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, _: setattr(model, "stop_training", ends_early and epoch == 1)
        )
        training.fit(model, trajstore.Logger(path, resume=True, dtype="bfloat16"), stop, epochs=3)
        logger = trajstore.Logger(path, resume=True, dtype="bfloat16")
        return training.fit(model, *failing, logger, epochs=5)

    unbroken = script(tmp_path / "a.tar")
    with pytest.raises(KeyError):
        script(tmp_path / "b.tar", training.raising(keras, KeyError(), 3))
    resumed = script(tmp_path / "b.tar")
    assert len(resumed) == 2
    arrays.assert_same_list(resumed[-1], unbroken[-1])
