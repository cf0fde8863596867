import gc
import os

import pytest
from hypothesis import HealthCheck, settings

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # idle threads would spin on the other worker's core
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # compiling is all that takes time

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.data_too_large],
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or every collection would walk all of TensorFlow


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


@pytest.fixture
def keras():
    import keras

    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    return keras
