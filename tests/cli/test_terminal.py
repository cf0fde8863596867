"""The commands on a terminal, with a model of 300 tensors."""

import json
import sys

import numpy as np
import pytest

import trajstore
from trajstore._cli import main

PARTS = [f"self_attn.{one}_proj" for one in "qkvo"] + ["mlp.up_proj", "mlp.down_proj"]
NAMES = [f"base_model.model.model.layers.{n}.{one}.weight" for n in range(50) for one in PARTS]


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("terminal") / "run.tar"
    for number, group in enumerate(("a", "b")):
        source = {name: np.ones((2, 2)) for name in NAMES}
        settings = {f"setting_{n}": n + number for n in range(60)}
        parts = source | {"count": trajstore.State(np.zeros(1))}
        with trajstore.Recorder(path, parts, group=group, metadata=settings) as recorder:
            for epoch in recorder.range(3):
                for values in source.values():
                    values += 0.01
                source[NAMES[123]] += 5
                others = {f"gradient_of_layer_{n}": n for n in range(50)}
                recorder.log(others | {"val_loss": abs(epoch - 1) + number})
    return path


@pytest.fixture
def run(archive, capsys, monkeypatch):
    def run(command, *more, is_terminal=True):
        monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
        monkeypatch.chdir(archive.parent)
        monkeypatch.setenv("COLUMNS", "80")
        assert main([command, "run.tar" if command == "compare" else "run.tar::a", *more]) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("command", ["info", "stats", "diff", "log", "compare"])
def test_it_fits_and_says_how_to_get_the_rest(run, command):
    lines = run(command).splitlines()
    assert len(lines) <= 45 and max(map(len, lines)) <= 80 and "--all" in "".join(lines)
    whole = run(command, "--all")
    assert {"log": "gradient_of_layer_49", "compare": "setting_59"}.get(command, NAMES[-1]) in whole
    assert json.loads(run(command, "--json")) == json.loads(
        run(command, "--json", is_terminal=False)
    )
    assert command == "compare" or NAMES[0] in run(command, is_terminal=False) or command == "log"
    assert "val_loss" in "".join(lines) or command in ("stats", "diff")


def test_top_keeps_what_matters_most(run, archive):
    for command in ("stats", "diff"):
        assert "20.self_attn.o_proj" in run(command, "--top", "1")
        assert "21.self" not in run(command, "--top", "1")
    assert run("log", "--top", "1").splitlines()[1].split()[:2] == ["2", "2"]
    assert run("compare", "--top", "1").splitlines()[2].startswith("a ")
    assert main(["stats", f"{archive}::a", "--top", "1", "--csv"]) == 2


def test_info_counts_the_state_files(run, archive):
    sizes = [one.stat().st_size for one in archive.parent.glob("*.state-*")]
    found = json.loads(run("info", "--json"))["files"]["state file"]
    assert found == {"count": 2, "bytes": sum(sizes)} and "2 state files" in run("info")


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: {"w": x}, lambda x: [x], np.ndarray.tolist]
)
def test_no_error_prints_a_models_values(path, wrap):
    values = wrap(np.full(20, 0.4321))
    with trajstore.Trajectory(path, "w") as own:
        own.append({"w": np.ones(1)})
        for call in (
            lambda: trajstore.Recorder(values, path),
            lambda: trajstore.export(values, path.with_name("out.npz")),
            lambda: trajstore.diff(values, own[0]),
            lambda: own.append({}, metrics={"loss": values}),
            lambda: own.append({"w": np.ones(1)}, values),
            lambda: own.restore({"w": np.ones(1)}, values),
            lambda: own.tag(values, 0),
            lambda: own.diff(0, values),
        ):
            with pytest.raises(trajstore.errors.TrajstoreError) as raised:
                call()
            assert "4321" not in str(raised.value)
