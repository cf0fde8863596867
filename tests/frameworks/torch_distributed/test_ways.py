"""Each way of sharding, against what PyTorch itself gathers."""

import warnings

import numpy as np
import pytest
import torch

import trajstore
from tests.support import arrays, ranks


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, one in expected.items():
        arrays.assert_same_bits(found[name], one)


def write(path, way, steps=2, **options):
    optimizer, seen = ranks.adam(net := ranks.model(way)), []
    with trajstore.Trajectory(path, "w", sharded=True, **options) as run:
        for step in range(steps):
            loss = ranks.train(net, optimizer, step)
            run.append({"model": net, "optimizer": optimizer}, metrics={"loss": loss})
            seen.append(ranks.whole(net, optimizer))
        assert len(run) == steps and run[-1].metrics["loss"] == pytest.approx(loss)
    ranks.train(net, optimizer, steps)
    return [*seen, ranks.whole(net, optimizer)]


def go_on(path, way, step=2):
    optimizer = ranks.adam(net := ranks.model(way, seed=1))
    with trajstore.Trajectory(path, sharded=True) as run:
        run.restore({"model": net, "optimizer": optimizer})
    restored = ranks.whole(net, optimizer)
    ranks.train(net, optimizer, step)
    return restored, ranks.whole(net, optimizer)


@pytest.mark.parametrize("way", ranks.WAYS)
def test_what_ranks_write_is_the_whole_model_and_goes_on_bit_for_bit(path, way):
    def both():
        return write(path, way), go_on(path, way)

    for seen, (restored, trained) in ranks.run(4 if way in ("hsdp", "fsdp2-tp") else 2, both):
        assert_same(restored, seen[1])
        assert_same(trained, seen[2])
    with trajstore.Trajectory(path) as run:
        for position in (0, 1):
            optimizer = ranks.adam(net := ranks.model(seed=1))
            run.restore({"model": net, "optimizer": optimizer}, position)
            assert_same(ranks.whole(net, optimizer), seen[position])
        trajstore.convert(path, one := path.with_name("one.tar"))
        parts = list(path.parent.glob("run.tar.ranks/*/*/*.tar"))
        sizes = [part.stat().st_size for part in parts]
        assert sum(sizes) < 1.08 * one.stat().st_size and max(sizes) < 0.6 * sum(sizes)
    assert trajstore.verify(path).ok


@pytest.mark.parametrize(
    ("first", "second"),
    [((3, "fsdp2"), (2, "tp")), ((2, "tp"), (3, "fsdp1")), ((3, "fsdp1-flat"), (2, "fsdp2"))],
)
def test_it_restores_into_other_ranks_and_another_way(path, first, second):
    seen = ranks.run(first[0], write, path, first[1])[0]
    for restored, trained in ranks.run(second[0], go_on, path, second[1]):
        assert_same(restored, seen[1])
        for name, one in trained.items():
            np.testing.assert_allclose(one, seen[2][name], atol=2e-3)


@pytest.mark.parametrize("way", ["fsdp2", "fsdp1-flat"])
def test_one_writers_frame_restores_into_shards(path, way):
    optimizer = ranks.adam(net := ranks.model())
    ranks.train(net, optimizer, 0)
    arrays.write(path, [{"model": net, "optimizer": optimizer}])
    for restored, _ in ranks.run(3, go_on, path, way):
        assert_same(restored, ranks.whole(net, optimizer))


@pytest.mark.parametrize("way", ["fsdp2", "fsdp1"])
def test_pytorchs_own_sharded_state_dicts_are_a_source_and_a_target(path, way):
    def work():
        from torch.distributed.checkpoint import state_dict as api

        optimizer = ranks.adam(net := ranks.model(way))
        ranks.train(net, optimizer, 0)
        other = ranks.adam(second := ranks.model(way, seed=1))
        with trajstore.Trajectory(path, "w", sharded=True) as run:
            run.append(api.get_state_dict(net, optimizer))
            weights, slots = run.restore(api.get_state_dict(second, other))
        api.set_state_dict(second, other, model_state_dict=weights, optim_state_dict=slots)
        assert_same(ranks.whole(second, other), ranks.whole(net, optimizer))

    ranks.run(2, work)


def test_bfloat16_and_the_meta_device(path):
    def work():
        nets = [ranks.shard(ranks.model(seed=seed).bfloat16(), "fsdp2") for seed in (0, 1)]
        both = list(map(ranks.adam, nets))
        ranks.train(nets[0], both[0], 0)
        with torch.device("meta"):
            empty = ranks.Net().bfloat16()
        with trajstore.Trajectory(path, "w", sharded=True) as run:
            run.append([nets[0], both[0]])
            run.restore([nets[1], both[1]])
            run.restore(ranks.shard(empty, "fsdp2"), part="0", assign=True)
        assert torch.equal(empty.up.weight.full_tensor(), nets[0].up.weight.full_tensor())
        for step in (1, 2):
            assert ranks.train(nets[0], both[0], step) == ranks.train(nets[1], both[1], step)

    ranks.run(2, work)


def test_nothing_is_gathered_and_a_rank_restores_from_its_own_part(path):
    def work():
        from torch.utils._python_dispatch import TorchDispatchMode

        from trajstore._formats.sharded import parts

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, arguments=(), named=None):
                assert "c10d" not in str(function)
                return function(*arguments, **named or {})

        optimizer, opened, frame = ranks.adam(net := ranks.model("fsdp2")), set(), parts.Parts.frame
        ranks.train(net, optimizer, 0)
        group = torch.distributed.group.WORLD
        before = group._get_sequence_number_for_group()
        parts.Parts.frame = lambda *given: opened.add(given[2]) or frame(*given)
        with Watch(), trajstore.Trajectory(path, "w", sharded=True, tolerance=0.01) as run:
            run.append(net)
            run.append({"model": net, "optimizer": optimizer})
            run.restore({"model": net, "optimizer": optimizer})
        assert group._get_sequence_number_for_group() == before
        return opened

    assert ranks.run(3, work) == [{0}, {0, 1}, {0, 2}]  # rank 0 has what is small


def test_each_process_group_has_a_history(path):
    def work():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor

        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("runs", "own"))["own"]
        number = ranks.rank() // 2
        tensor = distribute_tensor(torch.arange(7.0) + number, mesh, [Shard(0)])
        with trajstore.Trajectory(f"{path}{number}", "w", sharded=mesh.get_group()) as run:
            run.append({"w": tensor})
        torch.distributed.barrier()  # the store of both lives in the first process

    ranks.run(4, work)
    assert [trajstore.Trajectory(f"{path}{n}")[0]["w"][-1] for n in (0, 1)] == [6, 7]


def test_one_process_alone_writes_an_ordinary_archive(path, monkeypatch):
    arrays.write(path, [{"w": np.ones(3)}], sharded=True)
    assert list(path.parent.iterdir()) == [path]
    with pytest.raises(TypeError, match="process group"):
        trajstore.Trajectory(path, "a", sharded="yes")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="init_process_group"):
        trajstore.Trajectory(path, "a", sharded=True)


class Loader:
    def __init__(self, size):
        self.order, self.at = torch.zeros(size, dtype=torch.int64), 0

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("way", ["fsdp2", "fsdp1", "ddp"])
def test_each_rank_goes_on_with_its_own_loader_cursor_and_average(path, way):
    def loop(name, steps):
        optimizer, own = ranks.adam(net := ranks.model(way, width=8)), ranks.rank() + 1
        loader, cursor = Loader(20_000), {"at": 0, "seen": np.zeros(3)}
        mean = [one.detach().clone() for one in net.parameters()]
        parts = {"net": net, "optimizer": optimizer, "loader": loader}
        parts |= {"cursor": trajstore.State(cursor), "mean": trajstore.State(mean)}
        first = mean[0]
        with trajstore.Recorder(path.with_name(name), parts, resume=True) as recorder:
            for step in recorder.range(steps):
                ranks.train(net, optimizer, step)
                loader.order[1 + step], loader.at = own, loader.at + own
                cursor["at"] += own
                cursor["seen"] += own
                for one, now in zip(mean, net.parameters(), strict=True):
                    one.lerp_(now.detach(), 0.1)
                recorder.log()
        assert mean[0] is first
        pieces = [getattr(one, "_local_tensor", one).tolist() for one in mean]
        return loader.order.tolist(), loader.at, cursor["at"], cursor["seen"].tolist(), pieces

    def work():
        loop("broken.tar", 2)
        assert loop("broken.tar", 4) == loop("unbroken.tar", 4)

    ranks.run(2, work)


def test_state_that_appears_in_training_comes_back_sharded(path):
    def loop(name, steps):
        net, mean = ranks.model("fsdp2", width=8), {}
        optimizer, weight = torch.optim.SGD(net.parameters(), 0.1), net.up.weight
        parts = {"net": net, "optimizer": optimizer, "mean": trajstore.State(mean)}
        with trajstore.Recorder(path.with_name(name), parts, resume=True) as recorder:
            for step in recorder.range(steps):
                ranks.train(net, optimizer, step)
                slots = optimizer.state[weight]
                mean["up"] = weight.detach() + mean.get("up", 0)
                slots["rows"] = weight.detach().square().mean(1) + slots.get("rows", 0)
                recorder.log()
        return [one.full_tensor().tolist() for one in (mean["up"], slots["rows"])]

    def work():
        loop("broken.tar", 2)
        assert loop("broken.tar", 4) == loop("unbroken.tar", 4)
        with (
            trajstore.Trajectory(path, "w", sharded=True) as run,
            warnings.catch_warnings(record=True) as said,
        ):
            warnings.simplefilter("always")
            run.append({"n": 1}, metrics={"norm": ranks.model("fsdp2").up.weight.norm()})
        assert ranks.rank() or "full_tensor" in str(said[0].message)

    ranks.run(2, work)
