import glob
import json
import math
import os
import re
import signal

import numpy as np
import pytest

import trajstore
from tests.support import arrays
from trajstore._base import sizes
from trajstore._cli import main
from trajstore._tools import copying
from trajstore._tools.tolerance_search import TOLERANCES
from trajstore.errors import (
    NotFoundError,
    PositionError,
    TrajstoreWarning,
    UsageError,
    UsageTypeError,
)

_rng = np.random.default_rng(0)
X = _rng.normal(size=(600, 200)).astype("f4")
Y = (X @ _rng.normal(size=(200, 20))).argmax(1)


def trained(count):
    """A softmax regression, by stochastic gradient descent."""
    kernel, frames = _rng.normal(size=(200, 20)).astype("f4") * np.float32(0.05), []
    for _ in range(count):
        rows = _rng.integers(0, len(X), 100)
        odds = np.exp(X[rows] @ kernel)
        error = odds / odds.sum(1, keepdims=True) - np.eye(20)[Y[rows]]
        kernel = (kernel - X[rows].T @ error / 100).astype("f4")
        frames.append({"kernel": kernel})
    return frames


FRAMES = trained(14)


def accuracy(frame):
    return ((X @ frame["kernel"]).argmax(1) == Y).mean()


def error_of(frame):
    return np.abs(frame["kernel"] - FRAMES[int(frame.label)]["kernel"]).max()


def largest_move(path, score=accuracy):
    with trajstore.Trajectory(path) as out, trajstore.Trajectory("run.tar") as run:
        return max(abs(score(frame) - score(run[frame.label])) for frame in out)


def exact_labels(path, group=None):
    with trajstore.Trajectory(path, group=group) as run:
        for frame in run:
            assert frame.exact == (error_of(frame) == 0)
        return [frame.label for frame in run if frame.exact]


def convert(out="out.tar", **options):
    return trajstore.convert("run.tar", out, **options)


def size_with(**options):
    """Limits come from here, so that they suit any codec."""
    size = convert("measured.tar", **options).archive_bytes
    os.remove("measured.tar")
    return size


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with trajstore.Trajectory("run.tar", "w") as run:
        for i, frame in enumerate(FRAMES):
            run.append(frame, metrics={"val_loss": abs(i - 4)})
        run.tag("seven", "7")


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr(copying, "write", None)


def test_score_holds_on_the_result_and_fails_one_step_coarser():
    calls = []
    report = convert(score=lambda frame: calls.append(1) or accuracy(frame), within=0.004)
    assert report.score_change == largest_move("out.tar") <= 0.004
    assert report.archive_bytes == os.path.getsize("out.tar") < report.source_bytes
    assert {frame.tolerance for frame in trajstore.Trajectory("out.tar")} == {report.tolerance}
    assert f"{report.tolerance:g}" in report.choice
    assert report.trials <= 10 and len(calls) <= 10 * len(FRAMES)
    assert sorted(os.listdir()) == ["out.tar", "run.tar"]
    convert("coarser.tar", tolerance=TOLERANCES[TOLERANCES.index(report.tolerance) + 1])
    assert largest_move("coarser.tar") > 0.004


def test_one_sensitive_frame_decides_and_is_tried_first():
    seen = []

    def score(frame):
        seen.append((frame.tolerance, frame.label))
        return error_of(frame) * (1000 if frame.label == "11" else 1)

    report = convert(score=score, within=0.01)
    assert 0.005 < largest_move("out.tar", score) <= 0.01
    # Once it has failed, each further failure costs one score.
    later = seen[next(i for i, one in enumerate(seen) if one[0] and one[1] == "11") :]
    assert {label for tolerance, label in later if tolerance > report.tolerance} == {"11"}


def test_failure_at_a_fine_tolerance_does_not_hide_a_coarse_one():
    report = convert(score=lambda f: 0 < f.tolerance < 0.02 or f.tolerance > 0.3, within=0.5)
    assert report.tolerance == 0.25


def test_copy_is_lossless_if_no_tolerance_passes():
    with pytest.warns(TrajstoreWarning, match="lossless, as no tolerance .* moves by"):
        report = convert(score=lambda frame: frame.tolerance, within=0)
    assert report.tolerance is None and "lossless" in report.choice and report.trials == 2
    arrays.assert_holds("out.tar", FRAMES)


def test_noisy_score_gives_a_lossless_copy():
    rng = np.random.default_rng(0)
    with pytest.warns(TrajstoreWarning, match="two scores of the same frame differ"):
        assert convert(score=lambda f: accuracy(f) + rng.normal(), within=0.01).trials == 1
    arrays.assert_holds("out.tar", FRAMES)


@pytest.mark.parametrize("bad", [math.nan, math.inf, [0.0, 0.0]])
def test_score_that_is_lost_fails_the_trial(bad):
    assert convert(score=lambda f: bad if f.tolerance > 0.01 else 0, within=1).tolerance == 0.01


def test_score_that_raises_fails_a_trial_but_must_work_on_the_source():
    with pytest.warns(TrajstoreWarning, match="raised ZeroDivisionError"):
        assert convert(score=lambda f: 1 / (f.tolerance <= 0.01), within=1).tolerance == 0.01
    with pytest.raises(UsageError, match=r"run\.tar: frame '3'.*ZeroDivisionError") as caught:
        convert("no.tar", score=lambda f: 1 / (f.label != "3"), within=1)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert sorted(os.listdir()) == ["out.tar", "run.tar"]


def test_score_that_cannot_judge_is_told():
    with pytest.raises(UsageError, match="NaN or infinite for every frame"):
        convert(score=lambda f: math.nan, within=1)
    with pytest.warns(TrajstoreWarning, match="NaN or infinite for '2'"):
        assert convert(
            score=lambda f: math.nan if f.index == 2 else error_of(f), within=0.01
        ).tolerance
    with pytest.warns(TrajstoreWarning, match="uses the weights"):
        convert(score=lambda f: f.metrics["val_loss"], within=1, force=True)


def test_each_element_of_a_reused_array_counts():
    reused = np.zeros(2)

    def score(frame):
        reused[1] = error_of(frame)
        return reused

    convert(score=score, within=0.01)
    assert 0.005 < largest_move("out.tar", error_of) <= 0.01


@pytest.mark.parametrize("value", [None, "0.5", {"accuracy": 1}, [], 1j, [1, [2]]])
def test_score_must_be_numbers(value):
    with pytest.raises(UsageTypeError, match="frame '0': `score` must return"):
        convert(score=lambda frame: value, within=1)


@pytest.mark.full
def test_score_may_be_a_tensor_that_needs_a_gradient():
    import torch

    def score(frame):
        return torch.tensor(error_of(frame), dtype=torch.bfloat16, requires_grad=True)

    assert 0.005 < convert(score=score, within=0.01).score_change <= 0.01


def test_keras_model_keeps_its_loss_and_the_state_files_count(keras):
    model = keras.Sequential([keras.Input((200,)), keras.layers.Dense(20, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", run_eagerly=True, jit_compile=False)
    logger = trajstore.Logger("fit.tar", resume=True)
    model.fit(X, Y, 600, epochs=6, verbose=0, callbacks=[logger])
    with trajstore.Trajectory("fit.tar") as run:

        def loss(frame):
            run.restore(model, frame)
            return keras.ops.mean(keras.losses.sparse_categorical_crossentropy(Y, model(X)))

        report = trajstore.convert("fit.tar", "out.tar", score=loss, within=1e-3)
        assert report.tolerance > 1e-3
        for frame in trajstore.Trajectory("out.tar"):
            assert abs(loss(frame) - loss(run[frame.label])) <= 1e-3
    limit = report.archive_bytes + report.state_bytes + 10_000
    for _ in range(2):  # the second leaves none of the first one's state files
        report = trajstore.convert("fit.tar", "small.tar", max_size=limit, force=True)
    on_disk = sum(map(os.path.getsize, glob.glob("small.tar*")))
    assert report.state_bytes and report.tolerance
    assert on_disk == report.archive_bytes + report.state_bytes <= limit
    trajstore.Trajectory("small.tar").restore(model, state=True)
    with pytest.raises(UsageError, match=r"of which .* are state files"):
        trajstore.convert("fit.tar", "no.tar", max_size=report.state_bytes)
    assert not glob.glob("no.tar*") + glob.glob(".*")
    states = glob.glob("small.tar.state-*")
    convert("small.tar", force=True)  # it has no state to put in their place
    assert glob.glob("small.tar.state-*") == states


def test_frame_that_holds_training_state_stays_exact_and_is_not_scored(keras):
    model = keras.Sequential([keras.Input((200,)), keras.layers.Dense(20)])
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    with trajstore.Trajectory("run.tar", "w") as run:
        run.append(model)
        run.append(model, state=True)
    convert(score=lambda f: pytest.fail() if f.state else next(iter(f.values())), within=1e-3)
    assert [frame.exact for frame in trajstore.Trajectory("out.tar")] == [False, True]


def test_every_group_is_scored():
    arrays.write("run.tar", [{"kernel": 100 * one["kernel"]} for one in FRAMES], "a", group="big")
    convert(score=lambda frame: frame["kernel"], within=0.01)
    pairs = zip(
        *(trajstore.Trajectory(p, group="big") for p in ("run.tar", "out.tar")), strict=True
    )
    assert 0.005 < max(np.abs(a["kernel"] - b["kernel"]).max() for a, b in pairs) <= 0.01


def test_copy_with_nothing_to_round_is_reported_as_lossless():
    report = convert(score=pytest.fail, within=0.01, exact=slice(None))
    assert (report.tolerance, report.trials) == (None, 1)
    arrays.assert_holds("out.tar", FRAMES)


def test_frames_that_come_during_the_search_are_left_out():
    def score(frame):
        if frame.exact and frame.label == "0":
            arrays.write("run.tar", FRAMES[:1], "a")
        return accuracy(frame)

    assert convert(score=score, within=0.01).frames == len(trajstore.Trajectory("out.tar")) == 14


@pytest.mark.parametrize("tolerance", [1e-5, 1e-3, 3e-2])
def test_size_gets_the_finest_tolerance_that_fits(tolerance):
    limit = size_with(tolerance=tolerance) + 2000
    report = convert(max_size=limit)
    assert os.path.getsize("out.tar") <= limit and report.trials <= 12
    finer = TOLERANCES[TOLERANCES.index(report.tolerance) - 1]
    assert convert("finer.tar", tolerance=finer).archive_bytes > limit


def test_size_that_rises_with_the_tolerance_hides_no_finer_one(monkeypatch):
    """Each third step is small, as when whole bits are dropped."""

    def write(plan, out, tolerance, *rest):
        done = real(plan, out, tolerance, *rest)
        step = TOLERANCES.index(tolerance) if tolerance else -1
        if step < 46 and step not in (40, 43):
            os.truncate(out.address, 2 * 10**6)
        return done

    arrays.write("run.tar", [{"kernel": one["kernel"].astype("f2")} for one in FRAMES])
    real = copying.write
    monkeypatch.setattr(copying, "write", write)
    assert convert(max_size="1MB").tolerance == TOLERANCES[40]
    assert trajstore.Trajectory("out.tar")[0].tolerance == TOLERANCES[40]


def test_lossless_if_that_fits():
    report = convert(max_size="1 MB")
    assert (report.tolerance, report.trials) == (None, 1)
    arrays.assert_holds("out.tar", FRAMES)


def test_least_size_is_told_and_can_be_had():
    with pytest.raises(
        UsageError, match=r"^out\.tar: it cannot fit in 5 kB.*fewer frames"
    ) as caught:
        convert(max_size="5kB")
    assert os.listdir() == ["run.tar"]
    least = re.search(r"least possible is (.*?),", str(caught.value))[1]
    with pytest.warns(TrajstoreWarning, match="likely to change"):
        assert convert(max_size=least).archive_bytes <= sizes.parse("", "", least)


def test_lossy_source_that_fits_already_is_told():
    arrays.write("run.tar", FRAMES, tolerance=1e-3)
    with pytest.warns(TrajstoreWarning, match="Copying the file adds no error"):
        convert(max_size=os.path.getsize("run.tar") + 5000)


def test_size_and_score_must_both_hold():
    limit = size_with(tolerance=1e-3)
    with pytest.raises(UsageError, match=r"cannot both be met.*frame '0' moves by"):
        convert(max_size=limit, score=error_of, within=1e-7)
    assert os.listdir() == ["run.tar"]
    report = convert(max_size=limit, score=error_of, within=0.1)
    assert report.archive_bytes <= limit
    assert report.score_change == largest_move("out.tar", error_of)


def test_at_most_two_trials_are_on_disk_and_ctrl_c_leaves_none():
    counts = []

    def score(frame):
        files = filter(os.path.isfile, glob.glob(".*/*") + glob.glob(".*/.*"))
        counts.append(sum(os.path.getsize(one) > 0 for one in files))  # a lock is empty
        if frame.label == "1" and not frame.exact:  # no frame of the sample
            signal.raise_signal(signal.SIGINT)
        return error_of(frame)

    with open("out.tar", "w") as old:
        old.write("old")
    with pytest.raises(KeyboardInterrupt):
        convert(score=score, within=0.01, force=True)
    assert max(counts) == 3  # with the sample
    assert sorted(os.listdir()) == ["out.tar", "run.tar"] and os.path.getsize("out.tar") == 3


def test_both_searches_show_progress(capsys):
    convert(score=accuracy, within=0.01, progress=True)
    shown = capsys.readouterr().err
    assert "score the source" in shown and re.search(r"trial 1, tolerance [\d.]+: score", shown)
    kb = size_with(tolerance=1e-3) // 1000
    assert main(["convert", "run.tar", "small.tar", "--max-size", f"{kb} kB"]) == 0
    printed, shown = capsys.readouterr()
    assert "trial 2, tolerance 0.001" in shown and f"is the finest that fits in {kb} kB." in printed
    assert main(["convert", "run.tar", "json.tar", "--max-size", f"{kb}k", "--json"]) == 0
    assert f"Tolerance {json.loads(capsys.readouterr().out)['tolerance']:g} " in printed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score": accuracy}, "go together"),
        ({"within": 0.1}, "go together"),
        ({"score": "accuracy", "within": 0.1}, "function of a frame"),
        ({"score": accuracy, "within": -1}, "at least 0"),
        ({"score": accuracy, "within": math.nan}, "finite"),
        ({"score": accuracy, "within": "1%"}, "a number"),
        ({"score": accuracy, "within": 1, "tolerance": 0.1}, "cannot go with `tolerance`"),
        ({"max_size": "1GB", "tolerance": 0.1}, "cannot go with `tolerance`"),
        ({"max_size": "1GB", "out": "out.zip"}, r"Write a new \.tar"),
        ({"max_size": "1,500 MB"}, r"ambiguous.*1500 or 1\.5 "),
        ({"max_size": "1.234GB"}, r"ambiguous.*1234 or 1\.2340 "),
        ({"max_size": 2}, "no unit"),
        ({"max_size": 2.125}, "no unit"),
        ({"groups": [1]}, "a group's name is a str"),
        ({"max_size": "0GB"}, "more than 0"),
        *(
            ({"max_size": bad}, "such as '2GB'")
            for bad in ("", "GB", "-1GB", "2 Gbit", "50%", "1.2.3GB", "1 5GB", True, math.inf)
        ),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message, no_work):
    with pytest.raises((UsageError, UsageTypeError), match=message):
        convert(**options)


@pytest.mark.parametrize(
    ("count", "spellings"),
    [
        (2 * 10**9, ["2GB", " 2 gb\r\n", "2G", "2\xa0GB", "２ＧＢ", "2 gigabytes", "2e9", 2e9]),
        (2 * 10**9, ["2,000,000,000", "2.000.000.000 B", "2 000 MB", "2_000MB", "2,000.0 MB"]),
        (3 * 2**29, ["1.5 GiB", "1,5GiB", "1536Mi", np.int64(3 * 2**29)]),
        (125 * 10**6, ["0.125GB", ".125 GB", "0,125 GB"]),
        (1125 * 10**6, ["1.125e9", "1,125e9", "1.125e3 MB", 1.125e9, np.float32(1.125e9)]),
    ],
)
def test_sizes_as_people_type_them(count, spellings):
    assert {sizes.parse("", "", one) for one in spellings} == {count}


def test_exact_frames_by_any_name():
    run = trajstore.Trajectory("run.tar")
    for exact, labels in [
        ("12", ["12"]),
        (0, ["0"]),
        (["seven", -1, np.int64(2)], ["2", "7", "13"]),
        (run.best("val_loss"), ["4"]),
        (run[-2:], ["12", "13"]),
        (run.metrics["val_loss"] == 1, ["3", "5"]),
        ({"": "3"}, ["3"]),
    ]:
        convert(tolerance=0.01, exact=exact, force=True)
        assert exact_labels("out.tar") == labels


@pytest.mark.parametrize("way", ["tolerance", "max_size", "score"])
def test_exact_frame_outlasts_thinning(way):
    limit = size_with(last=2, exact="3", tolerance=0.01) + 2000
    options = {way: {"tolerance": 0.01, "max_size": limit, "score": error_of}[way]}
    options["within"] = 0.01 if way == "score" else None
    assert convert(last=2, exact="3", **options).also_kept[""] == {"3": "exact", "7": "tagged"}
    assert exact_labels("out.tar") == ["3"]


def test_exact_frame_that_repeats_a_rounded_one():
    arrays.write("run.tar", [FRAMES[1]] * 3)
    convert(tolerance=0.1, exact=1)
    arrays.assert_same_frame(trajstore.Trajectory("out.tar")[1], FRAMES[1])


def test_exact_in_several_groups():
    arrays.write("run.tar", FRAMES[:4], "a", group="a@b")
    other = trajstore.Trajectory("run.tar", group="a@b")
    for exact, unnamed, named in [
        ([-1, "seven"], ["7", "13"], ["3"]),
        ({"a@b": "1"}, [], ["1"]),
        (other[2], [], ["2"]),
    ]:
        convert(tolerance=0.01, exact=exact, force=True)
        assert [exact_labels("out.tar", group) for group in (None, "a@b")] == [unnamed, named]
    typed = ["--exact", "a@b@1", "--exact", "run.tar::a@b@#2", "--exact", "best:val_loss"]
    assert main(["convert", "run.tar", "cli.tar", "--tolerance", "0.01", *typed]) == 0
    assert [exact_labels("cli.tar", group) for group in (None, "a@b")] == [["4"], ["1", "2"]]
    with pytest.raises(NotFoundError, match="no frame is labelled 'seven'"):
        convert("no.tar", groups="a@b", exact="seven")


def test_group_in_a_list_holds_up_to_the_next_group():
    for group in ("a", "a@b"):
        arrays.write("run.tar", FRAMES[:4], "a", group=group)
    options = ["--tolerance", "0.01", "--exact", "0, a@1, 2, a@b@3"]
    assert main(["convert", "run.tar", "out.tar", *options]) == 0
    found = [exact_labels("out.tar", group) for group in (None, "a", "a@b")]
    assert found == [["0"], ["0", "1", "2"], ["0", "3"]]


def test_label_wins_over_a_list():
    with trajstore.Trajectory("run.tar", "a") as run:
        run.tag("1,2", "5")
    assert main(["convert", "run.tar", "out.tar", "--tolerance", "0.01", "--exact", "1,2"]) == 0
    assert exact_labels("out.tar") == ["5"]


@pytest.mark.parametrize(
    "typed", ["7 #-1", "7, 13,", "7,13", "seven,#13,", "@7 run.tar@13", "7 max:val_loss"]
)
def test_exact_on_the_command_line(typed):
    options = [f"--exact={one}" for one in typed.split()]
    assert main(["convert", "run.tar", "out.tar", "--tolerance", "0.01", *options]) == 0
    assert exact_labels("out.tar") == ["7", "13"]


def test_unknown_frame_is_an_error_before_any_work(no_work, capsys):
    arrays.write("other.tar", FRAMES[:1])
    for exact, error, message in [
        (["3", "best"], NotFoundError, "no frame is labelled 'best'.*Tags: 'seven'"),
        (14, PositionError, "no frame at position 14"),
        (1.5, UsageTypeError, "expected a position"),
        ({"fold": 1}, NotFoundError, "the group 'fold'"),
        (trajstore.Trajectory("other.tar")[0], NotFoundError, "not one of its frames"),
    ]:
        with pytest.raises(error, match=message):
            convert(score=pytest.fail, within=1, exact=exact)
    assert main(["convert", "run.tar", "out.tar", "--exact", "3,99"]) == 2
    assert re.search("no frame is labelled '99'.*'#-1' for the last", capsys.readouterr().err)


def test_lossy_frame_cannot_become_exact_but_gets_no_worse():
    arrays.write("run.tar", FRAMES, tolerance=1e-3)
    with pytest.warns(TrajstoreWarning, match=r"cannot make '5' exact.*0\.001"):
        convert(tolerance=0.1, exact="5")
    kept = trajstore.Trajectory("out.tar")[5]
    arrays.assert_same_frame(kept, trajstore.Trajectory("run.tar")[5])
    assert kept.tolerance == 1e-3
