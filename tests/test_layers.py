"""Imports point down, and reading imports no framework."""

import ast

import pytest

import trajstore
from tests.support import processes, training

PACKAGE = processes.ROOT / "trajstore"
# Top first. A module may import from its own entry and from the rows below.
LAYERS = [
    {"__main__"},
    {"_cli"},
    {"_viewer"},
    {"__init__"},
    {"callbacks", "lightning", "transformers", "ray", "plot"},
    {"_trainers"},
    {"_checkpoints"},
    {"_tools"},
    {"trajectory"},
    {"_analysis"},
    {"_frameworks"},
    {"_history"},
    {"_formats"},
    {"_storage"},
    {"_base"},
    {"errors"},
    {"_secrets"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imported_layers(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0
            modules = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for package, name, *_ in ([*module.split("."), ""] for module in modules):
            if package == "trajstore":
                yield name if name in DEPTH else "__init__"


def test_imports_point_down():
    edges = {
        (file.relative_to(PACKAGE).parts[0].removesuffix(".py"), imported)
        for file in PACKAGE.rglob("*.py")
        for imported in imported_layers(file)
    }
    assert ("trajectory", "_history") in edges
    assert not [(a, b) for a, b in edges if a != b and DEPTH[a] >= DEPTH[b]]


@pytest.mark.parametrize(
    ("folder", "unknown"),
    [
        ("_formats/gtar", "_formats.packed"),
        ("_formats/packed", "_formats.gtar"),
        ("_formats/packed/log", "_formats.packed.frames"),
        ("_history", "_formats.gtar"),
        ("_history", "_formats.packed"),
        ("_formats/codec", "_storage"),
        ("_trainers/lightning", "_trainers.transformers"),
        ("_trainers/transformers", "_trainers.lightning"),
    ],
)
def test_folder_knows_nothing_of(folder, unknown):
    files = list((PACKAGE / folder).rglob("*.py"))
    assert files and not [file for file in files if f"trajstore.{unknown}" in file.read_text()]


def test_reading_diffing_and_the_command_import_no_framework(path, keras):
    training.fit(training.small_model(keras), trajstore.Logger(path))
    processes.script(
        """
        import sys, trajstore
        from trajstore._cli import main
        run = trajstore.Trajectory(sys.argv[1])
        run.get_weights(), run.series("dense/bias"), run.best("loss"), str(run.diff(0, -1))
        run.stats()["distance"], run.average(), run.pca()
        for command in ("info", "log", "diff", "stats", "doctor", "compare"):
            assert main([command, sys.argv[1]]) == 0
        assert not {"keras", "tf_keras", "tensorflow", "torch", "jax"} & set(sys.modules)
        assert "ml_dtypes" not in sys.modules  # which can take a second
        """,
        path,
    )
