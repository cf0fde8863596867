"""The oldest releases that setup.cfg allows really work. `tests/run --full` installs them."""

import configparser
import subprocess

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.support import processes

NOT_FOR_USERS = {"gtar", "benchmarks", "test", "test-full"}
# The tests that put each requirement to work.
USED_IN = {
    "numpy": ["history/test_reading.py", "history/test_values.py", "analysis/test_diff.py"],
    "zstandard": ["formats/codec/test_lossless.py::test_deltas_go_on_after_reopening"],
    "xxhash": ["formats/test_golden.py::test_every_value_of_every_codec"],
    "ml-dtypes": [
        "formats/test_specification.py::test_every_dtype_keeps_its_bits_alone_and_as_a_delta"
    ],
    "cloudpickle": ["frameworks/test_custom_classes.py"],
    "lz4": ["formats/test_old_archives.py::test_weights_and_predictions_also_after_converting"],
    "tqdm": ["tools/test_convert.py::test_selections"],
    "tensorflow": ["tools/datasets/test_datasets.py", "checkpoints/test_export.py"],
    "keras": [
        "trainers/keras/test_logger.py::test_logs_initial_weights_then_each_epoch_with_its_fields",
        "trainers/keras/test_logger.py::test_batches_are_counted_under_steps_per_execution",
        "trainers/keras/test_logger.py::test_averaged_weights_get_an_end_frame",
        "trainers/keras/test_logger.py::test_early_stopping",
        "trainers/keras/test_resume.py::test_complete_groups_are_skipped_and_more_epochs_go_on",
        "frameworks/test_keras_models.py",
    ],
    "scikit-learn": ["cli/test_reports.py::test_demo_trains_and_rebuilds"],
    "h5py": ["cli/test_questions.py::test_diff_against_each_kind_of_checkpoint"],
    "safetensors": ["checkpoints/test_export.py"],
    "matplotlib": ["analysis/test_plots.py", "trajectory/test_compare.py"],
    "pandas": ["analysis/test_stats.py", "analysis/test_pca.py"],
    "starlette": ["viewer/test_page.py::test_server_is_local_and_read_only"],
    "uvicorn": ["viewer/test_page.py::test_server_is_local_and_read_only"],
    "ray": [
        "trainers/ray/test_checkpoints.py",
        "trainers/ray/test_restarts.py::test_best_weights_outlive_a_kill_between_fits",
    ],
    "fsspec": ["storage/test_urls.py"],
    "s3fs": ["storage/test_urls.py"],
}
# These are in an environment of their own.
TRAINERS_USED_IN = {
    "torch": [
        "frameworks/torch",
        "trainers/own_loop/test_recorder.py",
        "checkpoints/torch/test_torch_files.py",
    ],
    "lightning": ["trainers/torch/test_trainers.py", "checkpoints/torch/test_lightning_files.py"],
    "transformers": ["trainers/torch/test_trainers.py", "checkpoints/torch/test_hugging_face.py"],
    "accelerate": ["trainers/torch/test_trainers.py"],
    "peft": ["checkpoints/torch/test_hugging_face.py"],
    "jax": ["frameworks/test_flax.py"],
    "flax": ["frameworks/test_flax.py"],
}
ENVIRONMENTS = {"lowest": USED_IN, "lowest_trainers": TRAINERS_USED_IN}
LEFT_OUT = [
    "test_model_without_a_config",  # Keras 3.11 makes one up, so only loading shows the problem
    "test_a_sharded_checkpoint_of_two_ranks",  # PyTorch 2.6 cannot train with FSDP2 on a CPU
    "test_an_averaged_models_frames",  # Lightning 2.5 has no WeightAveraging
    "test_an_abstract_target_gets_arrays_with_its_sharding",  # JAX 0.6 has no set_mesh
    # docs/trainers.md lists these two as limits of PyTorch 2.6.
    "(test_a_checkpoint_larger_than_the_memory_allowed and 1.pt)",
    "(test_training_goes_on_as_if_unbroken and Adagrad)",
]


def run(environment, *arguments):
    python = processes.ROOT / ".venv" / environment / "bin/python"
    options = {"env": processes.environment(), "capture_output": True, "text": True}
    done = subprocess.run([python, *arguments], cwd=processes.ROOT, timeout=1200, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def declared():
    setup = configparser.ConfigParser()
    setup.read(processes.ROOT / "setup.cfg")
    extras = setup["options.extras_require"]
    lists = [setup["options"]["install_requires"]]
    lists += [extras[name] for name in extras if name not in NOT_FOR_USERS]
    return [Requirement(line) for text in lists for line in text.splitlines() if line]


def test_each_requirement_has_tests():
    assert {canonicalize_name(one.name) for one in declared()} == {*USED_IN, *TRAINERS_USED_IN}


@pytest.mark.parametrize("environment", ENVIRONMENTS)
def test_each_requirement_is_installed_at_its_bound(environment):
    own = [one for one in declared() if canonicalize_name(one.name) in ENVIRONMENTS[environment]]
    code = "import importlib.metadata as m, sys; print(*map(m.version, sys.argv[1:]))"
    versions = run(environment, "-c", code, *(one.name for one in own)).split()
    for requirement, version in zip(own, versions, strict=True):
        bounds = [Version(one.version) for one in requirement.specifier if one.operator == ">="]
        assert bounds, f"{requirement} needs a lower bound"
        bound = bounds[0].release
        assert Version(version).release[: len(bound)] == bound, f"{requirement} gave {version}"


@pytest.mark.parametrize("environment", ENVIRONMENTS)
def test_lowest_versions_pass(environment):
    used = ENVIRONMENTS[environment].values()
    tests = sorted({f"tests/{test}" for tests in used for test in tests})
    chosen = " and ".join(f"not {name}" for name in LEFT_OUT)
    options = ["-n0", "-q", "--tb=short", "--disable-warnings", "-k", chosen]
    options += ["--no-keras"] if environment == "lowest_trainers" else []
    run(environment, "-m", "pytest", *options, *tests)
