"""The core works on Python for Windows, run by Wine. `tests/run --full` installs both."""

import os
import subprocess

import pytest

from tests.support import processes

WINDOWS = processes.ROOT / ".venv/windows"
# Of these, the quick tests that need no Keras.
TESTS = {
    "system": ["test_any_system.py", "support/windows_only.py", "storage/test_contract.py"],
    "history": [
        "history",
        "trainers/test_fit_writer.py",
        "frameworks/test_packed_values.py",
        "trajectory/test_map.py",
    ],
    "quota": ["quota/test_keep.py"],
    "formats": [
        "formats/codec/test_lossless.py",
        "formats/test_golden.py",
        "formats/test_old_archives.py",
    ],
    "tools": ["cli", "tools", "checkpoints", "analysis/test_diff.py", "analysis/test_stats.py"],
}
LEFT_OUT = [
    "test_against_a_dict",  # slow under Wine
    "test_killed_zip_is_read_at_any_cut",  # likewise
    "test_choosing_tolerance",  # likewise
    "test_processes_take_closures",  # any ProcessPoolExecutor hangs now and then under Wine 8
    "test_array_formats",  # safetensors does not load under Wine 8
    "test_archive_that_stands_on_a_base",  # likewise
    "test_peaks_stay_far_below_a_frame",  # likewise
    "test_bases",  # they delete a base that is open, which Windows does not allow
    "test_sparse_steps",  # only the compiled codec writes those
    "test_what_exports_is_readable_by_others",  # Windows has no umask
    "test_tensors_that_come_go_or_are_odd",  # needs pandas
    "test_frames_sort_in_the_order_of_training_in_pandas",  # likewise
    "http",  # needs fsspec
    "test_saved_dataset",  # needs TensorFlow
]


@pytest.mark.xdist_group("wine")  # the first run sets Wine up
@pytest.mark.parametrize("part", TESTS)
def test_core_passes_on_windows(part, tmp_path):
    command = ["wine", WINDOWS / "python/python.exe", "-m", "pytest", "--quick", "--no-keras", "-q"]
    command += ["--tb=short", "-p", "no:cacheprovider", "-o", "addopts=--import-mode=importlib"]
    command += ["-k", " and ".join(f"not {name}" for name in LEFT_OUT), "--maxfail=3"]
    command += [f"--basetemp=Z:{tmp_path}", *(f"tests/{name}" for name in TESTS[part])]
    settings = {name: value for name, value in os.environ.items() if not name.startswith("PYT")}
    settings.update(WINEPREFIX=str(WINDOWS / "wine"), WINEDEBUG="-all", LC_ALL="C.UTF-8")
    # Python does not start under Wine unless its three streams are pipes.
    options = {"input": b"", "capture_output": True, "timeout": 900}
    done = subprocess.run(command, cwd=processes.ROOT, env=settings, **options)
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")
