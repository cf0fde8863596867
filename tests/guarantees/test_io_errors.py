"""A full or failing disk is reported, and costs only what could not be written."""

import contextlib
import errno
import itertools
import os

import pytest

import trajstore
from tests.support import arrays, faults, processes, training
from trajstore._storage.local import LockedFile
from trajstore.errors import StorageError, TrajstoreWarning


class FailingDisk:
    """Fails the operations whose numbers are in `failing`; a write lands by half."""

    def __init__(self, monkeypatch, failing):
        self.failing, self.count, self.failed = failing, 0, []
        for name in ("write", "truncate", "sync"):
            monkeypatch.setattr(LockedFile, name, self._wrap(name, getattr(LockedFile, name)))

    def _wrap(self, name, real):
        def operation(file, *arguments):
            self.count += 1
            if self.count not in self.failing:
                return real(file, *arguments)
            self.failed.append(name)
            if name == "write":
                real(file, arguments[0], arguments[1][: len(arguments[1]) * 3 // 4])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        return operation


@pytest.mark.parametrize("in_a_row", [1, 2, 3, 4])
def test_each_write_sync_and_truncate_fails_in_turn(tmp_path, monkeypatch, no_sync, in_a_row):
    met = set()
    for first in itertools.count(1):
        path, errors = tmp_path / f"{first}" / "run.tar", []
        with monkeypatch.context() as patch:
            disk = FailingDisk(patch, range(first, first + in_a_row))
            for _ in range(10):
                try:
                    append_the_rest(path, errors)
                    break
                except StorageError as error:
                    errors.append(error)
        if not disk.failed:
            break
        met.update(disk.failed)
        assert errors and all(e.errno == errno.ENOSPC and "run.tar" in str(e) for e in errors)
        assert faults.count_whole_frames(path) == 4
        assert trajstore.verify(path).ok and os.listdir(path.parent) == ["run.tar"]
    assert met >= {"write", "sync"} | ({"truncate"} if in_a_row > 1 else set())


def append_the_rest(path, errors):
    with trajstore.Trajectory(path, "a") as run:
        while len(run) < 4:
            before = len(run)
            try:
                run.append(faults.FRAMES[before])
                run.flush()
            except StorageError as error:
                errors.append(error)
            assert faults.count_whole_frames(path) >= before


def test_reported_failure_is_raised_by_close_too(path, monkeypatch):
    run = trajstore.Trajectory(path, "w")
    FailingDisk(monkeypatch, {1})
    run.append(faults.FRAMES[0])
    with pytest.raises(OSError, match="frame '0': No space"):
        len(run)
    with pytest.raises(OSError, match="frame '0': No space"):
        run.close()
    faults.assert_appending_goes_on(path, 0)


def test_pages_that_a_failed_sync_dropped_are_written_again(path, monkeypatch):
    written, write = [], LockedFile.write
    with trajstore.Trajectory(path, "w") as run:
        run.append(faults.FRAMES[0])
        size = len(run) and path.stat().st_size
        with monkeypatch.context() as patch, pytest.raises(OSError, match="sync"):
            FailingDisk(patch, {1})
            run.flush()
        monkeypatch.setattr(LockedFile, "write", lambda *a: written.append(a[1:]) or write(*a))
    assert any(at <= 1024 and at + len(data) >= size - 1024 for at, data in written)


def test_real_file_size_limit(path):
    processes.script(
        """
        import errno, resource, sys, trajstore
        from tests.support import arrays
        frames = arrays.drifting(12, shapes={"w": (20_000,)})
        def limit(size):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
        with trajstore.Trajectory(sys.argv[1], "w") as run:
            limit(200_000)
            try:
                for frame in frames:
                    run.append(frame)
                run.flush()
                raise AssertionError("no error")
            except OSError as error:
                assert error.errno == errno.EFBIG
            kept = len(run)
            assert 0 < kept < 12
            arrays.assert_holds(sys.argv[1], frames[:kept])
            limit(resource.RLIM_INFINITY)
            for frame in frames[kept:]:
                run.append(frame)
        """,
        path,
    )
    arrays.assert_holds(path, arrays.drifting(12, shapes={"w": (20_000,)}))


@pytest.mark.parametrize("on_error", ["raise", "warn"])
def test_logger_on_a_disk_that_is_full_for_an_epoch(path, keras, monkeypatch, on_error):
    disk = FailingDisk(monkeypatch, ())

    def fill(epoch, logs):
        trajstore.Trajectory(path)  # waits for the queue
        disk.failing = range(10**9) if epoch == 1 else ()

    logger = trajstore.Logger(path, on_error=on_error)
    callbacks = keras.callbacks.LambdaCallback(on_epoch_begin=fill), logger
    expected = pytest.warns(TrajstoreWarning, match="frame '2'.*Training goes on")
    with expected if on_error == "warn" else pytest.raises(OSError, match="frame '2'"):
        training.fit(training.small_model(keras), *callbacks, epochs=4)
    with contextlib.suppress(OSError):
        logger.close()
    assert (
        trajstore.Trajectory(path).frames == ["0", "1", "3", "4"][: 4 if on_error == "warn" else 2]
    )
