import tracemalloc

import numpy as np
import pytest

import trajstore
from tests.support import arrays
from trajstore._analysis import pca
from trajstore.errors import UsageError


def assert_agrees_with_svd(found, frames, within, rows=slice(None)):
    matrix = np.stack([np.concatenate([a.ravel() for a in f.values()]) for f in frames]).astype(
        "f8"
    )
    left, singular, _ = np.linalg.svd(matrix - matrix.mean(0), full_matrices=False)
    count = found.coordinates.shape[1]
    path = (left * singular)[:, :count]
    path *= -np.sign(path[0])
    np.testing.assert_allclose(found.coordinates[rows], path, 0, within * np.abs(path).max())
    np.testing.assert_allclose(found.explained, singular[:count] ** 2 / (singular**2).sum(), within)


def test_path_agrees_with_svd_whatever_the_blocks(path, monkeypatch):
    frames = arrays.drifting(10, shapes={"a": (300, 500), "b": (77,), "c": (140_000,)})
    frames = arrays.write(path, [frame | {"still": np.ones(9, "f4")} for frame in frames])
    run = trajstore.Trajectory(path)
    assert_agrees_with_svd(run.pca(3), frames, 1e-8)
    monkeypatch.setattr(pca, "BLOCK_BYTES", 1)
    assert_agrees_with_svd(run.pca(3), frames, 1e-8)
    assert_agrees_with_svd(run[2:].pca(1, "b"), [{"b": f["b"]} for f in frames[2:]], 1e-8)
    assert list(run.pca().to_pandas()) == ["frame", "pc1", "pc2"]


def test_more_frames_than_landmarks(path):
    frames = arrays.write(path, arrays.drifting(500))
    assert_agrees_with_svd(trajstore.Trajectory(path).pca(), frames, 1e-3)


def test_memory_stays_below_one_frame(path, monkeypatch):
    monkeypatch.setattr(pca, "BLOCK_BYTES", 1)
    monkeypatch.setattr(pca, "SPAN", 1 << 15)
    base = np.random.default_rng(0).integers(0, 9, 1 << 20).astype("f4")
    arrays.write(path, [{str(i): base + i * step for i in range(1, 5)} for step in range(3)])
    tracemalloc.start()
    found = trajstore.Trajectory(path).pca()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * base.nbytes and np.isclose(found.explained[0], 1)


def test_frames_that_are_not_finite_are_left_out(path):
    frames = arrays.drifting(6)
    broken = {name: array * np.nan for name, array in frames[0].items()}
    arrays.write(path, [broken, *frames, broken])
    found = trajstore.Trajectory(path).pca()
    assert np.isnan(found.coordinates[[0, -1]]).all()
    assert_agrees_with_svd(found, frames, 1e-6, slice(1, -1))


def test_short_still_and_changing_runs(path):
    arrays.write(path, [{"w": np.ones(3)}, {"w": np.ones(3)}, {"w": np.ones(4)}])
    run = trajstore.Trajectory(path)
    for count in range(3):
        np.testing.assert_equal(run[:count].pca().coordinates, np.zeros((count, 2)))
    with pytest.raises(UsageError, match=r"frame '2' differs .* 'w'\. Take a slice"):
        run.pca()
