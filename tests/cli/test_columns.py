"""No two columns get one name."""

import csv

import trajstore
from trajstore._cli import main

NAMES = ["label", "metrics/label", "=a", "'=a", "b\n", "b\\n", "loss"]


def test_columns_differ_after_escaping_and_keep_their_values(path, capsys):
    with trajstore.Trajectory(path, "w") as run:
        run.append({"n": 1}, metrics={name: i for i, name in enumerate(NAMES)})
    expected = ["metrics/metrics/label", "metrics/label", "metrics/'=a", "'=a", "metrics/b\\n"]
    expected += ["b\\n", "loss"]
    assert main(["log", str(path), "--csv"]) == 0
    (row,) = csv.DictReader(capsys.readouterr().out.splitlines())
    assert row["label"] == "0" and [float(row[name]) for name in expected] == [*range(7)]
    assert main(["log", str(path)]) == 0
    expected[2] = "=a"
    assert capsys.readouterr().out.splitlines()[0].split() == ["#", "label", "time", *expected]
