"""Putting stored entries into a module, through its `load_state_dict`."""

import collections
import contextlib
import copy
import sys
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from trajstore._base import dtypes, optional, text
from trajstore._base.keys import join, without_wrappers
from trajstore._base.types import TensorSpec, checksum
from trajstore._frameworks import leftovers
from trajstore._frameworks.leftovers import Leftovers, Patches, RestoreOptions
from trajstore._frameworks.torch import fixed, patching, pretrained, tensors, torch_values
from trajstore._frameworks.torch.distributed import shards
from trajstore._frameworks.torch.modules import TorchModule

if TYPE_CHECKING:
    import torch
else:
    torch = optional.Later("torch")

_NORMALIZATIONS = ("torch.nn.modules.batchnorm", "torch.nn.modules.instancenorm")


@dataclass(frozen=True)
class Entry:
    """What a frame has for one name of a state_dict."""

    names: list[str]  # of its tensors in the frame
    value: Callable[[], Any]
    # Where it is one tensor:
    spec: TensorSpec | None = None
    array: Callable[[], np.ndarray] | None = None
    digest: Callable[[], object] = lambda: None
    share: Callable[[Any], Any] | None = None  # this rank's piece, spread like the given tensor
    stored_digest: Callable[[], int | None] = lambda: None  # if that takes no reading
    given_digest: Callable[[], int | None] = lambda: None  # before any tolerance
    model: "Mapping[str, Entry] | None" = None  # where it is another file of an imported folder
    slot: int | None = None


def _loads_its_own_way(module: Any) -> bool:
    base = torch.nn.Module
    if module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks:
        return True
    own = getattr(type(module), "_load_from_state_dict", base._load_from_state_dict)
    return own is not base._load_from_state_dict and own.__module__ not in _NORMALIZATIONS


class ModuleLoad:
    """Loads stored entries into a module, after checking all that can be checked.

    Where a hook has the last word, the load can be undone.
    """

    def __init__(
        self,
        title: str,
        target: TorchModule,
        name: str,
        entries: Mapping[str, Entry],
        versions: Mapping[str, Any] | None,
        options: RestoreOptions,
    ) -> None:
        self.name, self._title, self._target, self._options = name, title, target, options
        self._own, self._versions = target.state(), versions
        module = target.module
        self._overrides = type(module).load_state_dict is not torch.nn.Module.load_state_dict
        self._hooked = {id(one) for one in module.modules() if _loads_its_own_way(one)}
        # Those that are certain, and those that a hook may yet deal with.
        self.leftovers, self.uncertain = Leftovers(), Leftovers()
        # What the target may keep as it is: the base under an adapter, and what is never saved.
        self._optional = set(getattr(module, "_keys_to_ignore_on_save", None) or ())
        if versions is None:
            entries = self._from_a_file(entries)
        self._may_come_apart = False  # tensors that are tied in the target, but not in the frame
        self._entries = self._pair(dict(entries))
        self._doubtful: dict[str, Entry] = {}
        self._fixed: set[str] = set()
        alike = {} if options.assign else self._compare_fixed()
        self._check()
        self._shares = {
            name: entry.share(self._own[name])
            for name, entry in self._entries.items()
            if entry.share and shards.is_distributed(self._own[name])
        }
        self._patched = self._to_patch() if options.patch else {}
        # As far as `load_state_dict` is concerned.
        self.unchanged = alike | {
            name: entry
            for name, entry in self._entries.items()
            if name in self._patched
            or (not options.assign and _has_already(self._own[name], entry))
        }
        self.may_fail = bool(self._hooked or self._overrides) or any(map(_is_extra, self._own))
        self._backup: Any = None

    def _compare_fixed(self) -> dict[str, Entry]:
        """Take out the entries that cannot be loaded, and return those that are as stored."""
        alike, names = {}, fixed.names_in(self._own)
        for name in (name for name in list(self._own) if name in names and name in self._entries):
            entry, own = self._entries.pop(name), self._own[name]
            cast = entry.spec.dtype if entry.spec and entry.spec.original else None
            if fixed.digest(own, cast) == (entry.given_digest() or fixed.digest(entry.value())):
                alike[name] = entry
            else:
                self.leftovers.mismatched[entry.names[0]] = fixed.ADVICE
            self._optional.add(name)
        self._fixed = names
        return alike

    def _to_patch(self) -> dict[str, int]:
        """Return the slots of the entries that no code of the module has a say in loading."""
        module = self._target.module
        # A hook may hand out copies.
        held = {*map(id, module.parameters()), *map(id, module.buffers())}
        return {
            name: entry.slot
            for name, entry in self._entries.items()
            if entry.slot is not None and id(own := self._own[name]) in held
            if patching.can_be_patched(own) and not self._is_hooked(name)
        }

    @property
    def _is_all_patched(self) -> bool:
        return (
            bool(self._options.patch)
            and len(self._patched) == len(self._entries)
            and not self.may_fail
        )

    def patches(self) -> Patches:
        def layout() -> Hashable:
            state = self._target.state()
            return tuple(state), tuple(map(patching.place_of, state.values()))

        is_all = self._is_all_patched and not self._may_come_apart
        pairs = [(self._own[name], slot) for name, slot in self._patched.items()]
        return Patches(pairs, layout if is_all else None)

    def _from_a_file(self, stored: Mapping[str, Entry]) -> Mapping[str, Entry]:
        """Rename entries from a Hugging Face file, which may have other names than the model."""
        model = self._target.plain
        own = {self._target.unwrapped(name): name for name in self._own}
        plain_state = self._target.of_the_plain_module(self._own)
        main = {name: entry for name, entry in stored.items() if entry.model is None}
        others = {name: entry.model for name, entry in stored.items() if entry.model is not None}
        if (
            adapters := pretrained.adapter_names(model, plain_state)
        ) and not stored.keys() <= own.keys():
            files = others | ({"default": main} if main else {})
            if len(files) == 1 and not files.keys() <= adapters.keys() & others.keys():
                files = {pretrained.active_adapter(model): next(iter(files.values()))}
            names = {k: adapters[k] for k in files if adapters.get(k, {}).keys() & files[k].keys()}
            if any(name not in own for adapter in names for name in files[adapter]):
                loaded = {name for found in names.values() for name in found.values()}
                self._optional |= {own[name] for name in own.keys() - loaded}
                return {
                    names[adapter].get(name) or name: entry
                    for adapter in names
                    for name, entry in files[adapter].items()
                }
        stored = main or stored
        is_plain = all(entry.array for entry in stored.values())
        if is_plain and not self._options.rename and pretrained.has_old_names(model, stored, own):
            state = {
                name: torch_values.to_torch(one.array())
                for name, one in stored.items()
                if one.array
            }
            if found := pretrained.with_current_names(type(model), model.config, state):
                return {name: Entry([name], lambda one=one: one) for name, one in found.items()}  # type: ignore[misc]
        return stored

    def _pair(self, stored: dict[str, Entry]) -> dict[str, Entry]:
        """Return the entries under the target's names, allowing for wrappers and tied weights."""
        unpaired: dict[str, tuple[list[str], list[str]]] = collections.defaultdict(lambda: ([], []))
        for side, (names, others) in enumerate(((stored, self._own), (self._own, stored))):
            for name in (name for name in names if name not in others):
                unpaired[without_wrappers(name)][side].append(name)
        for theirs, ours in unpaired.values():
            if len(theirs) == len(ours) == 1:
                stored[ours[0]] = stored.pop(theirs[0])
        ties = collections.defaultdict(list)
        for name, value in self._own.items():
            if isinstance(value, torch.Tensor):
                ties[tensors.identity(value)].append(name)
        for tied in (one for one in ties.values() if len(one) > 1):
            found = [stored[name] for name in tied if name in stored]
            if len({one.digest() for one in found}) > 1:
                text.warn(
                    f"{self._title}: {text.listing(tied)} are one tensor in the target, but "
                    "differ in the frame. It gets the values of the last."
                )
            owners = {
                one.spec.alias_of if one.spec and one.spec.alias_of is not None else one.slot
                for one in found
            }
            self._may_come_apart |= len(owners) > 1
            if found:  # some files hold a tied weight under one of its names only
                stored.update(dict.fromkeys(tied, found[-1]))
        return stored

    def _is_hooked(self, name: str) -> bool:
        owners = self._target.owners(name) if self._hooked else ()
        return self._overrides or any(id(one) in self._hooked for one in owners)

    def _check(self) -> None:
        for name in (name for name in self._own if name not in self._entries):
            # PyTorch asks for this counter only of a state that says it is recent.
            if name not in self._optional and (self._versions is not None or not _is_counter(name)):
                found = self.uncertain if self._is_hooked(name) else self.leftovers
                found.missing.append(join(self.name, name))
        for name, entry in list(self._entries.items()):
            certain, shapes = self._misfits(name, entry) if name in self._own else (None, None)
            if name in self._own and not (certain or shapes):
                continue
            del self._entries[name]
            found = self.uncertain if self._is_hooked(name) and not certain else self.leftovers
            if found is self.uncertain:
                self._doubtful[name] = entry
            if misfit := certain or shapes:
                found.mismatched[entry.names[0]] = misfit
            else:
                found.unexpected += entry.names

    def _misfits(self, name: str, entry: Entry) -> tuple[str | None, str | None]:
        """Return two errors, or None for each: one no load hook can fix, and a shape mismatch.

        A hook might fix the second.
        """
        own, options = self._own[name], self._options
        if not isinstance(own, torch.Tensor) or _is_extra(name):
            return None, None
        if own.is_meta and not options.assign:
            return "it is on the meta device in the target; pass assign=True", None
        if entry.spec:
            dtype, shape = entry.spec.dtype, entry.spec.shape
        elif isinstance(value := entry.value(), torch.Tensor):
            dtype, shape = torch_values.name_of(value.dtype), tuple(value.shape)
        else:
            return f"a {type(value).__name__} in the frame, a tensor in the target", None
        misfit = options.dtype_misfit(
            dtype, torch_values.name_of(own.dtype), entry.spec.original if entry.spec else None
        )
        if misfit and not options.assign:  # which takes the stored dtype, as PyTorch's does
            return misfit, None
        if torch.nn.parameter.is_lazy(own) or shape == own.shape:
            return None, None
        return None, f"shape {shape} in the frame, {tuple(own.shape)} in the target"

    def run(self) -> None:
        if self._is_all_patched:
            return
        if self.may_fail:
            self._backup = (
                self._own if self._options.assign else _copy_of(self._own, self.unchanged)
            )
        if self.uncertain and self._options.strict:
            self._load(self._entries | self._doubtful)
        elif not (self.uncertain and self._try_uncertain()):
            self._load(self._entries, fills=True)
            leftovers.add(self.leftovers, self.uncertain)
        if self._options.assign:
            module = self._target.module
            every = (*module.named_parameters(), *module.named_buffers())
            if empty := [name for name, tensor in every if tensor.is_meta]:
                text.warn(
                    f"{self._title} has no values for {text.listing(empty)}, which are still on "
                    "the meta device. Make them anew."
                )

    def _try_uncertain(self) -> bool:
        try:
            result = self._load(self._entries | self._doubtful, strict=False)
        except Exception:
            self.undo()
            return False
        missing = {join(self.name, name) for name in getattr(result, "missing_keys", ())}
        self.leftovers.missing += [name for name in self.uncertain.missing if name in missing]
        for name in getattr(result, "unexpected_keys", ()):
            self.leftovers.unexpected += (
                self._doubtful[name].names if name in self._doubtful else []
            )
        return True

    def _load(self, entries: Mapping[str, Entry], fills: bool = False, strict: bool = True) -> Any:
        """Call the module's `load_state_dict` with these entries.

        With `fills`, what is not restored is passed its own value, which a hook may insist on.
        """
        made: dict[int, Any] = {}
        state: Any = collections.OrderedDict(
            (name, own)
            for name, own in self._own.items()
            if fills or _is_counter(name) or name in self._optional
        )
        for name, entry in entries.items():
            own = self._own.get(name)
            if own is None or id(own) not in made or not isinstance(own, torch.Tensor):
                made[id(own)] = self._value(name, entry, own)
            state[name] = made[id(own)]
        if (versions := getattr(self._own, "_metadata", None)) is not None:
            stored = self._versions or {}
            state._metadata = {
                path: dict(stored.get(without_wrappers(path), own))
                for path, own in versions.items()
            }
        left = (name for name in state if name not in entries)
        empty = [name for name in left if name in self._fixed or _has_no_value(state[name])]
        if empty:
            strict = False
            for name in empty:
                del state[name]
        strict &= not _saves_only_a_part(self._target.module, self._own)
        options = {"assign": True} if self._options.assign else {}
        return self._target.load(state, **options, **{} if strict else {"strict": False})

    def _value(self, name: str, entry: Entry, own: Any) -> Any:
        if name in self.unchanged:
            return own
        is_tensor, assigns = isinstance(own, torch.Tensor), self._options.assign
        if not entry.array or not (is_tensor or own is None):
            return tensors.on_devices_of(own, entry.value())
        swaps = sys.modules["torch.__future__"].get_swap_module_params_on_conversion()
        value = self._shares.get(name)
        is_kept = assigns or swaps or _is_extra(name) or self._is_hooked(name)
        if is_tensor and value is None and not is_kept:
            return shards.placed_like(own, torch_values.view(entry.array()))  # only copied from
        if _is_extra(name) and not is_tensor:
            return entry.value()
        value = torch_values.to_torch(entry.array()) if value is None else value
        if is_tensor and (assigns or _is_extra(name)):
            value = tensors.on_devices_of(own, value)
        is_cast = self._options.cast or (entry.spec and entry.spec.original)
        if is_tensor and is_cast and not _is_extra(name):
            value = value.to(own.dtype)
        value = shards.placed_like(own, value)
        if assigns and isinstance(own, torch.nn.Parameter):
            return torch.nn.Parameter(value, own.requires_grad)  # one object keeps a tie
        return value

    def settle(self) -> None:
        """Do nothing, since a module's tensors are written in place at once."""

    def undo(self) -> None:
        if self._backup is not None:
            with contextlib.suppress(Exception):
                options = {"assign": True} if self._options.assign else {}
                self._target.load(copy.copy(self._backup), strict=False, **options)


def _has_already(own: Any, entry: Entry) -> bool:
    """Whether a frozen parameter has the stored values, which then need not be read."""
    if type(own) is not torch.nn.Parameter or own.requires_grad or own.is_meta or not entry.spec:
        return False
    is_alike = (entry.spec.dtype, entry.spec.shape) == (torch_values.name_of(own.dtype), own.shape)
    if not is_alike or not entry.spec.nbytes or (digest := entry.stored_digest()) is None:
        return False
    data = tensors.bytes_of(own)
    return digest == checksum(
        dtypes.to_bytes(tensors.to_array(own), entry.spec.dtype) if data is None else data
    )


def _saves_only_a_part(module: Any, state: Mapping[str, Any]) -> bool:
    """Whether its own `state_dict` leaves out entries, which a strict load would then miss."""
    base = torch.nn.Module.state_dict
    return type(module).state_dict is not base and state.keys() < base(module).keys()


def _is_extra(name: str) -> bool:
    return name.endswith("_extra_state")


def _is_counter(name: str) -> bool:
    return name.endswith("num_batches_tracked")


def _has_no_value(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (torch.nn.parameter.is_lazy(value) or value.is_meta)


def _copy_of(state: Mapping[str, Any], skipped: Collection[str]) -> Any:
    made: Any = copy.copy(state)
    for name, value in state.items():
        if _has_no_value(value) or name in skipped:
            del made[name]
        elif isinstance(value, torch.Tensor):
            made[name] = value.detach().to("cpu" if value.is_cuda else value.device, copy=True)
        else:
            with contextlib.suppress(Exception):
                made[name] = copy.deepcopy(value)
    return made
