"""Data loaders that know where they stand: Accelerate's prepared ones, and torchdata's."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from trajstore._frameworks import stateful
from trajstore._frameworks.binding import Stateful

_OURS = "prepared"  # beside the entries of a stateful loader's own state


def is_prepared(value: Any) -> bool:
    package = sys.modules.get("accelerate.data_loader")
    return issubclass(type(value), getattr(package, "DataLoaderAdapter", ()))


def is_stateful(value: Any) -> bool:
    package = sys.modules.get("torchdata.stateful_dataloader")
    return issubclass(type(value), getattr(package, "StatefulDataLoader", ()))


def as_stateful(loader: Any) -> Stateful | None:
    """Wrap one of these loaders; return None for any other object."""
    if is_prepared(loader):
        return stateful.of_class(loader, lambda: _get(loader), lambda state: _put(loader, state))
    if is_stateful(loader):
        return stateful.of_class(
            loader, lambda: _own_state(loader), lambda state: _load(loader, state)
        )
    return None


def _own_state(loader: Any) -> Any:
    # Asking a loader that has not been read would start it, and so draw a random number early.
    if vars(loader).get("_iterator", ...) is None:
        return getattr(loader, "next_iter_state", None) or {}
    return loader.state_dict()


def _load(loader: Any, state: Any) -> None:
    loader.load_state_dict(state)
    if not state:
        return
    # This makes its iterator now. Making it draws a random number, which an unbroken run does not
    # draw in the middle of a pass, and the random state is restored after this.
    loader.state_dict()


def parts_of(loader: Any) -> Iterator[tuple[str, Any]]:
    """Yield a loader and the samplers within it, each with its path."""
    waiting = [("", loader)]
    for path, owner in waiting:
        yield path, owner
        for name in ("sampler", "batch_sampler") if path.count(".") < 3 else ():
            if (inner := getattr(owner, name, None)) is not None:
                waiting.append((f"{path}.{name}", inner))


def _generators(loader: Any) -> dict[str, Any]:
    found = {path: getattr(owner, "generator", None) for path, owner in parts_of(loader)}
    found["synchronized"] = vars(loader).get("synchronized_generator")
    return {path: one for path, one in found.items() if hasattr(one, "set_state")}


def _get(loader: Any) -> dict[str, Any]:
    is_read = any(one is loader for one in loader.gradient_state.dataloader_references)
    # After the last batch, the loop is still to come back for the loader to count the pass.
    is_at_end = is_read and loader.end_of_dataloader
    seeded = {path: one for path, one in parts_of(loader) if hasattr(one, "initial_seed")}
    ours = {
        "passes": loader.iteration + is_at_end,
        "is_within": is_read and not is_at_end,
        "seeds": {path: one.initial_seed for path, one in seeded.items()},
        "generators": {
            path: one.get_state() for path, one in _generators(loader).items() if path not in seeded
        },
    }
    return {**(loader.state_dict() if is_stateful(loader.base_dataloader) else {}), _OURS: ours}


def _put(loader: Any, state: Mapping[str, Any]) -> None:
    ours = state.get(_OURS, {})  # format 2 has only a stateful loader's own
    if ours:
        loader.set_epoch(ours["passes"])
        for path, owner in parts_of(loader):
            if path in ours["seeds"]:
                owner.initial_seed = ours["seeds"][path]
    own = {name: value for name, value in state.items() if name != _OURS}
    if own and is_stateful(loader.base_dataloader):
        _load(loader.base_dataloader, own)
        loader.dl_state_dict = own
    for path, generator in _generators(loader).items() if ours else ():
        if path in ours["generators"]:
            generator.set_state(ours["generators"][path].cpu())


def why_inexact(loader: Any, state: Mapping[str, Any]) -> str | None:
    """Say why a loader that had this state may go on with other batches, or return None."""
    if getattr(loader, "persistent_workers", False):
        return "its persistent workers' random states cannot be stored"
    ours = state.get(_OURS) or {}
    is_within = ours["is_within"] if ours else state.get("_iterator_finished") is False
    forgets_order = any(map(_forgets_its_order, dict(parts_of(loader)).values()))
    if is_within and ours and (forgets_order or not is_stateful(loader.base_dataloader)):
        return (
            "it was in the middle of an epoch, whose order it does not keep. Log at the end of an "
            "epoch, or give Accelerate a DataLoaderConfiguration with use_stateful_dataloader=True "
            "and use_seedable_sampler=True"
        )
    if is_within and forgets_order:
        return (
            "it was in the middle of an epoch, whose order its sampler does not keep. Log at the "
            "end of an epoch, or pass shuffle=True in place of the sampler"
        )
    return None


def _forgets_its_order(sampler: Any) -> bool:
    """Whether it is one of PyTorch's own random samplers, which draw an order as a pass begins."""
    kind = type(sampler)
    return kind.__module__ == "torch.utils.data.sampler" and "Random" in kind.__name__
