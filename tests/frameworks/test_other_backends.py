"""The tests of sharing, parts, .h5 files and effective weights, on JAX and PyTorch."""

import pytest

from tests.support import processes


@pytest.mark.full
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_backend(backend, tmp_path):
    processes.script(
        """
        import importlib, pathlib, tempfile, warnings
        import keras, trajstore
        from tests.frameworks import test_parts as parts, test_shared_layers as shared
        from tests.analysis import test_effective as effective
        from tests.support import shared_models

        def new():
            return pathlib.Path(tempfile.mkdtemp(dir="."))

        warnings.simplefilter("error", trajstore.errors.TrajstoreWarning)
        for make in shared_models.SHARING:
            shared.test_shared_layer_is_rebuilt_as_one(keras, new() / "run.tar", make)
        shared.test_training_goes_on_as_with_the_original(keras, new() / "run.tar")
        parts.test_part_that_holds_a_shared_layer(keras, new() / "run.tar", new())
        parts.test_parts_of_a_subclass_without_a_config(keras, new() / "run.tar", new())
        h5 = importlib.import_module("tests.checkpoints.test_h5_order")
        h5.test_weights_go_to_their_layers_whatever_is_frozen(keras, new(), "abc", "abc", False)
        for case in [("dense", "int4/4", True), ("embedding", "int8", True), ("conv", None, True)]:
            check = effective.test_difference_is_that_of_what_keras_computes_with
            check(keras, new() / "run.tar", *case)
        """,
        cwd=tmp_path,
        keras=backend,
    )
