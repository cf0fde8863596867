import os
import re
import sys

import nbformat
import pytest
from jupyter_client import KernelManager
from nbclient import NotebookClient

from tests.support import processes

# What each must show, and how many plots.
EXPECTED = {
    "1-log-replay-diff": (r"13 frames.*hidden_1/kernel", 3),
    "2-find-the-divergence": (
        r"last good: 8 first bad: 9.*from frame '8'.*accuracy: 0\.9.*nothing wrong found",
        2,
    ),
    "3-average-late-epochs": (r"mean of the last 10 +0\.9\d+.*shipped: ", 1),
    "4-fine-tune-with-lora": (
        r"after frame 25.*13 frames of 9\d MB, and the state: \d MB.*best: .*accuracy 0\.[7-9]"
        r".*26 of \d+ tensors moved.*nothing wrong found",
        1,
    ),
    "5-compare-a-sweep": (
        r"lowest val_loss.*learning_rate +dropout.*highest test_accuracy.*of the mean: 0\.[89]",
        4,
    ),
}


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """One for all, since starting TensorFlow takes longer than any of them runs."""
    manager = KernelManager(client_class="jupyter_client.asynchronous.AsyncKernelClient")
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    scratch = str(tmp_path_factory.mktemp("notebooks"))
    manager.start_kernel(env={**os.environ, "PATH": path, "TMPDIR": scratch})
    yield manager
    manager.shutdown_kernel(now=True)


@pytest.mark.xdist_group("notebooks")
@pytest.mark.parametrize(
    "file", sorted(processes.ROOT.glob("notebooks/*.ipynb")), ids=lambda f: f.stem
)
def test_notebook_runs(file, kernel):
    notebook = nbformat.read(file, 4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell("%reset -f"))
    NotebookClient(notebook, km=kernel, timeout=300).execute()
    outputs = [one for cell in notebook.cells for one in cell.get("outputs", ())]
    shown = "\n".join(one.get("text") or one.get("data", {})["text/plain"] for one in outputs)
    pattern, plots = EXPECTED[file.stem]
    assert re.search(pattern, shown, re.DOTALL), shown
    assert sum("image/png" in one.get("data", ()) for one in outputs) == plots
