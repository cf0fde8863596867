import ml_dtypes
import numpy as np
import pytest

import trajstore
from tests.support import arrays


def diff_of(path, a, b):
    arrays.write(path, [a, b])
    with trajstore.Trajectory(path) as run:
        return run.diff(0, 1)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u1", "c8", ml_dtypes.bfloat16])
def test_figures_match_numpy(path, dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.uniform(0, 100, (300, 400)).astype(dtype) for _ in range(2))
    b[:100] = a[:100]
    found = diff_of(path, {"w": a}, {"w": b})["w"]
    x, y = (one.astype("c16" if dtype == "c8" else "f8").ravel() for one in (a, b))
    norm = np.linalg.norm
    assert found.l2 == pytest.approx(norm(y - x))
    assert found.relative == pytest.approx(norm(y - x) / norm(x))
    assert found.max_abs == np.abs(y - x).max()
    assert found.cosine == pytest.approx(np.vdot(x, y).real / norm(x) / norm(y))
    assert found.changed == np.mean(x != y)
    np.testing.assert_allclose(found.delta.ravel(), y - x, rtol=1e-6)


def test_edges(path):
    a = {
        "same": [np.nan, np.inf],
        "zero": [0.0],
        "huge": [3e200, 0.0],
        "long": [2**60],
        "nan": [1.0],
    }
    b = {
        "same": a["same"],
        "zero": [2.0],
        "huge": [0.0, 4e200],
        "long": [2**60 + 1],
        "nan": [np.nan],
    }
    other = {"empty": np.zeros(0), "text": np.array([b"a", b"b"], object), "scalar": 1.0}
    found = diff_of(path, a | other, b | other | {"text": np.array([b"a", b"c"], object)})
    assert (found["same"].l2, found["same"].changed, found["same"].cosine) == (0, 0, 1)
    assert found["zero"].relative == np.inf
    assert found["huge"].l2 == pytest.approx(5e200)
    assert (found["long"].l2, found["long"].delta.tolist()) == (1, [1])
    assert np.isnan(found["nan"].max_abs) and np.isnan(found.l2) and found["nan"].changed == 1
    assert (found["empty"].changed, found["text"].changed) == (0, 0.5)
    assert found["scalar"].delta.shape == ()


def test_added_removed_and_reshaped_are_reported(path):
    one = np.ones(2)
    found = diff_of(path, {"a": one, "b": one, "c": one}, {"a": one * 2, "c": np.ones(3), "d": one})
    assert (list(found), found.added, found.removed) == (["a"], ["d"], ["b"])
    assert found.reshaped == {"c": ((2,), (3,))}
    assert [line.split()[-1] for line in str(found).splitlines()[2:]] == [
        *("100.0%", "reshaped", "removed", "added")
    ]
    with pytest.raises(KeyError, match="'d' was added"):
        found["d"]


def test_names_are_shown_as_text(path):
    frame = {"<b>\x1b[31m": np.ones(1)}
    found = diff_of(path, frame, frame)
    assert "\x1b" not in str(found) + found._repr_html_()
    assert "&lt;b&gt;" in found._repr_html_()


def test_across_archives(tmp_path):
    a = arrays.write(tmp_path / "a.tar", arrays.drifting(2, seed=1))
    b = arrays.write(tmp_path / "b.tar", arrays.drifting(2, seed=2))
    first, second = (trajstore.Trajectory(tmp_path / name) for name in ("a.tar", "b.tar"))
    found = trajstore.diff(first[1], second[0])
    arrays.assert_same_bits(found["bias"].delta, b[0]["bias"] - a[1]["bias"])
    assert first[0] != second[0]


def test_totals_leave_counters_out_and_a_change_from_zero_is_not_infinite(path):
    frames = [
        {"w": np.full(4, w), "b": np.full(1, w - 1), "n": np.int64(500 * w)} for w in (1.0, 2)
    ]
    with trajstore.Trajectory(path, "w") as run:
        for frame in frames:
            run.append(frame | {"w": frame["w"].astype(float), "b": frame["b"].astype(float)})
        found = run.diff(0, 1)
    assert (found.l2, found.max_abs, found["n"].l2) == (pytest.approx(5**0.5), 1, 500)
    assert "from 0" in str(found) and "inf" not in str(found).partition("\n")[2]
