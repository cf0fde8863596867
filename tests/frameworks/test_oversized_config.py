"""`load` allocates no more than the frame's tensors justify."""

import pytest

from tests.support.processes import ROOT, python
from trajstore._base.types import Description, ModelPart, TensorSpec
from trajstore._frameworks.keras import budget


@pytest.mark.parametrize(
    ("package", "backend"),
    [
        ("keras", "tensorflow"),
        ("tf_keras", "tensorflow"),
        *(pytest.param("keras", name, marks=pytest.mark.full) for name in ("jax", "torch")),
    ],
)
def test_oversized_config_is_refused_before_it_allocates(tmp_path, package, backend):
    python(ROOT / "tests/support/oversized.py", package, tmp_path, keras=backend)


def test_ties_cannot_raise_the_limit_at_will():
    tied = {f"copy{i}": "w" for i in range(10_000)}
    part = ModelPart("", Description("", "{}", {"tied": tied}), {}, None)
    found = budget.of_frame([TensorSpec("w", "w", "float32", (1000, 1000))], part)
    assert found.limit == 64_000_000 + budget.SPARE


def test_argument_that_becomes_a_long_list_is_refused(keras):
    config = {"class_name": "StringLookup", "config": {"num_oov_indices": 10**9}}
    with (
        pytest.raises(budget.OverBudget, match="num_oov_indices"),
        budget.enforced(budget.Budget(0, budget.SPARE), keras, config),
    ):
        pass
