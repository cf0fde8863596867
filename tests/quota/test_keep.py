"""`keep`: the frames that no rule chooses are dropped as the run goes on."""

import numpy as np
import pytest

import trajstore
from tests.support import arrays, plain_runs, quotas
from trajstore import Keep
from trajstore.errors import NotFoundError, TrajstoreWarning, UsageError

FRAMES = quotas.walk(45)
INDEX = 120_000  # at most, for so many frames


@pytest.mark.parametrize(
    ("keep", "expected"),
    [
        (Keep(last=3, best=2, every=10), [0, 10, 16, 17, 20, 30, 40, 42, 43, 44]),
        (Keep(last=1), [17, 44]),
        (Keep(last=9), [17, *range(36, 45)]),
        (Keep(best=3), [16, 17, 18, 44]),
        (Keep(best=1, metric="val_loss", mode="max"), [44]),
        (Keep(every=20), [0, 17, 20, 40, 44]),
    ],
)
def test_what_stays_is_exact_and_the_rest_takes_no_room(path, disk, keep, expected):
    quotas.write(path, FRAMES, keep=keep)
    assert quotas.assert_sound(path, FRAMES, 0) == expected
    assert disk.peak < (max(len(expected), 2) + 3) * 50_000 + INDEX


def test_log_spaced_gaps_grow(path):
    quotas.write(path, FRAMES, keep=Keep(log_spaced=6))
    kept = quotas.assert_sound(path, FRAMES, 0)
    assert len(kept) <= 7 and (kept[0], kept[-1]) == (0, 44) and kept[2] < 8


def test_a_dropped_frame_names_its_neighbours_and_its_label_is_never_given_again(path):
    with trajstore.Trajectory(path, "w", keep=Keep(last=2, every=10)) as run:
        quotas.append(run, FRAMES[:3])
        run.tag("mine", -1)
        view = run[1:]
        quotas.append(run, FRAMES[:30], 3)
        assert [frame.label for frame in view] == ["2"] and run.at("mine") == run.at("2")
        with pytest.raises(NotFoundError, match=r"'12' was dropped.*'10' and '17'"):
            run.at("12")
        with pytest.raises(UsageError, match="'12'"):
            run.append(FRAMES[0], label="12")
        with pytest.raises(UsageError, match="'12'"):
            run.tag("12", -1)
    quotas.write(path, FRAMES, "a", 30, keep=Keep(last=2, every=10))
    assert quotas.assert_sound(path, FRAMES, 0) == [0, 2, 10, 17, 20, 30, 40, 43, 44]


def test_nothing_is_dropped_while_the_metric_is_missing(path):
    with pytest.warns(TrajstoreWarning, match=r"'val_los'.*val_loss"):
        quotas.write(path, FRAMES[:8], keep=Keep(best=1, metric="val_los", mode="min"))
    assert quotas.steps(path) == list(range(8))


def test_a_score_that_comes_after_its_frame_counts(path):
    with trajstore.Trajectory(path, "w", keep=Keep(last=1, best=2)) as run:
        for step, frame in enumerate(FRAMES[:25]):
            run.append(frame)
            run.annotate(-1, metrics={"val_loss": quotas.loss(step)})
    assert quotas.assert_sound(path, FRAMES[:25], 0) == [16, 17, 24]


def test_nan_is_never_the_best(path):
    with trajstore.Trajectory(path, "w", keep=Keep(best=1)) as run:
        for frame, loss in zip(FRAMES, [np.nan, 2, 3, np.nan, np.nan], strict=False):
            run.append(frame, metrics={"val_loss": loss})
    assert quotas.steps(path) == [1, 4]


def test_the_latest_state_in_the_archive_stays(path):
    own = plain_runs.parts()
    with trajstore.Recorder(path, own, state=4, keep_states=0, keep=Keep(last=1)) as recorder:
        for epoch in range(6):
            plain_runs.step(own, epoch)
            recorder.log()
        with trajstore.Trajectory(path) as run:
            assert run.frames == ["4", "6"] and run.at("4").state


@pytest.mark.parametrize("last", [1, 3])
@pytest.mark.parametrize("noise", [0, 1e-3], ids=["the same start", "nearly the same"])
def test_a_rerun_is_a_new_run_although_the_first_frame_is_gone(path, last, noise):
    for seed in range(2):
        own = {"w": FRAMES[0]["w"] + np.float32(noise * seed)}
        with trajstore.Recorder(path, own, keep=Keep(last=last), keep_states=0) as recorder:
            # It ends on its way back, so that the last frame is nearer the start than the others.
            for step in (*range(1, 45), 43, 42):
                own["w"][:] = FRAMES[step]["w"]
                recorder.log()
    frames = {name: one.frames for name, one in trajstore.groups(path).items()}
    assert frames == {None: last, "earlier-1": last}


def test_a_model_that_goes_on_stays_in_its_run(path):
    own = {"w": FRAMES[0]["w"].copy()}
    for steps in (range(1, 9), range(10, 15)):
        with trajstore.Recorder(path, own, keep=Keep(last=3), keep_states=0) as recorder:
            for step in steps:
                own["w"][:] = FRAMES[step]["w"]
                recorder.log()
    with trajstore.Trajectory(path) as run:
        assert run.frames == ["11", "12", "13"] and list(trajstore.groups(path)) == [None]
        arrays.assert_same_bits(run[-1]["w"], FRAMES[14]["w"])


@pytest.mark.parametrize(
    "options",
    [{}, {"last": 0}, {"best": 1.5}, {"best": 1, "metric": "what"}, {"last": 1, "mode": "max"}],
)
def test_bad_rules_are_refused(options):
    with pytest.raises(trajstore.TrajstoreError, match="Keep"):
        Keep(**options)
