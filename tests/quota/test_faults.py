"""A quota's guarantees under real kills, a full disk and damage."""

import gc
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import trajstore
from tests.support import plain_runs, processes, quotas
from trajstore._formats.packed.log import audit
from trajstore.errors import DamageError, TrajstoreWarning

FRAMES = quotas.walk(70)
WRITER = """
import sys, trajstore
from tests.support import quotas
frames = quotas.walk(3000, size=4000)
with trajstore.Trajectory(sys.argv[1], "a", max_size=400_000) as run:
    for step in range(len(run.logs["step"]), len(frames)):
        quotas.append(run, frames[: step + 1], step)
        run.flush()
        print(step + 1, flush=True)
"""


def appended(path):
    with trajstore.Trajectory(path) as run:
        return len(run.logs["step"])


@pytest.mark.full
def test_a_writer_is_killed_again_and_again_while_another_process_reads(path, tmp_path):
    frames, chance = quotas.walk(3000, size=4000), random.Random(0)
    options = {"env": processes.environment(), "stdout": subprocess.PIPE}
    for _ in range(6):
        with subprocess.Popen([sys.executable, "-c", WRITER, path], **options) as writer:
            try:
                writer.stdout.readline()
                with trajstore.Trajectory(path) as reader:
                    for _ in range(chance.randrange(5, 40)):
                        flushed = int(writer.stdout.readline())
                        for frame in reader:
                            quotas.assert_true(frame, frames)
                        reader.refresh()
                time.sleep(chance.random() / 50)
            finally:
                writer.kill()
        count = appended(path)
        assert count >= flushed and quotas.size_of(tmp_path) <= 400_000
        quotas.assert_sound(path, frames[:count], exact=[count - 1])
    quotas.write(path, frames[: count + 1], "a", count, max_size=400_000)
    quotas.assert_nothing_is_left_over(path)


@pytest.mark.parametrize(
    "options", [{"max_size": 600_000}, {"keep": trajstore.Keep(last=9)}], ids=str
)
def test_a_disk_that_fills_before_the_quota_does(tmp_path, monkeypatch, options):
    for room in range(330_000, 480_000, 37_000):
        path = tmp_path / str(room) / "run.tar"
        with monkeypatch.context() as patch:
            quotas.fill_at(patch, path.parent, room)
            with (
                pytest.raises(OSError, match="No space"),
                trajstore.Trajectory(path, "w", **options) as run,
            ):
                for step in range(len(FRAMES)):
                    quotas.append(run, FRAMES[: step + 1], step)
                    run.flush()
        count = appended(path)
        assert count >= step
        quotas.assert_sound(path, FRAMES[:count])
        quotas.write(path, FRAMES[:30], "a", count, **options)
        quotas.assert_sound(path, FRAMES[:30], exact=[17, 29])
        quotas.assert_nothing_is_left_over(path)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    path = tmp_path_factory.mktemp("faded") / "run.tar"
    quotas.write(path, FRAMES, max_size=600_000)
    return path


@pytest.fixture
def faded(whole, tmp_path):
    return shutil.copytree(whole.parent, tmp_path / "copy") / "run.tar"


def stretches(path):
    files = path.parent.glob("*.stretches/*/[0-9a-f]*.tar")
    return sorted(
        (one for one in files if "-" not in one.name), key=lambda one: -one.stat().st_size
    )


def test_parity_mends_a_fault_in_every_file(whole, faded):
    for file in faded.parent.rglob("*.tar"):
        data = bytearray(file.read_bytes())
        data[len(data) // 3] ^= 1
        file.write_bytes(data)
    with pytest.warns(TrajstoreWarning), trajstore.Trajectory(faded) as run:
        for frame in run:
            quotas.assert_true(frame, FRAMES)
        assert list(map(int, run.frames)) == quotas.steps(whole)
    assert not trajstore.verify(faded).ok


@pytest.mark.filterwarnings("ignore::trajstore.errors.TrajstoreWarning")
def test_a_lost_stretch_costs_only_its_frames(whole, faded, tmp_path):
    stretches(faded)[0].unlink()
    lost = {one.frame for one in trajstore.verify(faded).damage} - {None}
    with trajstore.Trajectory(faded) as run, pytest.raises(DamageError, match="missing"):
        dict(run.at(min(lost)))
    trajstore.recover(faded, out := tmp_path / "out.tar")
    assert set(quotas.steps(out)) == set(quotas.steps(whole)) - set(map(int, lost))
    with trajstore.Trajectory(out) as run:
        assert len(run) > len(lost)
        for frame in run:
            quotas.assert_true(frame, FRAMES)


@pytest.mark.filterwarnings("ignore::trajstore.errors.TrajstoreWarning")
@pytest.mark.parametrize("lost", ["current", "catalogue-*"])
def test_without_the_catalogue_nothing_is_deleted_and_recover_finds_the_frames(
    whole, faded, tmp_path, lost
):
    next(faded.parent.glob(f"*.stretches/*/{lost}")).unlink()
    before = plain_runs.contents(faded.parent)
    with pytest.raises(trajstore.TrajstoreError, match="trajstore recover"):
        trajstore.Trajectory(faded, "a", max_size=600_000)
    assert plain_runs.contents(faded.parent) == before
    trajstore.recover(faded, out := tmp_path / "out.tar")
    with trajstore.Trajectory(out) as run:
        steps = [int(frame.label) for frame in run]
        assert set(steps) >= set(quotas.steps(whole)) and steps == sorted(steps)
        for frame in run:
            quotas.assert_true(frame, FRAMES)
            assert frame.metrics == {"val_loss": quotas.loss(int(frame.label))}


@pytest.mark.parametrize(
    "options", [{"max_size": 600_000}, {"keep": trajstore.Keep(last=2)}], ids=str
)
def test_no_deleted_file_is_held_open_where_it_would_still_take_room(path, options):
    def hidden():
        links = (one for one in Path("/proc/self/fd").iterdir() if one.exists())
        ours = (one for one in links if str(path.parent) in os.readlink(one))
        return sum(one.stat().st_size for one in ours if not one.stat().st_nlink)

    gc.disable()
    try:
        with trajstore.Trajectory(path, "w", **options) as run:
            for step in range(len(FRAMES)):
                quotas.append(run, FRAMES[: step + 1], step)
                run.flush()
                assert hidden() < 60_000  # the last catalogue, until the next frame
        del run  # which can still be read, and so has its files open
        gc.collect()
        trajstore.prune(path, last=1)
        assert not hidden()
    finally:
        gc.enable()


@pytest.mark.parametrize("options", [{}, {"max_size": "1MB"}], ids=str)
def test_a_frame_that_comes_while_verify_runs_is_no_damage(path, monkeypatch, options):
    quotas.write(path, FRAMES[:3], **options)
    tail, count = audit._tail, [3]

    def after_a_frame(*arguments):
        count[0] += 1
        quotas.write(path, FRAMES[: count[0]], "a", count[0] - 1, **options)
        return tail(*arguments)

    monkeypatch.setattr(audit, "_tail", after_a_frame)
    assert trajstore.verify(path).damage == []
