"""Answers hold at any scale that float64 holds."""

import numpy as np
import pytest

import trajstore
from tests.support import arrays
from trajstore._analysis import pca

SCALES = [1e-300, 1e-160, 1e160, 1e300]


def run_of(path, rows):
    arrays.write(path, [{"a": row[:20].copy(), "b": row[20:].copy()} for row in rows])
    return trajstore.Trajectory(path)


def walk(count=6):
    return np.random.default_rng(0).normal(size=(count, 50)).cumsum(0)


def assert_projection(found, rows, scale):
    left, singular, _ = np.linalg.svd(rows - rows.mean(0), full_matrices=False)
    expected = (left * singular)[:, :2]
    np.testing.assert_allclose(abs(found.coordinates / scale), abs(expected), atol=1e-6)
    np.testing.assert_allclose(found.explained, singular[:2] ** 2 / sum(singular**2), atol=1e-9)


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("count", [6, 140])
def test_pca(path, monkeypatch, scale, count):
    monkeypatch.setattr(pca, "BLOCK_BYTES", 8)  # a block for each tensor
    rows = walk(count) * np.repeat([1, 30], [20, 30])
    assert_projection(run_of(path, rows * scale).pca(), rows, scale)


def test_pca_of_a_run_that_blows_up(path):
    rows = walk() * np.array([1e-200, 1e-200, 1, 1, 1e200, 1e201])[:, None]
    assert_projection(run_of(path, rows).pca(), rows / 1e200, 1e200)


def test_pca_where_differences_overflow(path):
    rows = np.zeros((3, 50))
    rows[:, 0], rows[1, 30] = [-1.5, 0, 1.5], 1
    assert_projection(run_of(path, rows * 1e308).pca(), rows, 1e308)


def test_huge_frame_with_a_nan_does_not_set_the_scale(path):
    spoiled = np.append(np.full(49, 1e300), np.nan)
    found = run_of(path, [*walk(), spoiled]).pca()
    assert np.isnan(found.coordinates[-1]).all()
    assert_projection(pca.Projection([], found.coordinates[:-1], found.explained), walk(), 1)


@pytest.mark.parametrize("scale", SCALES)
def test_diff_stats_and_average(path, scale):
    run, rows = run_of(path, walk() * scale), walk()[:, :20]
    first, last, norm = rows[0], rows[-1], np.linalg.norm
    diff, stats = run.diff(0, -1)["a"], run.stats()
    assert diff.l2 / scale == pytest.approx(norm(last - first))
    assert diff.relative == pytest.approx(norm(last - first) / norm(first))
    assert diff.cosine == pytest.approx(first @ last / norm(first) / norm(last))
    np.testing.assert_allclose(stats["norm"][:, 0] / scale, norm(rows, axis=1))
    np.testing.assert_allclose(stats["std"][:, 0] / scale, rows.std(1))
    np.testing.assert_allclose(stats["distance"][:, 0] / scale, norm(rows - first, axis=1))
    np.testing.assert_allclose(run.average()["a"] / scale, rows.mean(0))


def test_diff_of_values_on_different_scales(path):
    values = [[1e200, 1.0], [1e200, 4.0], [3.0, 4.0], [4e250, 3e250]]
    arrays.write(path, [{"w": np.array(one)} for one in values])
    run = trajstore.Trajectory(path)
    assert run.diff(0, 1)["w"].l2 == 3
    assert run.diff(2, 3)["w"].relative == pytest.approx(1e250)
    assert run.diff(2, 3)["w"].cosine == pytest.approx(24 / 25)
