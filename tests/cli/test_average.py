import numpy as np
import pytest

import trajstore
from trajstore._cli import main


@pytest.fixture
def archive(path):
    with trajstore.Trajectory(path, "w") as run:
        for value, loss in [(1, 0.9), (2, 0.1), (4, 0.5), (8, 0.2)]:
            run.append({"w": np.full(2, value, "f4")}, metrics={"val_loss": loss})
    return str(path)


@pytest.mark.parametrize(
    ("options", "mean"),
    [
        ([], 3.75),
        (["--last", "2"], 6),
        (["--best", "2"], 5),
        (["--best", "2", "--metric", "val_loss", "--mode", "max"], 2.5),
        (["--last", "2", "--decay", "0.25"], 7.2),
        (["--best", "2", "--weights", "2, 1"], 4),
    ],
)
def test_the_mean_is_exported(archive, tmp_path, options, mean):
    out = tmp_path / "mean.npz"
    assert main(["average", archive, str(out), *options]) == 0
    np.testing.assert_allclose(np.load(out)["w"], [mean, mean], 1e-6)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--last", "0"], "a count from 1 to 4, found 0"),
        (["--best", "5"], "a count from 1 to 4, found 5"),
        (["--weights", "1;2"], "expected --weights like"),
        (["--weights", "1,2"], "4 finite numbers"),
        (["--metric", "loss"], "goes with --best"),
    ],
)
def test_mistakes_are_named(archive, tmp_path, capsys, options, said):
    out = tmp_path / "mean.npz"
    assert main(["average", archive, str(out), *options]) == 2
    assert said in capsys.readouterr().err and not out.exists()
