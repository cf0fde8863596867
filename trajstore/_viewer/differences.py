"""`Diff`'s figures for two frames of any runs, with never more than a span of each in memory."""

import math

import numpy as np

from trajstore._analysis import pairing, selection
from trajstore._analysis.diff import compare_effective
from trajstore._analysis.tensor_diff import TensorDiff
from trajstore._base import dtypes, text
from trajstore._base.progress import Steps
from trajstore._base.types import TensorSpec
from trajstore._history.stored import StoredFrame
from trajstore._viewer.answers import Answer, marked
from trajstore._viewer.tensors import ChosenFrame

_SPAN = 1 << 20


def difference(a: ChosenFrame, b: ChosenFrame, *, effective: bool = False) -> Steps[Answer]:
    """Compare two frames. Each row has a tensor's name, and its figures or why it has none."""
    old, new = a.open(), b.open()
    if effective:
        return (yield from _of_effective_weights(old, new))
    pairs, rows, done = pairing.pair(old, new), list[Answer](), 0
    whole = sum(math.prod(spec.shape) for spec, _ in pairs)
    for ours, theirs in pairs:
        size, row = math.prod(ours.shape), {"name": theirs.name}
        if ours.shape != theirs.shape:
            rows.append(row | {"fate": f"{text.shape(ours.shape)} → {text.shape(theirs.shape)}"})
        elif not all(dtypes.is_number(one.dtype) for one in (ours, theirs)):
            changed = TensorDiff(old[ours.name], new[theirs.name]).changed
            rows.append(row | {"changed": changed, "count": round(changed * size)})
        else:
            l2 = norm = largest = count = 0.0
            is_same = _is_same(old, ours, new, theirs)
            for span in () if is_same else selection.spans(ours, _SPAN):
                part = TensorDiff(span.read(old), span._replace(name=theirs.name).read(new))
                l2, norm = math.hypot(l2, part.l2), math.hypot(norm, part._norm)
                largest = float(np.maximum(largest, part.max_abs))
                count += round(part.changed * span.size)
                yield (done + span.stop) / whole
            if not is_same:  # which frees what was decoded
                old, new = a.open(), b.open()
            relative = l2 and (l2 / norm if norm else l2 * math.inf)
            figures = {"l2": l2, "relative": relative, "largest": largest}
            figures |= {"changed": count / (size or 1), "count": count}
            rows.append(row | _marked(figures))
        done += size
    return {"rows": rows + _unpaired(old, new, pairs)}


def _of_effective_weights(a: StoredFrame, b: StoredFrame) -> Steps[Answer]:
    yield 0.0
    found, rows = compare_effective(a, b), list[Answer]()
    for name, one in found.items():
        figures = {"l2": one.l2, "relative": one.relative, "largest": one.max_abs}
        figures |= {"changed": one.changed, "count": round(one.changed * math.prod(one.shape))}
        rows.append({"name": name, "rank": one.rank} | _marked(figures))
    fates = dict.fromkeys(found.removed, "only in A") | dict.fromkeys(found.added, "only in B")
    fates |= {name: " → ".join(map(text.shape, both)) for name, both in found.reshaped.items()}
    return {"rows": rows + [{"name": name, "fate": fate} for name, fate in fates.items()]}


def _marked(figures: dict[str, float]) -> Answer:
    is_from_zero = math.isinf(figures["relative"]) and math.isfinite(figures["l2"])
    found: Answer = {name: marked(value) for name, value in figures.items()}
    return found | ({"fromZero": True} if is_from_zero else {})


def _unpaired(old: StoredFrame, new: StoredFrame, pairs: list[pairing.Pair]) -> list[Answer]:
    rows: list[Answer] = []
    paired = [{spec.name for spec in side} for side in zip(*pairs, strict=True)] or [set(), set()]
    for frame, names, fate in zip((old, new), paired, ("only in A", "only in B"), strict=True):
        rows += [{"name": name, "fate": fate} for name in frame if name not in names]
    return rows


def _is_same(old: StoredFrame, ours: TensorSpec, new: StoredFrame, theirs: TensorSpec) -> bool:
    if ours.dtype != theirs.dtype or old.reader.is_sharded or new.reader.is_sharded:
        return False
    return old.reader.digest(old.slot(ours.name)) == new.reader.digest(new.slot(theirs.name))
