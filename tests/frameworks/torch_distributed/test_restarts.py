"""Ranks find each other whatever an earlier attempt or opening has left in the store."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch

import trajstore
from tests.support import processes, ranks
from trajstore._base import threads
from trajstore._frameworks.torch.distributed import channels
from trajstore._frameworks.torch.distributed import ranks as recording_ranks

WORKER = """
import datetime, json, os, pathlib, sys, time, torch, trajstore
from torch import distributed
from tests.support import ranks

attempt = pathlib.Path("attempt").read_text()
distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=20))
rank = distributed.get_rank()
net = ranks.model(sys.argv[1], width=8)
parts = {"model": net, "optimizer": ranks.adam(net)}
time.sleep(0 if rank else 0.5)  # so that the other rank meets the stale keys first
with trajstore.Recorder("run.tar", parts, resume=True) as recorder:
    for step in (steps := recorder.range(6)):
        if step == 3 and attempt == "first":
            pathlib.Path(f"waiting-{rank}").touch()
            while True:
                distributed.barrier(), time.sleep(0.1)
        recorder.log({"loss": ranks.train(net, parts["optimizer"], step)})
total = sum(float(abs(one).sum()) for one in ranks.whole(net).values())
said = {"steps": list(steps), "total": total, "count": os.environ["TORCHELASTIC_RESTART_COUNT"]}
pathlib.Path(f"done-{rank}").write_text(json.dumps(said))
"""


def until(is_done, what):
    deadline = time.monotonic() + 90
    while not is_done():
        assert time.monotonic() < deadline, what()
        time.sleep(0.1)


def kill(agent):
    if agent.poll() is None:
        for process in (*psutil.Process(agent.pid).children(recursive=True), agent):
            process.send_signal(signal.SIGKILL)
        agent.wait()


@pytest.mark.parametrize(
    ("way", "victim"), [("ddp", "agent"), ("fsdp2", "agent"), ("ddp", "worker")]
)
def test_a_run_goes_on_under_two_torchrun_agents_after_a_kill(tmp_path, path, way, victim):
    """A new agent counts its restarts from 0. Agents that both live on keep their store's keys."""
    environment = processes.environment(GLOO_SOCKET_IFNAME="lo")
    if victim == "agent":  # PyTorch tells a new agent of no store that the old ones share
        environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (tmp_path / "train.py").write_text(WORKER)
    (tmp_path / "attempt").write_text("first")
    log, agents = tmp_path / "log", []

    def start(is_host):
        settings = f"is_host={is_host},keep_alive_interval=1,last_call_timeout=1"
        command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3"]
        command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=run"]
        command += ["--local-addr=127.0.0.1", f"--rdzv-conf={settings}", "train.py", way]
        with log.open("a") as out:
            options = {"env": environment, "cwd": tmp_path}
            agents.append(subprocess.Popen(command, stdout=out, stderr=out, **options))

    try:
        start(True), start(False)
        until(lambda: len(list(tmp_path.glob("waiting-*"))) == 2, log.read_text)
        until(lambda: len(trajstore.Trajectory(path)) == 4, log.read_text)
        (tmp_path / "attempt").write_text("second")
        if victim == "agent":
            kill(agents.pop())
            start(False)
        else:
            psutil.Process(agents[1].pid).children()[0].kill()
        until(lambda: None not in [one.poll() for one in agents], log.read_text)
    finally:
        list(map(kill, agents))
    assert [one.returncode for one in agents] == [0, 0], log.read_text()

    def unbroken():
        optimizer = ranks.adam(net := ranks.model(way, width=8))
        for step in range(6):
            ranks.train(net, optimizer, step)
        return sum(float(abs(one).sum()) for one in ranks.whole(net).values())

    said = [json.loads((tmp_path / f"done-{rank}").read_text()) for rank in (0, 1)]
    assert [one["steps"] for one in said] == [[3, 4, 5]] * 2
    assert victim == "worker" or sorted(one["count"] for one in said) == ["0", "1"]
    assert [one["total"] for one in said] == ranks.run(2, unbroken)
    assert trajstore.Trajectory(path).frames == [*"0123456"]


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("counts", ["00", "10"])
def test_keys_of_an_attempt_that_died_mislead_no_rank(path, sharded, counts):
    def attempt(is_first):
        time.sleep(0 if ranks.rank() else 0.5)
        source = {"w": np.ones(3)}
        with trajstore.Recorder(path, source, resume=True, sharded=sharded) as recorder:
            start = recorder.range(5)[0]
            for _ in range(3 * is_first):
                recorder.log()
            if is_first:
                while len(trajstore.Trajectory(path)) < 4:
                    time.sleep(0.01)
                os._exit(0)
        return start

    def work():
        if not (child := os.fork()):
            attempt(True)
        os.waitpid(child, 0)
        torch.distributed.barrier()
        os.environ["TORCHELASTIC_RESTART_COUNT"] = counts[ranks.rank()]
        return attempt(False)

    assert ranks.run(2, work) == [3, 3]


def test_ranks_record_together_after_one_has_alone_and_when_one_is_late(tmp_path):
    def record(name, resume=False):
        own = trajstore.State({"rank": -1 if resume else ranks.rank()})
        with trajstore.Recorder(tmp_path / name, {"w": np.ones(3), "own": own}, resume=True) as r:
            for _ in r.range(4 if resume else 2):
                name == "alone.tar" or torch.distributed.barrier()
                r.log()
        return own.value["rank"]

    def work():
        recording_ranks.PATIENCE = 1
        if not ranks.rank():
            with pytest.warns(trajstore.errors.TrajstoreWarning, match="ranks 1 do not record"):
                record("alone.tar")
        torch.distributed.barrier()
        record("run.tar")
        if ranks.rank():
            time.sleep(2), record("late.tar")
        else:
            with pytest.warns(trajstore.errors.TrajstoreWarning, match="ranks 1 do not record"):
                record("late.tar")
        return [record(name, resume=True) for name in ("run.tar", "late.tar")]

    assert ranks.run(2, work) == [[0, 0], [1, 1]]
    for name in ("run.tar", "late.tar"):
        assert trajstore.Trajectory(tmp_path / name).frames == [*"01234"]
        assert list(trajstore.groups(tmp_path / name)) == [None]


def test_a_rank_that_waits_in_the_store_is_not_taken_for_dead(path):
    def work():
        channels.SILENT_SECONDS = 0.6
        store = torch.distributed.distributed_c10d._get_default_store()
        with trajstore.Trajectory(path, "w", sharded=True) as run:
            run.append({str(at): np.random.default_rng(at).random(1 << 20) for at in range(4)})
            if ranks.rank():
                store.wait(["evaluated"])
            else:
                time.sleep(3), store.set("evaluated", "yes")
        return len(trajstore.Trajectory(path))

    assert ranks.run(2, work) == [1, 1]


def test_ranks_that_no_launcher_has_counted_share_the_cores(path):
    def work():
        os.environ.pop("TRAJSTORE_THREADS", None)
        os.sched_getaffinity = lambda process: set(range(12))
        trajstore._base.cores._quota = lambda root: 12
        before = threads.thread_count()
        with trajstore.Recorder(path, {"w": np.ones(3)}):
            return before, threads.thread_count()

    assert ranks.run(3, work) == [(12, 4)] * 3
