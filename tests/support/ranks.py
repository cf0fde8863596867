"""Real gloo processes on this machine, and models sharded in each way that PyTorch has."""

import os
import pickle
import signal
import socket
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import cloudpickle
import torch
from torch import distributed, nn

import trajstore
from tests.support import processes

WAYS = ["fsdp2", "hsdp", "fsdp1", "fsdp1-flat", "tp", "fsdp2-tp", "ddp"]


def run(count, work, *arguments, killed=False):
    """What `work` returns on each rank. No launcher ends the others when one fails."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "work").write_bytes(cloudpickle.dumps((count, work, arguments)))
        done = processes.python("-m", __name__, folder, keras="trainers")
        files = [Path(folder, str(rank)) for rank in range(count)]
        assert killed or all(one.exists() for one in files), done.stdout + done.stderr
        assert "Alarm" not in done.stdout, "a rank hung"
        return [pickle.loads(one.read_bytes()) if one.exists() else None for one in files]


def _rank(folder, rank, count, work, arguments, port):
    signal.alarm(100)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo")
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", trajstore.errors.TrajstoreWarning)
    distributed.init_process_group("gloo")
    found = pickle.dumps(work(*arguments))
    Path(folder, str(rank)).write_bytes(found)


def _main(folder):
    count, work, arguments = pickle.loads(Path(folder, "work").read_bytes())
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    children = []
    for rank in range(count):
        if not (child := os.fork()):
            try:
                _rank(folder, rank, count, work, arguments, port)
            except BaseException:
                traceback.print_exc()
            sys.stdout.flush()
            os._exit(0)
        children.append(child)
    for child in children:
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) < 0:
            print(signal.strsignal(-status), flush=True)
    os._exit(0)


def rank():
    return distributed.get_rank() if distributed.is_initialized() else 0


class Net(nn.Module):
    """Uneven sizes, fewer rows than ranks, a tie, a buffer, and a parameter after its children."""

    def __init__(self, width=160):
        super().__init__()
        self.embedding = nn.Embedding(131, width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.norm, self.gate = nn.LayerNorm(width), nn.Linear(width, 1)
        self.head = nn.Linear(width, 131, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("offset", torch.randn(width))

    def forward(self, tokens):
        x = self.embedding(tokens) + self.offset
        x = self.norm(x + self.down(self.up(x).relu()))
        return self.head(x * self.gate(x).sigmoid())


def model(way=None, seed=0, **options):
    torch.manual_seed(seed)
    return shard(Net(**options), way)


def shard(net, way):
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    if way is None:
        return net
    if way == "ddp":
        return nn.parallel.DistributedDataParallel(net)
    if way.startswith("fsdp1"):
        options = {"device_id": torch.device("cpu"), "use_orig_params": way == "fsdp1"}
        net.up = fsdp.FullyShardedDataParallel(net.up, **options)
        return fsdp.FullyShardedDataParallel(net, **options)
    size = distributed.get_world_size()
    shape = (2, size // 2) if way in ("hsdp", "fsdp2-tp") else (size,)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")[-len(shape) :])
    if way.endswith("tp"):
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        parallel.parallelize_module(net, mesh["b"], plan)
    if way != "tp":
        for part in (net.up, net):
            fsdp.fully_shard(part, mesh=mesh["a"] if way == "fsdp2-tp" else mesh)
    return net


def adam(net):
    return torch.optim.AdamW(net.parameters(), 0.01, foreach=False)


def train(net, optimizer, step):
    """Every rank has the same batch, so that any number of them does the same."""
    tokens = torch.randint(131, (16,), generator=torch.Generator().manual_seed(step))
    loss = nn.functional.cross_entropy(net(tokens), tokens.roll(1))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def whole(net, optimizer=None):
    """As PyTorch itself gathers it: the weights, and the optimizer's slots, by name."""
    from torch.distributed.checkpoint import state_dict as api

    def gathered(value):
        if type(value).__name__ == "ShardedTensor":
            out = torch.zeros(value.size(), dtype=value.dtype)
            for one in value.local_shards():
                out[one.metadata.shard_offsets[0] :][: len(one.tensor)] = one.tensor
            distributed.all_reduce(out.view(torch.int32))
            return out
        return (value.full_tensor() if hasattr(value, "full_tensor") else value).clone()

    found = {name: gathered(one) for name, one in api.get_model_state_dict(net).items()}
    if optimizer is not None:
        for name, slots in sorted(api.get_optimizer_state_dict(net, optimizer)["state"].items()):
            found |= {f"{name}/{slot}": gathered(one) for slot, one in sorted(slots.items())}
    return {name: one.detach().numpy() for name, one in found.items()}


if __name__ == "__main__":
    _main(sys.argv[1])
