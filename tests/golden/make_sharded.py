"""Wrote sharded/format-N.tar, with each version's code: `torchrun --nproc-per-node 2 ... N`."""

import sys

import torch
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import trajstore

torch.distributed.init_process_group("gloo")
weights = distribute_tensor(torch.arange(64.0), init_device_mesh("cpu", (2,)), [Shard(0)])
with trajstore.Trajectory(f"sharded/format-{sys.argv[1]}.tar", "x", sharded=True) as run:
    for factor in (1, 2, 3):
        run.append({"w": weights * factor})
