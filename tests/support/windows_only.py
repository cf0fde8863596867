"""Tests that make sense only on Windows. test_windows.py runs them there."""

import ctypes
import os
import threading
from pathlib import Path

import pytest

import trajstore
from tests.support import arrays
from trajstore import errors
from trajstore._base import windows
from trajstore._formats.gtar import sqlite
from trajstore._storage.location import Location
from trajstore._tools import outputs

FRAMES = arrays.drifting(2)


def test_file_that_another_program_holds_is_left_as_it_was(path, tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "_RETRY_SECONDS", ())
    arrays.write(path, FRAMES)
    with open(path, "rb"), pytest.raises(errors.StorageError, match=r"run\.tar"):
        trajstore.Trajectory(path, "w")
    arrays.assert_holds(path, FRAMES)
    assert os.listdir(tmp_path) == ["run.tar"]


def test_closed_writers_hold_nothing(path, tmp_path):
    with trajstore.Trajectory(path, "a", "a") as a:
        with trajstore.Trajectory(path, "a", "b") as b:
            b.append(FRAMES[1])
        a.append(FRAMES[0])
        arrays.assert_same_frame(a[0], FRAMES[0])
    (tmp_path / "new").touch()
    os.replace(tmp_path / "new", path)


def test_brief_hold_is_waited_out(path):
    arrays.write(path, FRAMES)
    threading.Timer(0.3, path.open("rb").close).start()
    arrays.assert_holds(path, arrays.write(path, FRAMES[:1]))


def test_old_file_comes_back_if_the_new_one_cannot_move(path, tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "_RETRY_SECONDS", ())
    arrays.write(path, FRAMES)
    with open(tmp_path / "new", "wb") as new, pytest.raises(PermissionError):
        windows.replace(new.name, str(path))
    arrays.assert_holds(path, FRAMES)


def test_request_to_rename_is_well_formed(tmp_path):
    """Wine 8 lacks FileRenameInfoEx, but FileRenameInfo has the same layout."""
    old, new = tmp_path / "old", tmp_path / "neu 🙂 ü"
    old.write_bytes(b"1")
    new.write_bytes(b"2")
    windows._rename_over(str(old), str(new), kind=3)
    assert (os.listdir(tmp_path), new.read_bytes()) == ([new.name], b"1")
    assert ctypes.sizeof(windows._Overlapped) == 32


def test_files_are_told_apart_on_a_drive_that_does_not_number_them(tmp_path, monkeypatch):
    for name in ("a.tar", "b.tar"):  # Wine 8 forgets the name of a file that is renamed
        arrays.write(tmp_path / name, FRAMES[:1])
    real = os.fstat
    monkeypatch.setattr(os, "fstat", lambda fd: os.stat_result((real(fd)[0], 0, *real(fd)[2:])))
    with trajstore.Trajectory(tmp_path / "a.tar", "a", "a") as run:
        run.append(FRAMES[0])
        arrays.write(tmp_path / "b.tar", FRAMES[1:], "a")
    arrays.assert_holds(tmp_path / "b.tar", FRAMES)


def test_spellings_of_a_name_are_one_file(path):
    with trajstore.Trajectory(path, "w"), pytest.raises(errors.LockedError):
        trajstore.Trajectory(path.as_posix().upper(), "a")
    with pytest.raises(errors.UsageError, match="may not be"):
        trajstore.convert(path, str(path).upper(), force=True)


def test_output_may_be_on_another_drive():
    outputs.refuse_same(Location.of(r"C:\runs\run.tar"), Location.of(r"D:\runs\run.tar"))


def test_sqlite_on_a_share_has_no_host():
    assert sqlite._uri(Path(r"\\server\share\a.sqlite")) == "file:////server/share/a.sqlite"
