"""DeepSpeed's ZeRO. Stages 1 and 2 leave the weights whole, and stage 3 cuts them into flat runs.

Those runs are no rectangles. So one parameter at a time is gathered, of which each rank keeps some
rows. That goes past DeepSpeed's own gathering, which fails on a parameter that it is prefetching.
"""

import sys
from collections.abc import MutableMapping
from typing import TYPE_CHECKING, Any

from trajstore._base import optional
from trajstore._frameworks.torch.distributed import shards

if TYPE_CHECKING:
    import torch
else:
    torch = optional.Later("torch")

_SPLIT_MODULES = {"PipelineModule", "MoE"}


def is_engine(module: Any) -> bool:
    engine = getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", ())
    return isinstance(module, engine)


def step_of(module: Any) -> int | None:
    return int(module.global_steps) if is_engine(module) else None


def _parameters(module: Any) -> list[Any]:
    return list(module.parameters()) if "deepspeed" in sys.modules else []


def _is_cut(parameter: Any) -> bool:
    return getattr(parameter, "ds_tensor", None) is not None


def manages(module: Any) -> bool:
    """Whether a module is DeepSpeed's engine, or has parameters that DeepSpeed has taken over."""
    return is_engine(module) or any(
        _is_cut(one) or hasattr(one, "_hp_mapping") for one in _parameters(module)
    )


def is_sharded(module: Any) -> bool:
    return any(_is_cut(one) and one.ds_process_group.size() > 1 for one in _parameters(module))


def own_values(parameter: Any) -> Any:
    """Return this rank's run of a parameter that is cut, and any other tensor as it is."""
    return parameter.ds_tensor if _is_cut(parameter) else parameter


def why_unreadable(module: Any) -> str | None:
    """Say what keeps a module's weights from being read, or return None."""
    if not (parameters := _parameters(module)):
        return None
    kinds = {type(one) for one in module.modules()}
    ours = {
        kind.__name__ for one in kinds for kind in one.__mro__ if "deepspeed" in kind.__module__
    }
    is_split = ours & _SPLIT_MODULES or (is_engine(module) and module.mp_world_size > 1)
    is_split = is_split or any(getattr(one, "tensor_model_parallel", False) for one in parameters)
    if is_split and torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
        return "pipeline, tensor or expert parallelism gives each rank other weights"
    for run in (one.ds_tensor for one in parameters if _is_cut(one)):
        if run.final_location == "nvme" or hasattr(run, "ds_quant_scale"):
            return "it keeps weights on NVMe, or quantized"
    return None


def put_in_values(state: MutableMapping[str, Any], module: Any, in_shards: bool) -> None:
    """Replace the empty parameters in a state_dict by their values. Every rank must call this."""
    made: dict[int, Any] = {}
    named = module.named_parameters(remove_duplicate=False) if "deepspeed" in sys.modules else ()
    for name, parameter in named:
        if name in state and _is_cut(parameter):
            if id(parameter) not in made:
                made[id(parameter)] = _values(parameter, in_shards)
            state[name] = made[id(parameter)]


def _values(parameter: Any, in_shards: bool) -> Any:
    run, group = parameter.ds_tensor.detach(), parameter.ds_process_group
    if group.size() == 1:
        return run[: parameter.ds_numel].view(parameter.ds_shape)
    if not in_shards:
        raise TypeError(
            "DeepSpeed has sharded it over several ranks. Open the archive with sharded=True, and "
            "append on every rank"
        )
    runs = torch.empty(group.size(), len(run), dtype=run.dtype, device=parameter.device)
    torch.distributed.all_gather(list(runs), run.to(parameter.device), group)
    whole = runs.view(-1)[: parameter.ds_numel].view(parameter.ds_shape)
    if not whole.ndim:
        return whole
    like = shards.by_rows(whole.shape, group, parameter.device.type)
    rows = whole[shards.box_of(like).slices].to(run.device, copy=True)
    piece = shards.with_piece(like, rows)
    piece.trajstore_identity = id(parameter), 0
    return piece


def load_state_dict(module: Any, state: MutableMapping[str, Any], **options: Any) -> Any:
    """Load a state_dict, and also set the float32 copies from which the next step starts."""
    utilities = sys.modules["deepspeed.utils"]
    named = dict(module.named_parameters(remove_duplicate=False))
    given = {name: named[name] for name in state if name in named}
    with torch.no_grad():
        for name, parameter in given.items():
            if _is_cut(parameter):
                _fill(parameter, state.pop(name))
                options["strict"] = False
        result = module.load_state_dict(state, **options)
        for parameter in given.values():
            if getattr(parameter, "_z3_optimizer", None) is not None:
                utilities.safe_set_local_fp32_param(parameter, parameter.ds_tensor)
            elif hasattr(parameter, "_hp_mapping"):
                utilities.safe_set_full_fp32_param(parameter, parameter)
        if is_engine(module) and not module.zero_optimization():
            getattr(module.optimizer, "refresh_fp32_params", bool)()
    return result


def _fill(parameter: Any, value: Any) -> None:
    if shards.is_distributed(value):
        value = value.to(parameter.device).full_tensor()
    run = parameter.ds_tensor
    own = value.reshape(-1)[parameter.ds_process_group.rank() * len(run) :][: len(run)]
    run[: len(own)].copy_(own)
    parameter.ds_secondary_tensor = None  # ZeRO++ makes its second copy anew
    if parameter.numel():  # DeepSpeed keeps small parameters gathered
        parameter.data.copy_(value)
