"""`prune`: an archive that is there gets smaller in place."""

import json
import shutil

import numpy as np
import pytest

import trajstore
from tests.support import plain_runs, quotas
from trajstore._cli import main
from trajstore.errors import LockedError, StorageError, UsageError

FRAMES = quotas.walk(40)
LAYOUTS = {"one file": {}, "segments": {"segmented": True}, "stretches": {"max_size": "2.5MB"}}


@pytest.fixture(params=LAYOUTS.values(), ids=LAYOUTS)
def archive(request, tmp_path):
    with trajstore.Trajectory(path := tmp_path / "a" / "run.tar", "w", **request.param) as run:
        quotas.append(run, FRAMES)
        run.tag("mine", run.at("7"))
        run.update_metadata({"lr": 0.1})
    return path


def test_rules_drop_frames_and_keep_their_metrics(archive, monkeypatch):
    before, disk = quotas.size_of(archive.parent), quotas.Disk(monkeypatch, archive.parent)
    report = trajstore.prune(archive, every=10, last=2)
    after, kept = quotas.size_of(archive.parent), [0, 7, 10, 17, 20, 30, 38, 39]
    assert quotas.assert_sound(archive, FRAMES, 0) == kept
    assert report.also_kept == {"": {"7": "tagged", "17": "the best"}}
    assert report.dropped == {"": [str(step) for step in range(40) if step not in kept]}
    assert report.freed_bytes == before - after > 0.7 * before
    assert disk.peak <= before + after + 200  # and the note of what is being replaced
    quotas.write(archive, [*FRAMES, FRAMES[0]], "a", 40)
    with trajstore.Trajectory(archive) as run:
        assert (run.at("mine").label, run[-1].label, run.metadata) == ("7", "40", {"lr": 0.1})
    trajstore.prune(archive, last=1)
    assert set(quotas.steps(archive)) - {0} == {7, 17, 40}


def test_a_dry_run_changes_nothing_and_tells_what_would_happen(archive):
    before = plain_runs.contents(archive.parent)
    planned = trajstore.prune(archive, last=3, dry_run=True)
    assert plain_runs.contents(archive.parent) == before
    done = trajstore.prune(archive, last=3)
    assert planned.dropped == done.dropped
    assert planned.freed_bytes == pytest.approx(done.freed_bytes, rel=0.15)


@pytest.mark.parametrize(("max_size", "are_all_kept"), [(900_000, True), (380_000, False)])
def test_max_size_fades_and_then_drops(archive, max_size, are_all_kept):
    trajstore.prune(archive, max_size=max_size)
    kept = quotas.assert_sound(archive, FRAMES, exact=[7, 17, 39])
    assert quotas.size_of(archive.parent) <= max_size and (len(kept) == 40) == are_all_kept


def test_a_size_that_cannot_be_met_loses_nothing(archive):
    with pytest.raises(StorageError, match="at least"):
        trajstore.prune(archive, max_size="110kB")
    assert quotas.assert_sound(archive, FRAMES, 0) == list(range(40))


def test_a_tolerance_spares_what_must_stay_exact(archive):
    report = trajstore.prune(archive, tolerance=0.01, exact=["3"])
    with trajstore.Trajectory(archive) as run:
        assert {"3", "7", "17", "39"} <= {frame.label for frame in run if frame.exact}
        for frame, true in zip(run, FRAMES, strict=True):
            error = np.abs(frame["w"] - true["w"]).max()
            assert error <= frame.bounds["w"] <= 0.0101 * quotas.rms(true["w"])
    assert report.freed_bytes > 0.5 * report.source_bytes


@pytest.mark.parametrize("options", [{"every": 9}, {"max_size": 900_000}], ids=str)
def test_a_kill_at_any_moment_leaves_each_frame_in_one_form(
    archive, tmp_path, monkeypatch, options
):
    copies = []

    def copy(changes):
        if changes % 23 == 0 or changes < 3:
            copies.append(shutil.copytree(archive.parent, tmp_path / str(changes)) / "run.tar")

    with monkeypatch.context() as patch:
        quotas.Disk(patch, archive.parent, copy)
        trajstore.prune(archive, **options)
    for one in copies[:: max(len(copies) // 5, 1)]:
        kept = quotas.assert_sound(one, FRAMES, exact=[7, 17, 39])
        assert set(quotas.steps(archive)) <= set(kept)
        trajstore.prune(one, **options)
        assert quotas.steps(one) == quotas.steps(archive)
        assert quotas.size_of(one.parent) <= options.get(
            "max_size", 1.3 * quotas.size_of(archive.parent)
        )


def test_a_reader_goes_on(archive):
    had_segments = archive.with_suffix(".tar.segments").exists()
    with trajstore.Trajectory(archive) as run:
        quotas.assert_true(run[3], FRAMES)
        trajstore.prune(archive, every=10)
        try:
            for frame in run:
                quotas.assert_true(frame, FRAMES)
        except StorageError as error:
            assert had_segments and "refresh()" in str(error)
        run.refresh()
        assert run.frames == ["0", "7", "10", "17", "20", "30", "39"]


def test_an_archive_that_is_being_written_is_refused(archive):
    with trajstore.Trajectory(archive, "a"):
        with pytest.raises(LockedError):
            trajstore.prune(archive, last=1)
        assert trajstore.prune(archive, last=1, dry_run=True).freed_bytes > 0
    assert len(quotas.steps(archive)) == 40


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(
    "options", [{"last": 1}, {"tolerance": 0.1}, {"max_size": "600kB"}], ids=str
)
def test_a_pruned_run_resumes_bit_for_bit(path, layout, options):
    plain_runs.train(path, 20, plain_runs.parts(size=12_000), **layout)
    trajstore.prune(path, **options)
    weights, trained = plain_runs.train(path, 23, plain_runs.parts(size=12_000), **layout)
    assert trained == [20, 21, 22]
    np.testing.assert_array_equal(weights, plain_runs.unbroken(23, plain_runs.parts(size=12_000)))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_other_groups_stay_as_they_are(path, layout):
    for name, frames in (("a", quotas.walk(20, seed=1)), ("b", FRAMES[:20])):
        quotas.write(path, frames, "a", group=name, **layout)
    assert main(["prune", f"{path}::a", "--last", "1", "--tolerance", "0.1"]) == 0
    assert set(quotas.steps(path, group="a")) - {0} == {17, 19}
    assert len(quotas.assert_sound(path, FRAMES[:20], 0, group="b")) == 20


def test_the_command_and_what_others_then_show(archive, capsys):
    def printed(*words):
        assert main([words[0], str(archive), *words[1:]]) == 0
        return capsys.readouterr().out

    assert "Would drop" in (dry := printed("prune", "--every", "2", "--dry-run"))
    assert "23 of 40 frames would stay" in dry
    assert "Freed" in printed("prune", "--every", "2", "--max-size", "800kB")
    info, log = printed("info"), printed("log")
    assert "of 800 kB used" in info and "17 more dropped" in info and "within a tolerance" in info
    assert "of 800 kB used" in log and log.count("dropped") == 17
    rows = json.loads(printed("log", "--json"))
    assert [row["metrics"]["val_loss"] for row in rows] == list(map(quotas.loss, range(40)))
    assert (rows[1]["index"], rows[2]["index"]) == (None, 1) and rows[2]["tolerance"] > 0


def test_it_must_be_told_what_to_do(path):
    quotas.write(path, FRAMES[:3])
    with pytest.raises(UsageError, match="say what to keep"):
        trajstore.prune(path)


def test_the_best_is_the_one_that_its_writer_named(path):
    with trajstore.Trajectory(path, "w", keep=trajstore.Keep(last=30, best=1, metric="acc")) as run:
        for step, frame in enumerate(FRAMES[:25]):
            run.append(frame, metrics={"acc": -abs(step - 5), "val_loss": quotas.loss(step)})
    assert trajstore.prune(path, last=1).also_kept == {"": {"5": "the best"}}
    assert quotas.steps(path) == [5, 24]


def test_the_unnamed_group_alone_and_no_pretence_of_taking_in_a_base(path):
    for seed, group in enumerate([None, "b"]):
        quotas.write(path, quotas.walk(5, seed), "a", group=group)
    with pytest.raises(UsageError, match="convert"):
        trajstore.prune(path, last=1, base=False)
    assert main(["prune", str(path), "--group", "", "--last", "1"]) == 0
    assert {name: one.frames for name, one in trajstore.groups(path).items()} == {None: 1, "b": 5}
