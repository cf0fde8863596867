import json

import numpy as np
import pytest

import trajstore
from tests.support import arrays, processes
from trajstore._cli import main

FRAMES = arrays.drifting(4)


@pytest.fixture(autouse=True)
def archives(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with trajstore.Trajectory("run.tar", "w") as run:
        for i, (frame, loss) in enumerate(zip(FRAMES, [np.nan, 1, 3, 2], strict=True)):
            run.append(frame, str(5 * i), metrics={"val_loss": loss, "odd": i})
    for group in ("fold1", "a@b"):
        arrays.write("k@2.tar", FRAMES, "a", group=group)
    (tmp_path / "empty.tar").touch()
    (tmp_path / "foreign.tar").write_text("hello")


def report(capsys, *arguments):
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


def test_info(capsys):
    (group,) = report(capsys, "info", "run.tar")["groups"]
    assert (group["frames"], group["last"], group["parameters"]) == (4, "15", 1230)
    assert group["tensors"][0] == {"name": "kernel", "dtype": "float32", "shape": [40, 30]}
    assert [one["name"] for one in report(capsys, "info", "k@2.tar")["groups"]] == ["fold1", "a@b"]
    assert main(["info", "run.tar"]) == 0
    assert "1,230 values in 2 tensors" in capsys.readouterr().out


def test_log(capsys):
    rows = report(capsys, "log", "run.tar")
    assert [(row["label"], row["metrics"]["val_loss"]) for row in rows[:2]] == [
        ("0", None),
        ("5", 1),
    ]
    assert main(["log", "run.tar"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].split() == ["#", "label", "time", "val_loss", "odd"]
    assert lines[3].split()[:2] + lines[3].split()[-2:] == ["2", "10", "3", "2"]


@pytest.mark.parametrize(
    ("typed", "a", "b"),
    [
        ("run.tar", 0, 3),
        ("run.tar 5 #2", 1, 2),
        ("run.tar@best:val_loss run.tar", 1, 3),
        ("run.tar@max:val_loss run.tar@#-4", 2, 0),
        ("k@2.tar::fold1@1 k@2.tar::a@b@2", 1, 2),
    ],
)
def test_diff_finds_the_frames(capsys, typed, a, b):
    found = report(capsys, "diff", *typed.split())["tensors"]["bias"]["l2"]
    assert found == pytest.approx(np.linalg.norm(FRAMES[b]["bias"] - FRAMES[a]["bias"]))


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("info missing.tar", "missing.tar: cannot open it: No such file"),
        ("log empty.tar", "empty.tar: expected an archive, but the file is empty"),
        ("info foreign.tar", "foreign.tar: this is not"),
        ("log k@2.tar", "choose a group, one of 'fold1', 'a@b'"),
        ("info k@2.tar::fold", "Groups: 'fold1', 'a@b'"),
        ("diff run.tar 0 7", "Labels: '0', '5', '10', '15'"),
        ("diff run.tar 0 #7", "0 to 3"),
        ("diff run.tar --tensor nope", "It has: 'kernel', 'bias'"),
        ("diff run.tar@best:odd run.tar", "min:odd or max:odd"),
        ("diff run.tar@5", "expected two frames"),
        ("log run.tar@5", "Leave out '@5'"),
        ("demo run.tar", "--force"),
    ],
)
def test_error_is_one_line_and_a_failing_status(capsys, typed, said):
    assert main(typed.split()) == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert said in printed.err


@pytest.mark.full
def test_demo_trains_and_rebuilds():
    printed = processes.python(
        "-m", "trajstore", "demo", "demo.tar", "--epochs", "6", keras="tensorflow"
    ).stdout
    scores = [float(line.split()[-1][:-1]) for line in printed.splitlines() if "accuracy" in line]
    assert scores[0] < 30 and scores[0] < scores[1] < scores[2] and scores[2] > 85
    assert "hidden_1/kernel" in printed and "6 Keras checkpoints" in printed
    assert len(trajstore.Trajectory("demo.tar")) == 7
