"""Tensors of which each rank holds a piece."""

import functools
import sys
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from trajstore._base import optional
from trajstore._base.boxes import Box
from trajstore._formats.protocol import FrameReader
from trajstore._frameworks.torch import torch_values

if TYPE_CHECKING:
    import torch
else:
    torch = optional.Later("torch")

_boxes: dict[Hashable, Box] = {}


def is_distributed(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def is_older_kind(value: Any) -> bool:
    """Return whether a value is a ShardedTensor, as in FSDP1's state dicts."""
    module = sys.modules.get("torch.distributed._shard.sharded_tensor")
    return isinstance(value, getattr(module, "ShardedTensor", ()))


def local(tensor: Any) -> Any:
    return tensor._local_tensor if is_distributed(tensor) else tensor


def box_of(tensor: Any) -> Box:
    """Return the box of this rank's piece of a DTensor, which is empty if it has none."""
    mesh, shape = tensor.device_mesh, tuple(local(tensor).shape)
    if any(one.is_partial() for one in tensor.placements):
        raise TypeError("it is a sum over ranks that has not been taken. Redistribute it first")
    if mesh.get_coordinate() is None:
        return Box((0,) * tensor.ndim, (0,) * tensor.ndim)
    key = mesh.shape, tuple(mesh.get_coordinate()), tensor.placements, tensor.shape, shape
    if key not in _boxes:
        chunk, *more = tensor.__create_chunk_list__()  # as PyTorch's own checkpoints ask
        if more or (tuple(chunk.sizes) != shape and 0 not in shape):
            raise TypeError(f"its piece is no rectangle of the whole, under {tensor.placements}")
        _boxes[key] = Box(tuple(map(int, chunk.offsets)), shape)
    return _boxes[key]


def identity(tensor: Any) -> Hashable:
    """Return a value that is equal for tied DTensors.

    It works alike on every rank, even one whose piece is empty and so has no address.
    """
    if known := getattr(tensor, "trajstore_identity", None):
        return tuple(known)
    own = local(tensor)
    if type(own) is not torch.Tensor and not isinstance(own, torch.nn.Parameter):
        return id(tensor)
    view = own.storage_offset(), own.stride(), tensor.shape, tensor.placements
    return own.untyped_storage()._cdata, own.dtype, *view


def with_piece(like: Any, piece: Any) -> Any:
    """Make a DTensor that is cut as `like` is, and leave its piece on the device that it is on."""
    return _of_piece(piece, like.device_mesh, like.placements, like.shape)


def _of_piece(piece: Any, mesh: Any, placements: Any, shape: Any) -> Any:
    whole, kind = torch.empty(shape, device="meta"), _package().DTensor
    options = {"run_check": False, "shape": whole.shape, "stride": whole.stride()}
    # `from_local` would move any piece with values to the mesh's device.
    empty = kind.from_local(piece.detach().to("meta"), mesh, placements, **options)
    return kind(piece.detach(), empty._spec, requires_grad=False)


def _device_of(tensor: Any) -> Any:
    """Return where a DTensor's piece lies, or will. CPU offload keeps it off the mesh's device."""
    return tensor.device_mesh.device_type if tensor.is_meta else local(tensor).device


def _package() -> Any:
    return optional.load("torch.distributed.tensor", "a sharded model")


def read_like(reader: FrameReader, slot: int, like: Any) -> Any:
    """Read only this rank's piece of a stored tensor, as a DTensor that is cut as `like` is."""
    if (box := box_of(like)).size:
        piece = torch_values.to_torch(reader.read_box(slot, box))
    else:
        dtype = getattr(torch, reader.schema.tensors[slot].dtype)
        piece = torch.empty(local(like).shape, dtype=dtype)
    return with_piece(like, piece.to(_device_of(like)))


def placed_like(own: Any, tensor: Any) -> Any:
    """Distribute a whole tensor as `own` is; leave it as it is unless `own` is a DTensor."""
    if not is_distributed(own) or is_distributed(tensor):
        return tensor
    options = {"src_data_rank": None}
    made = _package().distribute_tensor(tensor, own.device_mesh, own.placements, **options)
    return made if made.is_meta else with_piece(made, local(made).to(_device_of(own)))


def as_it_was(shape: Any, axes: Any, others: list[Any]) -> Any:
    """Return a DTensor without values, cut along `axes` or as near as `others`' meshes allow."""
    package = _package()
    valid = [one if one in range(len(shape)) else None for one in axes]
    own = [package.Replicate() if one is None else package.Shard(one) for one in valid]

    def cut_along(placements: Any) -> set[int]:
        return {one.dim for one in placements if hasattr(one, "dim")}

    ways = [
        (one.device_mesh, one.placements)
        for one in others
        if cut_along(one.placements) == cut_along(own)
    ]
    ways += [(one.device_mesh, own) for one in others if one.device_mesh.ndim == len(own)]
    ways.sort(key=lambda way: [getattr(one, "dim", None) for one in way[1]] != valid)
    mesh, placements = ways[0] if ways else (others[0].device_mesh, None)
    empty = torch.empty(shape, device="meta")
    return package.distribute_tensor(empty, mesh, placements, src_data_rank=None)


@functools.lru_cache(maxsize=16)
def _mesh_of(group: Any, device: str) -> Any:
    return _package().DeviceMesh.from_group(group, device)


def by_rows(shape: Any, group: Any, device: str) -> Any:
    """Return a DTensor without values, cut by rows as FSDP1 cuts its state dicts."""
    mesh, placements = _mesh_of(group, device), [_package().Shard(0)]
    rows = torch.empty(shape, device="meta").chunk(mesh.size())[mesh.get_local_rank() :]
    piece = rows[0] if rows else torch.empty(0, *shape[1:], device="meta")
    return _of_piece(piece, mesh, placements, shape)


def of_older_kind(tensor: Any) -> Any:
    """Convert a ShardedTensor to a DTensor that shares its memory."""
    pieces = [one for one in tensor.local_shards() if one.tensor.numel()]
    device = pieces[0].tensor.device.type if pieces else "cpu"
    like = by_rows(tensor.size(), tensor._process_group, device)
    box = box_of(like)
    found = [(tuple(one.metadata.shard_offsets), tuple(one.tensor.shape)) for one in pieces]
    if found != [box] * bool(box.size):
        raise TypeError("expected a ShardedTensor that is cut evenly by rows. Make it a DTensor")
    piece = pieces[0].tensor.detach() if pieces else torch.empty(box.shape, dtype=tensor.dtype)
    return with_piece(like, piece)
