"""Restoring goes through `load_state_dict`, and ends as that would."""

import collections

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization

import trajstore
from tests.support import processes
from tests.support.same import assert_same, state_of
from trajstore.errors import ModelError, NotFoundError, TrajstoreWarning, UsageError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")
X = torch.arange(12.0).reshape(3, 4).sin()


def plain(width=4):
    trunk = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    return nn.Sequential(collections.OrderedDict(trunk=trunk, head=nn.Linear(4, width)))


def aware_of_quantization():
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 2), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig()
    return quantization.prepare_qat(model)


def quantized():
    (model := aware_of_quantization())(torch.randn(5, 4))
    return quantization.convert(model.eval())


def with_sparse_buffer():
    (model := plain()).register_buffer("graph", torch.randn(5, 5).relu().to_sparse())
    return model


def with_copying_hooks():
    """Its state_dict has copies, under other names."""

    def on_save(module, state, prefix, metadata):
        state[f"{prefix}doubled"] = 2 * state.pop(f"{prefix}weight").detach()

    def on_load(module, state, prefix, *rest):
        state[f"{prefix}weight"] = state.pop(f"{prefix}doubled") / 2

    (model := plain()).head.register_state_dict_post_hook(on_save)
    model.head.register_load_state_dict_pre_hook(on_load)
    return model


def tied():
    model = plain()
    model.head.weight = model.trunk[0].weight
    return model


MODELS = [
    plain,
    tied,
    with_sparse_buffer,
    with_copying_hooks,
    aware_of_quantization,
    quantized,
    lambda: quantization.quantize_dynamic(plain(), {nn.Linear}),
    lambda: nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()),
    lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 2)),
    lambda: nn.utils.spectral_norm(nn.Linear(4, 2)),
    lambda: torch.jit.script(plain()),
    nn.ReLU,
]


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("make", MODELS)
def test_it_ends_as_with_load_state_dict(stored, make, as_dict):
    (source := make())(X)
    ours, theirs = make(), make()
    theirs.load_state_dict(source.state_dict())
    run = stored({"model": source.state_dict() if as_dict else source})
    assert run.restore({"model": ours})["model"] is ours
    assert_same(ours.state_dict(), theirs.state_dict())
    assert_same(ours.eval()(X), theirs.eval()(X))
    make().load_state_dict(run[0].tree("torch")["model"])


def test_a_module_upgrades_an_old_state_by_its_version(stored):
    class Old(nn.Linear):
        pass

    class New(nn.Linear):
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            if metadata["version"] < 2:
                state[f"{prefix}bias"] = -state[f"{prefix}bias"]
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    for source, sign in ((Old(2, 2), -1), (New(2, 2), 1)):
        found = stored(nn.Sequential(source)).restore(New(2, 2), part="0")
        assert_same(found.bias.data, sign * source.bias.data)


def test_nothing_changes_when_a_hook_refuses(stored):
    class Fussy(nn.Linear):
        def get_extra_state(self):
            return self.limit

        def set_extra_state(self, limit):
            self.limit = float(limit)

    def parts(limit):
        (fussy := Fussy(4, 4)).limit = limit
        optimizer = torch.optim.SGD(fussy.parameters(), torch.rand(()).item())
        return {
            "first": plain(),
            "optimizer": optimizer,
            "qat": aware_of_quantization(),
            "z": fussy,
        }

    (source := parts("many"))["qat"](X)
    target = parts(1.0)
    before = {name: state_of(one) for name, one in target.items()}
    with pytest.raises(ModelError, match=r"unchanged. 'z' refused .*ValueError.*'many'"):
        stored(source).restore(target)
    assert_same({name: one.state_dict() for name, one in target.items()}, before)


@pytest.mark.parametrize("has_hook", [False, True])
def test_other_shapes_are_refused_or_left_over(stored, has_hook):
    run, target = stored(source := plain(2)), plain(3)
    target.register_buffer("new", torch.zeros(1))
    if has_hook:
        target.register_load_state_dict_pre_hook(lambda *_: None)
    before = state_of(target)
    with pytest.raises(ModelError, match=r"head.weight: shape \(2, 4\) in the frame.*'new'"):
        run.restore(target)
    assert_same(target.state_dict(), before)
    left = run.restore(target, strict=False)
    assert (left.missing, list(left.mismatched)) == (["new"], ["head.weight", "head.bias"])
    assert_same(target.trunk.state_dict(), source.trunk.state_dict())
    assert_same(target.head.weight.data, before["head.weight"])


def compiled(model):
    return torch.compile(model, backend="eager")


def compiled_inside(model):
    model.trunk = compiled(model.trunk)
    return model


WRAPPERS = [lambda one: one, compiled, nn.DataParallel, lambda one: compiled(nn.DataParallel(one))]


@pytest.mark.parametrize("theirs", [*WRAPPERS, compiled_inside])
def test_wrappers_do_not_count(stored, theirs):
    source = plain()
    expected, trunk = state_of(source), state_of(source.trunk)
    run = stored({"model": (wrapped := theirs(source)), "epoch": 3})
    assert list(run[0]) == [*(f"model/{name}" for name in wrapped.state_dict()), "epoch"]
    for ours in WRAPPERS:
        run.restore(ours(target := plain()))
        assert_same(target.state_dict(), expected)
    for part in ("trunk", "model/trunk", "model.trunk"):
        assert_same(run.restore(plain().trunk, part=part).state_dict(), trunk)
    assert_same(run.restore(nn.Linear(4, 4), part="trunk.0").bias.data, trunk["0.bias"])


def test_a_part_that_is_not_there_or_not_one(stored, tmp_path):
    run = stored({"a": plain(), "b": (second := plain())})
    with pytest.raises(UsageError, match=r"several parts 'head'.*'a/head', 'b/head'"):
        run.restore(nn.Linear(4, 4), part="head")
    with pytest.raises(NotFoundError, match="no part 'tail'"):
        run.restore(nn.Linear(4, 4), part="tail")
    trajstore.export(run[0], tmp_path / "head.npz", part="b/head")
    assert_same(dict(np.load(tmp_path / "head.npz"))["bias"], second.head.bias.detach().numpy())


def test_rename(stored):
    run = stored({"old": (source := quantization.quantize_dynamic(plain(), {nn.Linear}))})
    target = nn.ModuleDict({"body": quantization.quantize_dynamic(plain(), {nn.Linear}).trunk})

    def rename(name):
        return None if "head" in name else name.replace("trunk", "body").replace("old/", "new/")

    run.restore({"new": target}, rename=rename)
    assert_same(target.body.state_dict(), source.trunk.state_dict())
    run = stored(source := plain())
    found = run.restore({"b": np.zeros(4, "f4")}, part="head", rename={"bias": "b"}.get)
    assert_same(found["b"], source.head.bias.detach().numpy())
    with pytest.raises(UsageError, match=r"`rename` gives 'trunk.0.weight' and 'trunk.0.bias' one"):
        run.restore(plain(), rename=lambda name: "x")


def test_cast(stored):
    run, theirs = stored(source := plain()), plain().bfloat16()
    with pytest.raises(ModelError, match="float32 in the frame, bfloat16 in the target; pass cast"):
        run.restore(plain().bfloat16())
    theirs.load_state_dict(source.state_dict())
    assert_same(run.restore(plain().bfloat16(), cast=True).state_dict(), theirs.state_dict())
    assert_same(run.restore(plain().bfloat16().state_dict(), cast=True), theirs.state_dict())


def test_assign_fills_a_model_on_the_meta_device(stored):
    run = stored(source := tied())
    with torch.device("meta"):
        target, other = tied(), tied()
        other.register_buffer("table", torch.ones(1), persistent=False)
    with pytest.raises(ModelError, match="meta device in the target; pass assign=True"):
        run.restore(target)
    target.head.bias.requires_grad_(False)
    run.restore(target, assign=True)
    assert_same(target.state_dict(), source.state_dict())
    assert target.head.weight is target.trunk[0].weight and not target.head.bias.requires_grad
    target.head.weight.data.zero_()
    assert run[0]["head.weight"].any()
    with pytest.warns(TrajstoreWarning, match="no values for 'table'"):
        run.restore(other, assign=True)
    parts = {"model": source, "optimizer": torch.optim.Adam(source.parameters())}
    with pytest.raises(UsageError, match="optimizer would keep the old ones"):
        stored(parts).restore(parts, assign=True)


def test_ties_in_the_target(stored):
    (state := (source := tied()).state_dict()).pop("head.weight")
    assert_same(stored(state).restore(tied()).state_dict(), source.state_dict())
    with pytest.warns(TrajstoreWarning, match="one tensor in the target, but differ in the frame"):
        stored(plain()).restore(tied())


def test_doctor_knows_what_is_frozen(path):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)), nn.BatchNorm1d(4, affine=False))
    model[:2].requires_grad_(False)
    with trajstore.Trajectory(path, "w") as run:
        for _ in range(6):
            for layer in (model[1], model[3]):
                layer.weight.data += 0.01
            run.append({"model": model})
        found = {(one.kind, one.tensor) for one in run.doctor()}
    assert found == {("frozen moves", "model/1.weight"), ("never moves", "model/2.weight")}


def test_a_moving_average_is_meant_to_move(path):
    parts = {"model": plain(), "average": plain().requires_grad_(False)}
    with trajstore.Trajectory(path, "w") as run:
        for _ in range(6):
            for one in (*parts["model"].parameters(), *parts["average"].parameters()):
                one.data += 0.01
            run.append(parts)
        assert not run.doctor()


SHARDED = """
import os, torch, trajstore, torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, distribute_tensor

def net(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))

def main(rank):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/meet", rank=rank, world_size=2)
    mesh, expected = init_device_mesh("cpu", (2,)), net(0).state_dict()
    first = lambda seed: fsdp.FullyShardedDataParallel(net(seed), device_id=torch.device("cpu"))
    with trajstore.Trajectory(f"{rank}.tar", "w") as run:
        run.append(first(0))
        found = [run.restore(first(1)).state_dict()]
        second = run.restore(fsdp.fully_shard(net(1), mesh=mesh))
        found.append({name: one.full_tensor() for name, one in second.state_dict().items()})
        run.append({k: distribute_tensor(v, mesh, [Replicate()]) for k, v in expected.items()})
        found.append(run[-1].tree("torch"))
        try:
            run.append(second)
        except TypeError as error:
            print(error, flush=True)
    assert all(torch.equal(one[name], expected[name]) for one in found for name in expected)
    dist.barrier()

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""


def test_sharded_models_on_two_ranks(tmp_path):
    said = processes.python("-c", SHARDED, cwd=tmp_path, keras="trainers").stdout
    assert said.count("'0.weight': it is a DTensor that is sharded") == 2
