"""No rank gets another's values without a word."""

import collections
import shutil
import types

import numpy as np
import pytest
import torch

import trajstore
from tests.support import processes, ranks
from trajstore import errors
from trajstore._frameworks.torch.distributed import rendezvous


class Bank:
    def __init__(self, rows):
        self.rows = rows

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"]


def random(seed, count):
    return torch.rand(count, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("way", ["ddp", "fsdp2"])
def test_each_rank_gets_back_its_own_state_at_any_size(path, way):
    def own(rank):
        table = torch.zeros(500_000)
        table[123_457] = rank  # in one value
        # Over what the store takes at once; and large on some ranks only.
        return table, random(rank, 3_000_000), random(rank, [20_000, 3, 30_000][rank])

    def script(stop, table, rows, uneven, alike):
        state = {"table": table, "alike": alike}
        parts = {"model": ranks.model(way, width=4), "bank": Bank(rows), "uneven": Bank(uneven)}
        parts |= {name: trajstore.State(value) for name, value in state.items()}
        with trajstore.Recorder(path, parts, resume=True) as recorder:
            for _ in recorder.range(stop):
                recorder.log()
        return table, parts["bank"].rows, parts["uneven"].rows, alike

    def work():
        expected = (*own(ranks.rank()), random(9, 2_000_000))
        script(2, *expected)
        found = script(4, *map(torch.zeros_like, expected))
        keys = torch.distributed.distributed_c10d._get_default_store().list_keys()
        return list(map(torch.equal, found, expected)), sum("#" in key for key in keys)

    for are_equal, pieces_left in ranks.run(3, work):
        assert are_equal == [True] * 4 and (way == "fsdp2" or not pieces_left)
    files = [one for one in path.parent.rglob("*") if one.is_file()]
    assert sum(one.stat().st_size for one in files) < 3 * 12e6 + 1.5 * 8e6  # what is alike, once
    assert trajstore.verify(path).ok


def test_a_long_message_arrives_whole(path):
    def work():
        from trajstore._frameworks.torch.distributed.channels import Channel

        channel = Channel(rendezvous.meet_all("", torch.distributed.group.WORLD), "test")
        text = np.random.default_rng(0).bytes(10 << 20).hex()
        if ranks.rank():
            channel.send({"long": [text, np.arange(6).reshape(2, 3)[:, 1]]})
        channel.wait(lambda: channel.has("long"))
        found, array = channel.receive(["long"])[0]
        torch.distributed.barrier()
        return found == text, array.tolist()

    assert ranks.run(2, work) == [(True, [1, 4])] * 2


@pytest.mark.parametrize("make", [np.zeros, torch.zeros, lambda shape: torch.zeros(shape).T])
def test_a_plain_tensor_that_differs_in_one_value_is_refused(path, make):
    def work():
        table = make((5000, 64))
        table[37, 41] = ranks.rank()
        with trajstore.Trajectory(path, "w", sharded=True) as run:
            with pytest.raises(errors.UsageError, match="'table' differ between the ranks"):
                run.append({"table": table})
            return len(run)

    assert ranks.run(2, work) == [0, 0]


def swap(folder):
    first, second, aside = (folder / name for name in ("0.tar", "1.tar", "aside"))
    first.rename(aside), second.rename(first), aside.rename(second)


@pytest.mark.parametrize("kind", ["group", "state"])
def test_parts_that_changed_places_are_found(path, kind):
    def work():
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        mesh = init_device_mesh("cpu", (2,))
        w, m = (distribute_tensor(random(seed, 64), mesh, [Shard(0)]) for seed in (0, 1))
        with trajstore.Recorder(path, {"w": w, "m": trajstore.State(m)}) as recorder:
            recorder.log()

    def restored():
        target = {"w": torch.zeros(64), "m": trajstore.State(torch.zeros(64))}
        trajstore.Trajectory(path).restore(target, state=True)
        return target["w"].tolist(), target["m"].value.tolist()

    ranks.run(2, work)
    swap(folder := next(path.parent.glob(f"*.ranks/*/{kind}-*")))
    with pytest.raises(errors.DamageError, match=r"[01]\.tar: it is the part of rank [01]"):
        restored()
    assert not trajstore.verify(path).ok
    swap(folder)
    assert restored() == (random(0, 64).tolist(), random(1, 64).tolist())
    assert trajstore.verify(path).ok


@pytest.mark.parametrize("version", [2, 3])
def test_golden_parts_are_read_and_found_to_have_changed_places(tmp_path, version):
    shutil.copytree(processes.ROOT / "tests/golden/sharded", tmp_path, dirs_exist_ok=True)
    path = tmp_path / f"format-{version}.tar"
    with trajstore.Trajectory(path) as run:
        assert run.series("w").tolist() == [(np.arange(64) * n).tolist() for n in (1, 2, 3)]
    assert trajstore.verify(path).ok
    swap(next(tmp_path.glob(f"{path.name}.ranks/*/group-*")))
    assert not trajstore.verify(path).ok


Pair = collections.namedtuple("Pair", "count table")


@pytest.mark.parametrize("way", ["ddp", "fsdp2"])
def test_each_rank_gets_back_its_own_values_of_every_kind(path, way):
    def script(archive, stop):
        own = {"set": set(), "deque": collections.deque(maxlen=9), "bytes": b""}
        own |= {"space": types.SimpleNamespace(n=0, table=(table := np.zeros(2)))}
        own |= {"pair": Pair(0, np.zeros(2)), "module": torch.nn.BatchNorm1d(2)}
        parts = {"model": ranks.model(way, width=4), "own": trajstore.State(own)}
        with trajstore.Recorder(archive, parts, resume=True) as recorder:
            for epoch in recorder.range(stop):
                value = 10 * ranks.rank() + epoch
                own["set"].add(value), own["deque"].append(value)
                own["space"].n += value
                own["bytes"] += bytes([value])
                own["pair"] = Pair(own["pair"].count + value, own["pair"].table + value)
                own["module"].running_mean += value
                table += value
                recorder.log()
        return repr([own, table, own["module"].running_mean])

    def work():
        script(path, 2)
        return script(path, 4), script(f"{path}.unbroken", 4)

    (first, expected), (second, expected_second) = ranks.run(2, work)
    assert first == expected and second == expected_second != first
