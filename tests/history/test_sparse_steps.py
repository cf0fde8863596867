"""Runs in which few values change: their statistics, keyframes and repair."""

import ml_dtypes
import numpy as np
import pytest

import trajstore
from tests.support import arrays, tuning
from trajstore._base import moments

ONE = {"w": (2000, 1000)}


def stepping(count, shape=(4000, 1000), changes=2000):
    """Yield one array again and again, with a few elements moved by one step of its type."""
    rng = np.random.default_rng(0)
    values = rng.standard_normal(shape, "f4").astype(ml_dtypes.bfloat16)
    for _ in range(count):
        values.view("u2").flat[rng.integers(values.size, size=changes)] += 1
        yield {"w": values}


def keyframes(path):
    with trajstore.Trajectory(path) as run:
        return [frame.index for frame in run if not frame._stored.reader.since_keyframe()]


@pytest.mark.parametrize("max_memory", [None, "32MB"])
def test_statistics_follow_the_changes(path, max_memory):
    frames = arrays.post_training(9, shapes=ONE)
    events = {2: 50, 3: 0.1, 4: 0, 5: np.nan, 6: 1e-3}  # an extreme comes and goes; a zero; a NaN
    for number, value in events.items():
        frames[number]["w"][7, 7] = value
    arrays.write(path, frames, max_memory=max_memory)
    with trajstore.Trajectory(path) as run:
        noted = [frame._stored.reader.measures().rows[0] for frame in run]
    for row, frame, before in zip(noted[1:], frames[1:], frames, strict=False):
        np.testing.assert_allclose(row, moments.measure(frame["w"], before["w"]), rtol=1e-9)


def test_keyframes_are_rare_where_steps_are_sparse(path):
    arrays.write(path, stepping(40))
    assert keyframes(path) == [0]
    arrays.write(path, stepping(250, changes=500), "a")
    assert keyframes(path)[0] == 0 and 1 < len(keyframes(path)) <= 3
    *_, last = stepping(250, changes=500)
    arrays.assert_same_frame(trajstore.Trajectory(path)[-1], last)


def test_a_chain_ends_once_it_has_about_a_keyframes_bytes(path):
    arrays.write(path, stepping(130, changes=50_000))
    second = keyframes(path)[1]
    with trajstore.Trajectory(path) as run:
        sizes = list(map(run._history.group.stored_bytes, run._history.group.infos()))
    assert second > 32 and 0.7 < sum(sizes[1:second]) / sizes[0] < 1.1


def test_other_runs_and_a_given_interval_keep_their_keyframes(path):
    arrays.write(path, arrays.drifting(70))
    assert keyframes(path) == [0, 32, 64]
    arrays.write(path, stepping(70), keyframe_interval=32)
    assert keyframes(path) == [0, 32, 64]


def test_a_copy_has_the_same_keyframes(path, in_pieces):
    arrays.write(path, stepping(40, (2000, 1000), 500))
    trajstore.convert(path, copy := path.with_name("copy.tar"))
    assert keyframes(copy) == [0] and trajstore.verify(copy).ok


def test_a_dense_tensor_that_misses_every_keyframe_has_a_bounded_chain(path):
    frames = arrays.drifting(150)
    arrays.write(path, [frames[i if i % 2 else max(i - 1, 0)] for i in range(150)])
    with trajstore.Trajectory(path) as run:
        assert max(frame._stored.reader.place(0).record.depth for frame in run) <= 33


def test_parity_mends_a_fault_early_in_a_long_chain(path):
    arrays.write(path, stepping(60))
    with trajstore.Trajectory(path) as run:
        offset = run[2]._stored.reader.place(0).chunk(3).offset
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(bytes(2000))
    *_, last = stepping(60)
    with pytest.warns(match="mended"):
        arrays.assert_same_frame(trajstore.Trajectory(path)[-1], last)


def test_with_a_base_the_archive_is_little_more_than_its_steps(path):
    frames = arrays.post_training(12, shapes=ONE, rate=3e-7)
    base = tuning.save(frames[0], path.with_name("base.safetensors"))
    arrays.write(path, frames, base=base)
    assert path.stat().st_size < 12 * frames[0]["w"].nbytes / 200
    arrays.assert_same_frame(trajstore.Trajectory(path)[-1], frames[-1])
    arrays.assert_holds(path, frames)
