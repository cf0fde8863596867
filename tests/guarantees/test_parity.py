"""In a closed archive, one flipped bit or one zeroed 4 KiB run costs nothing."""

import random
import shutil
import tarfile
import warnings

import numpy as np
import pytest

import trajstore
from tests.support import arrays, faults, golden, processes, training
from trajstore._cli import main
from trajstore._formats.packed.log import appender
from trajstore._storage.local import LocalFile
from trajstore.errors import DamageError, TrajstoreWarning

pytestmark = pytest.mark.usefixtures("no_sync")
FROZEN = np.random.default_rng(1).normal(size=3000).astype("f4")
FRAMES = [frame | {"frozen": FROZEN} for frame in arrays.drifting(100, shapes={"w": (500,)})]


def write_history(path, count):
    """Over three sittings and two groups, with records, and several stripes in each sitting."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(appender, "STRIPE_BYTES", 40_000)
        for group, frames in (
            (None, FRAMES[: count // 2]),
            ("b", FRAMES[:2]),
            (None, FRAMES[count // 2 : count]),
        ):
            with trajstore.Trajectory(path, "a", group) as run:
                for i, frame in enumerate(frames):
                    run.append(frame, metrics={"loss": i})
                    if i % 20 == 1:
                        run.flush()
                run.tag("best")
                run.attach("scaler", b"of %d" % len(run))
                run.update_metadata({"frames": len(run)})
    return path.read_bytes()


def hurt(data, offset, run):
    data = bytearray(data)
    if run:
        data[max(0, offset) : offset + 4096] = bytes(len(data[max(0, offset) : offset + 4096]))
    else:
        data[offset] ^= 1 << offset % 8
    return data


def everything(path):
    found = []
    for group in (None, "b"):
        with trajstore.Trajectory(path, group=group) as run:
            found += [run.metadata, dict(run.attachments), run["best"].label]
            found += [(f.label, f.metrics, [one.tobytes() for one in f.values()]) for f in run]
    return found


@pytest.mark.parametrize("count", [40, pytest.param(400, marks=pytest.mark.full)])
def test_random_faults_cost_no_frame_and_no_record(path, count):
    data, rng, out = write_history(path, 100), random.Random(count), path.with_name("out.tar")
    truth, mended = everything(path), 0
    for number in range(25 * count if faults.THOROUGH else count):
        path.write_bytes(changed := hurt(data, rng.randrange(len(data)), run=number % 2))
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            assert everything(path) == truth, number
        assert len(said) <= 2 and all("mended" in str(one.message) for one in said)
        mended += bool(said)
        if number % 10 < 2:
            report = trajstore.verify(path)
            assert all(one.mendable for one in report.damage), (number, report)
            assert report.damage or report.notes or changed == data
            assert trajstore.recover(path, out, force=True).lost == []
            assert everything(out) == truth and trajstore.verify(out).ok
    assert mended > count / 3


@pytest.mark.filterwarnings("ignore:.*mended")
@pytest.mark.parametrize("step", [1999, pytest.param(173, marks=pytest.mark.full)])
@pytest.mark.parametrize("run", [True, False])
def test_fault_at_any_place_is_mended_and_appending_goes_on(path, step, run):
    data = write_history(path, 4)
    truth = everything(path)
    for offset in range(-4000 * run, len(data), step):
        path.write_bytes(changed := hurt(data, offset, run))
        assert everything(path) == truth, offset
        assert all(one.mendable for one in trajstore.verify(path).damage), offset
        arrays.write(path, FRAMES[:1], "a", group="later")
        assert everything(path) == truth, offset
        arrays.assert_holds(path, FRAMES[:1], group="later")
        assert path.read_bytes()[: len(data) - 8192] == changed[: len(data) - 8192]


def test_large_stripe_mends_a_long_run(path):
    frames = arrays.write(path, arrays.drifting(3, shapes={"w": (2_000_000,)}))
    with open(path, "r+b") as file:
        file.seek(5_000_001)
        file.write(bytes(64 << 10))
    with pytest.warns(TrajstoreWarning, match=r"run\.tar: .* mended in memory") as said:
        arrays.assert_holds(path, frames)
    assert len(said) == 1


@pytest.mark.parametrize(("size", "count"), [(10, 1), (3000, 60), (100_000, 30), (1_000_000, 3)])
def test_it_costs_little_room_and_no_reading(tmp_path, monkeypatch, size, count):
    sizes, reads, read = [], [], LocalFile.read
    for parity in (False, True):
        with trajstore.Trajectory(path := tmp_path / f"{parity}.tar", "w", parity=parity) as run:
            for frame in (frames := arrays.drifting(count, shapes={"w": (size,)})):
                run.append(frame)
                run.flush()
        sizes.append(path.stat().st_size)
        with monkeypatch.context() as patch:
            reads.append([])
            patch.setattr(LocalFile, "read", lambda *a: reads[-1].append(a[2]) or read(*a))
            arrays.assert_holds(path, frames)
    assert sizes[0] < sizes[1] < 1.015 * sizes[0] + 8192
    assert sum(reads[1]) < sum(reads[0]) + 1024


def test_next_close_protects_what_a_killed_writer_left(path):
    with trajstore.Trajectory(path.with_name("live.tar"), "w") as run:
        run.append(FRAMES[0])
        run.flush()
        shutil.copy(run.filename, path)
    arrays.write(path, FRAMES[1:2], "a")
    path.write_bytes(hurt(path.read_bytes(), 0, run=True))
    with pytest.warns(TrajstoreWarning, match="mended"):
        arrays.assert_holds(path, FRAMES[:2])


def test_format_1_takes_protected_appends_and_convert_protects_all(path):
    shutil.copy(processes.ROOT / "tests/golden/features-1/history.tar", path)
    before, size, out = golden.contents(path), path.stat().st_size, path.with_name("out.tar")
    arrays.write(path, FRAMES[:3], "a", group="new")
    trajstore.convert(path, out)
    after = golden.contents(path)
    assert {name: after[name] for name in before} == before
    for one, offset in ((path, size + 1000), (out, 0)):
        one.write_bytes(hurt(one.read_bytes(), offset, run=True))
        with pytest.warns(TrajstoreWarning, match="mended"):
            assert golden.contents(one) == after


def test_state_file_mends_itself_and_comes_along_in_a_recovery(path, keras):
    training.fit(training.small_model(keras), trajstore.Logger(path, resume=True), epochs=2)
    trajstore.recover(path, out := path.with_name("out.tar"))
    (state,) = path.parent.glob("out.tar.state-*")
    state.write_bytes(hurt(state.read_bytes(), 3000, run=True))
    with pytest.warns(TrajstoreWarning, match="mended"):
        assert int(trajstore.Trajectory(out).load(state=True).optimizer.iterations) == 8


def test_verify_tells_mendable_from_lost(path, capsys):
    arrays.write(path, FRAMES[:9])
    path.write_bytes(hurt(data := path.read_bytes(), 9000, run=False))
    assert main(["verify", str(path)]) == 1
    assert "nothing is lost" in (printed := capsys.readouterr().out) and "damaged:" not in printed
    with tarfile.open(path) as archive:
        start = next(one.offset_data for one in archive if one.name.endswith("tensors.u8.uni"))
    path.write_bytes(data[:start] + bytes(12_000) + data[start + 12_000 :])
    assert {one.frame for one in trajstore.verify(path).damage if not one.mendable} >= {"0", "8"}
    with pytest.raises(DamageError, match="frame '0'"):
        trajstore.Trajectory(path)[0]["w"]


@pytest.mark.filterwarnings("ignore:.*mended")
@pytest.mark.parametrize("run", [True, False])
def test_closed_archive_with_nothing_in_it_mends_itself(path, run):
    trajstore.Trajectory(path, "w").close()
    trajstore.Trajectory(path, "a").close()
    data = path.read_bytes()
    for offset in range(18, len(data), 256):
        path.write_bytes(hurt(data, offset - 4000 * run, run))
        arrays.write(path, FRAMES[:1], "a")
        arrays.assert_holds(path, FRAMES[:1])
