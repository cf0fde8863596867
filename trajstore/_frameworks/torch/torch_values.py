"""PyTorch's values as arrays and plain values, and back."""

import functools
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from trajstore._base import dtypes, optional
from trajstore._base.on_disk import OnDisk
from trajstore.errors import FormatError, UsageError

if TYPE_CHECKING:
    import torch
else:
    torch = optional.Later("torch")

# In the order of the arguments that make a sparse tensor of each layout.
_INDICES = {
    **dict.fromkeys(("sparse_csr", "sparse_bsr"), ("crow_indices", "col_indices")),
    **dict.fromkeys(("sparse_csc", "sparse_bsc"), ("ccol_indices", "row_indices")),
}
SPARSE_VALUES = "sparse_values"


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def name_of(constant: Any) -> str:
    """Return the name of a PyTorch dtype, layout or similar constant, without "torch."."""
    return str(constant).removeprefix("torch.")


def _constant(name: str) -> Any:
    found = vars(optional.load("torch", "reading this frame")).get(name)
    if not isinstance(found, torch.dtype | torch.layout | torch.qscheme):
        raise FormatError(f"this PyTorch has no {name!r:.60}. Upgrade it.")
    return found


@functools.cache
def _has_array_form(dtype: Any) -> bool:
    try:
        return bool(dtypes.resolve(name_of(dtype)).itemsize == dtype.itemsize)
    except FormatError:
        return False


def is_plain(tensor: Any) -> bool:
    """Return whether one NumPy array can hold a tensor: it is dense, and of a known dtype."""
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and _has_array_form(tensor.dtype) and not _is_made_of_others(tensor)


def _is_made_of_others(tensor: Any) -> bool:
    """Whether a tensor only wraps others, as torchao's do. A DTensor is read piece by piece."""
    return hasattr(type(tensor), "__tensor_flatten__") and not hasattr(tensor, "placements")


def traits(tensor: Any) -> dict[str, Any]:
    """Return what `torch.save` keeps of a plain tensor besides its values."""
    if torch.nn.parameter.is_lazy(tensor):
        return {}
    found = {"parameter": isinstance(tensor, torch.nn.Parameter), "grad": tensor.requires_grad}
    if not tensor.is_contiguous():  # a fused optimizer needs its slots laid out like the weights
        found["order"] = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride(axis))
    if placements := getattr(tensor, "placements", ()):  # a DTensor's, for each axis of its mesh
        found["shards"] = [getattr(one, "dim", None) for one in placements]
    return {name: value for name, value in found.items() if value}


def take_apart(value: Any) -> tuple[str, Any] | None:
    """Return the kind and the parts of any PyTorch value but a plain tensor; else None."""
    if isinstance(value, torch.dtype | torch.layout | torch.qscheme):
        return "constant", name_of(value)
    if isinstance(value, torch.device):
        return "device", str(value)
    if isinstance(value, torch.Size):
        return "Size", tuple(value)
    if not isinstance(value, torch.Tensor) or is_plain(value):
        return None
    if isinstance(value, torch.nn.Parameter):
        return "Parameter", {"data": value.detach(), "requires_grad": value.requires_grad}
    value = value.detach()
    if value.is_nested:
        return "nested", {"tensors": list(value.unbind()), "layout": value.layout}
    if value.is_quantized:
        return "quantized", _quantized_parts(value)
    if value.layout != torch.strided:
        return "sparse", _sparse_parts(value)
    if _is_made_of_others(value):
        return "subclass", _subclass_parts(value)
    data = value.contiguous().unsqueeze(-1).view(torch.uint8)
    return "bytes", {"data": data, "dtype": value.dtype}


def _subclass_parts(tensor: Any) -> dict[str, Any]:
    names, context = tensor.__tensor_flatten__()
    parts = {"module": type(tensor).__module__, "class": type(tensor).__name__, "context": context}
    parts |= {"size": tensor.shape, "stride": tensor.stride()}
    return parts | {"tensors": {name: getattr(tensor, name) for name in names}}


def _of_subclass(parts: Mapping[str, Any]) -> Any:
    """Rebuild a tensor of a subclass. An archive can have no package imported but torchao."""
    name = parts["module"]
    if name.startswith("torchao."):
        optional.load("torchao", "reading this frame")
    kind = getattr(sys.modules.get(name), parts["class"], None)
    if not (isinstance(kind, type) and issubclass(kind, torch.Tensor)):
        raise UsageError(
            f"the frame has tensors of the class {parts['class']!r:.80} from {name!r:.80}. If you "
            "trust that module, import it first."
        )
    whole = parts["context"], parts["size"], parts["stride"]
    return kind.__tensor_unflatten__(parts["tensors"], *whole)  # type: ignore[attr-defined]


def _quantized_parts(tensor: Any) -> dict[str, Any]:
    if tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
        packed = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        parts = {"packed": packed, "size": tuple(tensor.shape), "dtype": tensor.dtype}
    else:
        parts = {"integers": tensor.int_repr()}
    if tensor.qscheme() == torch.per_tensor_affine:
        return parts | {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    # As lists, which stay exact and belong to these very integers in an average of frames.
    scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    parts |= {"scale": scales.tolist(), "zero_point": zeros.tolist()}
    return parts | {"axis": tensor.q_per_channel_axis(), "types": (scales.dtype, zeros.dtype)}


def _sparse_parts(tensor: Any) -> dict[str, Any]:
    parts = {"layout": tensor.layout, "size": tuple(tensor.shape)}
    if tensor.layout == torch.sparse_coo:
        parts |= {"indices": tensor._indices(), SPARSE_VALUES: tensor._values()}
        return parts | {"coalesced": tensor.is_coalesced()}
    if name_of(tensor.layout) not in _INDICES:
        raise TypeError(f"it holds a tensor of layout {tensor.layout}; make it dense")
    parts |= {name: getattr(tensor, name)() for name in _INDICES[name_of(tensor.layout)]}
    return parts | {SPARSE_VALUES: tensor.values()}


def put_together(kind: str, parts: Any) -> Any:
    makers = {
        "constant": _constant,
        "device": torch.device,
        "Size": torch.Size,
        "Parameter": lambda parts: torch.nn.Parameter(parts["data"], parts["requires_grad"]),
        "nested": lambda parts: torch.nested.nested_tensor(
            parts["tensors"], layout=parts["layout"]
        ),
        "quantized": _quantized,
        "sparse": _sparse,
        "subclass": _of_subclass,
        "bytes": lambda parts: parts["data"].view(parts["dtype"]).squeeze(-1),
    }
    return makers[kind](_in_memory(parts))


def _in_memory(parts: Any) -> Any:
    """Read the parts that were left in the archive, since PyTorch can only join real tensors."""
    if isinstance(parts, OnDisk):
        return to_torch(parts.read())
    if type(parts) is dict:
        return {name: _in_memory(one) for name, one in parts.items()}
    return list(map(_in_memory, parts)) if type(parts) is list else parts


def _quantized(parts: Mapping[str, Any]) -> Any:
    scale, zero = parts["scale"], parts["zero_point"]
    if "integers" in parts:
        data, size = parts["integers"], parts["integers"].shape
        dtype = _constant(f"q{name_of(data.dtype)}")
    else:
        data, size, dtype = parts["packed"], parts["size"], parts["dtype"]
    if "axis" in parts:
        scale, zero = (
            torch.tensor(one, dtype=kind)
            for one, kind in zip((scale, zero), parts["types"], strict=True)
        )
        made = torch._empty_per_channel_affine_quantized(
            size, scales=scale, zero_points=zero, axis=parts["axis"], dtype=dtype
        )
    else:
        made = torch._empty_affine_quantized(size, scale=scale, zero_point=zero, dtype=dtype)
    made.untyped_storage().copy_(data.contiguous().untyped_storage())
    return made


def _sparse(parts: Mapping[str, Any]) -> Any:
    rest = parts[SPARSE_VALUES], parts["size"]
    if parts["layout"] == torch.sparse_coo:
        return torch.sparse_coo_tensor(
            parts["indices"], *rest, check_invariants=True, is_coalesced=parts["coalesced"]
        )
    indices = (parts[name] for name in _INDICES[name_of(parts["layout"])])
    return torch.sparse_compressed_tensor(
        *indices, *rest, layout=parts["layout"], check_invariants=True
    )


class _Writeable:
    """A read-only array's memory, in the only form that PyTorch takes without a warning."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def view(array: np.ndarray) -> Any:
    """Return a tensor on the array's memory. The caller must not write to a read-only one."""
    dtype = _constant(array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    raw = np.asarray(_Writeable(array.reshape(-1).view(np.uint8)))
    return torch.from_numpy(raw).view(dtype).reshape(array.shape)


def to_torch(array: np.ndarray, traits: Mapping[str, Any] | None = None) -> Any:
    """Copy an array into a new PyTorch tensor, with the given `traits`."""
    traits = traits or {}
    if order := traits.get("order"):
        made = view(array.transpose(order).copy()).permute(np.argsort(order).tolist())
    else:
        made = view(array.copy())
    grad = bool(traits.get("grad"))
    return torch.nn.Parameter(made, grad) if traits.get("parameter") else made.requires_grad_(grad)
