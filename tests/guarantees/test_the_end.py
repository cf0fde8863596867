"""Damage is never taken for the end, and a writer destroys nothing that might be data."""

import shutil
import subprocess
import tarfile
import warnings

import numpy as np
import pytest

import trajstore
from tests.support import arrays, faults, processes
from trajstore._formats.packed.log import appender
from trajstore._formats.packed.log.commit_writer import Commit
from trajstore.errors import DamageError, TrajstoreWarning

pytestmark = pytest.mark.usefixtures("no_sync")
FRAMES = [{"w": np.full(4, i, "f4")} for i in range(12)]


def killed(path, count):
    """Returns the bytes of an archive that was never flushed, and its frames' members."""
    with trajstore.Trajectory(path.with_name("live.tar"), "w") as run:
        for frame in FRAMES[:count]:
            run.append(frame)
        len(run)
        shutil.copy(run.filename, path)
    with tarfile.open(path) as archive:
        return bytearray(path.read_bytes()), [m for m in archive if "tensors" in m.name]


@pytest.mark.parametrize("synced", [True, False])
def test_one_bad_byte_after_a_kill_costs_one_frame(path, monkeypatch, synced):
    monkeypatch.setattr(appender, "_SYNC_COMMITS", 11 if synced else 99)
    data, members = killed(path, 10)
    data[members[3].offset_data] ^= 255
    path.write_bytes(data)
    arrays.write(path, FRAMES[10:11], "a")
    with trajstore.Trajectory(path) as run:
        assert [frame["w"][0] for frame in run if frame.label != "3"] == [0, 1, 2, *range(4, 11)]
        with pytest.raises(DamageError, match="frame '3'"):
            run[3]["w"]


def test_lost_sector_is_damage_once_the_writer_has_synced_by_itself(path, monkeypatch):
    monkeypatch.setattr(appender, "_SYNC_COMMITS", 11)
    data, members = killed(path, 10)
    data[members[3].offset_data : members[3].offset_data + 512] = bytes(512)
    path.write_bytes(data)
    for mode in "ra":
        with pytest.raises(DamageError, match="trajstore recover"):
            trajstore.Trajectory(path, mode)
    assert path.read_bytes() == data
    assert trajstore.recover(path, path.with_name("out.tar")).frames == 9


def test_what_may_be_torn_is_warned_of_and_kept(path):
    data, members = killed(path, 10)
    data[members[3].offset : members[3].offset_data + 99] = bytes(611)
    path.write_bytes(data)
    assert not trajstore.verify(path).ok
    with pytest.warns(TrajstoreWarning, match="left out, but kept"):
        arrays.write(path, FRAMES[11:], "a")
    arrays.assert_holds(path, [*FRAMES[:3], FRAMES[11]])
    assert path.read_bytes()[members[3].offset_data : len(data)] == data[members[3].offset_data :]
    assert trajstore.verify(path).ok
    assert subprocess.run(["tar", "tf", path], capture_output=True).stderr == b""
    lost = trajstore.recover(path, out := path.with_name("out.tar")).lost
    assert [one.message[:9] for one in lost] == [f"frame '{i}'" for i in range(4, 10)]
    path.write_bytes(path.read_bytes()[: int(lost[-1].message.split()[-2])])
    trajstore.recover(path, out, force=True)
    arrays.assert_same_frame(trajstore.Trajectory(out)["9"], FRAMES[9])


@pytest.mark.parametrize("old_layout", [False, True])
@pytest.mark.parametrize("tail", ["after the end marker", "a member that is cut short"])
def test_bytes_of_unknown_origin_are_kept(path, tail, old_layout):
    arrays.write(path, FRAMES[:1])
    if old_layout:
        shutil.copy(processes.ROOT / "tests/legacy/lstm.tar", path)
    count, added = len(trajstore.Trajectory(path)), b"my only copy"
    with tarfile.open(path) as archive:
        archive.getmembers()
        data = path.read_bytes()[: archive.offset]
    (info := tarfile.TarInfo("thesis.tex")).size = 99_999
    added = bytes(1024) + added if "marker" in tail else info.tobuf() + added
    path.write_bytes(data + added)
    with trajstore.Trajectory(path, "a") as run:
        run.handle.writeStr("notes.txt", "mine")
    with tarfile.open(path) as archive:
        (kept,) = (archive.extractfile(one).read() for one in archive if "set-aside" in one.name)
    assert (kept[-512:] + kept[:-512]).startswith(added)
    assert len(trajstore.Trajectory(path)) == count and trajstore.verify(path).ok


@pytest.mark.full
@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, *[tarfile.GNU_FORMAT] * faults.THOROUGH])
def test_member_of_8_gib_stays_whole(path, form):
    arrays.write(path, FRAMES[:1])
    (info := tarfile.TarInfo("data.bin")).size = 8 << 30
    with open(path, "r+b") as file:  # sparse
        file.seek(-1024, 2)
        file.write(info.tobuf(form))
        file.truncate(file.tell() + info.size + 1024)
    arrays.write(path, FRAMES[1:2], "a", parity=False)
    arrays.assert_holds(path, FRAMES[:2])
    with tarfile.open(path) as archive:
        assert archive.getmember("data.bin").size == 8 << 30 and "seal" in archive.getnames()[-1]


@pytest.mark.parametrize("into", [0, 100, 512, 900, "after junk"])
@pytest.mark.parametrize("closed", [True, False])
def test_zeroed_end_is_told_and_outlives_an_append(path, closed, into):
    with trajstore.Trajectory(path, "w") as run:
        for frame in FRAMES[:5]:
            run.append(frame)
        run.flush()
        flushed = path.read_bytes()
    data, out = path.read_bytes() if closed else flushed, path.with_name("out.tar")
    with tarfile.open(path) as archive:
        start = [one.offset for one in archive if "tensors" in one.name][4]
    left = data[:start] + bytes(512) + b"junk" if into == "after junk" else data[: start + into]
    path.write_bytes(left.ljust(len(data), b"\0"))
    with pytest.warns(TrajstoreWarning, match=r"run\.tar: bytes .* end in more zeros"):
        assert len(trajstore.Trajectory(path)) == 4
    assert any("zeros" in one.message for one in trajstore.verify(path).damage)
    assert trajstore.recover(path, out).lost
    with pytest.warns(TrajstoreWarning, match="zeros"):
        arrays.write(path, FRAMES[11:], "a")
    arrays.assert_holds(path, [*FRAMES[:4], FRAMES[11]])
    assert any("zeros" in note for note in trajstore.verify(path).notes)
    assert any("zeroed" in one.message for one in trajstore.recover(path, out, force=True).lost)


@pytest.mark.parametrize("parity", [True, False])
def test_no_commit_ends_where_padding_would(path, parity):
    for size in range(0, 21 * 512, 512):
        with trajstore.Trajectory(path, "w", parity=parity) as run:
            run.attach("a", b"a" * size)
            run.append(FRAMES[0])
        with tarfile.open(path) as archive:
            ends = [one.offset_data + one.size for one in archive if one.name.endswith(".uni")]
        assert all((end + 1024) % 10240 for end in ends) and trajstore.verify(path).ok


@pytest.mark.parametrize("format_1", [False, True])
@pytest.mark.parametrize("tool", ["tarfile", "tar", "tar with large records"])
def test_padding_of_tar_programs_is_no_alarm(path, tool, format_1):
    arrays.write(path, FRAMES[:2])
    if format_1:
        shutil.copy(processes.ROOT / "tests/golden/format-1.tar", path)
    path.with_name("notes.txt").write_text("mine")
    if tool == "tarfile":
        tarfile.open(path, "a").close()
    else:
        blocks = "20" if tool == "tar" else "128"
        subprocess.run(["tar", "-b", blocks, "-rf", path, "notes.txt"], cwd=path.parent, check=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", TrajstoreWarning)
        assert trajstore.verify(path).ok
        lost = trajstore.recover(path, path.with_name("out.tar")).lost
        assert not lost or (format_1 and tool == "tarfile")  # which cannot be told from damage
        arrays.write(path, FRAMES[:1], "a", group="later")
    assert trajstore.verify(path).notes == []


def test_live_writer_of_zeros_is_no_alarm(path, monkeypatch):
    finish, reports = Commit.finish, []

    def look_first(*arguments, **fields):
        reports.append(trajstore.verify(shutil.copy(path, path.with_name("now.tar"))))
        return finish(*arguments, **fields)

    monkeypatch.setattr(Commit, "finish", look_first)
    with trajstore.Trajectory(path, "w") as run:
        writing = run._run.writer._file.archive._appender
        for start in (b"", b"data"):
            with writing.commit(appender.NOTE_MEMBER) as commit:
                commit.add(start + bytes(1 << 20))
    assert reports and all(one.ok for one in reports)
