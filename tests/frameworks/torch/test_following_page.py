"""The trainer and the worker of docs/following.md, side by side."""

import re
import subprocess
import sys
import time

import trajstore
from tests.support import processes

NET = """
import torch

class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(500, 500), torch.nn.Tanh(), torch.nn.Linear(500, 1))

    def forward(self, x):
        return super().forward(x).square().mean()

def batch(step):
    return torch.randn(8, 500, generator=torch.Generator().manual_seed(step + 1))
"""


def test_the_worker_sees_the_trainers_last_frame(tmp_path):
    page = (processes.ROOT / "docs" / "following.md").read_text(encoding="utf-8")
    for name, script in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page, re.S):
        (tmp_path / name).write_text(script)
    (tmp_path / "net.py").write_text(NET)
    options = {"cwd": tmp_path, "env": processes.environment(PYTHONUNBUFFERED="1"), "text": True}
    with subprocess.Popen([sys.executable, "trainer.py"], **options) as trainer:
        while not (tmp_path / "run.tar").exists() and trainer.poll() is None:
            time.sleep(0.01)
        command = [sys.executable, "worker.py"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as worker:
            has_seen_it = any(line.startswith("50 ") for line in worker.stdout)
            worker.kill()
    assert has_seen_it and trainer.returncode == 0
    with trajstore.Trajectory(tmp_path / "run.tar") as run:
        assert len(run) == 51
        assert (tmp_path / "run.tar").stat().st_size < 2 * run[0]["0.weight"].nbytes
