"""Copying a frame out of a sharded source: on each rank, only the pieces that it is to write."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from trajstore._base import dtypes, nesting, text
from trajstore._base.boxes import Box
from trajstore._base.nesting import LOOP
from trajstore._base.types import STATE, UNTRAINED, WEIGHT, Snapshot, TensorSpec, checksum
from trajstore._formats.sharded.layouts import Cut, ShardLayout
from trajstore._frameworks.binding import Binding
from trajstore._frameworks.capture import Capturer
from trajstore._frameworks.torch import tensors, torch_values
from trajstore._frameworks.torch.distributed import digests, plans, shards
from trajstore._frameworks.torch.distributed.plans import Key, LocalPiece
from trajstore._frameworks.torch.distributed.rank_groups import Handlers, RankGroup
from trajstore._frameworks.tree import Walk, cannot_store
from trajstore._history.naming import unique_names
from trajstore.errors import UsageError

Bind = Callable[[Any], tuple[Walk, list[Binding]]]
# Rank 0 writes all plain tensors that are smaller.
_SPREAD_BYTES = 64 << 10


@dataclass
class CapturedShards:
    """One rank's share of a frame."""

    snapshot: Snapshot
    tree: Any
    boxes: dict[Key, Box]  # of the tensors that may be pieces
    # On rank 0: of the state and of all else; and the most bytes that any rank has.
    layouts: dict[bool, ShardLayout] = field(default_factory=dict)
    most_bytes: int = 0


class ShardCapturer:
    def __init__(self, ranks: RankGroup, capturer: Capturer) -> None:
        self._ranks, self._capturer, self._title = ranks, capturer, ranks.title
        capturer.in_shards = True
        self.taken: CapturedShards | None = None
        self.kept_apart: Collection[str] = ()  # the keys of state that each rank keeps another way
        self._said: list[LocalPiece] | None = None
        self._mine: list[Key] = []
        self._forget_source()
        # Rank 0's.
        self._pieces_by_rank: list[list[LocalPiece]] = [[]] * ranks.size
        self._cuts: dict[Key, Cut] | None = None
        self._layouts: dict[bool, tuple[Any, ShardLayout]] = {}
        self._warned: set[str] = set()

    def _forget_source(self) -> None:
        self._bindings: list[Binding] = []
        self._tree, self._held = None, dict[Key, LocalPiece]()
        self._digests: dict[str, dict[str, int]] = {}

    def release(self) -> None:
        self._forget_source()
        self.taken = None

    def close(self) -> None:
        self._capturer.buffers.close()

    def handlers(self, bind: Bind) -> Handlers:
        return {
            "describe": lambda asked: self._describe(*bind(asked["request"]), asked["anew"]),
            "digests": lambda kind: self._digests[kind],
            "copy": self._copy,
        }

    # On every rank

    def _describe(self, walk: Walk, bindings: list[Binding], anew: bool) -> dict[str, Any]:
        if walk.models:
            raise UsageError(
                f"{self._title}: `sharded` is for PyTorch. Append a Keras model on one rank alone."
            )
        bindings = self._capturer.with_casts(bindings)
        self._bindings, self._tree, self._held = bindings, walk.shape, {}
        self._digests = {kind: {} for kind in ("spread", "small")}
        buffers = {key for one in nesting.modules(walk.shape) for key in one.buffers}
        for one in _without_ties(bindings):
            if one.value is None or one.problem or not dtypes.is_number(one.dtype or "S"):
                continue
            try:
                self._note(one, one.key in buffers or bool(UNTRAINED.search(one.name)))
            except (TypeError, ValueError) as error:
                raise cannot_store(self._title, one.name, error) from None
        said, self._said = None if anew else self._said, list(self._held.values())
        marks = {
            kind: checksum(repr(sorted(found.items())).encode())
            for kind, found in self._digests.items()
        }
        return {"holdings": None if said == self._said else self._said, "marks": marks}

    def _note(self, one: Binding, may_differ: bool) -> None:
        shape, dtype = tuple(one.value.shape), str(one.cast_to or one.dtype)
        if shards.is_distributed(one.value):
            box = shards.box_of(one.value)
        elif (one.role == STATE and _is_under(one.key, self.kept_apart)) or may_differ:
            return
        else:
            is_large = dtypes.byte_size(dtype, shape) >= _SPREAD_BYTES
            is_spread, box = is_large and one.role in (WEIGHT, STATE), Box.whole(shape)
            if is_spread or not _is_under(one.key, [LOOP]):  # of which a trainer takes rank 0's
                kind = "spread" if is_spread else "small"
                self._digests[kind][one.name] = digests.digest(one.value)
            if not is_spread:
                return
        self._held[one.role, one.key] = LocalPiece(one.role, one.key, dtype, shape, box)

    def _copy(self, mine: list[Key] | None) -> int:
        self._mine = self._mine if mine is None else [(role, key) for role, key in mine]
        every = {(one.role, one.key): one for one in _without_ties(self._bindings)}
        keys = self._mine
        if not self._ranks.rank:
            own = set(keys)
            keys = [key for key in every if key in own or key not in self._held]
        found = self._capturer.read([self._local(every[key]) for key in keys])
        self.taken = CapturedShards(
            found, self._tree, {key: self._held[key].box for key in self._mine}
        )
        return found.nbytes

    def _local(self, one: Binding) -> Binding:
        own = replace(one, identity=(one.role, one.key))
        if own.identity not in self._held or not torch_values.is_tensor(one.value):
            return own
        piece = shards.local(one.value)
        on_gpu = piece if piece.is_cuda and piece.numel() and tensors.is_ordinary(piece) else None
        return replace(own, read=partial(tensors.to_array, piece), on_gpu=on_gpu, tensor=piece)

    # On rank 0

    def take(self, request: Any = None) -> CapturedShards:
        ranks, cuts, self._cuts = self._ranks, self._cuts, None  # after a failure, all is said anew
        answers = ranks.ask("describe", {"request": request, "anew": cuts is None})
        for rank, answer in enumerate(answers):
            if answer["holdings"] is not None:
                self._pieces_by_rank[rank], cuts = (
                    [LocalPiece(*one) for one in answer["holdings"]],
                    None,
                )
        each: list[list[Key]] | None = None
        if cuts is None:
            cuts, each = plans.choose(self._title, self._pieces_by_rank), [[] for _ in answers]
            for key, cut in cuts.items():
                for rank, _ in cut:
                    each[rank].append(key)
            self._layouts = {}
        self._check_digests([one["marks"] for one in answers])
        sizes, taken = ranks.ask("copy", each=each), self.taken
        assert taken
        self._cuts, taken.most_bytes, taken.layouts = cuts, max(sizes), self._lay_out(taken, cuts)
        return taken

    def _check_digests(self, marks: list[dict[str, int]]) -> None:
        """Check, by their digests, that each plain tensor is the same on every rank.

        A difference raises if the ranks would share the tensor's writing, and else warns once.
        """
        for kind in ("spread", "small"):
            if kind in self._warned or len({one[kind] for one in marks}) == 1:
                continue
            first, *others = self._ranks.ask("digests", kind)
            odd = {k: 0 for one in others for k in first | one if first.get(k) != one.get(k)}
            if kind == "spread":
                raise UsageError(
                    f"{self._title}: {text.listing(odd)} differ between the ranks, but are no "
                    "DTensors, so it cannot be told how they make one. Make them DTensors; or "
                    "give them to a Recorder in a `State`, which it keeps for each rank."
                )
            self._warned.add(kind)
            text.warn(
                f"{self._title}: {text.listing(odd)} differ between the ranks, and only rank 0's "
                "are stored. To keep all, make them DTensors."
            )

    def _lay_out(self, taken: CapturedShards, cuts: dict[Key, Cut]) -> dict[bool, ShardLayout]:
        own = {(one.role, one.key): one for one in taken.snapshot.schema.tensors}
        rows: dict[bool, list[tuple[Any, ...]]] = {False: [], True: []}
        firsts: dict[Any, int] = {}
        for one in self._bindings:
            found, original = rows[one.role == STATE], one.cast_to and one.dtype
            tied = None if one.identity is None else firsts.get((one.role, one.identity))
            if tied is not None:
                found.append((one.key, one.name, *found[tied][2:5], tied, original))
            elif known := self._held.get((one.role, one.key)) or own.get((one.role, one.key)):
                firsts[one.role, one.identity] = len(found)
                found.append(
                    (one.key, one.name, known.dtype, known.shape, one.role, None, original)
                )
        for is_state, found in rows.items():
            if self._layouts.get(is_state, [None])[0] != found:
                self._layouts[is_state] = found, _layout(found, cuts)
        return {is_state: layout for is_state, (_, layout) in self._layouts.items()}


def _layout(rows: list[tuple[Any, ...]], cuts: dict[Key, Cut]) -> ShardLayout:
    specs, known = unique_names([TensorSpec(*row) for row in rows]), dict[Cut, int]()
    own = (cuts.get((one.role, one.key)) for one in specs)
    numbers = tuple(None if cut is None else known.setdefault(cut, len(known)) for cut in own)
    return ShardLayout(tuple(specs), tuple(known), numbers)


def _without_ties(bindings: list[Binding]) -> list[Binding]:
    firsts: dict[Any, Binding] = {}
    for one in bindings:
        firsts.setdefault(id(one) if one.identity is None else (one.role, one.identity), one)
    return list(firsts.values())


def _is_under(key: str, parts: Collection[str]) -> bool:
    return any(key == one or key.startswith(f"{one}/") for one in parts)
