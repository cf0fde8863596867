"""How two frames differ, tensor by tensor."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

from trajstore._analysis import pairing, peft_layers, tensor_diff
from trajstore._analysis.effective import effective_weights
from trajstore._analysis.tensor_diff import TensorDiff
from trajstore._base import optional, text
from trajstore._base.moments import UNKNOWN, Measures, Moments
from trajstore._base.on_disk import OnDisk
from trajstore._base.types import WEIGHT
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame
from trajstore.errors import NotFoundError

FIGURES = ("l2", "relative", "max_abs", "cosine", "changed")


class Diff(Mapping[str, TensorDiff]):
    """How two frames differ: a `TensorDiff` by name for each tensor that both have.

    It prints as a table.

    Attributes:
        added: The names of the tensors that only the second frame has.
        removed: The names of the tensors that only the first frame has.
        reshaped: The old and new shape, by name, of each tensor whose shape changed.
        l2: The norm of the change, over all compared tensors together. Integer tensors count in
            this and the next two only if there are no others.
        relative: `l2` divided by the norm of those tensors in the first frame.
        max_abs: The largest change of any one element.
        changed: The fraction of all elements that differ.

    Example:
        changes = run.diff(0, -1)
        print(changes.relative, changes["dense/kernel"].max_abs)
    """

    def __init__(
        self,
        title: str,
        tensors: dict[str, TensorDiff],
        added: list[str],
        removed: list[str],
        reshaped: dict[str, tuple[tuple[int, ...], tuple[int, ...]]],
        other_names: Mapping[str, str],
    ) -> None:
        self._title = title
        self._tensors = tensors
        self._other_names = other_names
        self.added, self.removed, self.reshaped = added, removed, reshaped
        numeric = [one for one in tensors.values() if one._numeric]
        # A counter, such as BatchNorm's num_batches_tracked, would swamp the weights.
        numeric = [one for one in numeric if not one._integers] or numeric
        self.l2: float = math.hypot(*(one.l2 for one in numeric))
        norm = math.hypot(*(one._norm for one in numeric))
        self.relative: float = self.l2 and (self.l2 / norm if norm else math.inf)
        largest = [one.max_abs for one in numeric]
        self.max_abs: float = math.nan if any(map(math.isnan, largest)) else max(largest, default=0)
        sizes = [(math.prod(one.shape), one.changed) for one in tensors.values()]
        self.changed: float = sum(n * part for n, part in sizes) / (sum(n for n, _ in sizes) or 1)

    def __getitem__(self, name: str) -> TensorDiff:
        found = self._tensors.get(
            name if name in self._tensors else self._other_names.get(name, "")
        )
        if found is not None and (name in self._tensors or name in self._other_names):
            return found
        for fate in ("added", "removed", "reshaped"):
            if name in getattr(self, fate):
                raise NotFoundError(f"{self._title}: {name!r} was {fate}, so it has no difference.")
        raise NotFoundError(
            f"{self._title}: there is no tensor {name!r}.{text.suggestion(name, list(self))} "
            f"Compared: {text.listing(self)}."
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def _sort(self, figure: str) -> None:
        """Order the tensors by name or by a figure: NaN first, and then the largest change."""

        def rank(name: str) -> Any:
            if figure == "name":
                return name
            value = getattr(self._tensors[name], figure)
            return -math.inf if math.isnan(value) else value if figure == "cosine" else -value

        self._tensors = {name: self._tensors[name] for name in sorted(self._tensors, key=rank)}

    def to_pandas(self) -> Any:
        """Return a pandas DataFrame with a row for each tensor that was compared."""
        figures = self._figure_names()
        rows = [[name, *(getattr(one, f) for f in figures)] for name, one in self.items()]
        return optional.load("pandas", "to_pandas").DataFrame(rows, columns=["tensor", *figures])

    def _rows(self) -> list[list[str]]:
        shown = {old: f"{old} -> {new}" for new, old in self._other_names.items() if new != old}
        rows = [
            [shown.get(name, name), text.shape(one.shape), *printed_figures(one)]
            for name, one in self._tensors.items()
        ]
        blank = [""] * (len(FIGURES) - 1)
        for name, (before, after) in self.reshaped.items():
            rows.append([name, f"{text.shape(before)} -> {text.shape(after)}", "reshaped", *blank])
        rows += [[name, "", "removed", *blank] for name in self.removed]
        rows += [[name, "", "added", *blank] for name in self.added]
        rows += [["(all)", "", *printed_figures(self)]] if len(self) > 1 else []
        if "rank" not in self._figure_names():
            return rows
        ranks = ["" if one.rank is None else str(one.rank) for one in self._tensors.values()]
        return [[*row, rank] for row, rank in zip_longest(rows, ranks, fillvalue="")]

    def _figure_names(self) -> tuple[str, ...]:
        has_ranks = any(one.rank is not None for one in self._tensors.values())
        return (*FIGURES, "rank") if has_ranks else FIGURES

    def __repr__(self) -> str:
        table = text.table(("tensor", "shape", *self._figure_names()), self._rows(), left=2)
        return f"{text.printable(self._title)}\n{table}"

    def _repr_html_(self) -> str:
        return text.html_table(
            self._title, ("tensor", "shape", *self._figure_names()), self._rows()
        )


def printed_figures(one: TensorDiff | Diff) -> list[str]:
    cosine = f"{one.cosine:.4f}" if isinstance(one, TensorDiff) else ""
    # "0.0%" must mean that nothing changed.
    changed = "<0.1%" if 0 < one.changed < 0.001 else f"{one.changed:.1%}"
    is_from_zero = math.isinf(one.relative) and math.isfinite(one.l2)
    relative = "from 0" if is_from_zero else f"{one.relative:.4g}"
    cosine = "" if is_from_zero else cosine
    return [f"{one.l2:.4g}", relative, f"{one.max_abs:.4g}", cosine, changed]


def compare(a: StoredFrame, b: StoredFrame, only: Sequence[str] | None = None) -> Diff:
    pairs = pairing.pair(a, b)
    paired_a, paired_b = {old.name for old, _ in pairs}, {new.name for _, new in pairs}
    removed = [name for name in a if name not in paired_a and (only is None or name in only)]
    added = [name for name in b if name not in paired_b and (only is None or name in only)]
    pairs = [(old, new) for old, new in pairs if only is None or {old.name, new.name} & {*only}]
    alike = [(old.name, new.name) for old, new in pairs if old.shape == new.shape]
    target = f"frame {b.label!r}" if b.origin.title == a.origin.title else b.title
    return Diff(
        f"{a.title} -> {target}",
        dict(zip((old for old, _ in alike), _differences(a, b, alike), strict=True)),
        added,
        removed,
        {old.name: (old.shape, new.shape) for old, new in pairs if old.shape != new.shape},
        {new: old for old, new in alike},
    )


def compare_effective(a: StoredFrame, b: StoredFrame, only: Sequence[str] | None = None) -> Diff:
    found = compare(effective_weights(a), effective_weights(b), only)
    ranks = peft_layers.update_ranks(a, b)
    for name, one in found.items():
        layer, _, own = name.rpartition(".")
        one.rank = ranks.get(layer) if own in ("weight", "update") else None
    return found


def _differences(a: StoredFrame, b: StoredFrame, names: list[tuple[str, str]]) -> list[TensorDiff]:
    if not (a.is_large or b.is_large or (isinstance(a.origin, History) and a.reader.base_models())):
        before, after = a.read([old for old, _ in names]), b.read([new for _, new in names])
        return list(map(TensorDiff, before, after))
    measures = a.reader.measures()
    return [
        tensor_diff.of_unread(
            a.unread(old), b.unread(new), partial(_again, a, old, b, new), _norm(measures, a, old)
        )
        for old, new in names
    ]


def _norm(measures: Measures | None, frame: StoredFrame, name: str) -> float | None:
    """Return a tensor's norm if its writer has noted that, and all of it is finite."""
    if measures is None or frame.role != WEIGHT:
        return None
    slot = frame.slot(name)
    row = measures.rows[slot]
    if Moments(*row).zeros == UNKNOWN and (row := measures.inherited(slot)) is None:
        return None
    spec, figures = frame.schema.tensors[slot], Moments(*row)
    if figures.zeros == UNKNOWN or figures.non_finite or "complex" in spec.dtype or not spec.nbytes:
        return None
    return math.sqrt(math.prod(spec.shape)) * math.hypot(figures.mean, figures.std)


def _again(a: StoredFrame, old: str, b: StoredFrame, new: str) -> tuple[OnDisk, OnDisk]:
    return _open_again(a).unread(old), _open_again(b).unread(new)


def _open_again(frame: StoredFrame) -> StoredFrame:
    if not (frame.origin.closed and isinstance(frame.origin, History)):
        return frame
    return frame.origin.reopened().expected(frame.index, frame.info.id).of_role(frame.role)
