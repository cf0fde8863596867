import contextlib
import gc
import importlib
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from tests.support import buckets

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # idle threads would spin on the other worker's core
# Or bitsandbytes would ask the Hub for this kernel on being imported.
os.environ["LOCAL_KERNELS"] = f"kernels-community/quantization-bitsandbytes={os.devnull}"
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # compiling is all that takes time

gc.set_threshold(50_000)  # the frameworks make objects by the million
# A job that a script starts with `&` ignores Ctrl-C, and so would the processes that tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.data_too_large],
)
settings.load_profile("seeded")

# Every test in these counts as marked `full`, and the quick tier does not even import them.
FULL_ONLY = [
    "frameworks/test_rebuild_in_a_fresh_process.py",
    "frameworks/test_flax.py",
    "frameworks/torch",
    "formats/codec/test_builds.py",
    "formats/test_classic.py",
    "checkpoints/torch",
    "checkpoints/test_orbax.py",
    "trainers/keras/test_tuner.py",
    "trainers/own_loop",
    "trainers/torch",
    "trainers/ray",
    "frameworks/torch_distributed",
    "storage/test_buckets.py",
    "storage/test_other_stores.py",
    "storage/test_rights.py",
    "quota/test_everywhere.py",
    "test_benchmarks.py",
    "test_lower_bounds.py",
    "test_notebooks.py",
    "test_windows.py",
    "tools/datasets",
    "viewer/test_page.py",
    "viewer/test_real_runs.py",
    "analysis/test_doctor_on_language_models.py",
]


def _is_full_only(path):
    return any(path.is_relative_to(Path(__file__).parent / name) for name in FULL_ONLY)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests marked `full`")
    parser.addoption("--no-keras", action="store_true", help="and those with the `keras` fixture")


def pytest_ignore_collect(collection_path, config):
    return (config.getoption("quick") and _is_full_only(collection_path)) or None


def pytest_itemcollected(item):
    if _is_full_only(item.path):
        item.add_marker("full")


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        if config.getoption("no_keras") and "keras" in item.fixturenames:
            return True
        return config.getoption("quick") and item.get_closest_marker("full")

    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = [one for one in items if not is_left_out(one)]


_modules_frozen = [0]


def pytest_runtest_setup():
    """Or every collection would walk all of each framework that has been imported."""
    if len(sys.modules) > _modules_frozen[0] + 300:
        _modules_frozen[0] = len(sys.modules)
        gc.collect()
        gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


def _fail_if_skipped(report):
    if report.skipped:
        report.outcome = "failed"
        report.longrepr = f"A skipped test proves nothing: {report.longrepr}"
    return report


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.tar"


@pytest.fixture(scope="module", params=["kernel", "numpy"])
def each_codec(request):
    """For a whole module, as `pytestmark`."""
    from trajstore._formats.codec import native

    with mock.patch.object(native, "kernel", native.kernel if request.param == "kernel" else None):
        yield request.param


@pytest.fixture
def decoded(monkeypatch):
    """Each record that gets decoded, with the bytes of it."""
    from trajstore._formats.packed.frames import decoder

    found, make_plan = [], decoder.make_plan

    def noting(*arguments):
        plan = make_plan(*arguments)
        found.extend((place.key, plan.part(plan.chunks)[0]) for place in plan.places)
        return plan

    monkeypatch.setattr(decoder, "make_plan", noting)
    monkeypatch.setattr(decoder.Decoder, "read_in_kernel", lambda *a: [None] * len(a[-1]))
    return found


@pytest.fixture
def in_pieces(monkeypatch):
    """Makes every frame a large one, and a tensor of over 512 KiB too."""
    monkeypatch.setattr("trajstore._base.memory_use.LARGE_FRAME", 0)
    monkeypatch.setattr("trajstore._base.memory_use.BATCH_BYTES", 512 << 10)


@pytest.fixture
def new_process(monkeypatch):
    """Call it to have resumable runs forget those that came before them."""

    def forget():
        monkeypatch.setattr("trajstore._trainers.setups.resume_check._trained", {})
        if "keras" in sys.modules or "tf_keras" in sys.modules:
            monkeypatch.setattr("trajstore._trainers.keras.resume._scripts", {})

    return forget


@pytest.fixture
def keras():
    import keras

    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    return keras


@pytest.fixture(params=["keras", pytest.param("tf_keras", marks=pytest.mark.full)])
def either_keras(request):
    keras = importlib.import_module(request.param)
    keras.utils.set_random_seed(0)
    return keras


@pytest.fixture(scope="session")
def s3_server():
    with buckets.seaweedfs() as port:
        yield port


@pytest.fixture
def bucket(s3_server, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with contextlib.closing(buckets.Bucket(s3_server)) as found:
        yield found
