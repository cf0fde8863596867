"""A masked number is NaN, and never what lies under its mask."""

import numpy as np
import pytest

import trajstore
from trajstore._frameworks.logs import numbers

MASKED = [np.ma.masked, np.ma.array(0.1, mask=True), np.ma.array([0], mask=[True])]


@pytest.mark.parametrize("masked", MASKED)
def test_masked_metric_is_nan_and_never_best(path, masked):
    with trajstore.Trajectory(path, "w") as run:
        for loss in (0.7, masked, np.ma.array(0.5)):
            run.append({"n": 1}, metrics={"loss": loss})
        np.testing.assert_array_equal(run.metrics["loss"], [0.7, np.nan, 0.5])
        assert run.best("loss").index == 2


def test_masked_metadata_is_nan(path):
    notes = {"one": np.ma.masked, "some": np.ma.array([2**60 + 1, 5], mask=[False, True])}
    with trajstore.Trajectory(path, "w") as run:
        run.append({"n": 1}, metadata=notes)
    found = trajstore.Trajectory(path)[0].metadata
    assert np.isnan([found["one"], found["some"][1]]).all() and found["some"][0] == 2**60 + 1


@pytest.mark.parametrize("masked", MASKED)
def test_masked_value_in_keras_logs_is_nan(masked):
    logs = {"a": masked, "b": np.ma.array([1, 2], mask=[True, False]), "c": [3, np.ma.masked]}
    expected = {"a": np.nan, "b/0": np.nan, "b/1": 2, "c/0": 3, "c/1": np.nan}
    np.testing.assert_equal(numbers(logs, expand=True), expected)
