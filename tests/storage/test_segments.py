"""Archives in segments, in a folder and in fsspec's other stores."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import trajstore
from tests.support import arrays
from trajstore import errors
from trajstore._formats.packed.log import commit_writer
from trajstore._storage import segment_writer, segments

FRAMES = arrays.drifting(8, shapes={"a": (300, 500), "bias": (9,)})


def write(path, frames, mode="w", **options):
    with trajstore.Trajectory(path, mode, **options) as run:
        for frame in frames:
            run.append(frame)
            run.flush()


def files(folder):
    return {one: one.read_bytes() for one in Path(folder).rglob("*") if one.is_file()}


def numbered(path):
    return sorted(Path(f"{path}.segments").glob("*/0*"))


def test_no_file_changes_once_it_is_written(path):
    write(path, FRAMES[:3], segmented=True)
    before, reader = files(path.parent), trajstore.Trajectory(path)
    write(path, FRAMES[3:], "a")  # it stays in segments without being told
    after = files(path.parent)
    assert [one.name for one in before if before[one] != after[one]] == ["newest"]
    reader.refresh()
    assert len(reader) == 8 and trajstore.verify(path).ok
    arrays.assert_holds(path, FRAMES)


def test_a_plain_archive_goes_on_in_segments_and_converts_back(path, tmp_path):
    arrays.write(path, FRAMES[:3])
    first = path.read_bytes()
    write(path, FRAMES[3:], "a", segmented=True)
    assert path.read_bytes() == first
    arrays.assert_holds(path, FRAMES)
    trajstore.convert(path, tmp_path / "one/copy.tar")
    assert os.listdir(tmp_path / "one") == ["copy.tar"]
    arrays.assert_holds(tmp_path / "one/copy.tar", FRAMES)


def test_replacing_removes_the_old_segments(path, tmp_path):
    write(path, FRAMES, segmented=True)
    write(path, FRAMES[:1], segmented=True)
    assert len(os.listdir(f"{path}.segments")) == 1
    arrays.assert_holds(path, FRAMES[:1])
    with pytest.raises(errors.ExistingFileError):
        trajstore.Trajectory(path, "x", segmented=True)
    arrays.write(tmp_path / "other.tar", FRAMES[:2])
    trajstore.convert(tmp_path / "other.tar", path, force=True)
    assert not os.path.exists(f"{path}.segments")
    arrays.assert_holds(path, FRAMES[:2])


def test_a_copy_without_its_segments_says_so(path, tmp_path):
    write(path, FRAMES[:2], segmented=True)
    shutil.copy(path, tmp_path / "copy.tar")
    for mode in "ra":
        with pytest.raises(errors.StorageError, match=r"copy.tar.segments, which is missing"):
            trajstore.Trajectory(tmp_path / "copy.tar", mode)
    numbered(path)[-1].unlink()
    with pytest.raises(errors.StorageError, match="newest segment"):
        trajstore.Trajectory(path)


@pytest.mark.parametrize("lost", [2, -1])
def test_a_lost_segment_costs_only_its_frames(path, tmp_path, lost):
    write(path, FRAMES, segmented=True, keyframe_interval=1)
    numbered(path)[lost].unlink()
    report = trajstore.recover(path, tmp_path / "saved.tar")
    saved = trajstore.Trajectory(tmp_path / "saved.tar")
    assert report.lost and len(saved) >= 7
    for frame in saved:
        arrays.assert_same_frame(frame, FRAMES[int(frame.label)])


def test_recover_finds_the_segments_of_a_damaged_first_object(path, tmp_path):
    write(path, FRAMES[:3], segmented=True)
    path.write_bytes(b"?" + path.read_bytes()[1:])
    trajstore.recover(path, tmp_path / "saved.tar")
    arrays.assert_holds(tmp_path / "saved.tar", FRAMES[:3])


def test_parity_mends_a_segment(path):
    write(path, FRAMES, segmented=True)
    data = bytearray((segment := numbered(path)[0]).read_bytes())
    data[len(data) // 2] ^= 1
    segment.write_bytes(data)
    with pytest.warns(errors.TrajstoreWarning, match="mend"):
        arrays.assert_holds(path, FRAMES)


def test_any_segment_is_found_through_a_few_others(path, monkeypatch):
    monkeypatch.setattr(segments, "_FAN", 4)
    write(path, [{"n": np.arange(n, n + 5000)} for n in range(70)], segmented=True)
    read, asked = segments.Segments._read_header, []
    monkeypatch.setattr(segments.Segments, "_read_header", lambda *a: asked.append(a) or read(*a))
    with trajstore.Trajectory(path) as run:
        assert run[0]["n"][0] == 0 and len(asked) <= 12
        assert [frame["n"][0] for frame in run] == list(range(70))


def test_a_large_frame_goes_up_in_parts_through_a_bounded_spool(path, monkeypatch):
    monkeypatch.setattr(segment_writer, "PART_BYTES", 100_000)
    monkeypatch.setattr(segment_writer, "KEPT_BYTES", 200_000)
    monkeypatch.setattr(commit_writer, "SEGMENTED_MEMBER_BYTES", 120_000)
    sizes, write_to = [], segment_writer.SegmentWriter.write

    def watched(sink, *arguments):
        write_to(sink, *arguments)
        sizes.append(sum(os.fstat(one._file.fileno()).st_size for one in sink._spools))

    monkeypatch.setattr(segment_writer.SegmentWriter, "write", watched)
    monkeypatch.setattr("trajstore._base.threads.wave_bytes", lambda: 50_000)
    frames = arrays.drifting(3, shapes={f"w{n}": (100, 100) for n in range(100)})
    write(path, frames, segmented=True)
    assert max(sizes) < 1_000_000 < sum(map(len, files(path.parent).values())) / 6
    arrays.assert_holds(path, frames)
    assert trajstore.verify(path).ok


def test_state_files_are_in_segments_too_and_are_pruned_whole(path):
    def train(stop):
        source = {"w": np.zeros(500), "velocity": trajstore.State(np.zeros(500))}
        with trajstore.Recorder(path, source, resume=True, segmented=True) as recorder:
            for _ in recorder.range(stop):
                source["velocity"].value += 1
                source["w"] += source["velocity"].value
                recorder.log()

    train(3), train(5)
    assert trajstore.Trajectory(path).series("w")[:, 0].tolist() == [0, 1, 3, 6, 10, 15]
    assert len(os.listdir(path.parent)) == 4 and trajstore.verify(path).ok


@pytest.mark.parametrize("store", ["memory://{}", "file://{}"])
def test_http_aside_any_store_of_fsspec_can_be_written(store, tmp_path):
    url = store.format(tmp_path.as_posix()) + "/run.tar"
    write(url, FRAMES[:2])
    write(url, FRAMES[2:4], "a")
    arrays.assert_holds(url, FRAMES[:4])
