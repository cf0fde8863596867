"""A training state is deleted only when a newer one of the same run is safely on disk."""

import contextlib
import errno
import os
import shutil

import numpy as np
import pytest

import trajstore
from tests.support import plain_runs, training
from tests.support.plain_runs import assert_resumes, parts, state_files, train
from trajstore._formats.packed.writer import PackedGroupWriter
from trajstore._history.state_files import writing
from trajstore._history.writer import Writer
from trajstore._storage.local import LocalFile, LockedFile
from trajstore._tools import copying, state_copies
from trajstore.errors import NotFoundError, StorageError, TrajstoreWarning, UsageError

pytestmark = pytest.mark.usefixtures("no_sync")
jumps = pytest.mark.filterwarnings("ignore:.*the history jumps")


def labels_with_state(path, group=None):
    found = []
    with trajstore.Trajectory(path, group=group) as run:
        for frame in run:
            with contextlib.suppress(NotFoundError):
                run.diff(frame, frame, state=True)
                found.append(frame.label)
    return found


@pytest.mark.parametrize("seed", [0, 1])
def test_a_run_that_starts_afresh_leaves_the_stopped_runs_state(path, seed):
    train(path, 5)
    with pytest.raises(KeyboardInterrupt), trajstore.Recorder(path, parts(seed)):
        raise KeyboardInterrupt
    assert labels_with_state(path) == ["0"]
    train(path, 3, parts(seed))
    train(path, 4, parts(seed))
    assert (labels_with_state(path), labels_with_state(path, "earlier-1")) == (["4"], ["5"])
    assert_resumes(path, 5, 6, group="earlier-1")


@pytest.mark.parametrize("epochs", [1, 4])
def test_a_warm_up_does_not_make_a_fresh_start_look_like_the_run(path, epochs):
    with trajstore.Recorder(path, own := parts(), resume=True) as recorder:
        for epoch in recorder.range(epochs):
            own["w"] += epoch  # so the first step changes nothing
            recorder.log()
    train(path, 1, resume=False)
    assert (labels_with_state(path), labels_with_state(path, "earlier-1")) == (["1"], [str(epochs)])


@pytest.mark.parametrize("with_its_state", [False, True])
def test_a_backup_that_is_put_back_does_not_resume_from_what_came_after(path, with_its_state):
    train(path, 3)
    backup = {file: file.read_bytes() for file in [path, *state_files(path)][: 1 + with_its_state]}
    train(path, 8)
    for file, data in backup.items():
        file.write_bytes(data)
    if with_its_state:
        assert_resumes(path, 3, 5)
    else:
        with pytest.raises(trajstore.errors.ModelError, match="Put the run's state files"):
            train(path, 5)
    assert len(state_files(path)) == 1 and "8" not in trajstore.Trajectory(path)


@jumps
@pytest.mark.parametrize("change", ["none", "an earlier frame", "pruning"])
def test_a_later_fit_of_the_same_weights_replaces_the_state(path, change):
    own = parts() | {"bias": np.zeros(4)}
    train(path, 3, own, lambda _: np.add(own["bias"], 1, out=own["bias"]), period=1)
    if change == "an earlier frame":
        with trajstore.Trajectory(path) as run:
            own.update({name: array.copy() for name, array in run["2"].items()})
    elif change == "pruning":
        own["w"][::2] = 0
    train(path, 2, own, resume=False)
    assert labels_with_state(path) == ["5"]


def test_a_run_without_its_state_is_not_resumed_from_another_runs(path):
    train(path, 3)
    (first,) = state_files(path)
    train(path, 2, parts(1), resume=False)
    for file in set(state_files(path)) - {first}:
        file.unlink()
    with pytest.raises(trajstore.errors.ModelError, match="no training state"):
        train(path, 4, parts(1))
    assert state_files(path) == [first]


@pytest.mark.parametrize("on_error", ["raise", "warn"])
@pytest.mark.parametrize("failing", [".state-", "run.tar"])
def test_a_state_that_cannot_be_read_just_now_is_an_error(path, monkeypatch, on_error, failing):
    train(path, 3)
    before, read = plain_runs.contents(path.parent), LocalFile.read

    def read_or_fail(file, offset, length):
        if failing in file.name:
            raise StorageError(f"{file.name}: cannot read it: Input/output error.")
        return read(file, offset, length)

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="Input/output"):
        patch.setattr(LocalFile, "read", read_or_fail)
        train(path, 5, on_error=on_error)
    assert plain_runs.contents(path.parent) == before
    assert_resumes(path, 3, 5)


@jumps
def test_a_damaged_state_gives_way_to_the_one_before(path):
    train(path, 3, keep_states=2)
    state_files(path)[-1].write_bytes(b"")
    with pytest.warns(TrajstoreWarning, match="damaged"):
        assert_resumes(path, 2, 5, keep_states=2)


@pytest.mark.parametrize("keep", [1, 3])
def test_a_renamed_archive_resumes_and_a_new_one_leaves_its_state(path, keep):
    train(path, 4, keep_states=keep)
    old = path.rename(path.with_name("old.tar"))
    train(path, 2, parts(1))
    trajstore.Trajectory(path, "w").close()
    assert trajstore.verify(old).ok and labels_with_state(old)[-1] == "4"
    assert_resumes(old, 4, 5, keep_states=keep)
    assert (len(state_files(old)), state_files(path)) == (keep, [])


def test_a_renamed_archive_gets_back_the_frame_that_a_kill_lost(path, monkeypatch):
    write_frame = PackedGroupWriter.write_frame

    def lose_frame_3(group, frame, superseding):
        if frame.info.label == "3" and len(group.reader):
            raise OSError(errno.EIO, "lost")
        write_frame(group, frame, superseding)

    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(PackedGroupWriter, "write_frame", lose_frame_3)
        train(path, 3)
    trajstore.convert(path, copy := path.with_name("copy.tar"))
    for one in (copy, path.rename(path.with_name("old.tar"))):
        assert_resumes(one, 3, 4)
        assert trajstore.Trajectory(one).frames == [*"01234"]


@pytest.mark.parametrize("tool", [trajstore.recover, trajstore.convert])
@pytest.mark.parametrize("keeps_the_old", [False, True])
def test_a_copy_that_takes_the_archives_name_resumes(path, tool, keeps_the_old):
    train(path, 3)
    tool(path, out := path.with_name("OUT.tar"))
    if keeps_the_old:
        path.rename(path.with_name("old.tar"))
    out.replace(path)
    assert_resumes(path, 3, 5)
    assert len(list(path.parent.glob("*.state-*"))) == 1 + keeps_the_old
    if keeps_the_old:
        assert_resumes(path.with_name("old.tar"), 3, 4)


@pytest.mark.parametrize("first", ["run.tar", "copy.bak"])
@pytest.mark.parametrize("with_states", [False, True])
def test_two_copies_never_delete_or_take_each_others_state(path, first, with_states):
    train(path, 3)
    for file in [path, *state_files(path)][: 1 + with_states]:
        shutil.copy(file, file.with_name(file.name.replace("run.tar", "copy.bak")))
    ahead, behind = sorted((path, path.with_name("copy.bak")), key=lambda one: one.name != first)
    assert_resumes(ahead, 3, 8)
    assert_resumes(behind, 3, 5)
    assert_resumes(ahead, 8, 9)
    assert_resumes(behind, 5, 6)
    assert len(state_files(ahead)) == len(state_files(behind)) == 1
    assert trajstore.Trajectory(behind).frames == [*"0123456"]


def test_backups_and_links_do_not_make_states_pile_up(path):
    train(path, 1)
    path.with_name("latest.tar").symlink_to(path)
    for epoch in range(1, 6):
        shutil.copy(path, path.with_name("backup.tar"))
        assert_resumes(path, epoch, epoch + 1)
    assert len(state_files(path)) == 2
    assert_resumes(path.with_name("backup.tar"), 5, 6)


@pytest.mark.parametrize("segmented", [False, True])
def test_files_with_names_like_ours_stay(path, segmented):
    train(path, 2, segmented=segmented)
    (state,) = state_files(path)
    names = [state.name + end for end in (".bak", "~", " (copy)", "_best", "-1", ".bak.segments/1")]
    names += [f"{state.name[:21]}notes", "run.tar.state-notes.txt", ".trajstore-notes"]
    own = plain_runs.put_files(path.parent, *names, ".trajstore-0123456789ab")
    own[f"saved_{state.name}"] = state.read_bytes()
    shutil.copy(state, path.with_name(f"saved_{state.name}"))
    assert_resumes(path, 2, 4, segmented=segmented)
    assert_resumes(path, 4, 5, segmented=segmented)
    trajstore.Trajectory(path, "w").close()
    assert own.items() <= plain_runs.contents(path.parent).items()


def test_replacing_removes_the_states_of_what_was_replaced_and_no_others(path):
    for group in "abc":
        train(path, 2, group=group)
    trajstore.Trajectory(path, "w", "b").close()
    assert [labels_with_state(path, group) for group in "abc"] == [["2"], [], ["2"]]
    assert len(state_files(path)) == 2
    for epochs in (3, 4, 5):
        train(path, epochs, group="a")
        trajstore.convert(path, backup := path.with_name("backup.tar"), force=True)
    assert len(state_files(backup)) == 2
    trajstore.Trajectory(path, "w").close()
    assert set(os.listdir(path.parent)) == {
        path.name,
        *(f.name for f in [backup, *state_files(backup)]),
    }


def test_auto_outside_a_trial_does_not_replace_the_trials(path):
    train(path, 1, group="trial_0")
    before = plain_runs.contents(path.parent)
    with pytest.raises(UsageError, match="would replace all trials"):
        train(path, 1, group=trajstore.AUTO, append=False, resume=False)
    assert plain_runs.contents(path.parent) == before


@pytest.mark.parametrize("options", [{}, {"segmented": True}, {"tolerance": 0.01}])
def test_a_copy_of_a_live_run_resumes(path, monkeypatch, options):
    """The run goes on both before and after the copy has opened the state."""
    own, out = parts(), path.with_name("copy.tar")
    with trajstore.Recorder(path, own, resume=True, **options) as recorder:
        epochs = iter(recorder.range(100))

        def train_on(count):
            for _, epoch in zip(range(count), epochs, strict=False):
                plain_runs.step(own, epoch)
                recorder.log()
            trajstore.Trajectory(path).close()  # waits for the queue

        def after_training(function, times):
            counts = iter([3] * times)
            return lambda *given: train_on(next(counts, 0)) or function(*given)

        train_on(3)
        for name in ("_copy_states", "_copy_file"):
            monkeypatch.setattr(state_copies, name, after_training(getattr(state_copies, name), 1))
        monkeypatch.setattr(copying, "write", after_training(copying.write, 1))
        assert trajstore.convert(path, out).state_bytes
    assert trajstore.Trajectory(out).frames == [*"0123456789"]
    assert_resumes(out, 9, 11)


@pytest.fixture
def quota(path, monkeypatch):
    """Set its `room` to limit the bytes of all files in the archive's folder."""
    write = LockedFile.write

    def used():
        return sum(one.stat().st_size for one in path.parent.iterdir())

    def write_within_quota(file, offset, data):
        if used() + max(offset + len(data) - file.size(), 0) > used.room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(file, offset, data)

    used.room = float("inf")
    monkeypatch.setattr(LockedFile, "write", write_within_quota)
    return used


@jumps
def test_a_state_that_does_not_fit_costs_no_frame_and_no_older_state(path, quota):
    train(path, 2, parts(slots=100_000))
    before, quota.room = state_files(path), quota() + 200_000
    with pytest.warns(TrajstoreWarning, match="cannot write the training state of frame"):
        train(path, 6, parts(slots=100_000), on_error="warn")
    assert trajstore.Trajectory(path).frames == [*"0123456"] and state_files(path) == before
    quota.room = float("inf")
    weights, trained = train(path, 7, parts(slots=100_000))
    assert trained == [2, 3, 4, 5, 6]
    np.testing.assert_array_equal(weights, plain_runs.unbroken(7, parts(slots=100_000)))


@pytest.mark.parametrize("tolerance", [None, 1e-5])
def test_an_older_state_makes_room_for_the_frame(path, quota, tolerance):
    train(path, 2, parts(size=100_000), tolerance=tolerance)
    quota.room = quota() + state_files(path)[0].stat().st_size + 100_000
    with pytest.raises(KeyboardInterrupt):

        def stop(epoch):
            raise KeyboardInterrupt

        train(path, 9, parts(size=100_000), stop, tolerance=tolerance)
    with trajstore.Trajectory(path) as run:
        assert run.frames == [*"0123"] and run[3].exact == (tolerance is None)
        error = np.abs(run[3]["w"] - plain_runs.unbroken(3, parts(size=100_000))).max()
        assert error <= run[3].bounds["w"]


@pytest.mark.parametrize("is_reported_at_once", [False, True])
def test_states_do_not_pile_up_while_the_archive_cannot_grow(
    path, monkeypatch, is_reported_at_once
):
    train(path, 1)
    if is_reported_at_once:  # as when the writer's thread is quick
        report = Writer.raise_failures
        monkeypatch.setattr(Writer, "raise_failures", lambda one: (one._queue.drain(), report(one)))
    write_frame = PackedGroupWriter.write_frame

    def only_to_state_files(group, frame, superseding):
        if len(group.reader):
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
        write_frame(group, frame, superseding)

    with monkeypatch.context() as patch, pytest.warns(TrajstoreWarning, match="Training goes on"):
        patch.setattr(PackedGroupWriter, "write_frame", only_to_state_files)
        train(path, 6, on_error="warn")
    assert len(state_files(path)) == 1
    assert_resumes(path, 6, 8)


def test_keras_goes_back_to_its_last_state_if_later_ones_did_not_fit(
    path, keras, monkeypatch, new_process
):
    def fit(where, *callbacks):
        new_process()
        keras.utils.set_random_seed(0)
        logger = trajstore.Logger(where, resume=True, on_error="warn")
        with contextlib.closing(logger):
            return training.fit(training.small_model(keras), *callbacks, logger, epochs=6)

    def write_up_to_frame_2(file, frame, **options):
        if int(frame.info.label) > 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write_file(file, frame, **options)

    expected, write_file = fit(path.with_name("unbroken.tar")), writing.write_file
    with monkeypatch.context() as patch, pytest.warns(TrajstoreWarning, match="training state"):
        patch.setattr(writing, "write_file", write_up_to_frame_2)
        with pytest.raises(KeyboardInterrupt):
            fit(path, training.raising(keras, KeyboardInterrupt(), 4))
    assert trajstore.Trajectory(path).frames == [*"01234"]
    np.testing.assert_equal(fit(path), expected[2:])
    assert trajstore.Trajectory(path).frames == [*"0123456"] and len(state_files(path)) == 1
