"""`max_size`: frames are exact while they fit, then fade, and only then are dropped."""

import re
import shutil

import ml_dtypes
import numpy as np
import pytest

import trajstore
from tests.support import arrays, plain_runs, quotas, tuning
from trajstore._tools import copying
from trajstore.errors import LockedError, NotFoundError, StorageError, TrajstoreWarning, UsageError

FRAMES = quotas.walk(200)


def told(caplog, words):
    return [one for one in caplog.messages if words in one]


def test_frames_are_exact_while_they_fit(path, caplog):
    frames = quotas.write(path, FRAMES[:12], max_size="1MB")
    arrays.assert_holds(path, frames)
    assert not caplog.messages


@pytest.mark.parametrize("options", [{}, {"segmented": True}, {"parity": False}], ids=str)
def test_then_they_fade_and_all_stay(path, disk, caplog, options):
    frames = quotas.write(path, FRAMES[:50], max_size="1MB", **options)
    assert quotas.assert_sound(path, frames, exact=[0, 17, 49]) == list(range(50))
    assert 800_000 < disk.peak <= 1_000_000
    assert len(told(caplog, "less exactly")) == 1 and not told(caplog, "dropped")


@pytest.mark.parametrize("most", [0, 0.02, 0.1])
def test_then_those_that_stay_are_spread_over_the_run(path, disk, caplog, most):
    quotas.write(path, FRAMES, max_size=700_000, max_tolerance=most)
    kept = quotas.assert_sound(path, FRAMES, most, exact=[0, 17, 199])
    gaps = np.diff(kept)
    assert disk.peak <= 700_000 and len(kept) >= (20 if most else 9)
    assert gaps.max() <= 4 * gaps.mean() and max(gaps[0], gaps[-1]) < gaps.max()
    assert len(told(caplog, "now dropped")) == 1 and len(told(caplog, "less exactly")) == bool(most)
    assert disk.written < 4 * sum(one["w"].nbytes for one in FRAMES)


@pytest.mark.parametrize("dtype", ["f4", "f8", "f2", ml_dtypes.bfloat16])
def test_a_fine_tuning_is_not_rounded_away(path, dtype):
    frames = quotas.walk(70, pace=2e-3, dtype=dtype)
    quotas.write(path, frames, max_size=9 * frames[0]["w"].nbytes + 150_000)
    assert len(quotas.assert_sound(path, frames)) > 12


def test_tagged_frames_and_parents_stay_exact(path):
    with trajstore.Trajectory(path, "w", max_size=900_000) as run:
        quotas.append(run, FRAMES[:6])
        run.tag("mine", run.at("3"))
        with trajstore.Trajectory(path, "a", "branch", parent=run.at("5")) as branch:
            branch.append(FRAMES[0])
        quotas.append(run, FRAMES[:120], 6)
        assert run.at("mine").label == "3"
    assert len(quotas.assert_sound(path, FRAMES[:120], exact=[3, 5, 17])) < 120


def test_groups_share_one_quota_and_each_keeps_its_own(path, disk):
    runs = {name: quotas.walk(60, seed) for seed, name in enumerate("abc")}
    for name, frames in runs.items():
        quotas.write(path, frames, "a", group=name, max_size="1.2MB")
    counts = [len(quotas.assert_sound(path, runs[one], exact=[17, 59], group=one)) for one in runs]
    assert disk.peak <= 1_200_000 and min(counts) >= max(counts) / 4


def test_a_group_that_starts_anew_frees_its_room(path, tmp_path):
    quotas.write(path, FRAMES[:20], group="a", max_size="2MB")
    quotas.write(path, FRAMES[:2], group="a", max_size="2MB")
    assert quotas.size_of(tmp_path) < 200_000
    quotas.write(path, FRAMES[:2])
    assert [one.name for one in tmp_path.iterdir()] == ["run.tar"]


@pytest.mark.parametrize("segmented", [False, True])
def test_an_archive_that_is_written_anew_frees_its_room(path, disk, segmented):
    quotas.write(path, FRAMES[:60], max_size="1MB", segmented=segmented)
    frames = quotas.write(path, FRAMES[:5], max_size="500kB", segmented=segmented)
    assert disk.peak <= 1_000_000 and quotas.assert_sound(path, frames, 0) == list(range(5))
    quotas.assert_nothing_is_left_over(path)


def test_a_quota_can_be_added_lowered_and_left_out(path, tmp_path):
    quotas.write(path, FRAMES[:4])
    quotas.write(path, FRAMES[:40], "a", 4, max_size="2MB")
    quotas.write(path, FRAMES[:45], "a", 40, max_size="1MB")
    assert quotas.size_of(tmp_path) <= 1_000_000
    before = quotas.steps(path)
    quotas.write(path, FRAMES[:60], "a", 45)
    assert quotas.assert_sound(path, FRAMES[:60], exact=range(45, 60)) == [*before, *range(45, 60)]


def test_an_archive_that_is_too_large_already_is_refused_and_unharmed(path, tmp_path):
    quotas.write(path, FRAMES[:20])
    before = plain_runs.contents(tmp_path)
    with pytest.raises(StorageError, match="trajstore prune"):
        trajstore.Trajectory(path, "a", max_size="500kB")
    assert plain_runs.contents(tmp_path) == before


def test_with_a_tolerance_of_its_own_bounds_stay_true(path, disk):
    quotas.write(path, FRAMES[:100], max_size=600_000, tolerance=1e-4)
    with trajstore.Trajectory(path) as run:
        assert len(run) > 20 and disk.peak <= 600_000
        for frame in run:
            true = FRAMES[int(frame.label)]["w"]
            assert np.abs(frame["w"] - true).max() <= frame.bounds["w"] <= 0.1 * quotas.rms(true)


@pytest.mark.filterwarnings("ignore:.*may be too small")  # for frames that do not compress
def test_frames_that_stand_on_a_base_fade_too(path, tmp_path):
    weights = tuning.pretrained(size=12_000)
    base, frames = tuning.save(weights, tmp_path / "base.safetensors"), tuning.tuned(weights, 80)
    quotas.write(path, frames, base=base, max_size=500_000)
    assert len(quotas.assert_sound(path, frames, exact=[17, 79])) > 10


def test_frames_that_do_not_fit_in_memory_fade_piece_by_piece(path, disk, in_pieces):
    frames = quotas.write(path, quotas.walk(14, size=400_000), max_size="11MB", max_memory="64MB")
    assert len(quotas.assert_sound(path, frames, exact=[0, 13])) == 14 and disk.peak <= 11e6


def test_too_little_is_said_early_with_a_size_that_does(tmp_path, disk):
    def train(name, max_size, **options):
        own = plain_runs.parts(size=30_000)
        return plain_runs.train(tmp_path / name / "run.tar", 20, own, max_size=max_size, **options)

    with (
        pytest.warns(TrajstoreWarning, match="may be too small"),
        pytest.raises(StorageError, match="what must stay does not fit") as refused,
    ):
        train("small", 500_000, on_error="raise")
    assert disk.peak <= 500_000 and len(quotas.steps(tmp_path / "small" / "run.tar")) <= 3
    with pytest.warns(TrajstoreWarning):
        assert len(train("goes on", 500_000, on_error="warn")[1]) == 20
    enough = re.search(r"at least (.+?);", str(refused.value))[1]
    train("enough", enough, on_error="raise")
    assert quotas.steps(tmp_path / "enough" / "run.tar")[-1] == 20


@pytest.mark.parametrize(
    "options",
    [
        {"max_size": "1.3MB"},
        {"max_size": "1.3MB", "max_tolerance": 0},
        {"keep": trajstore.Keep(last=1)},
        {"max_size": "1.3MB", "tolerance": 0.01, "keep": trajstore.Keep(every=2)},
    ],
    ids=str,
)
def test_a_resumed_run_is_bit_for_bit(path, disk, options):
    for done, epochs in ((0, 25), (25, 26), (26, 50)):
        weights, trained = plain_runs.train(path, epochs, plain_runs.parts(size=30_000), **options)
        assert trained == list(range(done, epochs))
    np.testing.assert_array_equal(weights, plain_runs.unbroken(50, plain_runs.parts(size=30_000)))
    assert disk.peak <= 1_300_000 and trajstore.verify(path).ok


def test_monitor_names_the_best(path):
    own = {"w": FRAMES[0]["w"].copy()}
    options = {"monitor": "reward", "mode": "max", "policy": lambda *_: True, "keep_states": 0}
    with trajstore.Recorder(path, own, max_size=500_000, **options) as recorder:
        for step in range(1, 80):
            own["w"][:] = FRAMES[step]["w"]
            recorder.log({"reward": -abs(step - 31), "val_loss": quotas.loss(step)})
    with trajstore.Trajectory(path) as run:
        arrays.assert_same_bits(run.at("31")["w"], FRAMES[31]["w"])


def test_its_folder_must_come_with_it_and_convert_makes_one_file(path, tmp_path):
    frames, one = quotas.write(path, FRAMES[:100], max_size=600_000), tmp_path / "one.tar"
    with pytest.raises(StorageError, match=r"alone\.tar\.stretches"):
        trajstore.Trajectory(shutil.copy(path, tmp_path / "alone.tar"))
    trajstore.convert(path, one)
    assert quotas.assert_sound(one, frames) == quotas.steps(path)
    assert not (tmp_path / "one.tar.stretches").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_size": "2 bananas"}, "max_size"),
        ({"max_size": "20kB"}, "at least 100kB"),
        ({"max_size": "1GB", "max_tolerance": -1}, "max_tolerance"),
        ({"keep": 3}, "expected a Keep"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, path, options, words):
    with pytest.raises(trajstore.TrajstoreError, match=words):
        trajstore.Trajectory(path, "w", **options)
    assert not list(tmp_path.iterdir())


def test_a_second_writer_cannot_bring_a_quota_that_the_first_would_break(path):
    with trajstore.Trajectory(path, "a", "a"), pytest.raises(LockedError, match="max_size"):
        trajstore.Trajectory(path, "a", "b", max_size="1MB")


def test_a_frame_that_was_appended_as_exact_never_fades(path):
    with trajstore.Trajectory(path, "w", max_size="1MB") as run:
        for step, frame in enumerate(FRAMES[:45]):
            run.append(frame, metrics={"val_loss": quotas.loss(step)}, exact=step == 4)
    quotas.assert_sound(path, FRAMES[:45], exact=[4])


@pytest.mark.parametrize(
    "options", [{"max_size": "1MB", "max_tolerance": 0}, {"keep": trajstore.Keep(last=9)}], ids=str
)
def test_a_group_that_was_to_stay_exact_does_so_under_the_writer_of_another(path, options):
    quotas.write(path, FRAMES[:9], group="a", **options)
    quotas.write(path, quotas.walk(60, seed=1), "a", group="b", max_size="1MB")
    quotas.assert_sound(path, FRAMES[:9], 0, group="a")


def test_a_frame_that_may_fade_is_no_base_until_it_is_tagged(path, tmp_path):
    tuned = tmp_path / "tuned.tar"
    quotas.write(path, FRAMES[:5], max_size=600_000)
    with pytest.raises(UsageError, match=r"run\.tag\('base', '4'\)"):
        trajstore.Trajectory(tuned, "w", base=path)
    with trajstore.Trajectory(path, "a") as run:
        run.tag("base", "4")
    arrays.write(tuned, FRAMES[4:7], base=path)
    quotas.write(path, FRAMES[:90], "a", 5, max_size=600_000)
    arrays.assert_holds(tuned, FRAMES[4:7])


def test_what_a_deleted_archive_has_left_is_named_and_not_counted(path, tmp_path):
    quotas.write(path, FRAMES[:50], max_size="1MB")
    path.unlink()
    (old,) = tmp_path.glob("*.stretches/*")
    before = plain_runs.contents(old)
    with pytest.warns(TrajstoreWarning, match=old.name):
        quotas.write(path, FRAMES[:50], "a", max_size="1MB")
    assert len(quotas.steps(path)) == 50 and plain_runs.contents(old) == before


@pytest.mark.filterwarnings("ignore:.*may be too small")
def test_other_groups_that_fill_the_quota_are_named(path):
    with pytest.raises(StorageError, match=r"groups '0', '1'.*convert --group"):
        for seed in range(9):
            quotas.write(path, quotas.walk(20, seed), "a", group=str(seed), max_size=600_000)


def test_work_on_a_whole_run_outlasts_a_writer_or_says_to_refresh(path, tmp_path, monkeypatch):
    keep, copy_before = trajstore.Keep(last=3), copying.DroppedFrames.copy_before
    quotas.write(path, FRAMES[:5], keep=keep)
    with trajstore.Trajectory(path) as run:
        quotas.write(path, FRAMES[:6], "a", 5, keep=keep)
        for work in (run.average, lambda: run.series("w")):
            with pytest.raises(NotFoundError, match=r"'2' was dropped.*refresh"):
                work()

    def with_a_writer_between(dropped, position):
        if not position:
            quotas.write(path, FRAMES[:12], "a", 6, keep=keep)
        copy_before(dropped, position)

    monkeypatch.setattr(copying.DroppedFrames, "copy_before", with_a_writer_between)
    trajstore.convert(path, tmp_path / "copy.tar")
    assert quotas.assert_sound(tmp_path / "copy.tar", FRAMES[:6], 0) == [3, 4, 5]
