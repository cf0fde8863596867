"""Real training in one process; rebuilding in another that has only the archives."""

import json

import pytest

from tests.support.processes import ROOT, python

SUPPORT = ROOT / "tests" / "support"
PORTABLE = [
    *("sequential", "built_in_fit", "nested", "shared", "subclassed", "custom_layers"),
    *("lambda_layer", "sequence", "mixed_precision", "normalization"),
]
NEED_TENSORFLOW = [
    *("discretization", "text_vectorization", "tf_idf", "string_lookup", "vocabulary_file"),
]
SETUPS = {
    "tensorflow": ("keras", "tensorflow", PORTABLE + NEED_TENSORFLOW),
    "tf_keras": ("tf_keras", "tensorflow", PORTABLE + NEED_TENSORFLOW),
    "jax": ("keras", "jax", PORTABLE),
    "torch": ("keras", "torch", PORTABLE),
}
NEED_THEIR_CODE = {
    "subclassed": "'Net'",
    "custom_layers": "'Block'",
    "mixed_precision": "'Plain'",
    "lambda_layer": "Lambda",
}


@pytest.fixture(scope="module")
def rebuilt(tmp_path_factory):
    results = {}

    def of(setup):
        if setup not in results:
            package, backend, names = SETUPS[setup]
            folder = tmp_path_factory.mktemp(setup)
            options = {"cwd": folder, "keras": backend}
            results[setup] = None  # a failure is not worth repeating for each model
            trained = python(SUPPORT / "zoo.py", package, folder, *names, **options)
            assert "TrajstoreWarning" not in trained.stderr
            output = python(SUPPORT / "rebuild_zoo.py", folder, **options).stdout
            results[setup] = json.loads(output.splitlines()[-1])
        return results[setup]

    return of


@pytest.mark.parametrize(
    ("setup", "name"),
    [
        pytest.param(setup, name, marks=pytest.mark.xdist_group(setup))
        for setup, (_, _, names) in SETUPS.items()
        for name in names
    ],
)
def test_rebuilt_model_predicts_exactly_and_evaluates(rebuilt, setup, name):
    result = rebuilt(setup)[name]
    assert "error" not in result, result["error"]
    if name in NEED_THEIR_CODE:
        assert NEED_THEIR_CODE[name] in result["refusal"]
        assert "safe_mode=False" in result["refusal"]
    else:
        assert result["refusal"] is None
