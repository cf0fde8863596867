import os

import numpy as np
import pytest

import trajstore
from tests.support import arrays
from tests.support.training import X, fit, small_model
from trajstore._cli import main
from trajstore.errors import UsageError

FRAMES = arrays.drifting(20)


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with trajstore.Trajectory("run.tar", "w") as run:
        for i, frame in enumerate(FRAMES):
            run.append(frame, metrics={"val_loss": abs(i - 7.2)}, metadata={"i": i})
        run.tag("seven", "7")


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ("", range(20)),
        ("--every 8", [0, 8, 16]),
        ("--last 2", [18, 19]),
        ("--best 2", [7, 8]),
        ("--best 1 --metric val_loss --mode max", [19]),
        ("--log-spaced 5", [0, 1, 3, 8, 19]),
        ("--log-spaced 19", [*range(16), 16, 17, 19]),
        ("--every 10 --last 1 --best 1", [0, 7, 10, 19]),
    ],
)
def test_selections(options, kept):
    assert main(["convert", "run.tar", "out.tar", *options.split()]) == 0
    arrays.assert_holds("out.tar", [FRAMES[i] for i in kept])
    with trajstore.Trajectory("out.tar") as out, trajstore.Trajectory("run.tar") as run:
        assert [(f.label, f.time, f.metrics, f.metadata) for f in out] == [
            (f.label, f.time, f.metrics, f.metadata) for f in run[list(kept)]
        ]
        assert ("seven" in out) == (7 in kept)


@pytest.mark.full
def test_groups_can_be_chosen():
    for group in "ab":
        arrays.write("run.tar", FRAMES[:2], "a", group=group)
    assert main(["convert", "run.tar", "out.zip", "--group", "b"]) == 0
    assert list(trajstore.Trajectory("out.zip").groups) == ["b"]
    assert main(["convert", "run.tar", "bad.tar", "--group", "c"]) == 2


@pytest.mark.full
def test_model_survives_a_round_through_zip_and_training_goes_on(keras):
    model = small_model(keras)
    fit(model, trajstore.Logger("fit.tar"))
    trajstore.convert("fit.tar", "fit.zip")
    trajstore.convert("fit.zip", "back.tar", every=2)
    with pytest.warns(match="jumps"):
        fit(model, trajstore.Logger("back.tar"), epochs=1)
    with trajstore.Trajectory("back.tar") as run:
        assert run.frames == ["0", "2", "3.start", "4"]
        assert run.load("2").compiled
        np.testing.assert_array_equal(run.load()(X), model(X))


@pytest.mark.full
def test_failure_leaves_nothing_and_the_input_is_never_the_output():
    arrays.write("run.tar", [{"n": np.arange(3)}], "a")
    with pytest.raises(UsageError, match=r"^out\.zip: .*int64"):
        trajstore.convert("run.tar", "out.zip")
    with pytest.raises(UsageError, match="input"):
        trajstore.convert("run.tar", "./run.tar", force=True)
    assert os.listdir() == ["run.tar"]
