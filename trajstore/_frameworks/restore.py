"""Putting a frame into live objects. Everything is checked and decoded before anything changes."""

import sys
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from trajstore._base import dtypes, nesting, text, types
from trajstore._base.keys import escape
from trajstore._base.nesting import CHECKPOINT
from trajstore._base.types import STATE, TF_CHECKPOINT, WEIGHT, ModelPart
from trajstore._frameworks import flax, leftovers, parts
from trajstore._frameworks.binding import Binding
from trajstore._frameworks.capture import Capturer
from trajstore._frameworks.keras import averages, imported, state, which_keras
from trajstore._frameworks.keras.structure import Structure
from trajstore._frameworks.leftovers import Leftovers, Patches, RestoreOptions
from trajstore._frameworks.matching import Matching
from trajstore._frameworks.parts import Part
from trajstore._frameworks.receiving import Load
from trajstore._frameworks.torch import patching, torch_values
from trajstore._frameworks.torch.distributed import own_pieces
from trajstore._frameworks.tree import Walk
from trajstore._frameworks.trees import Builder
from trajstore._history import memory
from trajstore._history.stored import StoredFrame
from trajstore.errors import ModelError, NotFoundError, TrajstoreError, UsageError

_PLAINLY = RestoreOptions()
_IMPORTED = (types.BY_LAYER, types.BY_LAYER_H5, types.IN_ORDER, types.KERAS_STORE)


def find_part(frame: StoredFrame, part: str | None) -> ModelPart | None:
    """Return the frame's model of that name; without a name, its only one, or None if none."""
    models = {model.key: model for model in frame.reader.models()}
    if part is None and len(models) <= 1:
        return next(iter(models.values()), None)
    for key in (part, escape(part)):
        if key in models and part is not None:
            return models[key]
    wanted = "choose one with `part=`" if part is None else f"none is called {part!r}"
    found = text.listing(key for key in models if key)
    raise NotFoundError(f"{frame.title} holds these named models: {found}; {wanted}.")


class Restorer:
    """Puts frames into one target, which it walks only once."""

    def __init__(self, target: Any, part: str | None = None, **options: Any) -> None:
        self._target, self._options = target, RestoreOptions(part, **options)
        self._walks: dict[str, Walk] = {}
        self._keys: list[str] = []

    def restore(self, frame: StoredFrame) -> Leftovers:
        target, options = self._target, self._options
        if which_keras.is_layer(target) and frame.schema.tree == TF_CHECKPOINT:
            _refuse_rename(frame, options)
            imported.load_through_file(frame, Structure(target), options.part)
            return Leftovers(restored=target)
        if which_keras.is_layer(target) and options.state and frame.schema.tree in _IMPORTED:
            with imported.loading_optimizer(frame, target):
                found = Restorer(target, options.part, strict=options.strict).restore(frame)
            return found
        if isinstance(target, Mapping) and options.part is None:
            frame = _as_in_its_file(frame, target)
        part = self._part(frame)
        if (key := part.key) not in self._walks:
            if options.state:
                for own, one in Walk(frame.title, target, key=key, is_target=True).models.items():
                    state.build_optimizers(one.root, frame.of_role(STATE), own)
            self._walks[key] = Walk(
                frame.title, target, key=key, with_state=options.state, is_target=True
            )
        found = assign(self._walks[key], frame, part, options)
        if options.state and self._walks[key].models:
            averages.put_trained_weights(self._walks[key].bindings, frame)
        return found

    def _part(self, frame: StoredFrame) -> Part:
        target, name = self._target, self._options.part
        if name is not None:
            return parts.find(frame, name, lambda: _weight_keys(frame, target))
        if which_keras.is_layer(target):
            return Part(model.key if (model := find_part(frame, None)) else "")
        if isinstance(target, getattr(sys.modules.get("torch.nn"), "Module", ())):
            return Part("" if self._options.rename else nesting.model_key(frame.schema.tree) or "")
        if flax.is_module(target) and not self._options.rename:
            self._keys = self._keys or _weight_keys(frame, target)
            return parts.with_keys(frame, self._keys)
        return Part()


def _as_in_its_file(frame: StoredFrame, target: Mapping[Any, Any]) -> StoredFrame:
    """Return an imported frame laid out as its checkpoint was, if the target is a dict like it.

    Such a frame has only the weights in its tree. Any other frame is returned as it is.
    """
    stored = Builder(frame)
    if all(escape(key) in stored.nodes for key in target) or not stored.is_packed(CHECKPOINT):
        return frame
    whole = stored.original()
    if not isinstance(whole, Mapping) or not target.keys() & whole.keys():
        return frame
    wanted = Capturer(frame.title).snapshot({key: whole[key] for key in target if key in whole})
    return memory.frame_of(frame.origin.title, frame.info, wanted)


def _weight_keys(frame: StoredFrame, target: Any) -> list[str]:
    bindings = Walk(frame.title, target, is_target=True).bindings
    return [one.key for one in bindings if one.role == WEIGHT]


def _refuse_rename(frame: StoredFrame, options: RestoreOptions) -> None:
    if options.rename:
        raise UsageError(
            f"{frame.title} was imported from a file that Keras itself matches to a model, so "
            "`rename` cannot apply. Restore it into the model that wrote it, and append that."
        )


def assign(
    walk: Walk, frame: StoredFrame, part: Part, options: RestoreOptions = _PLAINLY
) -> Leftovers:
    if "" in walk.models and frame.schema.tree in _IMPORTED:
        _refuse_rename(frame, options)
    if "" in walk.models and imported.load_through_file(frame, walk.models[""], None):
        return Leftovers(restored=walk.result())
    matching = Matching(walk, frame, part, options)
    if options.strict and (left := _all_left(matching)):
        raise _error(frame, walk, leftovers.describe(left), options)
    if options.assign:
        _check_assign(frame, walk)
    pieces = [(one, own_pieces.take(matching.values, at, one.value)) for one, at in matching.pairs]
    pairs = [pair for pair, (_, piece) in zip(matching.pairs, pieces, strict=True) if piece is None]
    patched = [(one.value, at) for one, at in pairs if _is_patched(one, options)]
    pairs = [pair for pair in pairs if not _is_patched(pair[0], options)]
    arrays = frame.reader.read([slot for _, slot in pairs])
    bundled = [frame.reader.read(list(slots.values())) for _, slots in matching.bundles]
    matching.values.read(sorted(matching.received))
    options.before_changing()
    _run_those_that_may_fail(frame, walk, matching.loads, options)
    for one, piece in pieces:
        if one.write and piece is not None:
            one.write(piece)
    for (one, _), array in zip(pairs, arrays, strict=True):
        assert one.write
        casts = one.dtype not in (None, dtypes.name_of(array))
        one.write(array.astype(dtypes.resolve(one.dtype)) if casts else array)
    for (bundle, slots), values in zip(matching.bundles, bundled, strict=True):
        bundle.write(dict(zip(slots, values, strict=True)))
    for load in (load for load in matching.loads if not load.may_fail):
        load.run()
    for load in matching.loads:
        load.settle()
    for model in walk.models.values():
        model.finalize()
    if options.patch:
        is_all = len(patched) == len(matching.pairs) and not matching.bundles
        options.patch(frame, _patches(patched, matching.loads, is_all))
    return replace(_all_left(matching), restored=walk.result())


def _is_patched(binding: Binding, options: RestoreOptions) -> bool:
    is_number = options.patch is not None and dtypes.is_number(binding.dtype or "S")
    return is_number and patching.can_be_patched(binding.value)


def _patches(loose: list[tuple[Any, int]], loads: list[Load], is_all: bool) -> Patches:
    """Join the patches of the tensors that are in no module, and those of the modules."""
    of_loads = [load.patches() for load in loads]
    layouts = [one.layout for one in of_loads if one.layout]
    of_torch = [value for value, _ in loose if torch_values.is_tensor(value)]

    def layout() -> Hashable:
        return *(one() for one in layouts), *map(patching.place_of, of_torch)

    pairs = loose + [pair for one in of_loads for pair in one.pairs]
    return Patches(pairs, layout if is_all and len(layouts) == len(loads) else None)


def _all_left(matching: Matching) -> Leftovers:
    found = Leftovers()
    for one in (matching.leftovers, *(load.leftovers for load in matching.loads)):
        leftovers.add(found, one)
    return found


def _check_assign(frame: StoredFrame, walk: Walk) -> None:
    if any(getattr(one.of, "parameters", None) for one in walk.receivers):
        raise UsageError(
            f"{frame.title}: assign=True gives a module new parameters, and its optimizer would "
            "keep the old ones. Restore the module first, then make the optimizer and restore that."
        )


def _run_those_that_may_fail(
    frame: StoredFrame, walk: Walk, loads: list[Load], options: RestoreOptions
) -> None:
    """Run the loads that call the user's code, and undo them all if one fails.

    Only trying tells whether they fit.
    """
    risky = [load for load in loads if load.may_fail]
    for count, load in enumerate(risky, 1):
        try:
            load.run()
        except BaseException as error:
            for one in reversed(risky[:count]):
                one.undo()
            if not isinstance(error, Exception) or isinstance(error, TrajstoreError | Warning):
                raise
            said = text.printable(" ".join(str(error).split())[:600])
            who = f"{load.name!r}" if load.name else "It"
            details = f"{who} refused its state ({type(error).__name__}: {said})."
            details += f" {leftovers.describe(load.uncertain)}"
            raise _error(frame, walk, details, options) from error


def _error(frame: StoredFrame, walk: Walk, details: str, options: RestoreOptions) -> ModelError:
    if options.state and any(not state.optimizers(one.root) for one in walk.models.values()):
        details += " The model has no optimizer: compile it first."
    elif any(not layer.built for model in walk.models.values() for layer in model.layers):
        details += " The model is not fully built: call it on a batch first."
    roles = {one.role for one in walk.receivers} | {one.role for one in walk.bindings}
    if STATE in roles and not frame.info.has_state:
        details += " The archive has no training state here; state=True looks in the state files."
    advice = "With strict=False, what matches is restored."
    if options.resumes:
        advice = (
            "Build the source as it was at this frame, with any parameter groups or variables "
            "that the loop had added; only dicts and lists under a trajstore.State grow by "
            "themselves. For a new run, choose another archive or `group`."
        )
    return ModelError(
        f"{frame.title} does not fit the target, which is unchanged. {details.strip()} {advice}"
    )
