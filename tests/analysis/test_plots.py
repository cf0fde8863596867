import io

import numpy as np
import pytest
from matplotlib.figure import Figure

import trajstore
from tests.support import arrays
from trajstore.errors import NotFoundError, UsageError

FRAMES = arrays.drifting(6, shapes={"$a_{/kernel": (40, 30), "b/kernel": (30,), "b/bias": (3,)})


@pytest.fixture
def run(path):
    with trajstore.Trajectory(path, "w") as run:
        for i, frame in enumerate(FRAMES):
            run.append(frame, str(5 * i), metrics={"loss": 9 - i, "<b>": i})
        yield run


def drawn(plot, *arguments):
    ax = Figure().subplots()
    assert plot(*arguments, ax=ax) is ax
    ax.figure.savefig(io.BytesIO())
    return ax


def test_plots_show_the_right_numbers(run):
    (line,) = drawn(trajstore.plot.metrics, run).lines
    assert line.get_xydata().tolist() == [[5 * i, 9 - i] for i in range(6)]
    cells = drawn(trajstore.plot.changes, run).collections[0].get_array().reshape(-1, 6)
    old, new = (np.concatenate([frame["b/kernel"], frame["b/bias"]]) for frame in FRAMES[2:4])
    assert np.isclose(cells[1, 3], np.linalg.norm(new - old) / np.linalg.norm(old), 1e-4)
    (line,) = drawn(trajstore.plot.distribution, run[1:], "$a_{/kernel").lines
    assert np.allclose(line.get_ydata(), [np.median(frame["$a_{/kernel"]) for frame in FRAMES[1:]])
    (line,) = drawn(trajstore.plot.pca, run).lines
    np.testing.assert_equal(line.get_xydata(), run.pca().coordinates)


def test_broken_and_single_frames_plot(run):
    run.append(
        {name: array * np.nan for name, array in FRAMES[0].items()}, "x", metrics={"loss": 1}
    )
    for view in (run, run[:1], run[-1:]):
        for plot in (trajstore.plot.metrics, trajstore.plot.changes, trajstore.plot.pca):
            drawn(plot, view)
        drawn(trajstore.plot.distribution, view, "b/bias")
    red = drawn(trajstore.plot.changes, run).collections[2].get_array()
    assert red.reshape(2, -1).count(0).tolist() == [0] * 6 + [2]  # flat in older matplotlibs


def test_wrong_names_are_errors(run):
    with pytest.raises(NotFoundError, match="Metrics: 'loss'"):
        trajstore.plot.metrics(run, "acc")
    with pytest.raises(NotFoundError, match="Did you mean 'b/bias'"):
        trajstore.plot.distribution(run, "b/bia")
    with pytest.raises(UsageError, match="no frames to plot"):
        trajstore.plot.pca(run[:0])


def test_notebook_tables_escape_names_and_stay_short(run):
    for _ in range(20):
        run.append(FRAMES[0])
    assert run._repr_html_().count("<tr>") == 12 and "26 frames" in run._repr_html_()
    for shown in (run, run[0]):
        assert "&lt;b&gt;" in shown._repr_html_() and "<b>" not in shown._repr_html_()
    assert "<td>40x30</td>" in run[0]._repr_html_() and "update_ratio" in run.stats()._repr_html_()
    assert run.diff(0, 1).to_pandas().l2.tolist() == [one.l2 for one in run.diff(0, 1).values()]


def test_runs_of_different_periods_line_up(tmp_path):
    for period in (1, 5):
        with trajstore.Trajectory(tmp_path / f"{period}.tar", "w") as run:
            for epoch in range(0, 11, period):
                metrics = {"loss": 20 - epoch}
                run.append({"w": np.ones(1)}, metrics=metrics, epoch=epoch, step=7 * epoch)
    for x, title, each in ((None, "step", 7), ("epoch", "epoch", 1)):
        ax = trajstore.plot.metrics(str(tmp_path / "*.tar"), x=x)
        assert ax.get_xlabel() == title and len(ax.lines) == 2
        assert all((one.get_xdata() == each * (20 - one.get_ydata())).all() for one in ax.lines)
    assert "at step" in str(trajstore.compare(str(tmp_path / "*.tar")))
    with pytest.raises(trajstore.errors.UsageError, match="cannot plot by 'batch'"):
        trajstore.plot.metrics(tmp_path / "1.tar", x="batch")
