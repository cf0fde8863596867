import json
import os

import numpy as np
import pytest

import trajstore
from tests.support import arrays, processes
from tests.support.training import X, fit, small_model
from trajstore._cli import main
from trajstore.errors import TrajstoreWarning, UsageError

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
        ("--every 8", [0, 7, 8, 16, 19]),
        ("--last 2", [7, 18, 19]),
        ("--best 2", [7, 8, 19]),
        ("--best 1 --metric val_loss --mode max", [7, 19]),
        ("--log-spaced 5", [0, 1, 3, 7, 8, 19]),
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
        assert out.at("seven").label == "7"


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
    fit(model, trajstore.Logger("back.tar"), epochs=1)
    with trajstore.Trajectory("back.tar") as run:
        assert run.frames == ["0", "2", "3", "4"]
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


def test_command_says_what_was_kept_and_left_out(capsys):
    assert main(["convert", "run.tar", "out.tar", "--every", "2"]) == 0
    assert capsys.readouterr().out.splitlines()[:4] == [
        "out.tar: 12 of 20 frames.",
        "Also kept: '7' (tagged).",
        "Also kept: '19' (final).",
        "Left out: '1', '3', '5', '9', '11', '13', '15', '17'.",
    ]
    assert main(["convert", "run.tar", "last.tar", "--last", "18", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["left_out"] == {"": ["0", "1"]}


def test_branch_keeps_its_parent_and_its_start():
    with trajstore.Trajectory("run.tar") as run:
        parent = run.at("4")
        with trajstore.Trajectory("run.tar", "a", "retry", parent=parent) as branch:
            for frame in FRAMES[5:9]:
                branch.append(frame)
    report = trajstore.convert("run.tar", "out.tar", last=1)
    assert report.also_kept[""] == {"4": "a branch's parent", "7": "tagged"}
    with trajstore.Trajectory("out.tar", group="retry") as branch:
        assert len(branch) == 2 and branch[0].parent == "4"


TWO_FITS = """
    import sys, keras, trajstore
    from tests.support.training import fit, raising, small_model

    name, interrupted = sys.argv[1], sys.argv[2:]
    keras.utils.set_random_seed(0)
    model = small_model(keras, run_eagerly=True, jit_compile=False)
    # The loss falls, so this puts the first epoch's weights back at the end.
    back = keras.callbacks.EarlyStopping("loss", patience=9, mode="max", restore_best_weights=True)
    fit(model, back, trajstore.Logger(name, resume=True), epochs=4)
    model.compile("adam", "mse", run_eagerly=True, jit_compile=False)
    stop = [raising(keras, SystemExit, 2)] if interrupted else []
    print(len(fit(model, trajstore.Logger(name, resume=True), *stop, epochs=3)))
"""


@pytest.mark.full
def test_script_of_two_fits_resumes_from_a_thinned_copy():
    processes.script(TWO_FITS, "fit.tar", "interrupted", keras="tensorflow")
    report = trajstore.convert("fit.tar", "thin.tar", every=100)
    assert list(report.also_kept[""]) == ["1", "4", "4.end", "6"]
    with pytest.warns(TrajstoreWarning, match="cannot resume"):
        trajstore.convert("fit.tar", "thin.zip", every=100)
    for name in ("thin.tar", "fit.tar"):
        assert processes.script(TWO_FITS, name, keras="tensorflow").stdout.split() == ["1"]
    with trajstore.Trajectory("thin.tar") as thin, trajstore.Trajectory("fit.tar") as run:
        assert thin.frames[-1] == "7"
        arrays.assert_same_list(thin.get_weights(), run.get_weights())
