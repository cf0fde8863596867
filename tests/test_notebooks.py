import os
import re
import sys

import nbformat
import pytest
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
}


@pytest.mark.parametrize(
    "file", sorted(processes.ROOT.glob("notebooks/*.ipynb")), ids=lambda f: f.stem
)
def test_notebook_runs(file, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    notebook = NotebookClient(nbformat.read(file, 4), timeout=300).execute()
    outputs = [one for cell in notebook.cells for one in cell.get("outputs", ())]
    shown = "\n".join(one.get("text") or one.get("data", {})["text/plain"] for one in outputs)
    pattern, plots = EXPECTED[file.stem]
    assert re.search(pattern, shown, re.DOTALL), shown
    assert sum("image/png" in one.get("data", ()) for one in outputs) == plots
