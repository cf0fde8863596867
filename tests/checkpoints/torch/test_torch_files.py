"""What people write with `torch.save`, and with `torch.distributed.checkpoint`."""

import argparse
import fractions
import os
import random
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import trajstore
from tests.support import processes
from tests.support.same import assert_same, state_of
from trajstore._checkpoints.formats import checkpoint
from trajstore._checkpoints.importing import following
from trajstore.errors import FormatError, TrajstoreWarning, UsageError


def trained():
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.rand(4, 3)).square().sum().backward()
    optimizer.step()
    return model, optimizer


@pytest.fixture(params=["in memory", "a tensor at a time"])
def either_way(request, monkeypatch):
    if request.param != "in memory":
        monkeypatch.setattr(checkpoint, "IN_MEMORY_BYTES", 0)


def test_all_of_a_file_comes_back(either_way):
    (generator, first), (critic, second) = trained(), trained()
    saved = {"netG": generator.state_dict(), "netD": critic.state_dict(), "epoch": np.int64(7)}
    saved |= {"optG": first.state_dict(), "others": [second.state_dict()], "fid": np.float32(0.5)}
    saved |= {"ema": [torch.rand(2, 3).T, (torch.rand(2).bfloat16(),)], "losses": [0.5, 0.25]}
    saved |= {"args": argparse.Namespace(data=Path("images"), rate=0.1), "name": "gan"}
    saved |= {"seeds": (random.getstate(), np.random.get_state(), torch.get_rng_state())}
    torch.save(saved, "gan_7.pt")
    assert trajstore.import_checkpoints("gan_7.pt", "run.tar").left_out == []
    with trajstore.Trajectory("run.tar") as run:
        assert {name.split("/")[0] for name in run["7"]} == {"netG", "netD", "ema"}
        assert (run["7"].epoch, run["7"].metrics) == (7, {"fid": 0.5})
        trajstore.export(run["7"], "back.pt", format="torch")
        trajstore.export(run["7"], "generator.pt", format="torch", part="netG")
        model, optimizer = trained()
        run.restore({"netG": model, "optG": optimizer}, state=True)
    assert_same(torch.load("back.pt", weights_only=False), saved)
    assert_same(torch.load("generator.pt"), state_of(generator))
    assert_same([state_of(model), state_of(optimizer)], [state_of(generator), state_of(first)])


def test_another_class_is_named_and_never_made():
    torch.save({"model": trained()[0].state_dict(), "share": fractions.Fraction(1, 3)}, "1.pt")
    with pytest.raises(FormatError, match=r"1\.pt.*fractions\.Fraction.*plain values"):
        trajstore.import_checkpoints("1.pt", "run.tar")


def test_an_optimizers_own_file_goes_with_its_models():
    os.mkdir("saved")
    for epoch in (1, 2):
        model, optimizer = trained()
        torch.save(model.state_dict(), f"saved/model_{epoch}.pth")
        torch.save(optimizer.state_dict(), f"saved/optimizer_{epoch}.pth")
    report = trajstore.import_checkpoints("saved", "run.tar")
    assert report.added == ["1", "2"]
    assert [one.partition(":")[0] for one in report.left_out] == ["saved/optimizer_1.pth"]
    with pytest.raises(FormatError, match="training state, but no weights"):
        trajstore.import_checkpoints("saved/optimizer_1.pth", "other.tar")


def test_a_logged_frame_as_a_file():
    model, optimizer = trained()
    parts = {"model": torch.compile(nn.DataParallel(model)), "optimizer": optimizer, "epoch": 3}
    with trajstore.Trajectory("run.tar", "w") as run:
        run.append(parts, state=True)
        run.append({"generator": model, "critic": trained()[0].state_dict()})
        trajstore.export(run[0], "model.pt", format="torch")
        trajstore.export(run[0], "all.pt")
        trajstore.export(run[1], "layer.bin", format="torch", part="generator.1")
        with pytest.raises(UsageError, match="which of 'generator', 'critic' is the model"):
            trajstore.export(run[1], "none.pt", format="torch")
        for name, format in [("a.npz", "torch"), ("a.pt", "transformers"), ("a.pt", "pytorch")]:
            with pytest.raises(UsageError, match="format"):
                trajstore.export(run[0], name, format=format)
    assert_same(torch.load("model.pt"), state_of(model))
    assert torch.load("model.pt")._metadata == model.state_dict()._metadata
    assert_same(torch.load("layer.bin"), state_of(model[1]))
    expected = {"model": state_of(parts["model"]), "optimizer": state_of(optimizer), "epoch": 3}
    assert_same(torch.load("all.pt"), expected)


def test_a_sharded_checkpoint_of_two_ranks(either_way):
    processes.script(
        """
        import torch, torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict
        from torch.distributed.fsdp import fully_shard

        def train(rank):
            torch.distributed.init_process_group("gloo", "file://" + store, rank=rank, world_size=2)
            model = fully_shard(torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 1)))
            optimizer = torch.optim.Adam(model.parameters())
            for step in (10, 20):
                model(torch.rand(4, 3)).sum().backward()
                optimizer.step()
                weights, slots = get_state_dict(model, optimizer)
                state = {"model": weights, "optim": slots, "step": step}
                dcp.save(state, checkpoint_id=f"saved/step-{step}")

        import os
        store, os.environ["GLOO_SOCKET_IFNAME"] = os.path.abspath("store"), "lo"
        torch.multiprocessing.start_processes(train, (), 2, start_method="fork")
        """,
        keras="trainers",
    )
    report = trajstore.import_checkpoints("saved", "run.tar", state="all")
    assert report.added == ["10", "20"] and len(report.left_out) == 2
    assert all("no export writes" in line for line in report.left_out)
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save("saved/step-10", "theirs.pt")
    theirs, model = torch.load("theirs.pt"), nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 1))
    with trajstore.Trajectory("run.tar") as run:
        run.restore(model, "10")
        trajstore.export(run["10"], "ours.pt", format="torch")
    ours = torch.load("ours.pt")
    torch.testing.assert_close(state_of(model), theirs["model"], rtol=0, atol=0)
    torch.testing.assert_close(ours["optim"]["state"], theirs["optim"]["state"], rtol=0, atol=0)
    assert ours["optim"]["param_groups"] == theirs["optim"]["param_groups"]
    os.remove("saved/step-20/__1_0.distcp")
    with pytest.raises(FormatError, match=r"__1_0\.distcp is missing"):
        trajstore.import_checkpoints("saved", "other.tar")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", ["1.safetensors", "1.pt", "step-1"])
def test_a_checkpoint_larger_than_the_memory_allowed(name):
    weights = {f"{n}.weight": torch.full((1 << 20,), float(n)) for n in range(128)}
    savers = {"1.safetensors": safetensors.torch.save_file, "1.pt": torch.save}
    savers.get(name, lambda state, path: dcp.save(state, checkpoint_id=path))(weights, name)
    done = processes.script(
        """
        import sys, tracemalloc, trajstore
        tracemalloc.start()
        trajstore.import_checkpoints(sys.argv[1], "run.tar")
        print(tracemalloc.get_traced_memory()[1] >> 20)
        """,
        name,
        keras="trainers",
    )
    assert 4 < int(done.stdout) < 256  # of its 512 MB
    assert trajstore.Trajectory("run.tar")[0]["127.weight"][-1] == 127


@pytest.mark.parametrize("kind", [tuple, list])
def test_a_tuple_of_a_model_and_its_optimizer(kind):
    model, optimizer = trained()
    torch.save(saved := kind([model.state_dict(), optimizer.state_dict()]), "epoch_1.pt")
    torch.save([one.data for one in model.parameters()], "epoch_2.pt")
    assert trajstore.import_checkpoints("epoch_*", "run.tar", state="all").left_out == []
    run = trajstore.Trajectory("run.tar")
    assert list(run["1"]) == list(model.state_dict()) and len(run["2"]) == 4
    trajstore.export(run["1"], "back.pt")
    assert_same(torch.load("back.pt"), saved)


def test_an_optimizer_in_a_file_of_its_own_comes_back_by_name():
    for epoch in (1, 2):
        model, optimizer = trained()
        torch.save(model.state_dict(), f"netG_{epoch}.pt")
        torch.save(optimizer.state_dict(), f"optG_{epoch}.pt")
    assert (
        "optG_1.pt: training state" in trajstore.import_checkpoints("*.pt", "run.tar").left_out[0]
    )
    frame = trajstore.Trajectory("run.tar")["2"]
    with pytest.warns(TrajstoreWarning, match="also holds 'optG.pt'"):
        trajstore.export(frame, "model.pth")
    trajstore.export(frame, "optimizer.pth", part="optG.pt")
    assert_same(torch.load("optimizer.pth"), optimizer.state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_flattened_optimizer_is_state_and_a_nested_model_is_found():
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

    model, optimizer = trained()
    flat = StateDictOptions(flatten_optimizer_state_dict=True)
    weights, slots = get_state_dict(model, optimizer, options=flat)
    dcp.save({"app": {"model": weights, "adam": slots}}, checkpoint_id="step_1")
    safetensors.torch.save_file(
        {"w": torch.ones(2), "w.exp_avg": torch.ones(2)}, "step_2.safetensors"
    )
    assert len(trajstore.import_checkpoints("step_*", "run.tar", state="none").left_out) == 3
    run = trajstore.Trajectory("run.tar")
    assert len(run["1"]) == len(weights) and list(run["2"]) == ["w"]
    assert_same(state_of(run.restore(trained()[0], "1")), state_of(model))


def test_a_state_dict_of_ddp_exports_with_plain_names():
    model = trained()[0]
    torch.save({"epoch": 1, "model": nn.DataParallel(model).state_dict()}, "1.pt")
    trajstore.import_checkpoints("1.pt", "run.tar")
    trajstore.export(trajstore.Trajectory("run.tar")[0], "plain.pt", format="torch", part="model")
    assert list(torch.load("plain.pt")) == list(model.state_dict())


def test_a_file_called_checkpoint_is_not_passed_over():
    torch.save(trained()[0].state_dict(), "epoch_1.pt")
    torch.save(trained()[0].state_dict(), "checkpoint")
    with pytest.warns(TrajstoreWarning, match="skipped"):
        assert trajstore.import_checkpoints(".", "run.tar").left_out[0].startswith("checkpoint: ")


def test_epochs_that_may_count_either_way_get_a_warning():
    for epoch in (3, 6):
        torch.save({"epoch": epoch, "model": trained()[0].state_dict()}, f"epoch_{epoch}.pt")
    Path("log.csv").write_text("epoch,loss\n" + "".join(f"{n},{n}\n" for n in range(9)))
    with pytest.warns(TrajstoreWarning, match="row 3 or 2"):
        trajstore.import_checkpoints("*.pt", "run.tar", metrics="log.csv")


def follow(*steps, **options):
    """Each step acts between two looks, and lasts until it is true."""
    waiting, deadline = list(steps), time.monotonic() + 60

    def goes_on():
        assert time.monotonic() < deadline
        if waiting[0]() is not False:
            waiting.pop(0)
        return bool(waiting)

    os.mkdir("out")
    return trajstore.import_checkpoints("out", "run.tar", follow=goes_on, **options)


def saving(epoch, *names):
    saved = {"epoch": epoch, "model": trained()[0].state_dict()}
    return lambda: [torch.save(saved, f"out/{name}") for name in names]


def has(label):
    return lambda: label in trajstore.Trajectory("run.tar")


def test_following_a_latest_and_a_best_file_with_late_metrics():
    def log():
        Path("log.csv").write_text("epoch,loss\n0,0.5\n1,0.4\n2,0.6\n")

    both, latest = ("checkpoint.pth", "model_best.pth"), ("checkpoint.pth",)
    steps = saving(0, *both), has("0"), saving(1, *both), has("1"), saving(2, *latest), has("2")
    follow(*steps, log, metrics="log.csv", state="all")
    run = trajstore.Trajectory("run.tar")
    assert run.frames == ["0", "1", "2"] and list(run.metrics["loss"]) == [0.5, 0.4, 0.6]


def test_one_that_is_written_over_unread_is_reported(monkeypatch):
    monkeypatch.setattr(following, "_SETTLE", 100)
    with pytest.warns(TrajstoreWarning, match="written over"):
        report = follow(saving(0, "model.pt"), saving(1, "model.pt"), lambda: None)
    assert report.added == ["1"] and "missed" in report.left_out[0]
