"""`run.logs` against Keras's own History."""

import numpy as np
import pytest

import trajstore


@pytest.mark.parametrize("when", ["post_batch", "pre_batch", "post_epoch", "pre_epoch"])
@pytest.mark.parametrize("period", [1, 3])
def test_every_validation_is_kept_once(path, keras, when, period):
    x = np.random.default_rng(0).normal(size=(128, 2)).astype("f4")
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    model.compile("sgd", "mse")
    logger = trajstore.Logger(path, period=period, when=when)
    history = model.fit(x, x, 32, 5, validation_data=(x, x), verbose=0, callbacks=[logger]).history
    with trajstore.Trajectory(path) as run:
        logs, has = run.logs, ~np.isnan(run.logs["val_loss"])
        assert logs["val_loss"][has].tolist() == history["val_loss"]
        assert logs["step"][has].tolist() == [4, 8, 12, 16, 20]
        if when.endswith("batch"):
            assert logs["step"].tolist() == list(range(21))
        best = run.best("val_loss")
        score = run.restore(model, best).evaluate(x, x, verbose=0)
        assert score == pytest.approx(best.metrics["val_loss"])
        if period == 1:
            assert np.isfinite(run.metrics["val_loss"]).sum() == 5


def test_a_score_of_the_averages_stays_off_a_batchs_frame(path, keras):
    x = np.random.default_rng(0).normal(size=(128, 2)).astype("f4")
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    model.compile(keras.optimizers.Adam(0.1, use_ema=True), "mse")
    callbacks = [keras.callbacks.SwapEMAWeights(True), trajstore.Logger(path, when="post_batch")]
    history = model.fit(x, x, 32, 3, validation_data=(x, x), verbose=0, callbacks=callbacks).history
    with trajstore.Trajectory(path) as run:
        scores = run.logs["val_loss"]
        assert scores[~np.isnan(scores)].tolist() == history["val_loss"]
        assert "val_loss" not in run.metrics
