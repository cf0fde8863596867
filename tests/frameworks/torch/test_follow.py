"""Following a run with a PyTorch module or a JAX tree, from a file or a bucket."""

import copy
import json
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import trajstore
from tests.support import hugging_face, processes
from trajstore import _cli
from trajstore._checkpoints.earlier_exports import STATUS
from trajstore._frameworks.torch import tensors
from trajstore.errors import TrajstoreWarning, UsageTypeError


class Hooked(nn.Linear):
    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)
        self.total = self.weight.sum().item()


def net(dtype=torch.bfloat16, last=nn.Linear):
    layers = [nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.Linear(600, 600), nn.Linear(600, 600)]
    layers[3].weight = layers[2].weight
    return nn.Sequential(*layers, last(600, 3)).to(dtype)


def step(model):
    with torch.no_grad():
        for one in (one for one in model.parameters() if one.requires_grad):
            one += 1e-3 * (torch.rand(one.shape) < 0.004)
        model[1].num_batches_tracked += 1


def assert_equal(worker, trained):
    wanted = trained.state_dict()
    for name, one in worker.state_dict().items():
        assert torch.equal(one, wanted[name].to(one.dtype)), name


WORKERS = {
    "plain": net,
    "hooked": lambda: net(last=Hooked),
    "channels last": lambda: net().to(memory_format=torch.channels_last),
    "float32": lambda: net(torch.float32),
    "made for inference": torch.inference_mode()(lambda: net(torch.float32)),
    "compiled": lambda: torch.compile(net()),
}


@pytest.mark.parametrize("kind", WORKERS)
def test_tensors_are_patched_where_they_lie(path, kind):
    trained, worker = net(), WORKERS[kind]()
    trained[0].requires_grad_(False)
    plain = getattr(worker, "_orig_mod", worker)
    addresses = [one.data_ptr() for one in worker.state_dict().values()]
    with trajstore.Trajectory(path, "w") as writer:
        following = trajstore.Trajectory(path).follow(worker, timeout=0)
        for number in range(7):
            step(trained)
            writer.append(trained)
            if kind == "made for inference":
                next(following)
                assert_equal(worker, trained)
                continue
            if number == 5:
                plain[0].weight.data[0, 0, 0, 0] = plain[2].weight.data[9, 9] = 7
            version = plain[2].weight._version
            next(following)
            assert_equal(plain, trained)
            assert plain[2].weight._version > version
            assert kind != "hooked" or worker[4].total == trained[4].weight.sum().item()
    assert addresses == [one.data_ptr() for one in worker.state_dict().values()]


def follow_until_a_step_behind(path, trained, worker):
    with trajstore.Trajectory(path, "w") as writer:
        following = trajstore.Trajectory(path).follow(worker, timeout=0)
        writer.append(trained)
        next(following)
        step(trained)
        writer.append(trained)
    return following


def test_a_settled_model_is_neither_loaded_nor_copied(path):
    trained, worker = net(), net()
    following = follow_until_a_step_behind(path, trained, worker)
    with (
        mock.patch.object(nn.Module, "load_state_dict", side_effect=AssertionError),
        mock.patch.object(tensors, "to_array", side_effect=AssertionError),
    ):
        next(following)
    assert_equal(worker, trained)


@pytest.mark.parametrize("change", ["data", "parameter", "dtype"])
def test_a_model_that_gets_other_tensors_is_still_followed(path, change):
    trained, worker = net(), net()
    with trajstore.Trajectory(path, "w") as writer:
        following = trajstore.Trajectory(path).follow(worker, timeout=0)
        for _ in range(3):
            step(trained)
            writer.append(trained)
            next(following)
            assert_equal(worker, trained)
            if change == "data":
                worker[2].weight.data = torch.zeros_like(worker[2].weight)
            elif change == "parameter":
                worker[4].weight = nn.Parameter(torch.zeros_like(worker[4].weight))
            else:
                worker.float()


def test_tensors_that_come_apart_in_the_frames_are_not_kept_tied_in_silence(path):
    trained, worker = net(), net()
    trained[3].weight = nn.Parameter(trained[2].weight.detach().clone())
    following = follow_until_a_step_behind(path, trained, worker)
    with pytest.warns(TrajstoreWarning, match="one tensor in the target"):
        next(following)


def test_jax_trees_and_flax_modules(path):
    import jax
    from flax import nnx

    trained, worker = (nnx.Linear(3, 4, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    inner = {"w": jax.numpy.zeros(3)}
    with trajstore.Trajectory(path, "w") as writer:
        run = trajstore.Trajectory(path)
        following = run.follow({"net": worker, "params": [inner]}, timeout=0)
        for number in range(3):
            nnx.update(trained, jax.tree.map(lambda one: one + 1, nnx.state(trained)))
            writer.append({"net": trained, "params": [{"w": jax.numpy.full(3, number + 0.5)}]})
            next(following)
            assert (worker.kernel[...] == trained.kernel[...]).all()
            assert inner["w"].tolist() == [number + 0.5] * 3
    target = ({"w": jax.numpy.zeros(3)},)
    with pytest.raises(UsageTypeError, match="cannot be changed in place"):
        next(run.follow(target, part="params"))
    assert [tree[0]["w"][0] for _, tree in run.replay(model=target, part="params")] == [
        0.5,
        1.5,
        2.5,
    ]


@pytest.fixture
def exporter(path, tmp_path):
    started = []

    def start(*more):
        command = [sys.executable, "-m", "trajstore", "export", path, tmp_path / "out", "--follow"]
        pipes = {"stdout": subprocess.PIPE, "text": True, "env": processes.environment()}
        started.append(subprocess.Popen([*command, "--timeout", "100", *more], **pipes))
        return started[-1]

    yield start
    for one in started:
        one.kill()
        one.communicate()


@pytest.mark.parametrize("kind", ["llama", "lora"])
def test_an_exported_folder_follows_and_survives_a_kill(path, tmp_path, exporter, kind):
    model, out, process = hugging_face.model(kind), tmp_path / "out", exporter()
    with trajstore.Trajectory(path, "w") as writer:
        for number in range(4):
            writer.append(hugging_face.spoiled(model), step=10 * number)
            writer.flush()
            while f"'{number}'" not in (line := process.stdout.readline()):
                assert line
            status = json.loads((out / STATUS).read_text())
            assert (status["whole"], status["step"]) == (True, 10 * number)
            hugging_face.assert_has(hugging_face.loaded(kind, out), model.state_dict())
            if number == 0:
                (out / "tokenizer.json").write_text("mine")
                config = next(out.glob("*_config.json"))
                config.write_text(edited := config.read_text() + " ")
                assert _cli.main(["export", str(path), str(out), "--follow"]) == 2  # it is locked
            if number == 1:
                process.send_signal(signal.SIGKILL)
                process.wait()
                process = exporter()
    assert {one.name for one in out.iterdir()} == {*status["files"], STATUS, "tokenizer.json"}
    assert config.read_text() == edited
    process.kill()
    trajstore.export(trajstore.Trajectory(path)[0], out, format="transformers", force=True)
    assert not (out / STATUS).exists()


def test_an_export_that_is_stopped_anywhere_never_says_whole_wrongly(path, tmp_path):
    model, out, states = hugging_face.model(), tmp_path / "out", {}
    command = ["export", str(path), str(out), "--follow", "--timeout", "0"]
    replace = trajstore._base.system.replace
    for survived in range(7):
        with trajstore.Trajectory(path, "a") as writer:
            writer.append(hugging_face.spoiled(model), str(survived))
        states[str(survived)] = copy.deepcopy(model.state_dict())
        left = iter(range(survived))

        def dying(old, new, left=left):
            if next(left, None) is None:
                raise KeyboardInterrupt
            replace(old, new)

        with mock.patch("trajstore._base.system.replace", dying):
            code = _cli.main(command)
        status = json.loads((out / STATUS).read_text()) if (out / STATUS).exists() else {}
        if status.get("whole"):
            hugging_face.assert_has(hugging_face.loaded("llama", out), states[status["label"]])
    assert code == 0 and status["label"] == "6"


def test_an_export_takes_over_no_other_folder(path, tmp_path, capsys):
    with trajstore.Trajectory(path, "w") as writer:
        writer.append(model := hugging_face.model())
    hugging_face.spoiled(copy.deepcopy(model)).save_pretrained(out := tmp_path / "out")
    before = {one: one.read_bytes() for one in Path(out).iterdir()}
    command = ["export", str(path), str(out), "--follow", "--timeout", "0"]
    for more in ([], ["--force", "--format", "torch"]):
        assert _cli.main(command + more) == 2
    assert before == {one: one.read_bytes() for one in Path(out).iterdir()}
    assert _cli.main([*command, "--force"]) == 0
    hugging_face.assert_has(hugging_face.loaded("llama", out), model.state_dict())
